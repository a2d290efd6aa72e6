#include "batch.h"

namespace mtc::test {
namespace {

using TransferTest = EngineTest;

TEST_F(TransferTest, EveryOptionGivesTheSameBytesInEveryDirection) {
  for (unsigned bits = 0; bits < 32; ++bits) {
    const auto bit = [&](unsigned index) { return ((bits >> index) & 1U) != 0; };
    const Options options{.pinned_staging = bit(0), .pack = bit(1), .independent = bit(2)};
    Device& target = bit(3) ? cpu_device() : gpu;
    Batch batch;
    batch.with_variety();
    for (const int64_t size : {int64_t{5}, int64_t{70}, kMiB}) {
      batch.add(size, 1, target.is_host() ? Origin::kDevice : Origin::kPinned);
    }
    SCOPED_TRACE(bits);
    expect_arrives(batch, engine.start(batch.request(target, gpu, options), bit(4)));
  }
  EXPECT_EQ(engine.staging_bytes(), 2 * kMiB);
}

TEST_F(TransferTest, SmallLeavesCrossInOneCopyOnTheCallersThread) {
  Batch batch;
  for (int leaf = 0; leaf < 500; ++leaf) {
    batch.add(100);
  }
  const auto transfer = engine.start(batch.request(gpu, gpu), true);
  EXPECT_TRUE(transfer->reached(Phase::kSent));
  EXPECT_FALSE(engine.has_started_threads());
  EXPECT_EQ(gpu.copies(), 1);
  expect_arrives(batch, transfer);
}

TEST_F(TransferTest, BuffersThatAreNeighboursInOneBlockShareACopy) {
  gpu.allocate_from_blocks(3, 4 * kKiB);
  Batch batch;
  for (int leaf = 0; leaf < 10; ++leaf) {
    batch.add(1000 + leaf);
  }
  expect_arrives(batch, engine.start(batch.request(gpu, gpu, {.pack = false}), true));
  EXPECT_EQ(gpu.copies(), 3);
}

TEST_F(TransferTest, AJoinedCopyLeavesOutABufferThatIsFilledInPlace) {
  gpu.allocate_from_blocks(1, 4 * kMiB);
  Batch batch;
  for (const int64_t size : {int64_t{1}, kMiB + 1, int64_t{700}}) {
    batch.add(size);
    batch.add(size);
    batch.add(size, 1, Origin::kPinned);
  }
  expect_arrives(batch, engine.start(batch.request(gpu, gpu, {.pack = false}), true));
}

TEST_F(TransferTest, SlicesThatThreadsShareCrossInOneCopyEach) {
  Engine roomy({.threads = 4, .staging_cap_bytes = 16 * kMiB});
  Batch batch;
  batch.add((20 * kMiB) + 1);
  const auto transfer = roomy.start(batch.request(gpu, gpu), true);
  roomy.advance(transfer, Phase::kDone);
  EXPECT_EQ(gpu.copies(), 7);  // 1, 2 and 3 MiB, and then 4 at a time
  EXPECT_EQ(roomy.staging_bytes(), 16 * kMiB);
  expect_arrives(batch, transfer);
}

TEST_F(TransferTest, AnExpectedUploadHasItsBlocksPinnedAhead) {
  engine.expect_upload(gpu, 40 * kMiB);
  engine.stop_threads();
  EXPECT_EQ(engine.staging_bytes(), 2 * kMiB);
}

TEST_F(TransferTest, AnUploadMayBeginWhileItsBlocksArePinnedAhead) {
  Batch batch;
  batch.add(5 * kMiB);
  engine.expect_upload(gpu, 5 * kMiB);
  const auto transfer = engine.start(batch.request(gpu, gpu), true);
  engine.advance(transfer, Phase::kDone);
  expect_arrives(batch, transfer);
}

TEST_F(TransferTest, AFailureToPinAheadIsLeftToTheUpload) {
  gpu.fail_call(0);
  engine.expect_upload(gpu, 5 * kMiB);
  engine.stop_threads();
  EXPECT_TRUE(gpu.has_failed());
  Batch batch;
  batch.add(5 * kMiB);
  const auto transfer = engine.start(batch.request(gpu, gpu), true);
  engine.advance(transfer, Phase::kDone);
  expect_arrives(batch, transfer);
}

TEST_F(TransferTest, ManyThreadsGiveTheSameBytes) {
  Engine crowded({.threads = 16, .staging_cap_bytes = 16 * kMiB});
  Batch batch;
  batch.with_variety().add((24 * kMiB) + 1);
  const auto transfer = crowded.start(batch.request(gpu, gpu), true);
  crowded.advance(transfer, Phase::kDone);
  expect_arrives(batch, transfer);
}

TEST_F(TransferTest, ALargePinnedSourceIsNotStaged) {
  Batch batch;
  Batch::Array& array = batch.add(3 * kMiB);
  gpu.pin(array.memory.data(), array.size);
  FakeGpu::Stall stall = gpu.stall(gpu.stream(Lane::kFree));
  const auto transfer = engine.start(batch.request(gpu, gpu), true);
  EXPECT_TRUE(transfer->reads_sources());
  stall.reset();
  expect_arrives(batch, transfer);
  EXPECT_EQ(engine.staging_bytes(), 0);
}

TEST_F(TransferTest, ATransferFinishesWithNobodyHelping) {
  Batch batch;
  for (int leaf = 0; leaf < 3000; ++leaf) {
    batch.add(1000);
  }
  const auto transfer = engine.start(batch.request(gpu, gpu), true);
  EXPECT_TRUE(transfer->await(Phase::kDone, kNever));
  expect_arrives(batch, transfer);
}

TEST_F(TransferTest, PageableMemoryWaitsOnNoStream) {
  const FakeGpu::Stall stall = gpu.stall(gpu.current_stream());
  Batch batch;
  expect_arrives(batch, engine.start(batch.with_variety().request(gpu, gpu), true));
}

TEST_F(TransferTest, ASourceIsReadAfterTheWorkThatFillsIt) {
  struct Case {
    Device* target;
    Origin origin;
    int64_t step;
    bool pinned_staging;
  };
  Device* const cpu = &cpu_device();
  const auto cases = std::to_array<Case>({{&gpu, Origin::kHost, 1, true},
                                          {&gpu, Origin::kHost, 2, true},
                                          {cpu, Origin::kHost, 1, true},
                                          {cpu, Origin::kDevice, 1, true},
                                          {cpu, Origin::kDevice, 1, false}});
  for (const auto& [target, origin, step, pinned_staging] : cases) {
    Batch batch;
    Batch::Array& array = batch.add(1000, step, origin);
    gpu.pin(array.memory.data(), array.size * step);
    FakeGpu::Stall stall = gpu.stall(gpu.current_stream());
    gpu.enqueue(gpu.current_stream(), [&] { Batch::fill(array, 99); });
    const auto transfer =
        engine.start(batch.request(*target, gpu, {.pinned_staging = pinned_staging}), true);
    EXPECT_FALSE(engine.advance(transfer, Phase::kDone, shortly()));

    Batch passing;
    expect_arrives(passing, engine.start(passing.with_variety().request(gpu, gpu), true));
    stall.reset();
    transfer->await(Phase::kDone, kNever);
    expect_arrives(batch, transfer);
    gpu.unpin(array.memory.data());
  }
}

TEST_F(TransferTest, OutputsThatMoveKeepTheirBytesAndHoldTheLanesBackUntilThen) {
  for (const bool independent : {false, true}) {
    Batch batch;
    FakeGpu::Stall stall = gpu.stall(gpu.current_stream());
    const auto transfer =
        engine.start(batch.with_variety().request(gpu, gpu, {.independent = independent}), true);
    engine.advance(transfer, Phase::kDone);
    Results results = transfer->take_results();
    const int64_t allocations = gpu.live_allocations();
    results.hand_to(current_stream_of(gpu), true);
    EXPECT_EQ(gpu.live_allocations(), allocations);
    const EventPtr lane = gpu.record(gpu.stream(Lane::kFree));
    std::this_thread::sleep_until(shortly());
    EXPECT_FALSE(lane->done());
    stall.reset();
    gpu.drain_all();
    batch.expect_in(std::move(results));
  }
}

TEST_F(TransferTest, AConsumersStreamWaitsForTheCopy) {
  Batch batch;
  batch.add(1000);
  FakeGpu::Stall stall = gpu.stall(gpu.stream(Lane::kFree));
  const auto transfer = engine.start(batch.request(gpu, gpu), true);
  transfer->make_wait(current_stream_of(gpu));
  gpu.enqueue(gpu.current_stream(), [&] { batch.expect_in(transfer->take_results()); });
  EXPECT_FALSE(transfer->await(Phase::kDone, shortly()));
  stall.reset();
  gpu.drain_all();
}

TEST_F(TransferTest, AnAbandonedTransferTouchesNothingAfterwards) {
  for (int round = 0; round < 20; ++round) {
    Batch batch;
    batch.with_variety().add(kMiB, 1, Origin::kPinned);
    Engine::abandon(engine.start(batch.request(gpu, gpu), true));
    EXPECT_EQ(gpu.live_allocations(), 0);
  }
}

TEST_F(TransferTest, ManyThreadsShareOneEngine) {
  std::array<std::jthread, 4> threads;
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      Batch batch;
      batch.with_variety();
      for (int round = 0; round < 10; ++round) {
        expect_arrives(batch, engine.start(batch.request(gpu, gpu), round % 2 == 0));
      }
    });
  }
}

TEST_F(TransferTest, StoppingFinishesWhatRunsAndLaterCallersDoTheirOwnWork) {
  Batch batch;
  batch.with_variety();
  const auto before = engine.start(batch.request(gpu, gpu), true);
  engine.stop_threads();
  const auto after = engine.start(batch.request(gpu, gpu), true);
  for (const auto& transfer : {before, after}) {
    EXPECT_TRUE(transfer->reached(Phase::kSent));
    expect_arrives(batch, transfer);
  }
}

}  // namespace
}  // namespace mtc::test
