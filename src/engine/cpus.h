#pragma once

#include <sched.h>
#include <sys/types.h>

namespace mtc {

// A set of CPUs. It is empty where it is not known.
class Cpus {
 public:
  Cpus() = default;

  // Those that a thread may run on. 0 stands for the caller.
  static Cpus of(pid_t thread);
  // Those that the process was given. OMP_PROC_BIND narrows the main thread to a few of them, and
  // every thread that it starts inherits that.
  static Cpus of_process();

  int count() const { return CPU_COUNT(&set_); }
  bool operator==(const Cpus& other) const { return CPU_EQUAL(&set_, &other.set_); }

  // Changes nothing if none of these CPUs can be used.
  void bind(pid_t thread) const { sched_setaffinity(thread, sizeof(set_), &set_); }

 private:
  cpu_set_t set_{};
};

}  // namespace mtc
