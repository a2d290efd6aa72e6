#include "engine/wakeup.h"

#include <gtest/gtest.h>

#include <thread>

namespace mtc {
namespace {

// The count is a plain integer, so ThreadSanitizer also checks that a wake-up orders memory.
TEST(Wakeup, TwoThreadsThatTakeTurnsMissNoNotification) {
  constexpr int kTurns = 2000;
  Wakeup for_reader;
  Wakeup for_consumer;
  int count = 0;
  std::thread reader([&] {
    for (int turn = 0; turn < kTurns; ++turn) {
      for_reader.wait();
      ++count;
      for_consumer.notify();
    }
  });
  for (int turn = 0; turn < kTurns; ++turn) {
    for_reader.notify();
    for_consumer.wait_for(std::chrono::hours(1));
    EXPECT_EQ(count, turn + 1);
  }
  reader.join();
}

TEST(Wakeup, OneWaitAnswersAllEarlierNotifications) {
  Wakeup wakeup;
  wakeup.notify();
  wakeup.notify();
  wakeup.wait();
  bool was_notified = false;
  std::thread late([&] {
    was_notified = true;
    wakeup.notify();
  });
  wakeup.wait();
  EXPECT_TRUE(was_notified);
  late.join();
}

}  // namespace
}  // namespace mtc
