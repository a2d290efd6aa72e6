#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>

#include "device/cuda/place.h"

namespace mtc::cuda {
namespace {

constexpr int64_t kThreads = 256;
constexpr int64_t kUnitsPerBlock = 8 * kThreads;
constexpr int64_t kMostBlocks = (int64_t{1} << 31) - 1;

// The table travels as the kernel's argument. Every GPU takes 4 KiB, and all that CUDA 13 knows
// take nearly 32, which are slower to launch.
constexpr size_t kSmallTable = 512;
constexpr size_t kLargeTable = CUDART_VERSION >= 13000 ? 4088 : kSmallTable;

// The number of records; for each, its first block and its place; and then the records. A record
// is `from`, `into`, a Form, the fill if it is padded, and its axes from the innermost on. An axis
// is its size, `lead` and `have` if it is padded, and its two steps if it is strided.
template <size_t kWords>
struct Table {
  int64_t words[kWords];
};

union Form {
  struct {
    Number from_type;
    Number into_type;
    uint8_t unit;
    uint8_t rank;
    bool padded;
    bool strided;
    // Unless it is strided, the one axis has this step and `unit`.
    uint8_t from_step;
  } is;
  int64_t word;
};

template <typename T>
__device__ T load(const std::byte* from) {
  return *reinterpret_cast<const T*>(from);
}

template <typename T>
__device__ void store(std::byte* into, T value) {
  *reinterpret_cast<T*>(into) = value;
}

template <typename T>
__device__ T load_as(Number type, const std::byte* from) {
  switch (type) {
    case Number::kBool:
      return static_cast<T>(load<uint8_t>(from) != 0);
    case Number::kUInt8:
      return static_cast<T>(load<uint8_t>(from));
    case Number::kInt8:
      return static_cast<T>(load<int8_t>(from));
    case Number::kInt16:
      return static_cast<T>(load<int16_t>(from));
    case Number::kInt32:
      return static_cast<T>(load<int32_t>(from));
    case Number::kHalf:
      return static_cast<T>(__half2float(load<__half>(from)));
    case Number::kBFloat16:
      return static_cast<T>(__bfloat162float(load<__nv_bfloat16>(from)));
    default:
      return static_cast<T>(load<float>(from));
  }
}

__device__ void widen(Form form, const std::byte* from, std::byte* into) {
  const Number type = form.is.from_type;
  switch (form.is.into_type) {
    case Number::kInt16:
      return store(into, load_as<int16_t>(type, from));
    case Number::kInt32:
      return store(into, load_as<int32_t>(type, from));
    case Number::kInt64:
      return store(into, load_as<int64_t>(type, from));
    case Number::kHalf:
      return store(into, __float2half(load_as<float>(type, from)));
    case Number::kBFloat16:
      return store(into, __float2bfloat16(load_as<float>(type, from)));
    case Number::kFloat:
      return store(into, load_as<float>(type, from));
    default:
      return store(into, load_as<double>(type, from));
  }
}

// A null `from` stands for padding.
__device__ void copy_unit(int unit, const std::byte* from, int64_t fill, std::byte* into) {
  switch (unit) {
    case 1:
      return store(into, from ? load<int8_t>(from) : static_cast<int8_t>(fill));
    case 2:
      return store(into, from ? load<int16_t>(from) : static_cast<int16_t>(fill));
    case 4:
      return store(into, from ? load<int32_t>(from) : static_cast<int32_t>(fill));
    case 8:
      return store(into, from ? load<int64_t>(from) : fill);
    default:
      return store(into, from ? load<longlong2>(from) : make_longlong2(fill, fill));
  }
}

template <size_t kWords>
__global__ void place(const Table<kWords> table) {
  int low = 1;
  for (int high = static_cast<int>(table.words[0]); low < high;) {
    const int middle = (low + high + 1) / 2;
    if (table.words[middle] >> 32 <= blockIdx.x) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  const int64_t begin = (blockIdx.x - (table.words[low] >> 32)) * kUnitsPerBlock;
  const int record = static_cast<int>(table.words[0] + 1 + (table.words[low] & 0xFFFFFFFF));
  Form form;
  form.word = table.words[record + 2];
  const int64_t fill = form.is.padded ? table.words[record + 3] : 0;
  for (int64_t place = begin + threadIdx.x; place < begin + kUnitsPerBlock; place += kThreads) {
    const auto* from = reinterpret_cast<const std::byte*>(table.words[record]);
    auto* into = reinterpret_cast<std::byte*>(table.words[record + 1]);
    bool inside = true;
    int64_t rest = place;
    for (int axis = 1, at = record + (form.is.padded ? 4 : 3); axis <= form.is.rank; ++axis) {
      const int64_t size = table.words[at++];
      int64_t index = rest;
      if (axis < form.is.rank) {
        rest /= size;
        index -= rest * size;
      } else if (index >= size) {
        return;
      }
      int64_t source = index;
      if (form.is.padded) {
        source -= table.words[at++];
        inside &= static_cast<uint64_t>(source) < static_cast<uint64_t>(table.words[at++]);
      }
      from += source * (form.is.strided ? table.words[at++] : form.is.from_step);
      into += index * (form.is.strided ? table.words[at++] : form.is.unit);
    }
    if (inside && form.is.from_type != Number::kRaw) {
      widen(form, from, into);
    } else {
      copy_unit(form.is.unit, inside ? from : nullptr, fill, into);
    }
  }
}

// Appends the record, and returns its blocks.
int64_t encode(const Placement& placement, const Axis* axes, std::vector<int64_t>& words) {
  const size_t rank = placement.rank;
  Form form{};
  form.is.from_type = placement.from_type;
  form.is.into_type = placement.into_type;
  form.is.unit = static_cast<uint8_t>(placement.unit);
  form.is.rank = static_cast<uint8_t>(rank);
  form.is.padded = std::any_of(axes, axes + rank, [](Axis axis) { return axis.have != axis.size; });
  form.is.from_step = static_cast<uint8_t>(axes->from_step);
  form.is.strided =
      rank > 1 || axes->from_step != form.is.from_step || axes->into_step != placement.unit;
  words.insert(words.end(), {reinterpret_cast<int64_t>(placement.from),
                             reinterpret_cast<int64_t>(placement.into), form.word});
  if (form.is.padded) {
    words.push_back(static_cast<int64_t>(placement.fill));
  }
  int64_t units = 1;
  for (const Axis* axis = axes + rank; axis-- != axes;) {
    units *= axis->size;
    words.push_back(axis->size);
    if (form.is.padded) {
      words.insert(words.end(), {axis->lead, axis->have});
    }
    if (form.is.strided) {
      words.insert(words.end(), {axis->from_step, axis->into_step});
    }
  }
  return (units + kUnitsPerBlock - 1) / kUnitsPerBlock;
}

// The records of the next launch.
class Launch {
 public:
  // Returns false, and adds nothing, if it is full.
  bool add(const Placement& placement, const Axis* axes) {
    const size_t at = records_.size();
    const int64_t blocks = encode(placement, axes, records_);
    if (words() >= kLargeTable || blocks_ + blocks > kMostBlocks) {
      records_.resize(at);
      return false;
    }
    index_.push_back(blocks_ << 32 | static_cast<int64_t>(at));
    blocks_ += blocks;
    return true;
  }

  cudaError_t start(cudaStream_t stream) const {
    return words() <= kSmallTable ? start<kSmallTable>(stream) : start<kLargeTable>(stream);
  }

 private:
  size_t words() const { return 1 + index_.size() + records_.size(); }

  template <size_t kWords>
  cudaError_t start(cudaStream_t stream) const {
    Table<kWords> table{};
    table.words[0] = static_cast<int64_t>(index_.size());
    std::copy(records_.begin(), records_.end(),
              std::copy(index_.begin(), index_.end(), table.words + 1));
    void* arguments[] = {&table};
    return cudaLaunchKernel(place<kWords>, static_cast<unsigned>(blocks_), kThreads, arguments, 0,
                            stream);
  }

  std::vector<int64_t> index_;
  std::vector<int64_t> records_;
  int64_t blocks_ = 0;
};

}  // namespace

cudaError_t launch_place(const Placements& placements, cudaStream_t stream) {
  const std::vector<Placement>& all = placements.all();
  // Any one placement fits a launch, given the limits on an array's rank and size.
  for (size_t next = 0; next < all.size();) {
    Launch launch;
    while (next < all.size() && launch.add(all[next], placements.axes_of(all[next]))) {
      ++next;
    }
    if (const cudaError_t status = launch.start(stream); status != cudaSuccess) {
      return status;
    }
  }
  return cudaSuccess;
}

}  // namespace mtc::cuda
