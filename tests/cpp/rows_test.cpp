#include <latch>
#include <set>

#include "batch.h"

namespace mtc::test {
namespace {

// Columns of bytes, and random rows to gather from all of them.
class Table {
 public:
  Table(const std::vector<int64_t>& widths, int64_t rows) : widths_(widths), rows_(rows) {
    std::minstd_rand random(rows);
    std::ranges::generate(rows_, [&] { return random() % kLength; });
    for (const int64_t width : widths) {
      columns_.emplace_back(std::vector<std::byte>(kLength * width));
      Batch::fill(columns_.back(), columns_.size());
    }
  }

  Request request(Device& target) const {
    Request request{.target = current_stream_of(target)};
    for (size_t index = 0; index < columns_.size(); ++index) {
      const std::array<int64_t, 2> sizes{std::ssize(rows_), widths_[index]};
      const std::array<int64_t, 2> strides{widths_[index], 1};
      request.leaves.add({.data = columns_[index].memory.data(),
                          .sizes = sizes,
                          .strides = strides,
                          .rows = rows_.data()},
                         sizes[0] * sizes[1] <= kMaxPackedLeafBytes, true);
    }
    return request;
  }

  Transfer transfer_to(Device& target) { return {request(target), unused_pool_, 0}; }

  // Its source is overwritten as soon as the engine has let go of it, as a step might do.
  void expect_gathered(Engine& engine, Device& target, bool in_callers_stream = false) {
    Request asked = request(target);
    asked.in_callers_stream = in_callers_stream;
    const auto transfer = engine.start(std::move(asked), true);
    engine.advance(transfer, Phase::kSent);
    const std::vector<Batch::Array> before = columns_;
    for (Batch::Array& column : columns_) {
      std::ranges::reverse(column.memory);
    }
    engine.advance(transfer, Phase::kDone);
    ASSERT_FALSE(transfer->error());
    Results results = transfer->take_results();
    for (size_t index = 0; index < before.size(); ++index) {
      std::vector<std::byte> expected;
      for (const int64_t row : rows_) {
        const auto first = before[index].memory.begin() + (row * widths_[index]);
        expected.insert(expected.end(), first, first + widths_[index]);
      }
      const at::TensorBase tensor = results.take_tensor(index);
      const auto* got = static_cast<const std::byte*>(tensor.const_data_ptr());
      EXPECT_TRUE(std::ranges::equal(std::span(got, tensor.numel()), expected)) << index;
    }
  }

 private:
  static constexpr int64_t kLength = 37;

  StagingPool unused_pool_{kMiB};
  std::vector<int64_t> widths_;
  std::vector<int64_t> rows_;
  std::vector<Batch::Array> columns_;
};

using RowsTest = EngineTest;

TEST_F(RowsTest, AFewMiBAreGatheredWhole) {
  for (const int threads : {1, 5}) {
    for (const int64_t staging : {kMiB, 16 * kMiB}) {
      Engine ours({.threads = threads, .staging_cap_bytes = staging});
      for (const bool in_callers_stream : {false, true}) {
        Table({256, 8}, 512).expect_gathered(ours, gpu, in_callers_stream);
        Table({256, 8}, 4096).expect_gathered(ours, gpu, in_callers_stream);
        Table({3, 0, 61, 1, 48, 700, 16}, 4001).expect_gathered(ours, gpu, in_callers_stream);
        Table({kMiB + 16, 1}, 3).expect_gathered(ours, gpu, in_callers_stream);
        Table({1}, 70'000).expect_gathered(ours, gpu, in_callers_stream);
      }
      Table({16, 3}, 9000).expect_gathered(ours, device_for(c10::kCPU));
    }
  }
}

TEST_F(RowsTest, MorePassThroughTheGraph) {
  Table table({1024, 8}, 4100);
  table.expect_gathered(engine, gpu, true);
  EXPECT_FALSE(table.transfer_to(gpu).cheap());
}

TEST_F(RowsTest, OnlyManyRowsAreShared) {
  EXPECT_FALSE(Table({256, 8}, 512).transfer_to(gpu).is_shared());
  EXPECT_TRUE(Table({256, 8}, 1024).transfer_to(gpu).is_shared());
  EXPECT_TRUE(Table({256, 8}, 15'000).transfer_to(gpu).is_shared());
}

TEST_F(RowsTest, SeveralCallersMayGatherAtOnce) {
  std::array<std::jthread, 3> callers;
  std::ranges::generate(callers, [&] {
    return std::jthread([&] {
      Table table({96, 8}, 3000);
      for (int batch = 0; batch < 10; ++batch) {
        table.expect_gathered(engine, gpu);
      }
    });
  });
}

// Each share waits until every thread holds one, so this hangs if a helper oversleeps.
TEST(GatherersTest, EveryHelperWakesForEachCallAndEachShareIsDoneOnce) {
  GatherThreads gather_threads(3);
  for (int call = 0; call < 50; ++call) {
    std::array<std::thread::id, 4> takers;
    std::latch all_taken(takers.size());
    gather_threads.run(takers.size(), [&](size_t share) {
      all_taken.arrive_and_wait();
      takers.at(share) = std::this_thread::get_id();
    });
    EXPECT_EQ(std::set(takers.begin(), takers.end()).size(), takers.size());
    EXPECT_EQ(std::ranges::count(takers, std::thread::id()), 0);
    std::this_thread::sleep_for(std::chrono::microseconds(5 * call));
  }
}

TEST_F(RowsTest, ASharedGatherSurvivesAFailureOfAnyCall) {
  const Table table({256, 8}, 4096);
  for (const bool in_callers_stream : {false, true}) {
    for (int64_t call = 0;; ++call) {
      gpu.fail_call(call);
      Request request = table.request(gpu);
      request.settled = true;
      request.in_callers_stream = in_callers_stream;
      const auto transfer = engine.start(std::move(request), true);
      engine.advance(transfer, Phase::kDone);
      const bool has_failed = gpu.has_failed();
      EXPECT_EQ(transfer->error() != nullptr, has_failed);
      Engine::abandon(transfer);
      EXPECT_EQ(gpu.live_allocations(), 0);
      if (!has_failed) {
        break;
      }
    }
  }
}

}  // namespace
}  // namespace mtc::test
