#include "python/queue/source_iterator.h"

#include <utility>

#include "device/backends.h"
#include "plan/limits.h"
#include "python/base/errors.h"
#include "python/base/gil.h"

namespace mtc {
namespace {

thread_local PyObject* asker = nullptr;

// Whether an error belongs to the batch. Ctrl-C belongs to the loop instead, and is only ever
// raised on the consumer's thread.
bool is_the_batchs(const py::error_already_set& error, bool on_consumers_thread) {
  return !on_consumers_thread || error.matches(PyExc_Exception);
}

// See Note [Uploads in the caller's stream].
bool can_upload_in_current_stream(Device& target, const Walk& walk) {
  if (target.is_host() || walk.tally.bytes > kMaxBriefGatherBytes) {
    return false;
  }
  const auto visit = target.visit();
  const c10::Stream stream = target.current_stream();
  // An allocator that ignores recordStream needs the outputs copied at delivery.
  return target.is_idle(stream) && !target.is_capturing(stream) && target.tracks_use();
}

}  // namespace

py::object current_asker() {
  return py::reinterpret_borrow<py::object>(asker == nullptr ? Py_None : asker);
}

SourceIterator::SourceIterator(Parts parts)
    : parts_(std::move(parts)), target_(&device_for(parts_.spec.destination.device)) {}

SourceIterator::~SourceIterator() {
  stop_uploads();
  let_go(parts_.iterator);
}

void SourceIterator::read(QueuedBatch& pulled, bool on_consumers_thread) const {
  PyObject* outer = std::exchange(asker, parts_.asker.ptr());
  const Deadline began = Clock::now();
  PyObject* item = parking_at_exit([&] { return PyIter_Next(parts_.iterator.ptr()); });
  pulled.source_seconds += seconds_between(began, Clock::now());
  asker = outer;
  if (item != nullptr) {
    pulled.batch = py::reinterpret_steal<py::object>(item);
  } else if (PyErr_Occurred() == nullptr) {
    pulled.is_end = true;
  } else if (const py::error_already_set error; is_the_batchs(error, on_consumers_thread)) {
    pulled.error = exception_of(error);
  } else {
    throw py::error_already_set(error);
  }
  pulled.is_private = parts_.from_workers;
  pulled.is_read = true;
}

void SourceIterator::start_copy(QueuedBatch& pulled, bool on_consumers_thread) {
  const Deadline began = Clock::now();
  if (!pulled.copy) {
    try {
      pulled.is_packet = parts_.from_workers && py::isinstance<Packet>(pulled.batch);
      pulled.copy =
          pulled.is_packet ? copy_packet(pulled) : copy_batch(pulled.batch, on_consumers_thread);
    } catch (const py::error_already_set& error) {
      if (!is_the_batchs(error, on_consumers_thread)) {
        throw;
      }
      pulled.error = exception_of(error);
    } catch (const std::exception&) {
      pulled.error = exception_of(std::current_exception());
    }
  }
  pulled.copy_start_seconds += seconds_between(began, Clock::now());
  if (pulled.copy && parts_.stages_at_once) {
    pulled.copy->send();
  }
}

CopyPtr SourceIterator::copy_batch(py::object batch, bool on_consumers_thread) const {
  if (!parts_.pin_objects.is_none()) {
    batch = call(parts_.pin_objects, batch);
  }
  const bool cuda_in_use = !target_->is_host() || call(parts_.uses_cuda).cast<bool>();
  Walk walk = walk_batch(batch, parts_.spec);
  // The stream is asked after the walk, in which the batch's own code may have queued work.
  const bool is_idle = on_consumers_thread && can_upload_in_current_stream(*target_, walk);
  return CopyPtr(new Copy(std::move(walk), parts_.spec,
                          {.settled = is_idle || parts_.from_workers || parts_.spec.pins,
                           .cuda_in_use = cuda_in_use,
                           .stream_is_idle = is_idle}));
}

CopyPtr SourceIterator::copy_packet(QueuedBatch& pulled) {
  const auto& packet = pulled.batch.cast<const Packet&>();
  const bool pin_results = parts_.spec.pins && target_->is_host();
  const bool is_readable = target_->is_host() || packet.slot->memory().pinned() ||
                           call(parts_.pin_slot, pulled.batch).cast<bool>();
  if (!is_readable) {
    stop_uploads();
  }
  std::shared_ptr<EarlyUpload> early = is_readable ? claim_upload(*packet.slot) : nullptr;
  pulled.was_early = early != nullptr;
  Walk walk = walk_slot(packet.slot, packet.objects, parts_.spec, true);
  walk.early = std::move(early);
  return CopyPtr(
      new Copy(std::move(walk), parts_.spec,
               {.settled = true, .cuda_in_use = pin_results, .pin_results = pin_results}));
}

std::shared_ptr<EarlyUpload> SourceIterator::claim_upload(const Slot& slot) {
  const std::optional<FinishedBatch> mark = slot.mark();
  if (parts_.uploads == 0 || !mark) {
    return nullptr;
  }
  // The slot file comes from the packet, because persistent workers keep the file of the prefetcher
  // that started them.
  if (!uploads_ || uploads_->uploader->file() != slot.file()) {
    stop_uploads();
    std::shared_ptr<EarlyUploader> uploader = engine().start_uploader(
        slot.file(), *target_, DeliveryGuess(parts_.workers, parts_.in_order), parts_.uploads);
    if (!uploader) {
      return nullptr;
    }
    uploads_.reset(new Uploads(std::move(uploader)));
  }
  EarlyUploader::Claim claim = uploads_->uploader->claim(*mark);
  if (!claim.valid()) {
    return nullptr;
  }
  if (claim.wait_for(std::chrono::seconds(0)) != std::future_status::ready) {
    without_gil([&] { claim.wait(); });
  }
  return claim.get();
}

void SourceIterator::resume_uploads() {
  if (uploads_) {
    uploads_->uploader->resume();
  }
}

size_t SourceIterator::waiting_uploads() const {
  return uploads_ && !uploads_->inherited() ? uploads_->uploader->size() : 0;
}

SourceIterator::Uploads::~Uploads() {
  without_gil([&] { uploader->stop(); });
}

int SourceIterator::traverse(visitproc visit, void* arg) const {
  for (const py::object* held : {&parts_.iterator, &parts_.asker, &parts_.pin_objects,
                                 &parts_.pin_slot, &parts_.uses_cuda}) {
    Py_VISIT(held->ptr());
  }
  return 0;
}

}  // namespace mtc
