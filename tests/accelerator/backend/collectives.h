// Collectives with NCCL's rules and its use of streams. gloo carries the data.
#pragma once

#include <c10/core/StreamGuard.h>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "kernels.h"

namespace sim {

// Waiting for it makes the current stream wait. The host does block until gloo is done, but that is not a
// synchronisation: it learns nothing about the streams.
class Collective : public c10d::Work {
 public:
  Collective(c10::intrusive_ptr<c10d::Work> on_host, c10::Stream stream, std::vector<Operand> operands, IValue results)
      : on_host_(std::move(on_host)),
        stream_(stream),
        end_(timeline.clock_of(stream)),
        operands_(std::move(operands)),
        results_(tensors_in(results)) {}

  bool isCompleted() override { return on_host_->isCompleted(); }
  std::vector<Tensor> result() override { return results_; }

  bool wait(std::chrono::milliseconds timeout) override {
    bool completed = on_host_->wait(timeout);
    timeline.stream_waits(current_stream(stream_.device_index()), end_);
    return completed;
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::vector{stream_.device()});
    on_host_->getFuture()->addCallback([future, stream = stream_, results = results_](c10::ivalue::Future& done) {
      c10::StreamGuard guard(stream);
      done.hasError() ? future->setError(done.exception_ptr()) : future->markCompleted(results);
    });
    return future;
  }

 private:
  c10::intrusive_ptr<c10d::Work> on_host_;
  c10::Stream stream_;
  Clock end_;
  std::vector<Operand> operands_;
  std::vector<Tensor> results_;
};

// An asynchronous collective runs on a stream of its group, after the work that is on the current stream.
inline c10::Stream stream_of_group(const c10d::ProcessGroup* group) {
  static std::map<const c10d::ProcessGroup*, c10::Stream> streams;
  std::lock_guard lock(timeline.mutex);
  auto stream = streams.try_emplace(group, new_stream(current_device)).first->second;
  timeline.stream_waits(stream, timeline.clock_of(current_stream(current_device)));
  return stream;
}

inline Tensor alias_for_gloo(const Tensor& tensor) {
  TORCH_CHECK(tensor.is_privateuseone() && !tensor.is_sparse(), "NCCL: tensors must be on the device and dense");
  TORCH_CHECK(tensor.is_non_overlapping_and_dense(), "NCCL: tensors must be contiguous");
  TORCH_CHECK(tensor.scalar_type() != at::kShort, "NCCL: the data type is not supported: Short");
  Tensor alias = host_alias(tensor);
  // gloo may outlive the tensor, so the alias keeps the memory alive.
  auto memory = new std::shared_ptr<Block>(timeline.block_at(tensor.storage().data()));
  auto release = [](void* held) { delete static_cast<std::shared_ptr<Block>*>(held); };
  alias.storage().set_data_ptr_noswap({alias.storage().mutable_data(), memory, release, c10::kCPU});
  return alias;
}

// A group that has only NCCL refuses host tensors, so the aliases go through a stand-in that has its backend for them.
inline c10::intrusive_ptr<c10d::ProcessGroup> group_for_aliases(c10d::ProcessGroup& group) {
  auto stand_in = c10::make_intrusive<c10d::ProcessGroup>(group.getRank(), group.getSize());
  stand_in->setBackend(c10::kCPU, c10d::ProcessGroup::BackendType::GLOO, group.getBackend(kType));
  return stand_in;
}

// In each of c10d's operators, the first argument receives the result, unless this rank only sends it.
inline void run_collective(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  size_t first = stack->size() - schema.arguments().size();
  auto argument = [&](const char* name) {
    auto position = schema.argumentIndexWithName(name);
    return position ? (*stack)[first + *position] : IValue();
  };
  auto group = argument("process_group").toCustomClass<c10d::ProcessGroup>();
  bool is_source = schema.name() == "c10d::broadcast_" && argument("root_rank").toInt() == group->getRank();
  bool only_sends = is_source || schema.name() == "c10d::send";
  bool is_async = argument("async_op").isNone() || argument("async_op").toBool();
  bool ignores_shapes = schema.name() == "c10d::_allgather_base_" || schema.name() == "c10d::_reduce_scatter_base_";

  IValue results = (*stack)[first];
  std::vector<Operand> operands;
  for (size_t position = first; position < stack->size(); position++) {
    (*stack)[position] = map_tensors((*stack)[position], [&](const Tensor& tensor) {
      operands.push_back({tensor, position == first && !only_sends});
      Tensor alias = alias_for_gloo(tensor);
      return ignores_shapes ? alias.view(-1) : alias;
    });
  }
  c10::DeviceGuard guard(operands.front().tensor.device());
  auto stream = is_async ? stream_of_group(group.get()) : current_stream(current_device);
  report("collective", schema.name().c_str(), operands.front().tensor.nbytes());
  timeline.launch(stream, schema.name().c_str(), operands);
  for (size_t position = 0; is_async && position < operands.size(); position++) {
    timeline.record_stream(operands[position].tensor.storage().data(), stream);
  }

  (*stack)[first + *schema.argumentIndexWithName("process_group")] = group_for_aliases(*group);
  op.callBoxed(stack);
  auto on_host = stack->back().toCustomClass<c10d::Work>();
  stack->back() = c10::intrusive_ptr<c10d::Work>(c10::make_intrusive<Collective>(on_host, stream, operands, results));
  if (schema.returns().size() == 2) {
    (*stack)[first] = results;
  }
}

}  // namespace sim
