// Takes the place of engine/flow.cpp under ThreadSanitizer, which cannot see oneTBB's binary hand a
// task to a worker, and so reports every access after that. Suppressing those reports would hide
// all of the workers' races. Here each message gets a thread, and nothing is suppressed.

#include <functional>
#include <future>
#include <list>

#include "engine/flow.h"
#include "engine/gate.h"

namespace mtc {

class Flow::Graph {
 public:
  using Message = std::shared_ptr<Transfer>;

  explicit Graph(int threads) : threads_(threads) {}

  ~Graph() {
    gate_.reset();
    for (std::unique_lock lock(mutex_); !tasks_.empty(); lock.lock()) {
      const std::future<void> task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      task.wait();
    }
  }

  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;

  void run(const Message& transfer) { gate_->hold(transfer); }

  void help(const Message& transfer, size_t steps) {
    for (size_t worker = 0; worker < std::min(steps, threads_); ++worker) {
      spawn([transfer] {
        while (transfer->step()) {
        }
      });
    }
  }

 private:
  void spawn(std::function<void()> work) {
    const std::scoped_lock lock(mutex_);
    tasks_.push_back(std::async(std::launch::async, std::move(work)));
  }

  size_t threads_;
  std::mutex mutex_;
  std::list<std::future<void>> tasks_;
  std::unique_ptr<Gate> gate_ = std::make_unique<Gate>([this](const Message& transfer) {
    spawn([this, transfer] { help(transfer, transfer->open()); });
  });
};

Flow::Flow(int threads) : graph_(std::make_unique<Graph>(threads)) {}

Flow::~Flow() = default;

void Flow::run(const std::shared_ptr<Transfer>& transfer) {
  graph_->run(transfer);
}

void Flow::help(const std::shared_ptr<Transfer>& transfer, size_t steps) {
  graph_->help(transfer, steps);
}

}  // namespace mtc
