#include "engine/tensor_maker.h"

#include <gtest/gtest.h>

#include <atomic>
#include <mutex>
#include <random>
#include <thread>
#include <vector>

#include "device/backends.h"

namespace mtc::test {
namespace {

TEST(TensorMaker, EveryTensorStartsWithAVersionCounterOfItsOwn) {
  const c10::Storage storage = cpu_device().allocate(1, cpu_device().current_stream());
  std::mutex mutex;
  std::vector<at::TensorBase> left_for_another_thread;
  const auto churn = [&](unsigned seed) {
    std::minstd_rand random(seed);
    std::vector<c10::VariableVersion> outliving;
    for (int turn = 0; turn < 200; ++turn) {
      const bool inference = random() % 4 == 0;
      std::vector<at::TensorBase> tensors(1 + (random() % 100));
      TensorMaker maker(c10::kCPU, inference, tensors.size());
      for (at::TensorBase& tensor : tensors) {
        tensor = maker.make(storage, c10::kByte, {1}, {1}, 0);
        c10::VariableVersion counter = tensor.unsafeGetTensorImpl()->version_counter();
        ASSERT_EQ(tensor.is_inference(), inference);
        ASSERT_EQ(counter.enabled(), !inference);
        if (inference) {
          continue;
        }
        ASSERT_EQ(counter.current_version(), 0);
        counter.bump();
        if (random() % 8 == 0) {
          outliving.push_back(counter);
        }
      }
      const std::scoped_lock lock(mutex);
      tensors.swap(left_for_another_thread);
    }
    for (const c10::VariableVersion& counter : outliving) {
      ASSERT_EQ(counter.current_version(), 1);
    }
  };
  const std::jthread other(churn, 1);
  churn(2);
}

TEST(TensorMaker, AnotherThreadMayFreeACounterThatOutlivesItsTensor) {
  const c10::Storage storage = cpu_device().allocate(1, cpu_device().current_stream());
  at::TensorBase tensor = TensorMaker(c10::kCPU, false, 1).make(storage, c10::kByte, {1}, {1}, 0);
  tensor.unsafeGetTensorImpl()->bump_version();
  // Relaxed, so that the counter's reference count alone orders the two threads.
  std::atomic<bool> tensor_is_gone = false;
  const std::jthread other([&, counter = tensor.unsafeGetTensorImpl()->version_counter()] {
    while (!tensor_is_gone.load(std::memory_order_relaxed)) {
      std::this_thread::yield();
    }
    EXPECT_EQ(counter.current_version(), 1);
  });
  tensor.reset();
  tensor_is_gone.store(true, std::memory_order_relaxed);
}

}  // namespace
}  // namespace mtc::test
