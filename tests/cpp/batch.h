#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <deque>
#include <random>
#include <vector>

#include "device/backends.h"
#include "engine/engine.h"
#include "fake_gpu.h"
#include "plan/limits.h"

namespace mtc::test {

inline Deadline shortly() {
  return Clock::now() + std::chrono::milliseconds(30);
}

// Byte arrays with known values.
class Batch {
 public:
  struct Array {
    std::vector<std::byte> memory;
    int64_t size;
    int64_t step;
    Origin origin;
  };

  Array& add(int64_t size, int64_t step = 1, Origin origin = Origin::kHost) {
    Array& array = arrays_.emplace_back(std::vector<std::byte>(size * step), size, step, origin);
    fill(array, arrays_.size());
    return array;
  }

  static void fill(Array& array, size_t seed) {
    // A prime period, so that no slice looks like another.
    std::array<std::byte, 4099> pattern{};
    std::minstd_rand random(seed);
    std::ranges::generate(pattern, [&] { return static_cast<std::byte>(random() >> 8U); });
    for (size_t at = 0; at < array.memory.size(); at += pattern.size()) {
      std::copy_n(pattern.begin(), std::min(pattern.size(), array.memory.size() - at),
                  &array.memory[at]);
    }
  }

  // Small and large, flat and strided.
  Batch& with_variety() {
    for (const int64_t size : {int64_t{0}, int64_t{1}, int64_t{333}, (2 * kMiB) + 7}) {
      add(size);
    }
    add(500, 3);
    add(300 * kKiB, 2);
    return *this;
  }

  Request request(Device& target, Device& gpu, const Options& options = {}) const {
    Request request{.options = options, .target = current_stream_of(target)};
    if (target.is_host()) {
      request.gpus = {current_stream_of(gpu)};
    }
    for (const Array& array : arrays_) {
      const bool on_gpu = array.origin == Origin::kDevice;
      const bool shares = !target.is_host() || options.pinned_staging;
      request.leaves.add({.data = array.memory.data(),
                          .sizes = {&array.size, 1},
                          .strides = {&array.step, 1},
                          .origin = array.origin,
                          .device = static_cast<c10::DeviceIndex>(on_gpu ? 0 : -1)},
                         options.pack && shares && array.size <= kMaxPackedLeafBytes, false);
    }
    return request;
  }

  void expect_in(Results results) const {
    for (size_t index = 0; index < arrays_.size(); ++index) {
      const Array& array = arrays_[index];
      const at::TensorBase tensor = results.take_tensor(index);
      ASSERT_EQ(tensor.numel(), array.size);
      const auto* got = static_cast<const std::byte*>(tensor.const_data_ptr());
      bool same = array.step > 1 || std::equal(got, got + array.size, array.memory.data());
      for (int64_t at = 0; array.step > 1 && at < array.size; ++at) {
        same &= got[at] == array.memory[at * array.step];
      }
      EXPECT_TRUE(same) << "leaf " << index;
    }
  }

 private:
  std::deque<Array> arrays_;
};

// An engine whose staging pool is too small for the batches, so that blocks are reused.
class EngineTest : public ::testing::Test {
 public:
  void expect_arrives(const Batch& batch, const std::shared_ptr<Transfer>& transfer) {
    engine.advance(transfer, Phase::kDone);
    ASSERT_FALSE(transfer->error());
    batch.expect_in(transfer->take_results());
  }

  FakeGpu gpu;
  Engine engine{{.threads = 3, .staging_cap_bytes = 2 * kMiB}};
};

}  // namespace mtc::test
