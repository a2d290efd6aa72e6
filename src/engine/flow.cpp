#include "engine/flow.h"

#include <oneapi/tbb/flow_graph.h>
#include <oneapi/tbb/task_arena.h>
#include <oneapi/tbb/version.h>
#include <pthread.h>

#include <algorithm>
#include <stdexcept>
#include <thread>

#include "engine/gate.h"

namespace mtc {
namespace {

namespace flow = tbb::flow;
using Message = std::shared_ptr<Transfer>;
using GateNode = flow::async_node<Message, Message>;

// oneTBB throws if it cannot start a worker. The message is queued by then, and our own thread in
// the arena runs it.
template <typename Receiver>
void put(Receiver& receiver, const Message& transfer) {
  try {
    receiver.try_put(transfer);
  } catch (const std::runtime_error&) {
    return;
  }
}

// Built inside the arena, which binds the graph to it.
class Nodes {
 public:
  explicit Nodes(size_t threads)
      : threads_(threads),
        gate_node_(graph_, flow::unlimited,
                   [this](const Message& transfer, GateNode::gateway_type&) { hold(transfer); }),
        open_(graph_, flow::unlimited,
              [this](const Message& transfer) {
                help(transfer, transfer->open());
                return flow::continue_msg();
              }),
        work_(graph_, flow::unlimited,
              [](const Message& transfer) {
                while (transfer->step()) {
                }
                return flow::continue_msg();
              }),
        gate_([this](const Message& transfer) {
          put(gate_node_.gateway(), transfer);
          gate_node_.gateway().release_wait();
        }) {
    flow::make_edge(gate_node_, open_);
  }

  flow::graph& graph() { return graph_; }

  void run(const Message& transfer) {
    if (transfer->gate_open()) {
      put(open_, transfer);
    } else {
      put(gate_node_, transfer);
    }
  }

  void help(const Message& transfer, size_t steps) {
    for (size_t worker = 0; worker < std::min(steps, threads_); ++worker) {
      put(work_, transfer);
    }
  }

 private:
  void hold(const Message& transfer) {
    gate_node_.gateway().reserve_wait();
    try {
      gate_.hold(transfer);
    } catch (const std::exception&) {
      // With no thread to be had, waiting here is the one way left.
      for (Backoff backoff; !transfer->gate_open(); backoff.pause()) {
      }
      put(open_, transfer);
      gate_node_.gateway().release_wait();
    }
  }

  size_t threads_;
  flow::graph graph_;
  GateNode gate_node_;
  flow::function_node<Message> open_;
  flow::function_node<Message> work_;
  Gate gate_;
};

}  // namespace

// With one allowed CPU, oneTBB starts no worker, and a graph that nobody waits on never runs. So
// a thread of ours takes the arena's reserved slot and waits on the graph for as long as it lives.
class Flow::Graph {
 public:
  explicit Graph(int threads) : arena_(threads, 1) {
    arena_.execute([&] { nodes_ = std::make_unique<Nodes>(threads); });
    nodes_->graph().reserve_wait();
    try {
      driver_ = std::thread([this] {
        pthread_setname_np(pthread_self(), "mtc_engine");
        arena_.execute([this] { nodes_->graph().wait_for_all(); });
      });
    } catch (...) {
      nodes_->graph().release_wait();
      throw;
    }
  }

  ~Graph() {
    nodes_->graph().release_wait();
    driver_.join();
  }

  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;

  Nodes& nodes() { return *nodes_; }

 private:
  tbb::task_arena arena_;
  std::unique_ptr<Nodes> nodes_;
  std::thread driver_;
};

Flow::Flow(int threads) : graph_(std::make_unique<Graph>(threads)) {}

Flow::~Flow() = default;

void Flow::run(const std::shared_ptr<Transfer>& transfer) {
  graph_->nodes().run(transfer);
}

void Flow::help(const std::shared_ptr<Transfer>& transfer, size_t steps) {
  graph_->nodes().help(transfer, steps);
}

std::string checked_tbb_version() {
  std::string loaded = TBB_runtime_version();
  if (TBB_runtime_interface_version() < TBB_INTERFACE_VERSION) {
    throw std::runtime_error("oneTBB " + loaded + " is loaded in place of mtc_loader's " +
                             TBB_VERSION_STRING +
                             ". Import mtc_loader before the package that loads the older one.");
  }
  return loaded;
}

}  // namespace mtc
