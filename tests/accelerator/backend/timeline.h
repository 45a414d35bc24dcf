// The order of work on the streams.
//
// Kernels compute at once, but count as running until the host has waited for them. Each stream has a vector clock
// that says which work of other streams it has waited for, and two accesses to the same bytes that no clock orders
// are an error. Copies from and to pinned memory really are late: they land only when something depends on them.
#pragma once

#include <c10/core/InferenceMode.h>
#include <c10/core/Stream.h>

#include <list>
#include <map>
#include <mutex>

#include "devices.h"
#include "regions.h"

namespace sim {

inline thread_local std::array<c10::StreamId, kMaxDevices> current_stream_ids{};

inline c10::Stream stream_on(c10::DeviceIndex device, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, c10::Device(kType, or_current(device)), id);
}

inline c10::Stream current_stream(c10::DeviceIndex device) {
  return stream_on(device, current_stream_ids[or_current(device)]);
}

inline c10::Stream new_stream(c10::DeviceIndex device) {
  static std::atomic<c10::StreamId> last{0};
  return stream_on(device, ++last);
}

inline StreamKey key_of(c10::Stream stream) {
  return stream.id() * kMaxDevices + stream.device_index();
}

// For each stream, the last of its work that is known to come first.
struct Clock : std::map<StreamKey, Tick> {
  bool includes(StreamKey stream, Tick tick) const {
    auto found = find(stream);
    return found != end() && tick <= found->second;
  }

  void join(const Clock& other) {
    for (auto [stream, tick] : other) {
      (*this)[stream] = std::max((*this)[stream], tick);
    }
  }
};

struct Operand {
  at::Tensor tensor;
  bool written;
};

class Timeline {
 public:
  // Taken by every method. Nothing that needs Python's lock may happen under it.
  std::recursive_mutex mutex;

  void add(std::shared_ptr<Block> block) {
    std::lock_guard lock(mutex);
    blocks_[block->data] = std::move(block);
  }

  std::shared_ptr<Block> remove(void* data) {
    std::lock_guard lock(mutex);
    auto block = blocks_.extract(static_cast<char*>(data)).mapped();
    for (const auto& access : block->accesses) {
      if (!block->pinned && !precedes(access, block->home) && !block->recorded.contains(access.stream)) {
        freed_in_use_.emplace(block->home, access);
      }
    }
    return block;
  }

  std::shared_ptr<Block> block_at(const void* address) {
    std::lock_guard lock(mutex);
    auto after = blocks_.upper_bound(static_cast<const char*>(address));
    auto block = after == blocks_.begin() ? nullptr : std::prev(after)->second;
    return block && address < block->data + block->size ? block : nullptr;
  }

  void record_stream(const void* address, c10::Stream stream) {
    std::lock_guard lock(mutex);
    if (auto block = block_at(address)) {
      block->recorded.insert(key_of(stream));
    }
  }

  // CUDA's allocator gives freed memory to the next tensor of the stream that allocated it. This returns the operation
  // of another stream that could then still be using it, if there is one.
  const char* endangered_by_allocation(StreamKey stream) {
    std::lock_guard lock(mutex);
    auto [first, last] = freed_in_use_.equal_range(stream);
    auto found = std::find_if(first, last, [&](const auto& entry) { return !precedes(entry.second, stream); });
    const char* operation = found == last ? nullptr : found->second.operation;
    freed_in_use_.erase(first, last);
    return operation;
  }

  // Puts an operation on a stream. The late copies that it depends on land, so that the caller can carry it out.
  void launch(c10::Stream stream, const char* operation, const std::vector<Operand>& operands) {
    std::lock_guard lock(mutex);
    StreamKey key = key_of(stream);
    Tick tick = clocks_[key][key] = ++last_tick_;
    for (const auto& [tensor, written] : operands) {
      if (auto block = tensor.numel() ? block_at(tensor.const_data_ptr()) : nullptr) {
        note_access(*block, {Region(tensor), written, key, tick, operation});
      }
    }
  }

