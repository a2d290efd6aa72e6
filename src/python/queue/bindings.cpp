#include "python/queue/bindings.h"

#include <ATen/CPUGeneratorImpl.h>
#include <pybind11/stl.h>

#include <memory>

#include "device/backends.h"
#include "python/base/errors.h"
#include "python/base/gil.h"
#include "python/queue/batch_queue.h"
#include "python/queue/state_copy.h"
#include "python/queue/thread_state.h"

namespace mtc {
namespace {

// The result is null while pybind11 is still making the object. The garbage collector can visit it
// even then.
BatchQueue* queue_of(PyObject* self) {
  auto* instance = reinterpret_cast<py::detail::instance*>(self);
  const bool is_made = instance->simple_layout && instance->simple_holder_constructed;
  return is_made ? static_cast<BatchQueue*>(instance->simple_value_holder[0]) : nullptr;
}

PyObject* next_batch(PyObject* self) {
  try {
    BatchQueue* queue = queue_of(self);
    return queue == nullptr ? nullptr : queue->next().release().ptr();
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const std::exception&) {
    set_error(exception_of(std::current_exception()));
  }
  return nullptr;
}

// Makes the queue an iterator whose next() is one C call, and shows the collector what it holds.
void set_up_queue_type(PyHeapTypeObject* heap_type) {
  PyTypeObject& type = heap_type->ht_type;
  type.tp_iter = PyObject_SelfIter;
  type.tp_iternext = next_batch;
  type.tp_flags |= Py_TPFLAGS_HAVE_GC;
  type.tp_traverse = [](PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    const BatchQueue* queue = queue_of(self);
    return queue == nullptr ? 0 : queue->traverse(visit, arg);
  };
  type.tp_clear = [](PyObject* self) {
    if (BatchQueue* queue = queue_of(self)) {
      queue->close();
    }
    return 0;
  };
}

void attach(BatchQueue& queue, const py::iterator& iterator, const Spec& spec,
            const py::kwargs& parts) {
  queue.attach({.iterator = iterator,
                .spec = spec,
                .asker = parts["asker"],
                .pin_objects = parts["pin_objects"],
                .pin_slot = parts["pin_slot"],
                .uses_cuda = parts["uses_cuda"],
                .from_workers = parts["from_workers"].cast<bool>(),
                .stages_at_once = parts["stages_at_once"].cast<bool>(),
                .uploads = parts["uploads"].cast<size_t>(),
                .workers = parts["workers"].cast<uint32_t>(),
                .in_order = parts["in_order"].cast<bool>()});
}

// Resets the lock of torch's global generator in a forked child, where the thread that held it does
// not exist.
void unlock_default_generator() {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  std::construct_at(&generator.mutex());
}

}  // namespace

void bind_queue(py::module_& module) {
  py::class_<Totals, std::shared_ptr<Totals>>(module, "Totals", py::module_local())
      .def(py::init<>())
      .def("add_wait", &Totals::add_wait)
      .def_readonly("batches", &Totals::batches)
      .def_readonly("worker_batches", &Totals::worker_batches)
      .def_readonly("early_batches", &Totals::early_batches)
      .def_readonly("bytes", &Totals::bytes)
      .def_readonly("packed_tensors", &Totals::packed_tensors)
      .def_readonly("large_tensors", &Totals::large_tensors)
      .def_readonly("own_to_leaves", &Totals::own_to_leaves)
      .def_readonly("deferred_images", &Totals::deferred_images)
      .def_readonly("decoded_images", &Totals::decoded_images)
      .def_readonly("redone_images", &Totals::redone_images)
      .def_readonly("source_seconds", &Totals::source_seconds)
      .def_readonly("staging_seconds", &Totals::staging_seconds)
      .def_readonly("state_seconds", &Totals::state_seconds)
      .def_readonly("wait_seconds", &Totals::wait_seconds)
      .def_readonly("start_seconds", &Totals::start_seconds)
      .def_readonly("consumer_seconds", &Totals::consumer_seconds)
      .def_property_readonly("gil_seconds", &Totals::gil_seconds)
      .def_readonly("own_to_types", &Totals::own_to_types)
      .def_property_readonly("stream_wait_seconds",
                             [](Totals& totals) { return totals.stream_waits.seconds(); });

  py::class_<Wakeup, std::shared_ptr<Wakeup>>(module, "Wakeup", py::module_local())
      .def("wait", [](Wakeup& wakeup) { without_gil([&] { wakeup.wait(); }); });

  py::class_<BatchQueue>(module, "BatchQueue", py::module_local(),
                         py::custom_type_setup(set_up_queue_type))
      .def(py::init([](std::shared_ptr<Totals> totals, py::object last_steps, bool transforms,
                       py::object advance, py::object record_state) {
        return std::make_unique<BatchQueue>(
            std::move(totals), BatchQueue::Callbacks{.last_steps = std::move(last_steps),
                                                     .transforms = transforms,
                                                     .advance = std::move(advance),
                                                     .record_state = std::move(record_state)});
      }))
      .def("attach", &attach)
      .def("may_pull", &BatchQueue::may_pull)
      .def("pull", &BatchQueue::pull)
      .def("fail", &BatchQueue::fail)
      .def("read_ahead", &BatchQueue::read_ahead)
      .def("pause", &BatchQueue::pause)
      .def("drop", &BatchQueue::drop)
      .def("close", &BatchQueue::close)
      .def("stop_uploads", &BatchQueue::stop_uploads)
      .def("forget_last_delivery", &BatchQueue::forget_last_delivery)
      .def_property_readonly("is_read_by_thread", &BatchQueue::is_read_by_thread)
      .def_property_readonly("has_ended", &BatchQueue::has_ended)
      .def_property_readonly("is_in_source", &BatchQueue::is_in_source)
      .def_property_readonly("is_starved", &BatchQueue::is_starved)
      .def_property_readonly("undelivered", &BatchQueue::undelivered)
      .def_property_readonly("size", &BatchQueue::size)
      .def_property_readonly("waiting_uploads", &BatchQueue::waiting_uploads)
      .def_property_readonly("delivered", &BatchQueue::delivered)
      .def_property_readonly("readers_wakeup", &BatchQueue::readers_wakeup)
      .def_property_readonly("inherited", &BatchQueue::inherited);

  py::class_<TorchThreadState>(module, "TorchThreadState", py::module_local())
      .def(py::init<>())
      .def("run", &TorchThreadState::run);

  module.def("asker", &current_asker);
  module.def("copy_state", &copy_state);
  module.def("tolerate_graph_capture", &tolerate_graph_capture);
  module.def("unlock_default_generator", &unlock_default_generator);
}

}  // namespace mtc
