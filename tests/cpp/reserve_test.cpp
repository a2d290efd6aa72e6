// Independent outputs: the reserve of blocks, and the scatter at the hand-over.

#include <thread>

#include "batch.h"
#include "engine/storage_maker.h"

namespace mtc::test {
namespace {

using Need = BlockReserve::Need;
constexpr int64_t kAhead = BlockReserve::kBatchesAhead;

void await(const auto& condition) {
  while (!condition()) {
    std::this_thread::yield();
  }
}

size_t found_in(const std::vector<c10::DataPtr>& blocks) {
  return std::ranges::count_if(blocks, [](const c10::DataPtr& each) { return bool{each}; });
}

TEST(BlockReserve, ItPreparesForTheSizesThatWereAskedForAndForNoLargerOnes) {
  FakeGpu gpu;
  BlockReserve reserve(current_stream_of(gpu), std::chrono::hours(1));
  const std::vector<int64_t> sizes{1, 512, 513, 0, 100 * kKiB};
  EXPECT_EQ(found_in(reserve.take(sizes, Need::kAny)), 0);
  await([&] { return reserve.bytes() == 4 * kAhead * kGranuleBytes; });
  std::vector<c10::DataPtr> blocks = reserve.take(sizes, Need::kAny);
  EXPECT_EQ(found_in(blocks), 3);
  StorageMaker storages(reserve.turns(), 3);
  for (size_t index = 0; index < 3; ++index) {
    EXPECT_EQ(storages.make(std::move(blocks[index]), sizes[index], nullptr).nbytes(),
              sizes[index]);
  }
}

TEST(BlockReserve, ABlockIsIdleOnlyOnceItsStreamHasPassedItsAllocation) {
  FakeGpu gpu;
  BlockReserve reserve(current_stream_of(gpu), std::chrono::hours(1));
  const std::vector<int64_t> sizes{100};
  FakeGpu::Stall stall = gpu.stall(gpu.current_stream());
  reserve.take(sizes, Need::kIdle);
  await([&] { return reserve.bytes() == kAhead * kGranuleBytes; });
  EXPECT_EQ(found_in(reserve.take(sizes, Need::kIdle)), 0);
  EXPECT_EQ(found_in(reserve.take(sizes, Need::kAny)), 1);
  stall.reset();
  gpu.drain_all();
  EXPECT_EQ(found_in(reserve.take(sizes, Need::kIdle)), 1);
}

TEST(BlockReserve, ItStaysUnderItsCap) {
  FakeGpu gpu;
  BlockReserve reserve(current_stream_of(gpu), std::chrono::hours(1));
  reserve.take(std::vector<int64_t>(1100, 8 * kKiB), Need::kAny);
  await([&] { return reserve.bytes() > 0; });
  EXPECT_EQ(reserve.bytes(), BlockReserve::kMostBytes);
  reserve.stop();
  EXPECT_EQ(gpu.live_allocations(), 0);
}

TEST(BlockReserve, AnOutputMayOutliveIt) {
  FakeGpu gpu;
  c10::Storage kept;
  {
    BlockReserve reserve(current_stream_of(gpu), std::chrono::hours(1));
    const std::vector<int64_t> sizes{100, 100};
    reserve.take(sizes, Need::kAny);
    await([&] { return reserve.bytes() == 2 * kAhead * kGranuleBytes; });
    StorageMaker storages(reserve.turns(), 400);
    for (int round = 0; round < 200; ++round) {
      const auto precedence = precedence_over(round % 2 == 0 ? &reserve : nullptr);
      for (c10::DataPtr& block : reserve.take(sizes, Need::kAny)) {
        kept = block ? storages.make(std::move(block), 100, nullptr) : kept;
      }
    }
  }
  EXPECT_EQ(gpu.live_allocations(), 1);
  kept = {};
  EXPECT_EQ(gpu.live_allocations(), 0);
}

TEST(BlockReserve, CallersGoOnWhenItsThreadStalls) {
  FakeGpu gpu;
  BlockReserve reserve(current_stream_of(gpu), std::chrono::hours(1));
  const std::vector<int64_t> sizes(40, 100);
  reserve.take(sizes, Need::kAny);
  await([&] { return reserve.bytes() == 40 * kAhead * kGranuleBytes; });
  StorageMaker storages(reserve.turns(), sizes.size());
  {
    const auto stall = precedence_over(&reserve);
    for (int64_t round = 0; round < kAhead + 3; ++round) {
      std::vector<c10::DataPtr> blocks = reserve.take(sizes, Need::kAny);
      EXPECT_EQ(found_in(blocks), round < kAhead ? sizes.size() : 0);
      for (c10::DataPtr& block : blocks) {
        storages.make(std::move(block), 100, nullptr);
      }
    }
    EXPECT_EQ(gpu.live_allocations(), 0);  // Each was freed as it was dropped.
  }
  await([&] { return reserve.bytes() == 40 * kAhead * kGranuleBytes; });
  EXPECT_EQ(gpu.live_allocations(), 40 * kAhead);
}

TEST(BlockReserve, ItFreesItsBlocksWhenNobodyAsks) {
  FakeGpu gpu;
  BlockReserve reserve(current_stream_of(gpu), std::chrono::milliseconds(20));
  // The count of calls shows when the thread has allocated a block and recorded its event.
  gpu.fail_call(2);
  reserve.take(std::vector<int64_t>{1}, Need::kAny);
  await([&] { return gpu.calls_until_failure() == 0; });
  await([&] { return gpu.live_allocations() == 0; });
  EXPECT_EQ(reserve.bytes(), 0);
}

class IndependentTest : public EngineTest {
 public:
  IndependentTest() {
    for (int64_t size = 0; size < 3000; size += 50) {
      batch.add(size);
    }
  }

