#include "python/permits.h"

#include <cerrno>
#include <thread>

#include "python/gil.h"

namespace mtc {

Permits::Permits() {
  sem_init(&count_, 0, 0);
}

Permits::~Permits() {
  sem_destroy(&count_);
}

void Permits::give(double delay_seconds) {
  // A shorter sleep overshoots by more than its length.
  constexpr double kShortestSeconds = 100e-6;
  const std::chrono::duration<double> delay(delay_seconds < kShortestSeconds ? 0 : delay_seconds);
  not_before_.store(Clock::now() + std::chrono::duration_cast<Clock::duration>(delay));
  sem_post(&count_);
}

void Permits::take() {
  const bool taken = sem_trywait(&count_) == 0;
  if (taken && Clock::now() >= not_before_.load()) {
    return;  // Letting go of the GIL could cost a whole switch interval.
  }
  without_gil([&] {
    while (!taken && sem_wait(&count_) != 0 && errno == EINTR) {
    }
    std::this_thread::sleep_until(not_before_.load());
  });
}

}  // namespace mtc
