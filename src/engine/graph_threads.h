#pragma once

#include <oneapi/tbb/task_arena.h>

#include <list>

namespace mtc {

// A oneTBB arena, and threads of our own that run its tasks. oneTBB's workers are kept out: they
// start one another where a failure aborts the process, there are none with one allowed CPU, and
// they take the affinity of a thread that OpenMP may have bound.
class GraphThreads {
 public:
  // Makes do with the threads that can be started. Throws std::system_error if none can.
  explicit GraphThreads(int threads);
  // The arena's graphs must be gone.
  ~GraphThreads();
  GraphThreads(const GraphThreads&) = delete;
  GraphThreads& operator=(const GraphThreads&) = delete;

  int size() const;
  // The arena has room for one thread besides those of this class.
  tbb::task_arena& arena() { return arena_; }

 private:
  class Member;

  tbb::task_arena arena_;
  std::list<Member> members_;
};

}  // namespace mtc
