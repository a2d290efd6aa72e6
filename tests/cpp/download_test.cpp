#include "batch.h"

namespace mtc::test {
namespace {

class DownloadTest : public EngineTest {
 public:
  std::shared_ptr<Transfer> start(const Batch& batch, const Options& options = {},
                                  bool background = true) {
    return engine.start(batch.request(cpu_device(), gpu, options), background);
  }

  // Downloads an array that the caller's stream overwrites right after the call.
  void expect_values_of_the_call(int64_t size, const Options& options, bool background) {
    Batch batch;
    Batch expected;
    Batch::Array& array = batch.add(size, 1, Origin::kDevice);
    expected.add(size);
    FakeGpu::Stall lane = gpu.stall(gpu.stream(Lane::kOrdered));
    FakeGpu::Stall caller = gpu.stall(gpu.current_stream());
    const auto transfer = start(batch, options, background);
    gpu.enqueue(gpu.current_stream(), [&] { Batch::fill(array, 99); });
    caller.reset();
    gpu.drain(gpu.current_stream());
    lane.reset();
    expect_arrives(expected, transfer);
  }
};

TEST_F(DownloadTest, LaterWorkNeitherChangesTheValuesNorWaitsForOurLane) {
  for (const int64_t size : {int64_t{100}, 2 * kMiB}) {
    for (const bool pinned : {true, false}) {
      for (const bool background : {true, false}) {
        expect_values_of_the_call(size, {.pinned_staging = pinned}, background);
      }
    }
  }
}

TEST_F(DownloadTest, OneThatFindsNoRoomIsQueuedInTheCallersStream) {
  Batch batch;
  batch.add(2 * kMiB, 1, Origin::kDevice);
  StagingPool pool(kMiB);
  const Transfer roomy(batch.request(cpu_device(), gpu), pool, 2 * kMiB);
  EXPECT_EQ(roomy.bytes_aside(), 2 * kMiB);
  EXPECT_FALSE(roomy.needs_caller());

  const FakeGpu::Stall lane = gpu.stall(gpu.stream(Lane::kOrdered));
  Transfer cramped(batch.request(cpu_device(), gpu), pool, (2 * kMiB) - 1);
  EXPECT_EQ(cramped.bytes_aside(), 0);
  EXPECT_TRUE(cramped.needs_caller());
  cramped.run_alone(kNever);
  cramped.await(Phase::kDone, kNever);
  batch.expect_in(cramped.take_results());
}

TEST_F(DownloadTest, WorkThatFollowsTheCallDoesNotHoldItUp) {
  for (const int64_t size : {int64_t{100}, 2 * kMiB}) {
    Batch batch;
    batch.add(size, 1, Origin::kDevice);
    const auto transfer = start(batch);
    const FakeGpu::Stall later = gpu.stall(gpu.current_stream());
    expect_arrives(batch, transfer);
  }
}

TEST_F(DownloadTest, ADroppedOneKeepsItsMemoryUntilTheGpuIsDoneAndBlocksNobody) {
  for (const int64_t size : {int64_t{100}, 2 * kMiB}) {
    Batch batch;
    batch.add(size, 1, Origin::kDevice);
    FakeGpu::Stall stall = gpu.stall(gpu.current_stream());
    auto transfer = start(batch);
    engine.advance(transfer, Phase::kSent);
    engine.drop_download(std::exchange(transfer, nullptr));
    EXPECT_GT(gpu.live_allocations(), 0);
    stall.reset();
    for (Backoff backoff; gpu.live_allocations() > 0; backoff.pause()) {
    }
  }
}

}  // namespace
}  // namespace mtc::test
