// Random numbers. As under CUDA, a generator's whole state is a seed and an offset.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <c10/util/hash.h>

#include "devices.h"

namespace sim {

class Generator : public c10::GeneratorImpl {
 public:
  explicit Generator(c10::DeviceIndex device)
      : GeneratorImpl(c10::Device(kType, or_current(device)), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}

  static c10::DeviceType device_type() { return kType; }
  void set_current_seed(uint64_t seed) override { state_ = {seed, 0}; }
  uint64_t current_seed() const override { return state_.seed; }
  void set_offset(uint64_t offset) override { state_.offset = offset; }
  uint64_t get_offset() const override { return state_.offset; }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return state_.seed;
  }

  void set_state(const c10::TensorImpl& state) override {
    at::detail::check_rng_state(state);
    TORCH_CHECK(state.numel() == sizeof state_, "RNG state is wrong size");
    std::memcpy(&state_, state.data(), sizeof state_);
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto state = at::detail::empty_cpu({sizeof state_}, c10::kByte);
    std::memcpy(state.mutable_data_ptr(), &state_, sizeof state_);
    return state.getIntrusivePtr();
  }

  // The generator from which the CPU's kernel draws the numbers of one operation.
  at::Generator next_on_host() {
    std::lock_guard lock(mutex_);
    state_.offset += 4;
    return at::detail::createCPUGenerator(c10::twang_mix64(c10::twang_mix64(state_.seed) + state_.offset));
  }

 private:
  Generator* clone_impl() const override {
    auto clone = new Generator(device().index());
    clone->state_ = state_;
    return clone;
  }

  struct {
    uint64_t seed = c10::default_rng_seed_val, offset = 0;
  } state_;
};

inline const at::Generator& default_generator(c10::DeviceIndex device) {
  static const auto& generators = *[] {
    auto all = new std::vector<at::Generator>;
    for (c10::DeviceIndex index = 0; index < kMaxDevices; index++) {
      all->push_back(at::make_generator<Generator>(index));
    }
    return all;
  }();
  return generators[or_current(device)];
}

}  // namespace sim
