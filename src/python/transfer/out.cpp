#include "python/transfer/out.h"

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <sstream>
#include <stdexcept>
#include <vector>

#include "plan/limits.h"
#include "python/base/errors.h"
#include "python/base/gil.h"
#include "python/base/tensor_object.h"
#include "python/transfer/pairing.h"

namespace mtc {
namespace {

// The addresses that a tensor's elements lie between.
struct Extent {
  uintptr_t begin = 0;
  uintptr_t end = 0;
  size_t pair = 0;
};

Extent extent_of(const at::TensorBase& tensor) {
  if (tensor.numel() == 0 || !has_plain_storage(tensor)) {
    return {};
  }
  int64_t elements = 1;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    elements += (tensor.size(dim) - 1) * tensor.stride(dim);
  }
  if ((tensor.storage_offset() + elements) * tensor.itemsize() > tensor.storage().nbytes()) {
    throw std::invalid_argument("the tensor's storage is too small for its shape; was it freed?");
  }
  const auto begin = reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
  return {.begin = begin, .end = begin + (elements * tensor.itemsize())};
}

template <typename... Parts>
void require(bool holds, const Parts&... parts) {
  if (!holds) {
    std::ostringstream message;
    (message << ... << parts);  // NOLINT(*-array-to-pointer-decay)
    throw std::invalid_argument(message.str());
  }
}

void check(const at::TensorBase& from, const at::TensorBase& into, c10::Device device) {
  require(into.device() == device, "out's tensor is on ", into.device(), ", and not on ", device);
  require(into.layout() == c10::kStrided && from.layout() == c10::kStrided && !into.is_nested() &&
              !from.is_nested(),
          "only dense tensors can be written to out");
  require(!from.is_quantized() && !into.is_quantized(), "out takes no quantized tensor");
  require(!into.is_conj() && !into.is_neg(), "out's tensor is a conjugate or negative view");
  require(from.sizes() == into.sizes(), "the shape is ", from.sizes(), ", but out's is ",
          into.sizes());
  require(!into.requires_grad() || !c10::GradMode::is_enabled(),
          "out's tensor requires a gradient");
  require(!from.requires_grad() || !c10::GradMode::is_enabled(),
          "this requires a gradient, which out cannot carry; detach it");
  require(!into.is_inference() || c10::InferenceMode::is_enabled(),
          "out's tensor was made in inference mode, and cannot be written outside it");
}

// Whether copy_() would do no more than move the bytes.
bool is_raw_copy(const Pair& pair) {
  const auto is_raw = [](const py::object& object) {
    const at::TensorBase& tensor = tensor_of(object.ptr());
    return is_tensor_or_parameter(object.ptr()) && tensor.is_cuda() && has_plain_storage(tensor) &&
           std::cmp_less_equal(tensor.dim(), kMaxRank) &&
           reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % tensor.itemsize() == 0;
  };
  const at::TensorBase& from = tensor_of(pair.from.ptr());
  const at::TensorBase& into = tensor_of(pair.into.ptr());
  return from.dtype() == into.dtype() && from.device() == into.device() && is_raw(pair.from) &&
         is_raw(pair.into);
}

void add_placement(Placements& placements, const at::TensorBase& from, const at::TensorBase& into) {
  const auto unit = static_cast<int64_t>(into.itemsize());
  c10::SmallVector<Axis, 5> axes;
  for (int64_t dim = 0; dim < into.dim(); ++dim) {
    axes.push_back({.size = into.size(dim),
                    .lead = 0,
                    .have = into.size(dim),
                    .from_step = from.stride(dim) * unit,
                    .into_step = into.stride(dim) * unit});
  }
  std::ranges::sort(axes, std::ranges::greater(), &Axis::into_step);
  placements.add({.from = static_cast<const std::byte*>(from.const_data_ptr()),
                  .into = static_cast<std::byte*>(into.mutable_data_ptr()),
                  .unit = unit},
                 axes.data(), axes.size());
}

class Writer {
 public:
  Writer(Tree& batch, std::vector<Pair> pairs) : batch_(&batch), pairs_(std::move(pairs)) {}

  void check_all(c10::Device device) {
    for (size_t index = 0; index < pairs_.size(); ++index) {
      blaming(index, [&] {
        const at::TensorBase& into = tensor_of(pairs_[index].into.ptr());
        check(tensor_of(pairs_[index].from.ptr()), into, device);
        if (Extent extent = extent_of(into); extent.end != 0) {
          extent.pair = index;
          written_.push_back(extent);
        }
      });
    }
    std::ranges::sort(written_, {}, &Extent::begin);
    check_overlap();
    for (size_t index = 0; index < pairs_.size(); ++index) {
      blaming(index, [&] { set_aside_if_written(pairs_[index]); });
    }
  }

  void write(const DeviceStream& stream) {
    Placements placements;
    for (const Pair& pair : pairs_) {
      (*batch_)[pair.node].object = pair.into;
      if (pair.from.is(pair.into)) {
        continue;
      }
      if (!is_raw_copy(pair)) {
        call(pair.into.attr("copy_"), pair.from);
        continue;
      }
      const at::TensorBase& into = tensor_of(pair.into.ptr());
      add_placement(placements, tensor_of(pair.from.ptr()), into);
      into.unsafeGetTensorImpl()->bump_version();
    }
    stream.device->place(placements, stream.stream);
  }

 private:
  template <typename Work>
  void blaming(size_t pair, Work work) const {
    try {
      work();
    } catch (const std::exception&) {
      raise_at(batch_->path_to(pairs_[pair].node), std::current_exception());
    }
  }

  // This also extends each extent to the furthest end so far, which keeps the ends sorted for
  // set_aside_if_written().
  void check_overlap() {
    for (size_t first = 0, last = 0; first < written_.size(); first = ++last) {
      for (; last + 1 < written_.size() && written_[last + 1].begin < written_[last].end; ++last) {
        written_[last + 1].end = std::max(written_[last + 1].end, written_[last].end);
      }
      if (first == last &&
          tensor_of(pairs_[written_[first].pair].into.ptr()).is_non_overlapping_and_dense()) {
        continue;
      }
      py::list neighbours;
      for (size_t index = first; index <= last; ++index) {
        neighbours.append(pairs_[written_[index].pair].into);
      }
      if (const py::object found = call(hooks().find_overlap, neighbours); !found.is_none()) {
        blaming(written_[first + found.cast<size_t>()].pair,
                [] { require(false, "out's tensor overlaps itself, or another in out"); });
      }
    }
  }

  // A tensor that was on the device already, or that a transform returned, may be a part of `out`.
  void set_aside_if_written(Pair& pair) const {
    const Extent read = extent_of(tensor_of(pair.from.ptr()));
    const auto next = std::ranges::upper_bound(written_, read.begin, {}, &Extent::end);
    const bool may_meet = read.end == 0 || (next != written_.end() && next->begin < read.end);
    if (may_meet && !pair.from.is(pair.into) && tensor_of(pair.from.ptr()).numel() > 0) {
      pair.from = call(pair.from.attr("clone"));
    }
  }

  Tree* batch_;
  std::vector<Pair> pairs_;
  std::vector<Extent> written_;
};

}  // namespace

py::object write_out(py::handle batch, py::handle out, const py::object& device,
                     const py::frozenset& exclude, const DeviceStream& stream) {
  Tree tree = outline_of(batch, exclude);
  Writer writer(tree, pair_up(tree, outline_of(out, exclude)));
  writer.check_all(device_of(device.ptr()));
  writer.write(stream);
  Results none;
  return tree.rebuild(none, device);
}

}  // namespace mtc
