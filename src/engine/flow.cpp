#include "engine/flow.h"

#include <oneapi/tbb/concurrent_queue.h>
#include <oneapi/tbb/flow_graph.h>
#include <oneapi/tbb/version.h>

#include <algorithm>
#include <atomic>
#include <stdexcept>
#include <tuple>
#include <vector>

#include "engine/graph_threads.h"
#include "engine/producer_wait.h"

namespace mtc {
namespace {

namespace flow = tbb::flow;
using TransferPtr = std::shared_ptr<Transfer>;

// A transfer has this many slices in the graph at once, and each that is sent lets in another. So
// transfers take turns, and a small one does not wait for all of a large one.
constexpr size_t kSlicesAtOnce = 4;

// A planned transfer, with the counts that tell a node when the last of a fan-out has arrived.
struct Job {
  explicit Job(TransferPtr planned)
      : transfer(std::move(planned)),
        parts_left(transfer->slices()),
        groups_left(transfer->groups()),
        next_slice(chains()),
        branches_left(chains() + 1) {
    for (size_t slice = 0; slice < parts_left.size(); ++slice) {
      parts_left[slice] = transfer->parts(slice);
    }
  }

  // A chain is a first slice, and those that are let in after it.
  size_t chains() const { return std::min(transfer->slices(), kSlicesAtOnce); }

  TransferPtr transfer;
  std::vector<std::atomic<size_t>> parts_left;
  std::atomic<size_t> groups_left;
  std::atomic<size_t> next_slice;
  // One for each chain, and one for the tensors.
  std::atomic<size_t> branches_left;
};

using JobPtr = std::shared_ptr<Job>;

struct Slice {
  JobPtr job;
  size_t index = 0;
};

struct Part {
  Slice slice;
  size_t index = 0;
};

struct Group {
  JobPtr job;
  size_t index = 0;
};

// Staging keeps every thread busy, so all else goes first: the stages that feed the bus, and
// then the tensors, which the caller puts into its structure while the staging goes on.
constexpr flow::node_priority_t kTensors = 1;
constexpr flow::node_priority_t kUrgent = 2;

// A node that emits any number of messages on each of its ports.
template <typename Input, typename... Outputs>
using Node = flow::multifunction_node<Input, std::tuple<Outputs...>>;

// Built inside the arena of GraphThreads, which binds the graph to it.
class Nodes {
 public:
  Nodes(int threads, size_t most_to_fill) : threads_(threads), limiter_(graph_, most_to_fill) {
    using flow::make_edge;
    using flow::output_port;
    make_edge(await_producers_, plan_);
    make_edge(output_port<0>(plan_), split_);
    make_edge(output_port<0>(split_), route_);
    make_edge(output_port<0>(route_), queue_);
    make_edge(queue_, limiter_);
    make_edge(limiter_, take_block_);
    make_edge(output_port<0>(take_block_), stage_);
    make_edge(output_port<1>(route_), stage_);
    make_edge(output_port<0>(stage_), send_);
    make_edge(output_port<0>(send_), limiter_.decrementer());
    make_edge(output_port<1>(send_), route_);
    make_edge(output_port<2>(send_), join_);
    make_edge(output_port<1>(split_), make_tensors_);
    make_edge(output_port<0>(make_tensors_), join_);
    make_edge(output_port<0>(join_), finish_);
  }

  ~Nodes() { graph_.wait_for_all(); }
  Nodes(const Nodes&) = delete;
  Nodes& operator=(const Nodes&) = delete;

  void run(const TransferPtr& transfer) {
    if (transfer->producers_done()) {
      plan_.try_put(transfer);
    } else {
      await_producers_.try_put(transfer);
    }
  }

  void plan_here(const TransferPtr& transfer) {
    transfer->plan(threads_);
    split(transfer, route_, make_tensors_);
  }

  void run_aside(const std::function<void()>& work) { aside_.try_put(work); }

  bool help() { return make_oldest(join_) || fill_oldest(send_); }

 private:
  template <typename Slices, typename Groups>
  void split(const TransferPtr& transfer, Slices& route, Groups& make_tensors) {
    const auto job = std::make_shared<Job>(transfer);
    for (size_t slice = 0; slice < job->chains(); ++slice) {
      route.try_put({.job = job, .index = slice});
    }
    for (size_t group = 0; group < transfer->groups(); ++group) {
      groups_.push({.job = job, .index = group});
      make_tensors.try_put({});
    }
  }

  // Returns false if no group was waiting.
  template <typename Receiver>
  bool make_oldest(Receiver& join) {
    Group group;
    if (!groups_.try_pop(group)) {
      return false;
    }
    group.job->transfer->make_tensors(group.index);
    if (--group.job->groups_left == 0) {
      group.job->transfer->publish_tensors();
      join.try_put(group.job);
    }
    return true;
  }

  // Finds the slice's memory, and asks for each of its parts to be filled.
  template <typename Receiver>
  void open(const Slice& slice, Receiver& stage) {
    Transfer& transfer = *slice.job->transfer;
    transfer.find_memory(slice.index);
    const size_t parts = transfer.parts(slice.index);
    for (size_t part = 0; part < parts; ++part) {
      parts_.push({.slice = slice, .index = part});
      stage.try_put({});
    }
  }

  // Returns false if no part was waiting.
  template <typename Receiver>
  bool fill_oldest(Receiver& filled_slices) {
    Part part;
    if (!parts_.try_pop(part)) {
      return false;
    }
    const auto& [job, slice] = part.slice;
    job->transfer->stage(slice, part.index);
    if (--job->parts_left[slice] == 0) {
      filled_slices.try_put(part.slice);
    }
    return true;
  }

