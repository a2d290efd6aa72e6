#include "batch.h"

namespace mtc::test {
namespace {

class CallersStreamTest : public EngineTest {
 public:
  std::shared_ptr<Transfer> start(const Batch& batch, const Options& options = {}) {
    Request request = batch.request(gpu, gpu, options);
    request.in_callers_stream = true;
    return engine.start(std::move(request), true);
  }
};

Batch small_batch() {
  Batch batch;
  batch.add(0);
  batch.add(333);
  batch.add(500, 3);
  batch.add(300 * kKiB);
  return batch;
}

TEST_F(CallersStreamTest, ASmallBatchNeedsNoLane) {
  const Batch batch = small_batch();
  const FakeGpu::Stall stall = gpu.stall(gpu.stream(Lane::kFree));
  const auto transfer = start(batch);
  ASSERT_TRUE(transfer->in_callers_stream());
  expect_arrives(batch, transfer);
  EXPECT_EQ(gpu.copies(), 0);
}

TEST_F(CallersStreamTest, AFewMiBAreStagedInSharesThereAlone) {
  Batch batch;
  batch.with_variety();
  const auto transfer = start(batch);
  EXPECT_TRUE(transfer->is_shared() && transfer->in_callers_stream());
  expect_arrives(batch, transfer);
  const auto other = engine.start(batch.request(gpu, gpu), true);
  EXPECT_FALSE(other->cheap());
  expect_arrives(batch, other);
}

TEST_F(CallersStreamTest, ABlockInABusyStreamIsNotReusedAndHoldsUpNoOther) {
  const Batch batch = small_batch();
  Batch other;
  other.add(400 * kKiB);
  FakeGpu::Stall stall = gpu.stall(gpu.current_stream());
  const auto transfer = start(batch);
  for (int round = 0; round < 3; ++round) {
    expect_arrives(other, engine.start(other.request(gpu, gpu), true));
  }
  EXPECT_FALSE(transfer->await(Phase::kDone, shortly()));
  stall.reset();
  expect_arrives(batch, transfer);
}

TEST_F(CallersStreamTest, IndependentOutputsAreFilledStraightFromStaging) {
  const Batch batch = small_batch();
  const FakeGpu::Stall stall = gpu.stall(gpu.stream(Lane::kFree));
  expect_arrives(batch, start(batch, {.independent = true}));
}

TEST_F(CallersStreamTest, WhatNeedsMoreThanStagingTakesTheLanes) {
  const auto expect_lanes = [&](const Batch& batch, const Options& options) {
    const auto transfer = start(batch, options);
    EXPECT_FALSE(transfer->in_callers_stream());
    expect_arrives(batch, transfer);
  };
  expect_lanes(small_batch(), {.pinned_staging = false});
  Batch large;
  large.with_variety().add(2 * kMiB);
  expect_lanes(large, {});
  Batch pinned;
  Batch::Array& array = pinned.add(300 * kKiB);
  gpu.pin(array.memory.data(), array.size);
  expect_lanes(pinned, {});
  gpu.unpin(array.memory.data());
}

}  // namespace
}  // namespace mtc::test
