// Allocations, and the bytes of them that a tensor covers.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstring>
#include <memory>
#include <set>
#include <vector>

namespace sim {

using StreamKey = int64_t;
using Tick = int64_t;

struct Region {
  explicit Region(const at::Tensor& tensor)
      : begin(static_cast<const char*>(tensor.const_data_ptr())),
        end(begin + tensor.element_size()),
        run_bytes(tensor.element_size()) {
    for (int64_t dim = 0; dim < tensor.dim(); dim++) {
      if (tensor.size(dim) > 1 && tensor.stride(dim) > 0) {
        steps.emplace_back(tensor.stride(dim) * tensor.element_size(), tensor.size(dim));
        end += steps.back().first * (tensor.size(dim) - 1);
      }
    }
    std::sort(steps.begin(), steps.end());
    while (!steps.empty() && steps.front().first == run_bytes) {
      run_bytes *= steps.front().second;
      steps.erase(steps.begin());
    }
  }

  bool operator==(const Region&) const = default;

  bool covers(const Region& other) const {
    return *this == other || (steps.empty() && begin <= other.begin && other.end <= end);
  }

  // It is exact, because two streams may well write different columns of one matrix.
  bool overlaps(const Region& other) const {
    if (end <= other.begin || other.end <= begin) {
      return false;
    }
    auto theirs = other.run_starts();
    return std::ranges::any_of(run_starts(), [&](const char* start) {
      auto next = std::upper_bound(theirs.begin(), theirs.end(), start - other.run_bytes);
      return next != theirs.end() && *next < start + run_bytes;
    });
  }

  std::vector<const char*> run_starts() const {
    std::vector<const char*> starts{begin};
    for (auto [stride, count] : steps) {
      size_t inner = starts.size();
      for (size_t position = inner; position < inner * count; position++) {
        starts.push_back(starts[position - inner] + stride);
      }
    }
    std::sort(starts.begin(), starts.end());
    return starts;
  }

  const char* begin;
  const char* end;
  int64_t run_bytes;                               // The length of each contiguous run.
  std::vector<std::pair<int64_t, int64_t>> steps;  // The stride in bytes and the count of each dimension of runs.
};

struct Access {
  Region region;
  bool writes;
  StreamKey stream;
  Tick tick;
  const char* operation;
};

// Device memory or pinned memory. It starts as NaNs, so that reading it too early shows.
struct Block {
  explicit Block(size_t size) : size(size) {
    TORCH_CHECK(posix_memalign(reinterpret_cast<void**>(&data), size < 4096 ? 64 : 4096, size) == 0, "Out of memory");
    std::memset(data, 0xFF, size);
  }
  Block(const Block&) = delete;
  ~Block() { std::free(data); }

  char* data = nullptr;
  size_t size;
  bool pinned = false;
  c10::DeviceIndex device = 0;
  StreamKey home = 0;            // The stream that was current when it was allocated.
  std::set<StreamKey> recorded;  // The streams that `record_stream` has named.
  std::vector<Access> accesses;  // Those that may still be running.
};

}  // namespace sim
