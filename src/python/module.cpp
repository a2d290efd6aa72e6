#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "device/backends.h"
#include "python/base/errors.h"
#include "python/base/gil.h"
#include "python/base/runtime.h"
#include "python/base/tensor_object.h"
#include "python/images/bindings.h"
#include "python/queue/bindings.h"
#include "python/slot/hand_off.h"
#include "python/slot/received_memory.h"
#include "python/transfer/copy.h"
#include "python/transfer/file_arrays.h"
#include "python/transfer/last_steps.h"
#include "python/walk/contiguity.h"
#include "python/walk/record.h"
#include "python/walk/rows.h"

namespace mtc {
namespace {

// `options` holds every copy option, checked, under its public name.
Spec make_spec(const py::object& device, bool always_copy, const py::dict& options, bool pins,
               const py::object& classify, const py::object& unmatched_keys) {
  const auto flag = [&](const char* name) { return options[name].cast<bool>(); };
  const auto size = [&](const char* name) { return options[name].cast<int64_t>(); };
  return {.destination = {.device = c10::Device(py::str(device).cast<std::string>()),
                          .always_copy = always_copy},
          .options = {.pinned_staging = flag("use_pinned_staging"),
                      .pack = flag("pack_cpu_tensors"),
                      .alignment = size("min_packed_alignment_bytes"),
                      .chunk_bytes = size("max_packed_chunk_bytes"),
                      .independent = flag("independent_outputs"),
                      .contiguous = flag("contiguous")},
          .device = device,
          .exclude = options["exclude"].cast<py::frozenset>(),
          .casts = Casts(options["dtype"], unmatched_keys),
          .convert_numpy = flag("convert_numpy"),
          .pins = pins,
          .classify = classify.is_none() ? py::object() : classify};
}

void bind_spec(py::module_& module) {
  py::class_<Spec>(module, "Spec", py::module_local())
      .def(py::init(&make_spec), py::arg(), py::arg(), py::arg(), py::arg("pins") = false,
           py::arg("classify") = py::none(), py::arg("unmatched_keys") = py::none());

  py::enum_<NodeKind>(module, "RecordKind", py::module_local())
      .value("NAMED_TUPLE", NodeKind::kNamedTuple)
      .value("DATACLASS", NodeKind::kDataclass)
      .value("ORDERED_DICT", NodeKind::kOrderedDict);
  py::class_<Record>(module, "Record", py::module_local())
      .def(py::init<NodeKind, py::tuple, py::object>());
  py::class_<Rows>(module, "Rows", py::module_local())
      .def_static("of", &Rows::of)
      .def_static("among", &Rows::among);

  py::enum_<Treatment>(module, "Treatment", py::module_local())
      .value("UNTOUCHED", Treatment::kUntouched)
      .value("NUMPY", Treatment::kNumpy)
      .value("OWN_TO", Treatment::kOwnTo)
      .value("PAD", Treatment::kPad)
      .value("IMAGES", Treatment::kImages);

  module.def("set_hooks", [](const py::kwargs& given) {
    hooks() = {.classify = given["classify"],
               .move = given["move"],
               .use_on_current_stream = given["use_on_current_stream"],
               .blame = given["blame"],
               .field = given["field"],
               .pin = given["pin"],
               .late_cast = given["late_cast"],
               .padded_class = given["padded_class"],
               .new_pad = given["new_pad"],
               .plan_padding = given["plan_padding"],
               .pad_plainly = given["pad_plainly"],
               .open_deferred_pad = given["open_deferred_pad"],
               .new_blobs = given["new_blobs"],
               .describe_images = given["describe_images"],
               .find_overlap = given["find_overlap"],
               .warn_of_unmatched = given["warn_of_unmatched"],
               .local_ranks = given["local_ranks"]};
  });
}

void bind_copy(py::module_& module) {
  py::class_<Copy, CopyPtr>(module, "Copy", py::module_local())
      .def("ready", &Copy::ready)
      .def("get", &Copy::get)
      .def("peek", &Copy::peek)
      .def("send", &Copy::send)
      .def("write_to", &Copy::write_to)
      .def("take", &Copy::take);

  module.def("copy_batch", [](py::handle batch, const Spec& spec, bool background, bool settled,
                              bool cuda_in_use) {
    CopyPtr copy(
        new Copy(walk_batch(batch, spec), spec,
                 {.background = background, .settled = settled, .cuda_in_use = cuda_in_use}));
    copy->watch_sources();
    return copy;
  });
  module.def("apply_last_steps", &apply_last_steps);
  module.def("copy_file", [](int fd, const py::list& arrays, const Spec& spec) {
    return CopyPtr(new Copy(walk_file_arrays(arrays), spec, {.background = false, .settled = true},
                            std::make_shared<File>(fd)));
  });
  module.def("fill_from_file", [](int fd, const py::list& places, const Spec& spec) {
    return CopyPtr(new Copy(walk_file_places(places, spec.destination.device), spec,
                            {.background = false, .settled = true}, std::make_shared<File>(fd)));
  });
  module.def("set_resizable", [](py::handle tensor, bool resizable) {
    if (PyObject_TypeCheck(tensor.ptr(), tensor_type()) == 0) {
      throw py::type_error("expected a tensor");
    }
    c10::StorageImpl& storage = *tensor_of(tensor.ptr()).storage().unsafeGetStorageImpl();
    storage.set_resizable(resizable && storage.allocator() != nullptr);
  });
}

void bind_hand_off(py::module_& module) {
  py::class_<ReceivedMemory>(module, "ReceivedMemory", py::module_local())
      .def(py::init<std::string_view>())
      .def("view", &ReceivedMemory::view);

  py::class_<Slot, std::shared_ptr<Slot>>(module, "Slot", py::module_local())
      .def("ticket",
           [](const Slot& slot) { return py::make_tuple(slot.ticket().slot, slot.ticket().owner); })
      .def("hand_over",
           [](Slot& slot, uint32_t group, uint32_t worker) {
             slot.hand_over(Maker{.group = group, .worker = worker});
           })
      .def("pin", &pin_slot);

  py::class_<Packet>(module, "Packet", py::module_local())
      .def(py::init<py::object, std::shared_ptr<Slot>, py::list, bool>())
      .def_readonly("channel", &Packet::channel)
      .def_readonly("slot", &Packet::slot)
      .def_readonly("objects", &Packet::objects)
      .def_readonly("pin", &Packet::pin);

  py::class_<SlotFile, std::shared_ptr<SlotFile>>(module, "SlotFile", py::module_local())
      .def(py::init<int>())
      .def_static("create", &SlotFile::create)
      .def("trim", [](SlotFile& file) { without_gil([&] { file.trim(); }); })
      .def_property("wants_images", &SlotFile::wants_images, &SlotFile::want_images)
      .def("slot_bytes", &SlotFile::slot_bytes)
      .def("pinned_bytes", &SlotFile::pinned_bytes)
      .def("pack",
           [](const std::shared_ptr<SlotFile>& file, py::handle batch, const Spec& spec,
              const py::list& holes, bool even_empty) {
             const PackedBatch packed = pack_batch(file, batch, spec, holes, even_empty);
             return py::make_tuple(packed.slot, packed.objects, packed.hole_views);
           })
      .def("redeem", [](SlotFile& file, uint32_t index, uint64_t owner) {
        std::shared_ptr<Slot> slot = file.redeem({.slot = index, .owner = owner});
        if (!file.has_mapped(index)) {
          without_gil([&] { slot->memory(); });
        }
        return slot;
      });

  module.def("unpack_slot", [](std::shared_ptr<Slot> slot, const py::list& objects,
                               const Spec& spec, bool pin_results) {
    const Circumstances circumstances{.background = false,
                                      .settled = true,
                                      .cuda_in_use = pin_results,
                                      .pin_results = pin_results,
                                      .restore = true};
    return Copy(walk_slot(std::move(slot), objects, spec, false), spec, circumstances).get();
  });
}

void bind_contiguity(py::module_& module) {
  py::class_<ContiguityCheck>(module, "ContiguityCheck", py::module_local())
      .def(py::init([](py::handle format, std::vector<bool> skipped_positions,
                       bool skips_other_positions, py::dict skipped_keywords,
                       bool skips_other_keywords, py::set opaque_types) {
        return ContiguityCheck{.format = memory_format_of(format.ptr()),
                               .skipped_positions = std::move(skipped_positions),
                               .skips_other_positions = skips_other_positions,
                               .skipped_keywords = std::move(skipped_keywords),
                               .skips_other_keywords = skips_other_keywords,
                               .opaque_types = std::move(opaque_types)};
      }))
      .def("passes", &ContiguityCheck::passes);
}

void bind_runtime(py::module_& module) {
  module.attr("cuda_version") = cuda_build_version();
  module.attr("tbb_version") = checked_tbb_version();
  module.def("threads", [] { return engine().settings().threads; });
  module.def("staging_cap_bytes", [] { return engine().settings().staging_cap_bytes; });
  module.def("staging_bytes", [] { return engine().staging_bytes(); });
  module.def("expect_upload", [](c10::DeviceIndex device, int64_t bytes) {
    Engine& ours = engine();
    without_gil([&] { ours.expect_upload(cuda_device(device), bytes); });
  });
  module.def("stop_threads", &stop_engine_threads);
  module.def("upload_stream", [](int device) {
    return cuda_device(static_cast<c10::DeviceIndex>(device)).stream(Lane::kFree).id();
  });
}

}  // namespace
}  // namespace mtc

PYBIND11_MODULE(_C, module) {
  py::register_local_exception_translator(mtc::translate_error);
  mtc::bind_spec(module);
  mtc::bind_copy(module);
  mtc::bind_hand_off(module);
  mtc::bind_queue(module);
  mtc::bind_images(module);
  mtc::bind_contiguity(module);
  mtc::bind_runtime(module);
}
