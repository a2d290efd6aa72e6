#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/device_work.h"
#include "images/schedule.h"

namespace mtc {

// What is left of a batch's deferred images once their kernels are queued. The transfer's threads
// fill it in, so it may be read only after the transfer has been sent without an error.
class Rendering {
 public:
  // It follows the kernels.
  Event& end() const { return *end_; }
  // The rest is for after end(). The items are numbered through all of the batch's tensors.
  const std::vector<size_t>& left_to_pillow();
  // Fetches a blob back from the device.
  std::string blob(size_t index) const;
  // How many files the kernels have decoded, and how many images they have made.
  size_t decoded_files() const;
  size_t made_images();

 private:
  friend class Renderer;

  std::span<const uint32_t> doubts() const;

  Device* device_ = nullptr;
  std::vector<std::vector<double>> programs_;
  std::vector<images::Item> items_;
  std::vector<images::Blob> blobs_;
  // The buffers that hold the blobs.
  std::vector<c10::Storage> carriers_;
  std::unique_ptr<images::Schedule> schedule_;
  c10::Storage doubts_;
  std::optional<std::vector<size_t>> left_to_pillow_;
  EventPtr end_;
};

// Makes the tensors of deferred images. They are made leaves, and their blobs are carried leaves.
// See Note [Made and carried leaves] and Note [Programs].
class Renderer final : public DeviceWork {
 public:
  struct Job {
    size_t made;
    std::vector<double> program;
  };

  // `blob_leaves` has each blob's leaf.
  Renderer(std::vector<Job> jobs, std::vector<size_t> blob_leaves,
           std::shared_ptr<Rendering> rendering)
      : jobs_(std::move(jobs)),
        blob_leaves_(std::move(blob_leaves)),
        rendering_(std::move(rendering)) {}

  void plan(const Request& request, const Layout& layout, Results& results) override;
  void queue(const DeviceStream& lane) override;

 private:
  std::vector<Job> jobs_;
  std::vector<size_t> blob_leaves_;
  // This is given up in queue(), so that the blobs are freed with the batch's structure.
  std::shared_ptr<Rendering> rendering_;
  // Pinned memory that the device reads or writes until the transfer ends.
  std::vector<c10::Storage> pinned_;
};

}  // namespace mtc
