#pragma once

#include <c10/util/FunctionRef.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace mtc {

// Note [Shared gathers]
// A table's rows are read while the caller waits, as its step may write to them. Each is a miss in
// the cache and the TLB, so many threads are far quicker than one. The graph does not suit a few
// MiB of them: passing from node to node takes longer than the gather, and its threads then spin
// for about a millisecond, which slows a step that shares a core with one of them. So the caller
// runs every stage, and threads that soon sleep again only take shares of the filling. The same
// goes for a few MiB of any batch while the caller's stream is idle, as the step waits for those
// too.

// The threads that help with such a gather. They start on first use.
class GatherThreads {
 public:
  explicit GatherThreads(int helpers) : to_start_(helpers) {}
  ~GatherThreads();
  GatherThreads(const GatherThreads&) = delete;
  GatherThreads& operator=(const GatherThreads&) = delete;

  // Calls `work`, which must not throw, once for each share, and returns when all calls have. The
  // caller does whatever no helper does, and everything while another caller has the helpers.
  void run(size_t shares, c10::function_ref<void(size_t)> work) noexcept;

 private:
  void start_threads() noexcept;
  void serve();
  // Returns false if no share was left.
  bool take_share();

  // Held by the caller who has the helpers.
  std::mutex mutex_;
  int to_start_;
  std::vector<std::thread> threads_;
  // Only a thread that has claimed a share may look at it.
  c10::function_ref<void(size_t)> work_;
  std::atomic<size_t> unclaimed_ = 0;
  std::atomic<size_t> unfinished_ = 0;
  std::atomic<uint32_t> calls_ = 0;
  std::atomic<bool> closing_ = false;
};

}  // namespace mtc
