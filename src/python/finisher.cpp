#include "python/finisher.h"

#include <c10/core/StreamGuard.h>

#include "python/gil.h"
#include "python/out.h"
#include "python/scalars.h"
#include "python/tensor_object.h"

namespace mtc {
namespace {

py::object call_transform(py::handle function, const py::object& batch) {
  try {
    return call(function, batch);
  } catch (py::error_already_set& error) {
    if (!error.matches(PyExc_StopIteration)) {
      throw;
    }
    // It would pass for the end of the source.
    py::raise_from(error, PyExc_RuntimeError, "the transform raised StopIteration");
    throw py::error_already_set();
  }
}

}  // namespace

void use_on(py::handle batch, const DeviceStream& consumer, bool tracked) {
  const Tree tree = outline_of(batch, py::frozenset(py::tuple()));
  for (const Node& node : tree.nodes()) {
    PyObject* object = node.object.ptr();
    if (node.kind != NodeKind::kObject || is_builtin_scalar(object)) {
      continue;
    }
    if (tracked && is_tensor_or_parameter(object) && has_plain_storage(tensor_of(object))) {
      if (tensor_of(object).device() == consumer.device->id()) {
        consumer.device->use_on(tensor_of(object).storage(), consumer.stream);
      }
    } else {
      call(hooks().use_on_current_stream, node.object, py::bool_(tracked), py::bool_(true));
    }
  }
}

py::object Finisher::finish(Entry& entry, Copy& copy, const py::tuple& steps) {
  const DeviceStream consumer = current_stream_of(copy.target());
  if (!entry.taken) {
    if (steps[0].is_none()) {
      entry.batch = copy.take();
    } else {
      transform(entry, copy, steps[0], consumer);
    }
    entry.taken = true;
    entry.taken_on = entry.taken_on.value_or(consumer.stream);
  }
  // Only after an interrupt can that be another stream of the consumer's.
  if (entry.taken_on && entry.taken_on != consumer.stream) {
    consumer.device->wait(consumer.stream, *consumer.device->record(*entry.taken_on));
    use_on(entry.batch, consumer, consumer.device->tracks_use());
  }
  if (!steps[1].is_none()) {
    entry.batch = write_out(entry.batch, steps[1], copy.device(), copy.exclude(), consumer);
  }
  return std::exchange(entry.batch, py::none());
}

void Finisher::transform(Entry& entry, Copy& copy, py::handle function,
                         const DeviceStream& consumer) {
  Device& device = *consumer.device;
  // Where the allocator cannot be told of a second stream, there is no overlap.
  const bool overlaps =
      !device.is_host() && device.tracks_use() && !device.is_capturing(consumer.stream);
  const c10::Stream stream = overlaps ? device.stream(Lane::kTransform) : consumer.stream;
  if (overlaps && follows_consumer_) {
    device.wait(stream, *device.record(consumer.stream));
    follows_consumer_ = false;
  }
  const c10::StreamGuard guard(stream);
  const py::object batch = copy.take();
  // It may work in place, so it is never called twice.
  entry.spent = true;
  entry.batch = call_transform(function, batch);
  entry.spent = false;
  entry.taken_on = stream;
  has_transformed_ = true;
}

}  // namespace mtc
