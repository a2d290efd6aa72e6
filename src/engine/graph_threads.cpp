#include "engine/graph_threads.h"

#include <oneapi/tbb/flow_graph.h>
#include <pthread.h>

#include <system_error>
#include <thread>

#include "engine/cpus.h"

namespace mtc {

// A thread that waits on a graph runs the tasks of that graph's arena, and sleeps when there are
// none. So each member waits on an empty graph, which is held open for as long as it lives.
class GraphThreads::Member {
 public:
  // Runs inside the arena, which binds the graph to it.
  explicit Member(const Cpus& cpus) {
    held_open_.reserve_wait();
    try {
      thread_ = std::thread([this, cpus] {
        pthread_setname_np(pthread_self(), "mtc_engine");
        cpus.bind(0);
        held_open_.wait_for_all();
      });
    } catch (...) {
      held_open_.release_wait();
      throw;
    }
  }

  ~Member() {
    held_open_.release_wait();
    thread_.join();
  }

  Member(const Member&) = delete;
  Member& operator=(const Member&) = delete;

 private:
  tbb::flow::graph held_open_;
  std::thread thread_;
};

// With every slot reserved, the arena asks for no worker.
GraphThreads::GraphThreads(int threads) : arena_(threads + 1, threads + 1) {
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

GraphThreads::~GraphThreads() = default;

int GraphThreads::size() const {
  return static_cast<int>(members_.size());
}

}  // namespace mtc
