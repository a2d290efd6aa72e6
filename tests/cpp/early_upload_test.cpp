// A worker's finished batches are uploaded ahead, in the order of a guess.

#include "batch.h"
#include "sources/block.h"

namespace mtc::test {
namespace {

using Numbers = std::vector<uint64_t>;

FinishedBatch by(uint32_t worker, uint64_t number, uint32_t group = 1) {
  return {.slot = 0, .number = number, .maker = {.group = group, .worker = worker}};
}

Numbers numbers_of(const std::vector<FinishedBatch>& batches) {
  Numbers numbers(batches.size());
  std::ranges::transform(batches, numbers.begin(), &FinishedBatch::number);
  return numbers;
}

TEST(DeliveryGuess, TakesTheWorkersInTurnAndKeepsRoomForALateOne) {
  DeliveryGuess guess(3, true);
  const std::vector finished{by(2, 2), by(0, 4), by(2, 3), by(1, 9, 2), by(7, 10)};
  EXPECT_EQ(numbers_of(guess.upcoming(finished, 9)), Numbers{});
  guess.note_delivery(by(0, 1));
  EXPECT_EQ(numbers_of(guess.upcoming(finished, 2)), Numbers{2});
  EXPECT_EQ(numbers_of(guess.upcoming(finished, 5)), (Numbers{2, 4, 3}));
}

TEST(DeliveryGuess, PassesOverWorkersThatTheLoaderHasPassedOver) {
  DeliveryGuess guess(4, true);
  guess.note_delivery(by(1, 1));
  guess.note_delivery(by(1, 3));
  EXPECT_EQ(numbers_of(guess.upcoming({by(1, 2), by(1, 4), by(1, 5)}, 2)), (Numbers{4, 5}));
  guess.note_delivery(by(0, 6, 2));
  EXPECT_EQ(numbers_of(guess.upcoming({by(1, 4), by(0, 7, 2)}, 2)), Numbers{});
}

TEST(DeliveryGuess, FollowsTheFinishingWhereTheLoaderKeepsNoOrder) {
  DeliveryGuess guess(3, false);
  guess.note_delivery(by(0, 1));
  EXPECT_EQ(numbers_of(guess.upcoming({by(1, 4), by(0, 2), by(2, 3)}, 2)), (Numbers{2, 3}));
}

class EarlyUploadTest : public EngineTest {
 public:
  EarlyUploadTest() = default;
  ~EarlyUploadTest() override { close(fd); }
  EarlyUploadTest(const EarlyUploadTest&) = delete;
  EarlyUploadTest& operator=(const EarlyUploadTest&) = delete;

  static Batch numbered(size_t seed) {
    Batch batch;
    Batch::fill(batch.add(70), seed);
    Batch::fill(batch.add(kMaxPackedLeafBytes + 1), seed + 1);
    Batch::fill(batch.add(9), seed + 2);
    return batch;
  }

  Ticket send(const Batch& batch, uint32_t from = 0) {
    const OutlineNode array{.kind = static_cast<uint32_t>(NodeKind::kTensor),
                            .children = 0,
                            .key = kNoObject,
                            .object = kNoObject};
    std::array outline{array, array, array, array};
    outline[0].kind = static_cast<uint32_t>(NodeKind::kList);
    outline[0].children = 3;
    const LeafList leaves = batch.request(gpu, gpu).leaves;
    const BlockWriter writer(outline, leaves, {});
    const std::unique_ptr<Slot> slot = worker->take(writer.bytes());
    writer.write(slot->memory().data());
    slot->hand_over(Maker{.group = 1, .worker = from});
    return slot->ticket();
  }

  std::shared_ptr<Transfer> start(Slot& slot, std::shared_ptr<EarlyUpload> early,
                                  const Options& options = {}) {
    Request request{
        .options = options, .target = current_stream_of(gpu), .early = std::move(early)};
    BlockReader reader(slot.memory().view(), 0);
    for (size_t index = 0; index < reader.arrays(); ++index) {
      ArrayView view = reader.next_array();
      view.origin = Origin::kBlock;
      request.leaves.add(view, view.sizes[0] <= kMaxPackedLeafBytes, false);
    }
    return engine.start(std::move(request), true);
  }

  static FinishedBatch mark_of(const Slot& slot) { return slot.mark().value_or(FinishedBatch{}); }

  std::shared_ptr<EarlyUpload> upload(const Slot& slot) {
    return std::make_shared<EarlyUpload>(trainer->lease(mark_of(slot)), gpu);
  }

  static void await_size(EarlyUploader& uploader, size_t size) {
    for (Backoff backoff; uploader.size() != size; backoff.pause()) {
    }
  }

