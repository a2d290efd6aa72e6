#include "engine/placer.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>

#include "batch.h"

namespace mtc::test {
namespace {

using PlacerTest = EngineTest;

TEST_F(PlacerTest, PadsItemsOfManySlicesOverPoisonedMemory) {
  constexpr std::byte kFill{7};
  constexpr std::array<int64_t, 4> kLengths{(3 * kMiB) + 1, 0, 5, kMiB};
  const std::array<int64_t, 2> sizes{kLengths.size(), kLengths[0] + 2};
  const std::array<int64_t, 2> strides{sizes[1], 1};
  Batch batch;
  const auto& memory = batch.add(kLengths[0]).memory;
  for (const bool in_front : {false, true}) {
    Request request{.target = current_stream_of(gpu)};
    request.leaves.add({.sizes = sizes, .strides = strides, .origin = Origin::kMade}, false, true);
    std::vector expected(sizes[0] * sizes[1], kFill);
    for (int64_t row = 0; const int64_t length : kLengths) {
      request.leaves
          .add({.data = memory.data(), .sizes = length, .strides = strides[1]}, true, true)
          .carried = true;
      std::copy_n(memory.begin(), length,
                  expected.begin() + (row++ * sizes[1]) + (in_front ? sizes[1] - length : 0));
    }
    const Placer::Job job{
        .pads = true, .pads_in_front = in_front, .fill = static_cast<uint64_t>(kFill)};
    request.device_work = {std::make_shared<Placer>(std::vector{job}, 1)};
    const auto transfer = engine.start(std::move(request), true);
    ASSERT_TRUE(engine.advance(transfer, Phase::kDone, kNever));
    ASSERT_EQ(transfer->error(), nullptr);
    const at::TensorBase padded = transfer->take_results().take_tensor(0);
    EXPECT_TRUE(
        std::ranges::equal(std::span(bytes_of(padded.storage()), expected.size()), expected));
  }
}

}  // namespace
}  // namespace mtc::test
