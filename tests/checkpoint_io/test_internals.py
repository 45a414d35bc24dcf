"""What Booster assumes of torch's private names."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

from booster.checkpoint_io.core import torch_internals as internals
from booster.plugins import torch_internals as training_internals
from tests.ranks import run


def distributed_names():
    assert internals.default_store() is internals.default_store()
    internals.default_store().set(f"note{dist.get_rank()}", "x")
    dist.barrier()
    assert internals.default_store().check(["note0", "note1"])
    tensor = distribute_tensor(torch.arange(4.0), init_device_mesh("cpu", (2,)), [Shard(0)])
    assert internals.is_dtensor(tensor) and not internals.is_dtensor(tensor.to_local())
    assert internals.is_fsdp_class(type(fully_shard(nn.Linear(2, 2)))) and not internals.is_fsdp_class(nn.Linear)
    assert internals.local_tensor(tensor).data_ptr() == tensor.to_local().data_ptr()


def test_distributed_names():
    run(2, distributed_names)


def test_module_names():
    norm = nn.BatchNorm1d(2)
    norm.register_buffer("cache", torch.ones(1), persistent=False)
    assert isinstance(norm, training_internals.BatchNormBase) and isinstance(
        nn.InstanceNorm1d(2), training_internals.RunningNormBase
    )
    assert training_internals.is_persistent(norm, "running_mean") and not training_internals.is_persistent(
        norm, "cache"
    )
    compiled = torch.compile(norm, backend="eager")
    assert internals.uncompiled(compiled) is norm is internals.uncompiled(norm)
    assert f"{internals.COMPILED_PREFIX}weight" in compiled.state_dict()
    linear = torch.nn.Linear(1, 1)
    assert internals.loading_functions(linear, is_root=True) == ([], [])
    linear.register_load_state_dict_pre_hook(print)
    linear.register_load_state_dict_post_hook(repr)
    assert internals.loading_functions(linear, is_root=True) == ([print], [repr])
    assert internals.module_versions(linear.state_dict()) == {"": {"version": 1}}
    training_internals.convert_tensors(norm, torch.Tensor.double)
    training_internals.own_parameters(norm)["weight"] = norm.bias + 3
    assert norm.weight.tolist() == [3, 3] and norm.cache.dtype == torch.float64


def test_tensor_names():
    tensor = torch.ones(2)
    training_internals.scale_in_place([tensor], torch.tensor(2.0))
    assert training_internals.is_view(tensor[:1]) and not training_internals.is_view(tensor)
    assert training_internals.map_tensors(torch.Tensor.tolist, {"a": (tensor, 1)}) == {"a": ([2, 2], 1)}
    assert training_internals.map_leaves(str, [(1,), {"a": 2}], lambda node: type(node) is tuple) == [
        "(1,)",
        {"a": "2"},
    ]
    assert training_internals.tensors_in([1, {"a": tensor}])[0] is tensor


def test_a_skipped_step_does_not_alarm_the_scheduler():
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    training_internals.mark_stepped(optimizer)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        scheduler.step()
    assert not caught


def test_step_hooks_run_once():
    optimizer, calls = torch.optim.SGD(nn.Linear(1, 1).parameters()), []
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))
    with training_internals.step_hooks_once(optimizer):
        optimizer.step(), optimizer.step()
    assert calls == ["before", "after"]


def test_autograd_names():
    x, order = torch.ones(2, requires_grad=True), []
    y = x * 2
    y.register_hook(lambda _: training_internals.after_backward(lambda: order.append("end")))
    x.register_hook(lambda _: order.append("leaf"))
    y.sum().backward()
    assert order == ["leaf", "end"]
    before = internals.tensor_version(x.grad)
    x.grad[:1].zero_()
    assert internals.tensor_version(x.grad) == before + 1


def test_what_a_backward_pass_tells_of_itself():
    used, unused = (torch.ones(2, requires_grad=True) * 2 for _ in range(2))
    assert training_internals.node_number(torch.ones(1)) == -1 == training_internals.current_backward_id()
    numbers = training_internals.node_number(used), training_internals.node_number(unused)
    assert numbers[0] < numbers[1] == training_internals.next_node_number() - 1
    loss, seen = used.sum(), []

    def look(_):
        training_internals.after_engines(lambda: seen.append("last"))
        training_internals.after_backward(lambda: seen.append("first"))
        assert training_internals.current_backward_id() >= 0 and not training_internals.will_run(unused.grad_fn)
        seen.append(training_internals.accumulates_all_gradients() and training_internals.will_run(used.grad_fn))

    loss.register_hook(look)
    torch.autograd.grad(loss, used, retain_graph=True)
    loss.backward()
    assert seen == [False, "first", "last", True, "first", "last"]


def test_what_a_module_holds():
    layer = nn.Linear(1, 1)
    layer.kept = "a value"
    layer.register_buffer("empty", None)
    layer.register_forward_hook(print)
    assert "a value" in training_internals.own_attributes(layer) and training_internals.count_forward_hooks(layer) == 1
    assert training_internals.own_buffers(layer) == {"empty": None}


def test_hooks_under_a_given_key():
    layer, calls, key = nn.Linear(1, 1), [], training_internals.new_hook_key()
    training_internals.add_forward_pre_hook(layer, key + 1, lambda _, args, kwargs: calls.append(list(kwargs)))
    training_internals.surround_forward(layer, key, lambda *_: calls.append("first"), lambda *_: calls.append("last"))
    with pytest.raises(RuntimeError):
        layer(input=torch.ones(2))
    assert calls == ["first", ["input"], "last"] and training_internals.new_hook_key() != key


def test_memory_and_operators():
    tensor, operators = torch.ones(2), torch.ops.aten
    assert training_internals.shares_memory(tensor[1:], tensor)
    assert not training_internals.shares_memory(tensor.clone(), tensor)
    assert training_internals.changes_its_arguments(operators.mul_.Tensor)
    assert not training_internals.changes_its_arguments(operators.mul.Tensor)


def test_tables_and_rebuilding():
    twice = nn.Sequential(*[nn.Tanh()] * 2)
    assert list(training_internals.own_modules(twice)) == ["0", "1"]
    rebuild, arguments = torch.arange(6.0)[2:].__reduce_ex__(2)
    assert internals.rebuild_tensor(*arguments).equal(rebuild(*arguments))


def test_a_function_with_dynamo_disabled_runs_outside_the_compiled_graph():
    def double_unless_compiling(x):
        return x if torch.compiler.is_compiling() else 2 * x

    def compiled_result(function):
        torch.compiler.reset()
        return torch.compile(lambda x: function(x) + 1, backend="eager")(torch.tensor(5)).item()

    assert compiled_result(double_unless_compiling) == 6
    assert compiled_result(internals.disable_dynamo(double_unless_compiling)) == 11
