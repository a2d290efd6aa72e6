#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <thread>

#include "plan/gather.h"
#include "plan/route.h"
#include "plan/stream_copy.h"

namespace mtc::test {
namespace {

std::vector<std::byte> noise(size_t bytes) {
  std::vector<std::byte> data(bytes);
  std::minstd_rand random(bytes);
  std::ranges::generate(data, [&] { return static_cast<std::byte>(random() >> 8U); });
  return data;
}

TEST(Route, FollowsSizeDeviceAndKind) {
  const Destination gpu{.device = {c10::kCUDA, 0}};
  EXPECT_EQ(choose_route({.bytes = kMaxPackedLeafBytes}, gpu, {}), Route::kPacked);
  EXPECT_EQ(choose_route({.bytes = kMaxPackedLeafBytes + 1}, gpu, {}), Route::kLarge);
  EXPECT_EQ(choose_route({.bytes = 9}, gpu, {.chunk_bytes = 8}), Route::kLarge);
  EXPECT_EQ(choose_route({.plain = false}, gpu, {}), Route::kOwnTo);
  EXPECT_EQ(choose_route({.device = {c10::kCUDA, 1}}, gpu, {}), Route::kOwnTo);
  EXPECT_EQ(choose_route({.device = gpu.device}, gpu, {}), Route::kUntouched);
  EXPECT_EQ(choose_route({}, {.always_copy = true}, {}), Route::kPacked);
}

TEST(StreamCopy, CopiesExactlyItsRangeAtAnyAlignment) {
  const std::vector<std::byte> source = noise(70'000);
  for (const ptrdiff_t bytes : {0, 1, 63, 32'768, 32'831, 65'536}) {
    for (const ptrdiff_t shift : {0, 1, 17, 48}) {
      std::vector<std::byte> got(source.size());
      std::vector<std::byte> expected(source.size());
      stream_copy(got.data() + shift, source.data() + 3, bytes);
      std::copy_n(source.begin() + 3, bytes, expected.begin() + shift);
      EXPECT_EQ(got, expected);
      std::ranges::fill(got, std::byte{0});
      demoting_copy(got.data() + shift, source.data() + 3, bytes);
      EXPECT_EQ(got, expected);
    }
  }
}

// The output of a three-dimensional leaf of 16-bit elements, one element at a time.
std::vector<std::byte> slowly_gathered(const LeafList& leaves, const ArrayView& view) {
  const c10::IntArrayRef output = leaves.output_strides(leaves[0]);
  std::vector<std::byte> result(leaves[0].bytes);
  for (int64_t element = 0; element < leaves[0].bytes / 2; ++element) {
    int64_t from = 0;
    int64_t into = 0;
    for (int64_t dim = 0, rest = element; dim < 3; rest /= view.sizes[dim++]) {
      from += rest % view.sizes[dim] * view.strides[dim];
      into += rest % view.sizes[dim] * output[dim] * 2;
    }
    result[into] = view.data[from + (view.byte_swapped ? 1 : 0)];
    result[into + 1] = view.data[from + (view.byte_swapped ? 0 : 1)];
  }
  return result;
}

TEST(Gather, AnyRangeOfAnyStridesMatchesAnElementwiseCopy) {
  const std::vector<std::byte> memory = noise(4000);
  std::minstd_rand random(memory.size());
  const auto between = [&](int64_t low, int64_t high) {
    return std::uniform_int_distribution(low, high)(random);
  };
  for (int round = 0; round < 3000; ++round) {
    const std::array sizes{between(1, 6), between(1, 6), between(1, 6)};
    std::array strides{2 * sizes[1] * sizes[2], 2 * sizes[2], int64_t{2}};
    for (int64_t& stride : strides) {
      stride = between(0, 1) == 0 ? stride : between(-40, 40);
    }
    const ArrayView view{.data = &memory[2000],
                         .dtype = c10::ScalarType::Short,
                         .sizes = sizes,
                         .strides = strides,
                         .element_size = 2,
                         .strides_in_bytes = true,
                         .byte_swapped = between(0, 3) == 0};
    LeafList leaves;
    leaves.add(view, true, between(0, 1) == 0);
    std::vector<std::byte> got(leaves[0].bytes);
    for (int64_t begin = 0; begin < leaves[0].bytes;) {
      const int64_t end = std::min(leaves[0].bytes, begin + (2 * between(1, 60)));
      gather(leaves, leaves[0], begin, end, &got[begin], Stores::kCached);
      begin = end;
    }
    ASSERT_EQ(got, slowly_gathered(leaves, view)) << "round " << round;
  }
}

TEST(Slices, CoverEveryBufferWithItsLeavesAndZerosBetween) {
  const std::vector<std::byte> memory = noise(3600);
  LeafList leaves;
  for (const int64_t size : {0, 5, 2800, 0, 256, 1, 3600, 520}) {
    const int64_t step = 1;
    leaves.add({.data = memory.data(), .sizes = {&size, 1}, .strides = {&step, 1}}, size < 3600,
               false);
  }
  const Layout layout(leaves, {.alignment = 800, .chunk_bytes = 4400});
  Slices slices({.first_slice = 512, .slice = 1024, .part = 512});
  std::vector<std::vector<std::byte>> got;
  std::vector<std::vector<std::byte>> expected;
  for (uint32_t buffer = 0; buffer < layout.buffers().size(); ++buffer) {
    slices.add(leaves, layout, buffer);
    got.emplace_back(layout.buffers()[buffer].bytes, std::byte{1});
    expected.emplace_back(got.back().size());
  }
  for (size_t slice = 0; slice < slices.size(); ++slice) {
    for (const Span& span : slices[slice]) {
      EXPECT_LE(span.staged_at + span.bytes, slice == 0 ? 512 : 1024);
      fill_span(leaves, layout, span, &got[span.buffer][span.offset], Stores::kCached);
    }
  }
  for (size_t leaf = 0; leaf < leaves.size(); ++leaf) {
    const Place& place = layout.place(leaf);
    EXPECT_EQ(place.offset % 800, 0);
    std::copy_n(memory.begin(), leaves[leaf].bytes, expected[place.buffer].begin() + place.offset);
  }
  EXPECT_EQ(got.size(), 3);
  EXPECT_EQ(got, expected);
}

TEST(Slices, SmallBuffersShareAPartAndThePartsCoverTheirSlice) {
  const std::vector<std::byte> memory = noise(8);
  const int64_t size = 8;
  const int64_t step = 1;
  LeafList leaves;
  for (int leaf = 0; leaf < 23; ++leaf) {
    leaves.add({.data = memory.data(), .sizes = {&size, 1}, .strides = {&step, 1}}, false, false);
  }
  const Layout layout(leaves, {});
  Slices slices({.first_slice = 10 * kGranuleBytes, .slice = kMiB, .part = 4 * kGranuleBytes});
  for (uint32_t buffer = 0; buffer < leaves.size(); ++buffer) {
    slices.add(leaves, layout, buffer);
  }
  std::vector<std::vector<size_t>> sizes(slices.size());
  uint32_t next = 0;
  for (size_t slice = 0; slice < slices.size(); ++slice) {
    for (size_t part = 0; part < slices.parts(slice); ++part) {
      EXPECT_EQ(slices.part(slice, part).front().buffer, next);
      next += sizes[slice].emplace_back(slices.part(slice, part).size());
    }
  }
  EXPECT_EQ(sizes, (std::vector<std::vector<size_t>>{{4, 4, 2}, {4, 4, 4, 1}}));
}

TEST(Slices, ABufferThatCouldFillOneBeginsANewOne) {
  const int64_t size = 3 * kMiB;
  const std::vector<std::byte> memory = noise(size);
  const int64_t step = 1;
  LeafList leaves;
  for (int leaf = 0; leaf < 5; ++leaf) {
    leaves.add({.data = memory.data(), .sizes = {&size, 1}, .strides = {&step, 1}}, false, false);
  }
  const Layout layout(leaves, {});
  Slices slices({.first_slice = kMiB, .slice = 4 * kMiB, .part = kMiB});
  for (uint32_t buffer = 0; buffer < leaves.size(); ++buffer) {
    slices.add(leaves, layout, buffer);
  }
  std::vector<size_t> mebibytes(slices.size());
  for (size_t slice = 0; slice < slices.size(); ++slice) {
    EXPECT_EQ(slices[slice].front().buffer, slices[slice].back().buffer);
    mebibytes[slice] = slices.parts(slice);
  }
  EXPECT_EQ(mebibytes, (std::vector<size_t>{1, 2, 3, 3, 3, 3}));
}

}  // namespace
}  // namespace mtc::test