  void hold(const TransferPtr& transfer) {
    await_producers_.gateway().reserve_wait();
    try {
      producer_wait_.hold(transfer);
    } catch (const std::exception&) {
      // With no thread to be had, waiting here is the one way left.
      for (Backoff backoff; !transfer->producers_done(); backoff.pause()) {
      }
      pass(transfer);
    }
  }

  void pass(const TransferPtr& transfer) {
    await_producers_.gateway().try_put(transfer);
    await_producers_.gateway().release_wait();
  }

  int threads_;
  flow::graph graph_;

  flow::async_node<TransferPtr, TransferPtr> await_producers_{
      graph_, flow::unlimited,
      [this](const TransferPtr& transfer, auto& /*gateway*/) noexcept { hold(transfer); }, kUrgent};

  Node<TransferPtr, TransferPtr> plan_{graph_, flow::unlimited,
                                       [this](const TransferPtr& transfer, auto& ports) noexcept {
                                         if (transfer->claim()) {
                                           transfer->plan(threads_);
                                           std::get<0>(ports).try_put(transfer);
                                         }
                                       },
                                       kUrgent};

  Node<TransferPtr, Slice, flow::continue_msg> split_{
      graph_, flow::unlimited,
      [this](const TransferPtr& transfer, auto& ports) noexcept {
        split(transfer, std::get<0>(ports), std::get<1>(ports));
      },
      kUrgent};

  // A slice that needs no block from the pool waits for none.
  Node<Slice, Slice, flow::continue_msg> route_{graph_, flow::unlimited,
                                                [this](const Slice& slice, auto& ports) noexcept {
                                                  if (slice.job->transfer->uses_pool()) {
                                                    std::get<0>(ports).try_put(slice);
                                                  } else {
                                                    open(slice, std::get<1>(ports));
                                                  }
                                                },
                                                kUrgent};

  flow::queue_node<Slice> queue_{graph_};
  flow::limiter_node<Slice> limiter_;

  // While every other block is on the bus, this waits for the oldest copy. Nothing else has to
  // watch for copies to end, and only one thread is ever held up.
  Node<Slice, flow::continue_msg> take_block_{
      graph_, flow::serial,
      [this](const Slice& slice, auto& ports) noexcept { open(slice, std::get<0>(ports)); },
      kUrgent};

  // Each message has one part filled, but does not say which. oneTBB runs tasks in no set order,
  // and the bus waits for the oldest slice. A waiting caller takes parts from here too.
  tbb::concurrent_queue<Part> parts_;
  Node<flow::continue_msg, Slice> stage_{
      graph_, flow::unlimited,
      [this](flow::continue_msg, auto& ports) noexcept { fill_oldest(std::get<0>(ports)); }};

  // Not serial, because a copy from pageable memory holds its thread until it ends.
  Node<Slice, flow::continue_msg, Slice, JobPtr> send_{
      graph_, flow::unlimited,
      [](const Slice& slice, auto& ports) noexcept {
        Transfer& transfer = *slice.job->transfer;
        transfer.send(slice.index);
        if (transfer.uses_pool()) {
          std::get<0>(ports).try_put({});
        }
        const size_t next = slice.job->next_slice++;
        if (next < transfer.slices() && !transfer.failed()) {
          std::get<1>(ports).try_put({.job = slice.job, .index = next});
        } else {
          std::get<2>(ports).try_put(slice.job);
        }
      },
      kUrgent};

  // As with the parts, a waiting caller takes groups from here too.
  tbb::concurrent_queue<Group> groups_;
  Node<flow::continue_msg, JobPtr> make_tensors_{
      graph_, flow::unlimited,
      [this](flow::continue_msg, auto& ports) noexcept { make_oldest(std::get<0>(ports)); },
      kTensors};

  // A join_node pairs one message from each port, and the number of chains varies.
  Node<JobPtr, TransferPtr> join_{graph_, flow::unlimited,
                                  [](const JobPtr& job, auto& ports) noexcept {
                                    if (--job->branches_left == 0) {
                                      std::get<0>(ports).try_put(job->transfer);
                                    }
                                  },
                                  kUrgent};

  flow::function_node<TransferPtr> finish_{graph_, flow::unlimited,
                                           [](const TransferPtr& transfer) noexcept {
                                             transfer->finish();
                                             return flow::continue_msg();
                                           },
                                           kUrgent};

  // This node has no edges. It pins the staging pool while a first load reads its headers.
  flow::function_node<std::function<void()>> aside_{graph_, flow::unlimited,
                                                    [](const std::function<void()>& work) noexcept {
                                                      work();
                                                      return flow::continue_msg();
                                                    }};

  ProducerWait producer_wait_{[](Transfer& transfer) { return transfer.producers_done(); },
                              [this](const TransferPtr& transfer) { pass(transfer); }};
};

}  // namespace

class Flow::Graph {
 public:
  Graph(int threads, size_t most_to_fill) : threads_(threads) {
    threads_.arena().execute(
        [&] { nodes_ = std::make_unique<Nodes>(threads_.size(), most_to_fill); });
  }

  Nodes& nodes() { return *nodes_; }

 private:
  GraphThreads threads_;
  std::unique_ptr<Nodes> nodes_;
};

Flow::Flow(int threads, size_t most_to_fill)
    : graph_(std::make_unique<Graph>(threads, most_to_fill)) {}

Flow::~Flow() = default;

void Flow::run(const TransferPtr& transfer) noexcept {
  graph_->nodes().run(transfer);
}

void Flow::plan_here(const TransferPtr& transfer) noexcept {
  graph_->nodes().plan_here(transfer);
}

void Flow::run_aside(const std::function<void()>& work) noexcept {
  graph_->nodes().run_aside(work);
}

bool Flow::help() noexcept {
  return graph_->nodes().help();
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
