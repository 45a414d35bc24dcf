"""Operators that CUDA has and the CPU lacks: those of SyncBatchNorm, and histograms of integers."""

import torch

_library = torch.library.Library("aten", "IMPL")


def _kernel(function):
    _library.impl(function.__name__, function, "PrivateUse1")


def _per_channel(values, like):
    return values.view(-1, *[1] * (like.ndim - 2))


def _other_dims(tensor):
    return [0, *range(2, tensor.ndim)]


@_kernel
def histc(values, bins=100, min=0, max=0):
    counts = values.new_empty(bins, dtype=torch.float64)
    return torch.histc(values.double(), bins, min, max, out=counts).to(values.dtype)


@_kernel
def batch_norm_stats(inputs, eps):
    variance, mean = torch.var_mean(inputs.float(), _other_dims(inputs), correction=0)
    return mean, (variance + eps).rsqrt()


@_kernel
def batch_norm_gather_stats_with_counts(inputs, means, invstds, running_mean, running_var, momentum, eps, counts):
    total = counts.sum()
    shares = counts.view(-1, 1) / total
    mean = (means * shares).sum(0)
    variance = ((invstds.pow(-2) - eps + (means - mean).square()) * shares).sum(0)
    if running_mean is not None:
        running_mean.data.lerp_(mean, momentum)
        running_var.data.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


@_kernel
def batch_norm_elemt(inputs, weight, bias, mean, invstd, eps):
    scale = invstd if weight is None else invstd * weight
    outputs = (inputs - _per_channel(mean, inputs)) * _per_channel(scale, inputs)
    return (outputs if bias is None else outputs + _per_channel(bias, inputs)).to(inputs.dtype)


@_kernel
def batch_norm_backward_reduce(grad, inputs, mean, invstd, weight, *wanted):
    total = grad.float().sum(_other_dims(inputs))
    weighted = (grad * (inputs - _per_channel(mean, inputs))).sum(_other_dims(inputs))
    return total, weighted, weighted * invstd, total.clone()


@_kernel
def batch_norm_backward_elemt(grad, inputs, mean, invstd, weight, total, weighted, counts):
    slope = _per_channel(weighted * invstd.square() / counts.sum(), inputs)
    centred = grad - _per_channel(total / counts.sum(), inputs) - (inputs - _per_channel(mean, inputs)) * slope
    return (centred * _per_channel(invstd if weight is None else invstd * weight, inputs)).to(inputs.dtype)
