#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "engine/early_uploader.h"
#include "python/queue/queued_batch.h"
#include "python/slot/hand_off.h"

namespace mtc {

// The `asker` of the SourceIterator that is inside the source's next() on this thread, or None. Our
// code inside that call, such as the unpickling of a worker's message, learns from it what the
// queue can take.
py::object current_asker();

// One iterator of a source, and the way in which its batches are copied. The GIL guards every
// member.
class SourceIterator {
 public:
  // `_C.pyi` describes each part. An object that is not needed is None.
  struct Parts {
    py::object iterator;
    Spec spec;
    py::object asker;
    py::object pin_objects;
    py::object pin_slot;
    py::object uses_cuda;
    bool from_workers = false;
    bool stages_at_once = false;
    size_t uploads = 0;
    uint32_t workers = 0;
    bool in_order = true;
  };

  explicit SourceIterator(Parts parts);
  ~SourceIterator();
  SourceIterator(const SourceIterator&) = delete;
  SourceIterator& operator=(const SourceIterator&) = delete;

  // Stores the iterator's next batch, its error or its end. On the consumer's thread, Ctrl-C and
  // the like pass through, and store nothing.
  void read(QueuedBatch& pulled, bool on_consumers_thread) const;
  // Stores the batch's copy, or the error of starting it. Ctrl-C passes through in the same way.
  void start_copy(QueuedBatch& pulled, bool on_consumers_thread);

  bool is_from_workers() const { return parts_.from_workers; }
  // The queue calls this after each delivery, to let the next early upload begin.
  void resume_uploads();
  // Drops the early uploads and ends their thread. The next packet starts them again.
  void stop_uploads() { const auto stopped = std::move(uploads_); }
  size_t waiting_uploads() const;

  int traverse(visitproc visit, void* arg) const;

 private:
  struct Uploads : OwnedByProcess {
    explicit Uploads(std::shared_ptr<EarlyUploader> started) : uploader(std::move(started)) {}
    ~Uploads();
    Uploads(const Uploads&) = delete;
    Uploads& operator=(const Uploads&) = delete;

    std::shared_ptr<EarlyUploader> uploader;
  };

  CopyPtr copy_batch(py::object batch, bool on_consumers_thread) const;
  CopyPtr copy_packet(QueuedBatch& pulled);
  std::shared_ptr<EarlyUpload> claim_upload(const Slot& slot);

  Parts parts_;
  Device* target_;
  OwnProcessPtr<Uploads> uploads_;
};

}  // namespace mtc
