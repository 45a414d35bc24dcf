// Each thread's current device, the contexts that the process has opened, and the reports that go to Python.
#pragma once

#include <c10/core/Device.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <string_view>

namespace sim {

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr int kMaxDevices = 16;

// The listener takes Python's lock, so nothing may report while it holds a lock of the backend.
using Listener = void (*)(const char* category, const char* kind, int64_t amount);
inline Listener listener = nullptr;

inline void report(const char* category, const char* kind, int64_t amount = 0) {
  listener(category, kind, amount);
}

// SIMULATED_DEVICES lists the visible devices, as CUDA_VISIBLE_DEVICES does.
inline c10::DeviceIndex device_count() {
  std::string_view visible = std::getenv("SIMULATED_DEVICES");
  return 1 + std::count(visible.begin(), visible.end(), ',');
}

// As under CUDA, a new thread starts on device 0, whichever device the thread that started it has.
inline thread_local c10::DeviceIndex current_device = 0;
inline std::array<std::atomic<bool>, kMaxDevices> has_context;

inline c10::DeviceIndex or_current(c10::DeviceIndex index) {
  return index < 0 ? current_device : index;
}

inline void open_context(c10::DeviceIndex index, const char* cause) {
  if (!has_context[index].exchange(true)) {
    report("context", cause, index);
  }
}

// Since CUDA 12, choosing a device opens a context on it. torch leaves the call out if that device is current.
inline void set_device(c10::DeviceIndex index) {
  if (index >= 0 && index != current_device) {
    TORCH_CHECK(index < device_count(), "Invalid device ordinal ", int(index));
    open_context(index, "set_device");
    current_device = index;
  }
}

// For events and for device-wide waits, torch chooses the device and then chooses the thread's own again. That opens a
// context on both.
inline void visit_device(c10::DeviceIndex index, const char* cause) {
  open_context(or_current(index), cause);
  open_context(current_device, cause);
}

}  // namespace sim
