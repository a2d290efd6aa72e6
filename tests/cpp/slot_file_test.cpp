#include "sources/slot_file.h"

#include <gtest/gtest.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "fake_gpu.h"
#include "plan/limits.h"
#include "sources/file.h"

namespace mtc::test {
namespace {

class SlotFileTest : public ::testing::Test {
 public:
  SlotFileTest() = default;
  ~SlotFileTest() override { close(fd); }
  SlotFileTest(const SlotFileTest&) = delete;
  SlotFileTest& operator=(const SlotFileTest&) = delete;

  Ticket send(int64_t bytes, std::byte mark) const {
    const std::unique_ptr<Slot> slot = worker->take(bytes);
    slot->memory().data()[bytes - 1] = mark;
    slot->hand_over();
    return slot->ticket();
  }

  int fd = SlotFile::create();
  std::shared_ptr<SlotFile> worker = std::make_shared<SlotFile>(fd);
  std::shared_ptr<SlotFile> trainer = std::make_shared<SlotFile>(fd);
};

TEST_F(SlotFileTest, ASlotIsReusedOnlyOnceItsReaderLetsGo) {
  const Ticket first = send(100, std::byte{1});
  std::unique_ptr<Slot> held = trainer->redeem(first);
  EXPECT_NE(send(100, std::byte{2}).slot, first.slot);
  EXPECT_EQ(held->memory().data()[99], std::byte{1});
  held.reset();
  EXPECT_EQ(send(100, std::byte{3}).slot, first.slot);
  EXPECT_THROW(trainer->redeem(first), std::runtime_error);
}

TEST_F(SlotFileTest, AGrowingSlotGivesItsOldMemoryAndLockBack) {
  FakeGpu gpu;
  for (int64_t bytes = kMiB; bytes <= 8 * kMiB; bytes += kMiB) {
    const std::unique_ptr<Slot> slot = trainer->redeem(send(bytes, std::byte{7}));
    EXPECT_EQ(slot->memory().data()[bytes - 1], std::byte{7});
    if (!slot->memory().pinned()) {
      slot->memory().pin(gpu);
    }
    EXPECT_EQ(gpu.pinned_ranges(), 1);
  }
  struct stat status{};
  fstat(fd, &status);
  EXPECT_LT(status.st_blocks * 512, 11 * kMiB);
  trainer.reset();
  EXPECT_EQ(gpu.pinned_ranges(), 0);
}

TEST_F(SlotFileTest, AFailedLockLeavesTheSlotReadable) {
  FakeGpu gpu;
  const std::unique_ptr<Slot> slot = trainer->redeem(send(100, std::byte{7}));
  gpu.fail_call(0);
  EXPECT_THROW(slot->memory().pin(gpu), std::runtime_error);
  EXPECT_EQ(trainer->pinned_bytes(), 0);
  EXPECT_EQ(slot->memory().data()[99], std::byte{7});
}

TEST_F(SlotFileTest, TheSlotOfAProcessThatDiedIsTakenOver) {
  if (fork() == 0) {
    std::make_shared<SlotFile>(fd)->take(100)->hand_over();
    _exit(0);
  }
  wait(nullptr);
  ASSERT_GT(worker->slot_bytes(), 0);
  EXPECT_EQ(send(100, std::byte{1}).slot, 0);
}

TEST_F(SlotFileTest, ReadingPastTheEndOfAFileIsAnError) {
  std::array<std::byte, 8> bytes{};
  EXPECT_THROW(File(fd).read(lseek(fd, 0, SEEK_END) - 4, bytes.data(), 8), std::runtime_error);
}

}  // namespace
}  // namespace mtc::test
