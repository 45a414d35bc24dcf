// Registers the simulated accelerator with torch. The parts are headers, since each further file to compile would
// parse torch's headers again.
#include <ATen/NativeFunctions.h>
#include <pthread.h>
#include <torch/library.h>

#include <span>

#include "autocast.h"
#include "collectives.h"
#include "kernels.h"

namespace sim {

using c10::DispatchKey;

torch::CppFunction host_kernel() {
  return torch::CppFunction::makeFromBoxedFunction<&run_on_host>();
}

// torch has generic versions of some operators, which would come before the fallback. The CPU's own are better.
void prefer_host_kernels(torch::Library& library, DispatchKey ours, DispatchKey theirs) {
  for (const auto& name : c10::Dispatcher::singleton().getAllOpNames()) {
    auto op = *c10::Dispatcher::singleton().findOp(name);
    bool has_both = op.hasKernelForDispatchKey(theirs) && op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd);
    if (has_both && name.getNamespace() == "aten" && !op.hasKernelForDispatchKey(ours)) {
      library.impl(c10::toString(name).c_str(), host_kernel());
    }
  }
}

// `tensor.data = ...` may move a tensor between the host and CUDA, but torch does not allow that for other backends.
bool can_replace_data(const Tensor& tensor, const Tensor& data) {
  auto is_subclass = [](const Tensor& each) { return each.key_set().has(DispatchKey::Python); };
  return !tensor.is_meta() && !data.is_meta() && tensor.layout() == data.layout() && is_subclass(tensor) == is_subclass(data);
}

void record_stream(Tensor& tensor, c10::Stream stream) {
  timeline.record_stream(tensor.storage().data(), stream);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("_copy_from", copy);
  library.impl("_local_scalar_dense", item);
  library.impl("record_stream", record_stream);
  library.impl("_has_compatible_shallow_copy_type", can_replace_data);
  // These only describe memory.
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("view_as_complex", at::native::view_as_complex);
  library.impl("unfold", at::native::unfold);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("is_set_to", at::native::is_set_to);
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  library.impl("set_.source_Storage", at::native::set_);
  library.impl("set_.source_Storage_storage_offset", at::native::set_storage_cpu_);
  // It takes no generator, so on host tensors it would draw from the host's.
  library.impl("native_dropout", at::native::native_dropout_cpu);
  // Their generic versions only pass the call on to the backend.
  library.impl("convolution", host_kernel());
  library.impl("convolution_backward", host_kernel());
  // Its generic version takes several temporaries, where CUDA has one kernel.
  library.impl("silu_backward", host_kernel());
  prefer_host_kernels(library, DispatchKey::PrivateUse1, DispatchKey::CPU);
}

TORCH_LIBRARY_IMPL(aten, SparsePrivateUse1, library) {
  library.impl("empty.memory_format", at::native::empty_sparse);
  library.impl("_sparse_coo_tensor_with_dims", at::native::new_with_dims_sparse);
  library.impl("_sparse_coo_tensor_with_dims_and_tensors", at::native::new_with_dims_and_tensor_sparse_symint);
  library.impl("empty_like", at::native::empty_like_sparse_coo);
  library.impl("copy_", at::native::copy_sparse_wrapper_);
  library.impl("copy_sparse_to_sparse_", at::native::copy_sparse_);
  library.impl("_indices", at::native::_indices_sparse);
  library.impl("_values", at::native::_values_sparse);
  library.impl("indices", at::native::indices_sparse);
  library.impl("values", at::native::values_sparse);
  library.impl("_nnz", at::native::_nnz_sparse);
  library.impl("sparse_dim", at::native::sparse_dim_sparse);
  library.impl("dense_dim", at::native::dense_dim_sparse);
  library.impl("is_coalesced", at::native::is_coalesced_sparse);
  library.impl("_coalesced_", at::native::_coalesced_sparse_);
  prefer_host_kernels(library, DispatchKey::SparsePrivateUse1, DispatchKey::SparseCPU);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(host_kernel());
}

TORCH_LIBRARY_IMPL(_, SparsePrivateUse1, library) {
  library.fallback(host_kernel());
}

// torch has kernels for these, which would hand device tensors to gloo. It warns when they are replaced.
void register_collectives(torch::Library& library) {
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silence;
  c10::WarningUtils::WarningHandlerGuard guard(&silence);
  for (const auto& name : c10::Dispatcher::singleton().getAllOpNames()) {
    auto op = *c10::Dispatcher::singleton().findOp(name);
    if (name.getNamespace() == "c10d" && op.hasKernelForDispatchKey(DispatchKey::PrivateUse1)) {
      library.impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&run_collective>());
    }
  }
}

TORCH_LIBRARY_IMPL(c10d, PrivateUse1, library) {
  register_collectives(library);
}

TORCH_LIBRARY_IMPL(c10d, SparsePrivateUse1, library) {
  register_collectives(library);
}

TORCH_LIBRARY(sim, library) {
  library.def("default_generator", [](int64_t device) -> at::Generator { return default_generator(device); });
}

}  // namespace sim

extern "C" void sim_start(sim::Listener listener) {
  sim::listener = listener;
  c10::SetAllocator(sim::kType, &sim::device_memory);
  c10::impl::registerDeviceGuard(sim::kType, new sim::Runtime);
  at::RegisterPrivateUse1HooksInterface(new sim::Hooks);
  // A loader's worker must not inherit the lock from a thread that does not exist there.
  pthread_atfork([] { sim::timeline.mutex.lock(); }, [] { sim::timeline.mutex.unlock(); },
                 [] { new (&sim::timeline.mutex) std::recursive_mutex; });
}

extern "C" int64_t sim_pinned_bytes() {
  return sim::PinnedMemory::bytes;
}
