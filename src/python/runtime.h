#pragma once

#include <memory>

#include "engine/engine.h"

namespace mtc {

// How often a thread that waits without the GIL looks for Ctrl-C.
inline constexpr auto kSignalInterval = std::chrono::milliseconds(100);

// All of these need the GIL.

// This process's engine, made on first use and never destroyed. A forked child gets its own.
Engine& engine();

// Changes in a forked child, where nothing that the parent's engine owns may be touched.
int process_generation();

// A base for what belongs to the process that made it.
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

// Engine::advance, with the GIL released and Ctrl-C heard.
void wait_for(const std::shared_ptr<Transfer>& transfer, Phase phase);
void wait_for(Event& event);

void stop_engine_threads();

}  // namespace mtc
