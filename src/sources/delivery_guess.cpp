#include "sources/delivery_guess.h"

#include <algorithm>

namespace mtc {

void DeliveryGuess::note_delivery(const FinishedBatch& batch) {
  const auto [group, worker] = batch.maker;
  if (worker >= workers_.size()) {
    return;
  }
  if (latest_ && latest_->group == group) {
    for (uint32_t other = after(latest_->worker); other != worker; other = after(other)) {
      workers_[other].passed_over = true;
    }
  } else {
    std::ranges::fill(workers_, Worker());
  }
  workers_[worker] = {.last_delivered = batch.number, .passed_over = false};
  latest_ = batch.maker;
}

std::vector<FinishedBatch> DeliveryGuess::upcoming(std::vector<FinishedBatch> finished,
                                                   size_t count) const {
  if (!latest_) {
    return {};
  }
  const Maker latest = *latest_;
  std::erase_if(finished, [&](const FinishedBatch& batch) {
    return batch.maker.group != latest.group || batch.maker.worker >= workers_.size() ||
           batch.number <= workers_[batch.maker.worker].last_delivered;
  });
  std::ranges::sort(finished, {}, &FinishedBatch::number);
  if (!in_order_) {
    finished.resize(std::min(finished.size(), count));
    return finished;
  }
  std::vector<FinishedBatch> batches;
  for (uint32_t worker = after(latest.worker); count > 0 && !finished.empty();
       worker = after(worker)) {
    const auto oldest = std::ranges::find(
        finished, worker, [](const FinishedBatch& batch) { return batch.maker.worker; });
    if (oldest != finished.end()) {
      batches.push_back(*oldest);
      finished.erase(oldest);
      --count;
    } else if (!workers_[worker].passed_over) {
      --count;
    }
  }
  return batches;
}

}  // namespace mtc