  int fd = SlotFile::create();
  std::shared_ptr<SlotFile> worker = std::make_shared<SlotFile>(fd);
  std::shared_ptr<SlotFile> trainer = std::make_shared<SlotFile>(fd);
};

TEST_F(EarlyUploadTest, TheTransferCopiesOnlyWhatIsLaidOutOtherwise) {
  const Batch batch = numbered(0);
  for (const auto& [options, more_copies] :
       {std::pair{Options{}, 0}, {Options{.alignment = 128}, 1}}) {
    const std::unique_ptr<Slot> slot = trainer->redeem(send(batch));
    const int64_t before = gpu.copies();
    expect_arrives(batch, start(*slot, upload(*slot), options));
    EXPECT_EQ(gpu.copies() - before, 2 + more_copies);
  }
  const std::unique_ptr<Slot> slot = trainer->redeem(send(batch));
  expect_arrives(batch, start(*slot, upload(*slot), {.independent = true}));
}

TEST_F(EarlyUploadTest, TheTransferEndsWithItsOwnUploadAndNotWithALaterOne) {
  const Batch batch = numbered(0);
  const std::unique_ptr<Slot> slot = trainer->redeem(send(batch));
  FakeGpu::Stall before = gpu.stall(gpu.stream(Lane::kFree));
  std::shared_ptr<EarlyUpload> early = upload(*slot);
  const FakeGpu::Stall after = gpu.stall(gpu.stream(Lane::kFree));
  const std::shared_ptr<Transfer> transfer = start(*slot, std::move(early));
  EXPECT_FALSE(transfer->await(Phase::kDone, shortly()));
  EXPECT_TRUE(transfer->reads_sources());
  before.reset();
  expect_arrives(batch, transfer);
}

TEST_F(EarlyUploadTest, ALeasedSlotIsNotTakenAndAReusedOneIsNotLeased) {
  const Batch batch = numbered(0);
  std::unique_ptr<Slot> slot = trainer->redeem(send(batch));
  const FinishedBatch mark = mark_of(*slot);
  std::unique_ptr<SlotLease> lease = trainer->lease(mark);
  ASSERT_TRUE(lease);
  EXPECT_FALSE(trainer->lease(mark));
  slot.reset();
  EXPECT_TRUE(trainer->finished().empty());
  EXPECT_NE(send(batch).slot, mark.slot);
  lease.reset();
  EXPECT_EQ(send(batch).slot, mark.slot);
  EXPECT_FALSE(trainer->lease(mark));
}

TEST_F(EarlyUploadTest, AWrongGuessMakesRoomAndGivesItsMemoryBack) {
  const auto uploader = engine.start_uploader(trainer, gpu, DeliveryGuess(1, true), 1);
  const auto deliver = [&](Ticket ticket) {
    EarlyUploader::Claim claim = uploader->claim(mark_of(*trainer->redeem(ticket)));
    uploader->resume();
    return claim.valid();
  };
  const std::array tickets{send(numbered(0)), send(numbered(1)), send(numbered(2))};
  EXPECT_FALSE(deliver(tickets[0]));
  await_size(*uploader, 1);
  EXPECT_FALSE(deliver(tickets[2]));
  const Ticket last = send(numbered(3));
  // The lease of the second batch ends as the last one's upload begins.
  for (Backoff backoff; gpu.copies() < 4; backoff.pause()) {
  }
  EXPECT_TRUE(deliver(last));
  engine.stop_threads();
  gpu.drain_all();
  EXPECT_EQ(gpu.live_allocations(), 0);
  EXPECT_FALSE(engine.start_uploader(trainer, gpu, DeliveryGuess(1, true), 1));
}

TEST_F(EarlyUploadTest, AnyFailedCallCostsOnlyTheGuess) {
  const Batch batch = numbered(0);
  for (int64_t call = 0; call < 6; ++call) {
    const auto uploader = engine.start_uploader(trainer, gpu, DeliveryGuess(1, true), 2);
    uploader->claim(mark_of(*trainer->redeem(send(batch))));
    const std::unique_ptr<Slot> slot = trainer->redeem(send(batch));
    gpu.fail_call(call);
    uploader->resume();
    await_size(*uploader, 1);
    const std::shared_ptr<EarlyUpload> early = uploader->claim(mark_of(*slot)).get();
    EXPECT_EQ(early == nullptr, gpu.has_failed());
    gpu.fail_call(std::numeric_limits<int64_t>::max());
    expect_arrives(batch, start(*slot, early));
  }
}

TEST_F(EarlyUploadTest, BatchesAreRightWhileWorkersRaceAndSomeAreSkipped) {
  constexpr uint32_t kWorkers = 3;
  constexpr size_t kBatches = 150;
  const auto uploader = engine.start_uploader(trainer, gpu, DeliveryGuess(kWorkers, true), 2);
  std::deque<std::future<Ticket>> tickets;
  for (size_t index = 0; index < kBatches; ++index) {
    while (tickets.size() < kWorkers) {
      const size_t next = index + tickets.size();
      tickets.push_back(std::async(std::launch::async,
                                   [this, next] { return send(numbered(next), next % kWorkers); }));
    }
    const std::unique_ptr<Slot> slot = trainer->redeem(tickets.front().get());
    tickets.pop_front();
    if (index % 7 != 3) {
      EarlyUploader::Claim claim = uploader->claim(mark_of(*slot));
      const auto transfer = start(*slot, claim.valid() ? claim.get() : nullptr);
      uploader->resume();
      expect_arrives(numbered(index), transfer);
    }
  }
}

}  // namespace
}  // namespace mtc::test
