// The allocators of device memory and of pinned memory, which count their bytes.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>

#include "timeline.h"

namespace sim {

class DeviceMemory : public c10::DeviceAllocator {
 public:
  static constexpr size_t kCapacity = size_t{80} << 30;

  c10::DataPtr allocate(size_t size) override {
    c10::Device device(kType, current_device);
    if (size == 0) {
      return {nullptr, device};
    }
    open_context(current_device, "allocation");
    auto block = std::make_shared<Block>(size);
    block->device = current_device;
    block->home = key_of(current_stream(current_device));
    if (const char* operation = timeline.endangered_by_allocation(block->home)) {
      report("freed in use", operation);
    }
    std::lock_guard lock(timeline.mutex);
    timeline.add(block);
    bytes_[current_device].increase(size);
    return {block->data, block->data, &release, device};
  }

  void copy_data(void* target, const void* source, size_t size) const override { std::memcpy(target, source, size); }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr& data, c10::Stream stream) override { timeline.record_stream(data.get(), stream); }
  void resetAccumulatedStats(c10::DeviceIndex device) override { bytes_[device].reset_accumulated(); }
  void resetPeakStats(c10::DeviceIndex device) override { bytes_[device].reset_peak(); }

  // Nothing is cached, so as much is reserved as is allocated.
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    std::lock_guard lock(timeline.mutex);
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0] = stats.reserved_bytes[0] = bytes_[device];
    return stats;
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
    open_context(device, "get_memory_info");
    return {kCapacity - bytes_[device].current, kCapacity};
  }

 private:
  static void release(void* data) {
    std::lock_guard lock(timeline.mutex);
    auto block = timeline.remove(data);
    bytes_[block->device].decrease(block->size);
  }

  static inline std::array<c10::CachingAllocator::Stat, kMaxDevices> bytes_;
};

class PinnedMemory : public c10::Allocator {
 public:
  static inline std::atomic<int64_t> bytes{0};

  c10::DataPtr allocate(size_t size) override {
    if (size == 0) {
      return {nullptr, c10::kCPU};
    }
    open_context(current_device, "pinning");
    report("pin", "pin", size);
    auto block = std::make_shared<Block>(size);
    block->pinned = true;
    timeline.add(block);
    bytes += size;
    return {block->data, block->data, &release, c10::kCPU};
  }

  void copy_data(void* target, const void* source, size_t size) const override { std::memcpy(target, source, size); }

 private:
  static void release(void* data) { bytes -= timeline.remove(data)->size; }
};

inline DeviceMemory& device_memory = *new DeviceMemory;
inline PinnedMemory& pinned_memory = *new PinnedMemory;

inline bool is_pinned(const void* address) {
  auto block = timeline.block_at(address);
  return block && block->pinned;
}

}  // namespace sim
