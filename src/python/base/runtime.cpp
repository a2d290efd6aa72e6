#include "python/base/runtime.h"

#include <pthread.h>
#include <pybind11/pybind11.h>

#include "python/base/gil.h"
#include "python/base/hooks.h"

namespace mtc {
namespace {

struct Process {
  Engine* engine = nullptr;
  int generation = 0;
  // A forked child inherits oneTBB's records of threads that it does not have, so it must not use
  // oneTBB.
  bool threads_allowed = true;
};

void forget_engine_in_child();

Process& process() {
  static Process instance;
  [[maybe_unused]] static const int registered =
      pthread_atfork(nullptr, nullptr, forget_engine_in_child);
  return instance;
}

void forget_engine_in_child() {
  Process& self = process();
  self.threads_allowed &= self.engine == nullptr || !self.engine->has_started_threads();
  self.engine = nullptr;
  ++self.generation;
}

}  // namespace

Engine& engine() {
  Process& self = process();
  // The hook is Python code, during which another thread may make the engine.
  const int ranks = self.engine == nullptr ? call(hooks().local_ranks).cast<int>() : 0;
  if (self.engine == nullptr) {
    self.engine = new Engine(settings_from_environment(ranks));
    if (!self.threads_allowed) {
      self.engine->stop_threads();
    }
  }
  return *self.engine;
}

int process_generation() {
  return process().generation;
}

void wait_for(Event& event) {
  for (Backoff backoff; !event.done();) {
    without_gil([&] {
      const Deadline deadline = Clock::now() + kSignalInterval;
      while (!event.done() && backoff.pause(deadline)) {
      }
    });
    if (PyErr_CheckSignals() != 0) {
      throw pybind11::error_already_set();
    }
  }
}

void wait_for(const std::shared_ptr<Transfer>& transfer, Phase phase) {
  Engine& ours = engine();
  for (bool reached = transfer->reached(phase); !reached;) {
    without_gil([&] { reached = ours.advance(transfer, phase, Clock::now() + kSignalInterval); });
    if (!reached && PyErr_CheckSignals() != 0) {
      throw pybind11::error_already_set();
    }
  }
}

void stop_engine_threads() {
  Process& self = process();
  self.threads_allowed = false;
  if (self.engine != nullptr) {
    without_gil([&] { self.engine->stop_threads(); });
  }
}

}  // namespace mtc
