#include "python/prefetch_bindings.h"

#include <ATen/CPUGeneratorImpl.h>
#include <pybind11/stl.h>

#include <memory>

#include "device/backends.h"
#include "python/hand_off.h"
#include "python/mailbox.h"
#include "python/state_copy.h"
#include "python/thread_state.h"

namespace mtc {
namespace {

// The base of the consumer's iterator, so that next() runs no Python. It holds no Python object:
// the subclass has the `read_ahead` attribute, where the garbage collector sees it.
struct Outlet {
  std::shared_ptr<Mailbox> mailbox;
};

// For a forked child, where the thread that held the lock does not exist.
void unlock_default_generator() {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  std::construct_at(&generator.mutex());
}

}  // namespace

void bind_prefetch(py::module_& module) {
  py::class_<Entry, std::shared_ptr<Entry>>(module, "Entry", py::module_local())
      .def(py::init<>())
      .def("read_from", &Entry::read_from)
      .def("drop_error", &Entry::drop_error)
      .def("copy_late",
           [](Entry& entry, std::shared_ptr<Slot> slot, const py::list& objects, const Spec& spec) {
             entry.late_copy = late_copy_of(std::move(slot), objects, spec);
             return entry.late_copy != nullptr;
           })
      .def_readwrite("read", &Entry::read)
      .def_readonly("ended", &Entry::ended)
      .def_readwrite("from_worker", &Entry::from_worker)
      .def_readonly("batch", &Entry::batch)
      .def_readwrite("copy", &Entry::copy)
      .def_readwrite("error", &Entry::error)
      .def_readwrite("start_seconds", &Entry::start_seconds)
      .def_readwrite("state_seconds", &Entry::state_seconds)
      .def_readonly("source_seconds", &Entry::source_seconds)
      .def_readwrite("sources_own_seconds", &Entry::sources_own_seconds);

  py::class_<Readings>(module, "Readings", py::module_local())
      .def("add", &Readings::add)
      .def("release", &Readings::release)
      .def("clear", &Readings::clear);

  py::class_<Tap, std::shared_ptr<Tap>>(module, "Tap", py::module_local())
      .def(py::init<Spec, bool, double, bool, bool>());

  py::class_<Totals, std::shared_ptr<Totals>>(module, "Totals", py::module_local())
      .def(py::init<>())
      .def_readonly("batches", &Totals::batches)
      .def_readonly("worker_batches", &Totals::worker_batches)
      .def_readonly("bytes", &Totals::bytes)
      .def_readonly("packed_tensors", &Totals::packed_tensors)
      .def_readonly("large_tensors", &Totals::large_tensors)
      .def_readonly("own_to_leaves", &Totals::own_to_leaves)
      .def_readonly("source_seconds", &Totals::source_seconds)
      .def_readonly("staging_seconds", &Totals::staging_seconds)
      .def_readonly("state_seconds", &Totals::state_seconds)
      .def_readonly("wait_seconds", &Totals::wait_seconds)
      .def_readonly("consumer_seconds", &Totals::consumer_seconds)
      .def_property_readonly("gil_seconds", &Totals::gil_seconds)
      .def_readonly("own_to_types", &Totals::own_to_types)
      .def_property_readonly("stream_wait_seconds",
                             [](Totals& totals) { return totals.stream_waits.seconds(); });

  py::class_<Mailbox, std::shared_ptr<Mailbox>>(module, "Mailbox", py::module_local())
      .def(py::init<std::shared_ptr<Totals>, size_t, double, double>())
      .def("may_pull", &Mailbox::may_pull)
      .def("await_turn", &Mailbox::await_turn)
      .def("begin_pull", &Mailbox::begin_pull)
      .def("end_pull", &Mailbox::end_pull)
      .def("put", &Mailbox::put)
      .def("stream", &Mailbox::stream)
      .def("halt", &Mailbox::halt)
      .def("coast", &Mailbox::coast)
      .def("set_limit", &Mailbox::set_limit)
      .def("forget_last_delivery", &Mailbox::forget_last_delivery)
      .def("finish_batches", &Mailbox::finish_batches)
      .def("clear", &Mailbox::clear)
      .def_property_readonly("streaming", &Mailbox::streaming)
      .def_property_readonly("takes_turns", &Mailbox::takes_turns)
      .def_property_readonly("pulling", &Mailbox::pulling)
      .def_property_readonly("readings", &Mailbox::readings)
      .def_property_readonly("totals", &Mailbox::totals)
      .def_property_readonly("size", &Mailbox::size)
      .def_property_readonly("delivered", &Mailbox::delivered)
      .def_property_readonly("posted", &Mailbox::posted)
      .def_property_readonly("starved_seconds", &Mailbox::starved_seconds)
      .def_property_readonly("inherited", &Mailbox::inherited);

  py::class_<Outlet>(module, "Outlet", py::module_local())
      .def(py::init<std::shared_ptr<Mailbox>>())
      .def("__next__", [](py::handle self) { return self.cast<Outlet&>().mailbox->next(self); });

  py::class_<TorchThreadState>(module, "TorchThreadState", py::module_local())
      .def(py::init<>())
      .def("run", &TorchThreadState::run);

  module.def("copy_state", &copy_state);
  module.def("tolerate_graph_capture", &tolerate_graph_capture);
  module.def("unlock_default_generator", &unlock_default_generator);
}

}  // namespace mtc
