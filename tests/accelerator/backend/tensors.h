// Making device tensors, seeing them as host tensors, and copying between the two.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/resize_native.h>

#include "runtime.h"

namespace sim {

using at::Tensor;
using std::optional;

constexpr c10::DispatchKeySet kDenseKeys(c10::DispatchKey::PrivateUse1);

inline Tensor empty(at::IntArrayRef sizes, optional<at::ScalarType> dtype, optional<at::Layout>,
                    optional<at::Device> device, optional<bool> pin, optional<at::MemoryFormat> format) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(sizes, &device_memory, kDenseKeys, c10::dtype_or_default(dtype), format);
}

inline Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides, optional<at::ScalarType> dtype,
                            optional<at::Layout>, optional<at::Device> device, optional<bool> pin) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(sizes, strides, &device_memory, kDenseKeys, c10::dtype_or_default(dtype));
}

inline const Tensor& resize(const Tensor& tensor, at::IntArrayRef sizes, optional<at::MemoryFormat> format) {
  size_t needed = at::detail::computeStorageNbytesContiguous(sizes, tensor.element_size(), tensor.storage_offset());
  if (sizes != tensor.sizes() && c10::multiply_integers(sizes) > 0 && needed > tensor.storage().nbytes()) {
    resize_storage(tensor.storage(), needed);
  }
  c10::DeviceGuard guard(tensor.device());
  return at::native::resize_(tensor, sizes, format);
}

inline Tensor sparse_like(const Tensor& like, const Tensor& indices, const Tensor& values) {
  auto options = values.options().layout(at::kSparse);
  return at::_sparse_coo_tensor_unsafe(indices, values, like.sizes(), options, like.is_coalesced());
}

// A host tensor over the same memory, which it does not own. If a kernel makes it grow, it gets memory of its own.
inline Tensor host_alias(const Tensor& tensor) {
  if (tensor.is_sparse()) {
    return sparse_like(tensor, host_alias(tensor._indices()), host_alias(tensor._values()));
  }
  const auto& memory = tensor.storage();
  size_t needed = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.element_size());
  TORCH_CHECK(needed <= memory.nbytes(), "Illegal memory access: the tensor's storage has been freed");
  c10::DataPtr data(const_cast<void*>(memory.data()), c10::kCPU);
  c10::Storage storage({}, memory.nbytes(), std::move(data), c10::GetAllocator(c10::kCPU), /*resizable=*/true);
  Tensor alias = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKey::CPU, tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

// A kernel's result, as if the kernel had written it on the current device.
inline Tensor device_result(const Tensor& values, const char* operation) {
  if (values.is_sparse()) {
    return sparse_like(values, device_result(values._indices(), operation), device_result(values._values(), operation));
  }
  Tensor result = at::empty_like(values, values.options().device(kType, current_device));
  timeline.launch(current_stream(current_device), operation, {{result, true}});
  host_alias(result).copy_(values);
  return result;
}

// torch sends a host tensor that is not one run of memory through a temporary one, which is pageable.
inline bool travels_directly(const Tensor& on_host, const Tensor& on_device) {
  bool same_order = on_host.is_non_overlapping_and_dense() && on_host.strides() == on_device.strides();
  return is_pinned(on_host.const_data_ptr()) && (on_host.is_contiguous() || same_order);
}

inline void copy_late(c10::Stream stream, const Tensor& source, const Tensor& target) {
  Tensor values = host_alias(source);
  if (target.is_cpu()) {
    // The device's values are taken now, so that later kernels do not make the copy land. The target is spoilt until
    // it does, as it may happen to hold the right values from an earlier copy.
    values = values.clone();
    std::memset(target.mutable_data_ptr(), 0xFF, target.nbytes());
  }
  timeline.postpone(stream, host_alias(target), values);
}

inline Tensor copy(const Tensor& source, const Tensor& target, bool non_blocking) {
  if (target.numel() == 0) {
    return target;
  }
  bool to_host = target.is_cpu(), crosses = to_host || source.is_cpu();
  const Tensor& on_device = to_host ? source : target;
  c10::DeviceGuard guard(on_device.device());
  auto stream = current_stream(current_device);
  const char* kind = to_host ? "copy to host" : crosses ? "copy to device" : "copy_";
  bool direct = crosses && travels_directly(to_host ? target : source, on_device);
  if (crosses) {
    report(direct ? "pinned copy" : "pageable copy", kind, target.nbytes());
  }
  timeline.launch(stream, kind, {{source, false}, {target, true}});
  if (direct && non_blocking) {
    copy_late(stream, source, target);
    return target;
  }
  // CUDA reads pageable memory into a buffer of its own and returns, but it cannot write such memory later.
  if (to_host || (crosses && !non_blocking)) {
    synchronize(timeline.clock_of(stream), kind);
  }
  host_alias(target).copy_(host_alias(source));
  return target;
}

inline at::Scalar item(const Tensor& tensor) {
  auto stream = current_stream(tensor.device().index());
  timeline.launch(stream, "item", {{tensor, false}});
  synchronize(timeline.clock_of(stream), "item");
  return host_alias(tensor).item();
}

}  // namespace sim
