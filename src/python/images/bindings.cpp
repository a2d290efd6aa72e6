#include "python/images/bindings.h"

#include <pybind11/stl.h>

#include "engine/renderer.h"
#include "images/jpeg/file.h"
#include "images/program.h"
#include "python/base/gil.h"
#include "python/base/runtime.h"
#include "python/base/tensor_object.h"

namespace mtc {
namespace {

// The prepared bytes, the size and the metadata, or else the reason why the file is Pillow's.
py::object prepare_jpeg(const py::bytes& bytes) {
  try {
    const images::JpegFile file(bytes);
    const auto size = static_cast<Py_ssize_t>(file.prepared_bytes());
    const py::object prepared = checked(PyBytes_FromStringAndSize(nullptr, size));
    file.prepare(PyBytes_AS_STRING(prepared.ptr()));
    return py::make_tuple(prepared, py::make_tuple(file.facts().width, file.facts().height),
                          py::bytes(file.metadata()));
  } catch (const images::UnsupportedFile& reason) {
    return py::str(reason.what());
  }
}

// Fills a dense CPU tensor without the engine. Returns the items that are left to Pillow.
std::vector<size_t> render_on_host(const std::vector<double>& program,
                                   const std::vector<py::bytes>& contents, py::handle into) {
  const at::TensorBase& tensor = tensor_of(into.ptr());
  std::vector<images::Blob> blobs;
  blobs.reserve(contents.size());
  for (const std::string_view content : contents) {
    blobs.push_back({std::as_bytes(std::span(content)), images::address_of(content.data())});
  }
  std::vector items = images::items_of(program);
  images::place_items(items, images::address_of(tensor.mutable_data_ptr()), tensor.sizes(),
                      tensor.strides(), static_cast<int>(tensor.element_size()));
  return images::render_on_host(items, blobs);
}

}  // namespace

void bind_images(py::module_& module) {
  module.attr("image_operations") = images::operation_names();
  module.def("prepare_jpeg", &prepare_jpeg);
  module.def("restore_jpeg",
             [](const py::bytes& prepared) { return py::bytes(images::restore_file(prepared)); });
  module.def("render_on_host", &render_on_host);

  py::class_<Rendering, std::shared_ptr<Rendering>>(module, "Rendering", py::module_local())
      .def("left_to_pillow",
           [](Rendering& rendering, size_t first, size_t count) {
             wait_for(rendering.end());
             std::vector<size_t> items;
             for (const size_t item : rendering.left_to_pillow()) {
               if (item >= first && item < first + count) {
                 items.push_back(item - first);
               }
             }
             return items;
           })
      .def("blob", [](const Rendering& rendering, size_t index) {
        std::string bytes;
        without_gil([&] { bytes = rendering.blob(index); });
        return py::bytes(bytes);
      });
}

}  // namespace mtc
