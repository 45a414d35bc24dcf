// What torch asks of an accelerator's runtime: devices, streams, events, pinning and generators.
#pragma once

#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "generator.h"
#include "memory.h"

namespace sim {

// An event is the clock that its stream had when it was recorded.
struct Runtime : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count(); }
  c10::Device getDevice() const override { return {kType, current_device}; }
  void setDevice(c10::Device device) const override { set_device(device.index()); }

  // A guard goes back with this, and torch then takes care not to open a context.
  void uncheckedSetDevice(c10::Device device) const noexcept override { current_device = or_current(device.index()); }

  c10::Device exchangeDevice(c10::Device device) const override {
    auto before = getDevice();
    setDevice(device);
    return before;
  }

  c10::Stream getStream(c10::Device device) const override { return current_stream(device.index()); }
  c10::Stream getDefaultStream(c10::Device device) const override { return stream_on(device.index(), 0); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override { return new_stream(device.index()); }

  c10::Stream getNewStream(c10::Device device, int) const override {
    open_context(or_current(device.index()), "new stream");
    report("stream", "stream");
    return new_stream(device.index());
  }

  c10::Stream exchangeStream(c10::Stream stream) const override {
    return stream_on(stream.device_index(), std::exchange(current_stream_ids[stream.device_index()], stream.id()));
  }

  bool queryStream(const c10::Stream& stream) const override { return timeline.poll(timeline.clock_of(stream)); }

  void synchronizeStream(const c10::Stream& stream) const override {
    open_context(stream.device_index(), "stream.synchronize");
    synchronize(timeline.clock_of(stream), "stream");
  }

  void synchronizeDevice(c10::DeviceIndex device) const override {
    visit_device(device, "synchronize");
    synchronize(timeline.clock_of_device(or_current(device)), "device");
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex device, c10::EventFlag) const override {
    TORCH_CHECK(device < 0 || device == stream.device_index(), "The event and the stream are on different devices");
    visit_device(stream.device_index(), "event.record");
    std::lock_guard lock(timeline.mutex);
    *event = *event ? *event : new Clock;
    *static_cast<Clock*>(*event) = timeline.clock_of(stream);
  }

  void block(void* event, const c10::Stream& stream) const override {
    visit_device(stream.device_index(), "stream.wait_event");
    timeline.stream_waits(stream, clock_of(event));
  }

  bool queryEvent(void* event) const override {
    open_context(current_device, "event.query");
    return timeline.poll(clock_of(event));
  }

  void synchronizeEvent(void* event) const override {
    open_context(current_device, "event.synchronize");
    synchronize(clock_of(event), "event");
  }

  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete static_cast<Clock*>(event); }

  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    timeline.record_stream(data.get(), stream);
  }

  static Clock clock_of(void* event) {
    std::lock_guard lock(timeline.mutex);
    return event ? *static_cast<Clock*>(event) : Clock();
  }
};

inline void resize_storage(const c10::Storage& storage, size_t size) {
  c10::DeviceGuard guard(storage.device());
  if (size > 0) {
    auto bytes = at::empty({0}, at::device(storage.device()).dtype(at::kByte)).set_(storage);
    timeline.launch(current_stream(current_device), "resize_", {{bytes, false}});
  }
  at::native::resize_bytes_cpu(storage.unsafeGetStorageImpl(), size);
}

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex device) const override { return has_context[device]; }
  bool isPinnedPtr(const void* address) const override { return is_pinned(address); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex device) const override { return default_generator(device); }
  at::Generator getNewGenerator(c10::DeviceIndex device) const override { return at::make_generator<Generator>(device); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override { resize_storage(storage, size); }
};

}  // namespace sim