  std::shared_ptr<Transfer> start(Separation separation) {
    Request request = batch.request(gpu, gpu, {.independent = true});
    request.separation = separation;
    return engine.start(std::move(request), true);
  }

  Batch batch;
};

TEST_F(IndependentTest, TheLaneScattersPastABusyStreamWithAndWithoutTheReserve) {
  for (int round = 0; round < 20; ++round) {
    const FakeGpu::Stall stall = gpu.stall(gpu.current_stream());
    expect_arrives(batch, start(Separation::kOnLane));
  }
}

TEST_F(IndependentTest, TheHandOverScattersInTheConsumersStreamAndKeepsTheCarriers) {
  for (int round = 0; round < 20; ++round) {
    const DeviceStream consumer = current_stream_of(gpu);
    FakeGpu::Stall stall = gpu.stall(consumer.stream);
    const auto transfer = start(Separation::kAtHandOver);
    engine.advance(transfer, Phase::kSent);
    transfer->make_wait(consumer);
    Results results = transfer->take_results();
    results.hand_to(consumer, round % 2 == 0);
    const auto carriers = results.take_held_carriers();
    ASSERT_NE(carriers, nullptr);
    EXPECT_TRUE(carriers->are_in_use());
    stall.reset();
    await([&] { return !carriers->are_in_use(); });
    batch.expect_in(std::move(results));
  }
}

TEST_F(IndependentTest, CarriersThatAreDroppedBeforeTheirScatterHoldTheLaneBack) {
  const DeviceStream consumer = current_stream_of(gpu);
  FakeGpu::Stall stall = gpu.stall(consumer.stream);
  const auto transfer = start(Separation::kAtHandOver);
  engine.advance(transfer, Phase::kDone);
  Results results = transfer->take_results();
  results.hand_to(consumer, false);
  results.take_held_carriers();
  EXPECT_FALSE(gpu.is_idle(gpu.stream(Lane::kFree)));
  stall.reset();
  gpu.drain_all();
  batch.expect_in(std::move(results));
}

}  // namespace
}  // namespace mtc::test
