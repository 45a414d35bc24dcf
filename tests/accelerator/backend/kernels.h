// Every operator runs the CPU's kernel on the device's memory, after CUDA's checks of where its tensors are.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "tensors.h"

namespace sim {

using c10::IValue;

// Applies a function to the tensors in an argument, which may be a list, or a list of lists.
inline IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& function) {
  if (value.isTensor() && value.toTensor().defined()) {
    return function(value.toTensor());
  }
  if (!value.isList()) {
    return value;
  }
  c10::impl::GenericList mapped(value.toList().elementType());
  for (const IValue& element : value.toListRef()) {
    mapped.push_back(map_tensors(element, function));
  }
  return mapped;
}

inline std::vector<Tensor> tensors_in(const IValue& value) {
  std::vector<Tensor> tensors;
  map_tensors(value, [&](const Tensor& tensor) { return tensors.emplace_back(tensor); });
  return tensors;
}

class KernelCall {
 public:
  KernelCall(const c10::OperatorHandle& op, torch::jit::Stack& stack)
      : op_(op), schema_(op.schema()), name_(schema_.name().c_str()), stack_(stack) {}

  void run() {
    size_t first = stack_.size() - schema_.arguments().size();
    c10::DeviceGuard guard(find_device(first));
    for (size_t position = first; position < stack_.size(); position++) {
      stack_[position] = to_host(schema_.arguments()[position - first], stack_[position]);
    }
    auto stream = current_stream(current_device);
    timeline.launch(stream, name_, operands_);
    if (host_waits_ || result_is_needed_on_host()) {
      synchronize(timeline.clock_of(stream), name_);
    }
    op_.callBoxed(stack_);
    for (const auto& [original, alias] : outputs_) {
      take_over(original, alias);
    }
    for (size_t position = first; position < stack_.size(); position++) {
      stack_[position] = map_tensors(stack_[position], [&](const Tensor& result) { return to_device(result); });
    }
  }

 private:
  c10::Device find_device(size_t first) const {
    for (size_t position = first; position < stack_.size(); position++) {
      if (stack_[position].isDevice()) {
        return stack_[position].toDevice();
      }
      for (const Tensor& tensor : tensors_in(stack_[position])) {
        if (tensor.is_privateuseone()) {
          return tensor.device();
        }
      }
    }
    return {kType, current_device};
  }

  IValue to_host(const c10::Argument& argument, const IValue& value) {
    if (value.isDevice()) {
      return c10::Device(c10::kCPU);
    }
    if (argument.name() == "generator") {
      auto generator = value.isNone() ? default_generator(current_device) : value.toGenerator();
      return at::check_generator<Generator>(generator)->next_on_host();
    }
    bool written = argument.alias_info() && argument.alias_info()->isWrite();
    bool indexes = *argument.type() == *c10::ListType::ofOptionalTensors();
    shape_is_known_ |= indexes || (argument.name() == "output_size" && !value.isNone());
    return map_tensors(value, [&](const Tensor& tensor) {
      // A mask is first turned into indices, whose number the host must learn. Indices on the host are copied over.
      host_waits_ |= indexes && (tensor.is_cpu() || tensor.scalar_type() == at::kBool);
      bool is_scalar = tensor.dim() == 0 && !written && !value.isList();
      return tensor.is_cpu() && (is_scalar || indexes) ? tensor : operand(tensor, written);
    });
  }

  Tensor operand(const Tensor& tensor, bool written) {
    c10::Device device(kType, current_device);
    TORCH_CHECK(tensor.device() == device, "Expected all tensors to be on the same device, but found ", device, " and ",
                tensor.device(), " in ", name_);
    operands_.push_back({tensor.is_sparse() ? tensor._values() : tensor, written});
    if (tensor.is_sparse()) {
      operands_.push_back({tensor._indices(), written});
    }
    Tensor alias = host_alias(tensor);
    if (written) {
      outputs_.emplace_back(tensor, alias);
    }
    return alias;
  }

  bool result_is_needed_on_host() const {
    return op_.hasTag(at::Tag::data_dependent_output) || (op_.hasTag(at::Tag::dynamic_output_shape) && !shape_is_known_);
  }

  // The kernel may have given an output another shape, or other memory.
  void take_over(const Tensor& original, const Tensor& alias) const {
    if (original.is_sparse()) {
      auto result = device_result(alias, name_);
      original.unsafeGetTensorImpl()->shallow_copy_from(result.getIntrusivePtr());
      return;
    }
    bool moved = alias.storage().data() != original.storage().data();
    if (moved) {
      resize_storage(original.storage(), alias.storage().nbytes());
      std::memcpy(original.storage().mutable_data(), alias.storage().data(), alias.storage().nbytes());
    }
    if (moved || alias.sizes() != original.sizes() || alias.strides() != original.strides()) {
      original.unsafeGetTensorImpl()->set_sizes_and_strides(alias.sizes(), alias.strides(), alias.storage_offset());
      timeline.launch(current_stream(current_device), name_, {{original, true}});
    }
  }

  Tensor to_device(const Tensor& result) const {
    auto found = std::ranges::find_if(outputs_, [&](const auto& pair) { return pair.second.is_same(result); });
    return found == outputs_.end() ? device_result(result, name_) : found->first;
  }

  const c10::OperatorHandle& op_;
  const c10::FunctionSchema& schema_;
  const char* name_;
  torch::jit::Stack& stack_;
  std::vector<Operand> operands_;
  std::vector<std::pair<Tensor, Tensor>> outputs_;
  bool host_waits_ = false, shape_is_known_ = false;
};

inline void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  KernelCall(op, *stack).run();
}

}  // namespace sim
