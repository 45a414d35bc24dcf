// Autocast by CUDA's lists of operators, which differ from the CPU's.
#pragma once

#include <ATen/autocast_mode.h>

#include "kernels.h"

namespace sim {

enum class Cast { kLowerPrecision, kFloat, kFloatResult, kWidest };

template <Cast cast>
void run_autocast(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard only_once(c10::DispatchKey::AutocastPrivateUse1);
  auto arguments = std::span(*stack).last(op.schema().arguments().size());
  if (cast == Cast::kFloatResult) {
    IValue& dtype = arguments[*op.schema().argumentIndexWithName("dtype")];
    if (dtype.isNone() && at::autocast::is_eligible(arguments[0].toTensor(), kType)) {
      dtype = at::kFloat;
    }
    return op.callBoxed(stack);
  }
  auto dtype = cast == Cast::kFloat ? at::kFloat : at::autocast::get_autocast_dtype(kType);
  for (const IValue& argument : arguments) {
    for (const Tensor& tensor : tensors_in(argument)) {
      dtype = cast == Cast::kWidest ? at::autocast::prioritize(dtype, tensor, kType) : dtype;
    }
  }
  for (IValue& argument : arguments) {
    argument = map_tensors(argument, [&](const Tensor& tensor) { return at::autocast::cached_cast(dtype, tensor, kType); });
  }
  op.callBoxed(stack);
}

template <Cast cast>
void autocast(torch::Library& library, std::initializer_list<const char*> names) {
  for (const char* name : names) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_autocast<cast>>());
  }
}

#define SIM_NAME(op, ...) #op __VA_OPT__("." #__VA_ARGS__),

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, library) {
  autocast<Cast::kLowerPrecision>(library, {AT_FORALL_LOWER_PRECISION_FP(SIM_NAME)});
  autocast<Cast::kFloat>(library, {AT_FORALL_FP32(SIM_NAME)});
  autocast<Cast::kFloatResult>(library, {AT_FORALL_FP32_SET_OPT_DTYPE(SIM_NAME)});
  autocast<Cast::kWidest>(library, {AT_FORALL_PROMOTE(SIM_NAME)});
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

}  // namespace sim
