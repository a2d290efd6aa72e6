#pragma once

#include <memory>

#include "engine/engine.h"

namespace mtc {

// How often a thread that waits without the GIL looks for Ctrl-C.
inline constexpr auto kSignalInterval = std::chrono::milliseconds(100);

// Every function in this file needs the GIL.

// This process's engine, made on first use and never destroyed. A forked child gets its own.
Engine& engine();

// A number that changes in a forked child, where nothing that the parent's engine owns may be
// touched.
int process_generation();

// A base class for objects that only the process which made them may use.
class OwnedByProcess {
 public:
  bool inherited() const { return generation_ != process_generation(); }

 private:
  int generation_ = process_generation();
};

// Leaks what a forked child has inherited: its locks, threads and GPU memory were the parent's.
struct DeleteUnlessInherited {
  void operator()(auto* object) const {
    if (!object->inherited()) {
      delete object;
    }
  }
};

template <typename T>
using OwnProcessPtr = std::unique_ptr<T, DeleteUnlessInherited>;

// These wait with the GIL released, and raise what a signal handler raises, such as Ctrl-C's error.
void wait_for(const std::shared_ptr<Transfer>& transfer, Phase phase);
void wait_for(Event& event);

void stop_engine_threads();

}  // namespace mtc
