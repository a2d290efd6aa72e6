#include "engine/crew.h"

#include <oneapi/tbb/flow_graph.h>
#include <pthread.h>

#include <system_error>
#include <thread>

#include "engine/cpus.h"

namespace mtc {

// A thread that waits on a graph runs the tasks of that graph's arena, and sleeps when there are
// none. So each member waits on an empty graph, which is held open for as long as it lives.
class Crew::Member {
 public:
  // Runs inside the arena, which binds the graph to it.
  explicit Member(const Cpus& cpus) {
    shift_.reserve_wait();
    try {
      thread_ = std::thread([this, cpus] {
        pthread_setname_np(pthread_self(), "mtc_engine");
        cpus.bind(0);
        shift_.wait_for_all();
      });
    } catch (...) {
      shift_.release_wait();
      throw;
    }
  }

  ~Member() {
    shift_.release_wait();
    thread_.join();
  }

  Member(const Member&) = delete;
  Member& operator=(const Member&) = delete;

 private:
  tbb::flow::graph shift_;
  std::thread thread_;
};

// With every slot reserved, the arena asks for no worker.
Crew::Crew(int threads) : arena_(threads + 1, threads + 1) {
  const Cpus cpus = Cpus::of_process();
  arena_.execute([&] {
    try {
      while (size() < threads) {
        members_.emplace_back(cpus);
      }
    } catch (const std::system_error&) {
      if (members_.empty()) {
        throw;
      }
    }
  });
}

Crew::~Crew() = default;

int Crew::size() const {
  return static_cast<int>(members_.size());
}

}  // namespace mtc