  // Leaves the copy that was just launched undone. The tensors are host aliases, which own nothing.
  void postpone(c10::Stream stream, at::Tensor target, at::Tensor source) {
    std::lock_guard lock(mutex);
    StreamKey key = key_of(stream);
    std::array memory{block_at(target.const_data_ptr()), block_at(source.const_data_ptr())};
    late_.push_back({key, clocks_[key][key], target, source, Region(target), Region(source), memory});
  }

  Clock clock_of(c10::Stream stream) {
    std::lock_guard lock(mutex);
    return clocks_[key_of(stream)];
  }

  Clock clock_of_device(c10::DeviceIndex device) {
    std::lock_guard lock(mutex);
    Clock all;
    for (const auto& [key, clock] : clocks_) {
      if (key % kMaxDevices == device) {
        all.join(clock);
      }
    }
    return all;
  }

  void stream_waits(c10::Stream stream, const Clock& clock) {
    std::lock_guard lock(mutex);
    clocks_[key_of(stream)].join(clock);
  }

  void host_waits(const Clock& clock) {
    std::lock_guard lock(mutex);
    finished_.join(clock);
    land([&](const LateCopy& copy) { return finished_.includes(copy.stream, copy.tick); });
  }

  // Unfinished work is reported as such once, and finishes when it is polled again, so that polling loops end.
  bool poll(const Clock& clock) {
    std::lock_guard lock(mutex);
    auto within = [&](const Clock& known) {
      return std::ranges::all_of(clock, [&](auto entry) { return known.includes(entry.first, entry.second); });
    };
    if (within(polled_)) {
      host_waits(clock);
    }
    polled_.join(clock);
    return within(finished_);
  }

 private:
  struct LateCopy {
    StreamKey stream;
    Tick tick;
    at::Tensor target, source;
    Region written, read;
    std::array<std::shared_ptr<Block>, 2> memory;
  };

  bool precedes(const Access& access, StreamKey stream) {
    return finished_.includes(access.stream, access.tick) || clocks_[stream].includes(access.stream, access.tick);
  }

  void note_access(Block& block, const Access& access) {
    for (const auto& earlier : block.accesses) {
      bool unordered = (earlier.writes || access.writes) && !precedes(earlier, access.stream);
      TORCH_CHECK(
          !unordered || !earlier.region.overlaps(access.region), "Race between streams: ", access.operation,
          " on stream ", access.stream / kMaxDevices, access.writes ? " writes" : " reads", " memory that ",
          earlier.operation, " on stream ", earlier.stream / kMaxDevices, " may still be ",
          earlier.writes ? "writing" : "reading", ". Make the one stream wait for the other, or for an event on it.");
    }
    std::erase_if(block.accesses, [&](const Access& earlier) {
      bool superseded = access.writes || (!earlier.writes && earlier.stream == access.stream);
      return finished_.includes(earlier.stream, earlier.tick) || (superseded && access.region.covers(earlier.region));
    });
    block.accesses.push_back(access);
    land([&](const LateCopy& copy) {
      return copy.written.overlaps(access.region) || (access.writes && copy.read.overlaps(access.region));
    });
  }

  // Late copies never conflict with each other, as the launch of the second makes the first land.
  void land(const std::function<bool(const LateCopy&)>& is_due) {
    late_.remove_if([&](const LateCopy& copy) {
      if (!is_due(copy)) {
        return false;
      }
      c10::InferenceMode whatever_mode_the_tensors_have;
      copy.target.copy_(copy.source);
      return true;
    });
  }

  std::map<const char*, std::shared_ptr<Block>> blocks_;
  std::map<StreamKey, Clock> clocks_;
  Clock finished_, polled_;
  Tick last_tick_ = 0;
  std::list<LateCopy> late_;
  std::multimap<StreamKey, Access> freed_in_use_;
};

// It is never destroyed, because tensors are still being freed while the process exits.
inline Timeline& timeline = *new Timeline;

inline void synchronize(const Clock& clock, const char* kind) {
  report("sync", kind);
  timeline.host_waits(clock);
}

}  // namespace sim
