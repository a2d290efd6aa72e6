#include "batch.h"

namespace mtc::test {
namespace {

using FlowTest = EngineTest;

TEST_F(FlowTest, ABackedUpBusHoldsStagingToThePoolAndLetsTheTensorsBeMade) {
  Batch batch;
  batch.add(7 * kMiB);
  FakeGpu::Stall stall = gpu.stall(gpu.stream(Lane::kFree));
  const auto transfer = engine.start(batch.request(gpu, gpu), true);
  EXPECT_TRUE(transfer->await(Phase::kMade, kNever));
  while (gpu.copies() < 2) {
    std::this_thread::yield();
  }
  EXPECT_FALSE(transfer->await(Phase::kSent, shortly()));
  EXPECT_EQ(gpu.copies(), 2);
  stall.reset();
  expect_arrives(batch, transfer);
  EXPECT_EQ(gpu.copies(), 7);
}

// Without the limiter, the first slices would take every block before any thread had filled one.
TEST_F(FlowTest, QueuedTransfersFinishWithAnyNumberOfThreadsAndBlocks) {
  Batch batch;
  batch.add(2 * kMiB);
  batch.add(kMiB / 2, 2);
  for (const int threads : {1, 2, 5}) {
    for (const int64_t blocks : {1, 2, 7}) {
      Engine small({.threads = threads, .staging_cap_bytes = blocks * kMiB});
      std::array<std::shared_ptr<Transfer>, 3> transfers;
      std::ranges::generate(transfers, [&] { return small.start(batch.request(gpu, gpu), true); });
      for (const auto& transfer : transfers) {
        transfer->await(Phase::kDone, kNever);
        expect_arrives(batch, transfer);
      }
      EXPECT_LE(small.staging_bytes(), blocks * kMiB);
    }
  }
}

TEST_F(FlowTest, CancellingOneOfTheQueuedTransfersSparesTheOthers) {
  Batch batch;
  batch.add(3 * kMiB);
  FakeGpu::Stall stall = gpu.stall(gpu.stream(Lane::kFree));
  std::array<std::shared_ptr<Transfer>, 3> transfers;
  std::ranges::generate(transfers, [&] { return engine.start(batch.request(gpu, gpu), true); });
  transfers[1]->cancel();
  stall.reset();
  Engine::abandon(transfers[1]);
  EXPECT_TRUE(transfers[1]->error());
  expect_arrives(batch, transfers[0]);
  expect_arrives(batch, transfers[2]);
  EXPECT_EQ(gpu.live_allocations(), 0);
}

TEST_F(FlowTest, ASmallTransferPassesALargeOneAndACancelledOneLeavesAtOnce) {
  Batch large;
  large.add(32 * kMiB);
  Batch small;
  small.add(2 * kMiB);
  FakeGpu::Stall stall = gpu.stall(gpu.stream(Lane::kFree));
  const auto first = engine.start(large.request(gpu, gpu), true);
  first->await(Phase::kMade, kNever);
  const auto dropped = engine.start(large.request(gpu, gpu), true);
  const auto passing = engine.start(small.request(gpu, gpu), true);
  dropped->cancel();
  passing->await(Phase::kMade, kNever);
  EXPECT_FALSE(passing->await(Phase::kSent, shortly()));
  FakeGpu::Stall later = gpu.stall_at_copy(28);
  stall.reset();
  EXPECT_TRUE(passing->await(Phase::kSent, kNever));
  EXPECT_TRUE(dropped->await(Phase::kSent, kNever));
  EXPECT_FALSE(first->reached(Phase::kSent));
  later.reset();
  Engine::abandon(dropped);
  expect_arrives(small, passing);
  expect_arrives(large, first);
}

TEST_F(FlowTest, ACopyToTheHostDoesNotWaitForTheBus) {
  Batch batch;
  batch.add(5 * kMiB);
  FakeGpu::Stall stall = gpu.stall(gpu.stream(Lane::kFree));
  const auto upload = engine.start(batch.request(gpu, gpu), true);
  EXPECT_FALSE(upload->await(Phase::kSent, shortly()));
  expect_arrives(batch, engine.start(batch.request(cpu_device(), gpu), true));
  stall.reset();
  expect_arrives(batch, upload);
}

TEST_F(FlowTest, WithNoThreadsACallerStopsAtItsDeadlineAndGoesOnOrAbandons) {
  engine.stop_threads();
  Batch batch;
  batch.add(3 * kMiB);
  for (const bool goes_on : {true, false}) {
    const auto transfer = engine.start(batch.request(gpu, gpu), false);
    EXPECT_FALSE(engine.advance(transfer, Phase::kSent, Clock::now()));
    EXPECT_FALSE(engine.advance(transfer, Phase::kSent, Clock::now()));
    if (goes_on) {
      expect_arrives(batch, transfer);
    } else {
      Engine::abandon(transfer);
    }
    EXPECT_EQ(gpu.live_allocations(), 0);
  }
}

TEST_F(FlowTest, AGateThatHasOpenedAsksTheGpuNoMore) {
  Batch batch;
  batch.add(1000, 1, Origin::kDevice);
  FakeGpu::Stall stall = gpu.stall(gpu.current_stream());
  const auto transfer =
      engine.start(batch.request(cpu_device(), gpu, {.pinned_staging = false}), false);
  EXPECT_FALSE(transfer->producers_done());
  stall.reset();
  engine.advance(transfer, Phase::kDone);
  gpu.fail_call(0);
  EXPECT_TRUE(transfer->producers_done());
  EXPECT_FALSE(gpu.has_failed());
  expect_arrives(batch, transfer);
}

TEST_F(FlowTest, ATransferOutlivesTheThreadThatStartedItAndTheEngine) {
  Batch batch;
  batch.add(3 * kMiB);
  FakeGpu::Stall stall = gpu.stall(gpu.stream(Lane::kFree));
  std::shared_ptr<Transfer> transfer;
  std::thread([&] { transfer = engine.start(batch.request(gpu, gpu), true); }).join();
  stall.reset();
  engine.stop_threads();
  EXPECT_TRUE(transfer->reached(Phase::kSent));
  expect_arrives(batch, transfer);
}

TEST_F(FlowTest, TheStagesGiveTheSameBytesWithNoThreadToRunThem) {
  engine.stop_threads();
  Batch batch;
  batch.with_variety();
  for (int leaf = 0; leaf < 1100; ++leaf) {
    batch.add(10);
  }
  for (const bool pinned_staging : {true, false}) {
    for (Device* target : {static_cast<Device*>(&gpu), &cpu_device()}) {
      const Options options{.pinned_staging = pinned_staging};
      expect_arrives(batch, engine.start(batch.request(*target, gpu, options), false));
    }
  }
  EXPECT_FALSE(engine.has_started_threads());
}

}  // namespace
}  // namespace mtc::test
