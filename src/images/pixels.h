#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

// Note [One arithmetic]
// The headers of this folder are compiled for the CPU and for the GPU, so the tests and fuzzers of
// the one check the other. Both builds forbid fused multiply-add, which rounds otherwise than
// Pillow does. Where a type looks needlessly narrow or wide, it is the type that Pillow uses.

#ifdef __CUDACC__
#define MTC_PORTABLE __host__ __device__ __forceinline__
#define MTC_UNROLL _Pragma("unroll")
#else
#define MTC_PORTABLE inline
#define MTC_UNROLL
#endif

namespace mtc::images {

// A place in the memory of the device that renders. Planning only computes with it.
using Address = uintptr_t;

template <typename T>
MTC_PORTABLE T* at(Address address) {
  return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
}

inline Address address_of(const void* pointer) {
  return reinterpret_cast<Address>(pointer);
}

template <typename T>
MTC_PORTABLE void add_atomically(T* sum, T value) {
#ifdef __CUDA_ARCH__
  atomicAdd(sum, value);
#else
  *sum += value;  // The CPU renders on one thread.
#endif
}

MTC_PORTABLE int clamped(int value, int least, int most) {
  return std::min(std::max(value, least), most);
}

inline constexpr int kChannels = 3;

// Red is in the lowest byte. The highest has no meaning.
using Pixel = uint32_t;

MTC_PORTABLE int channel(Pixel pixel, int index) {
  return static_cast<int>((pixel >> (8 * index)) & 0xFFU);
}

MTC_PORTABLE Pixel rgb(int red, int green, int blue) {
  return clamped(red, 0, 255) | clamped(green, 0, 255) << 8 | clamped(blue, 0, 255) << 16;
}

// The pixel whose channels are `value(0)` to `value(2)`, clamped.
template <typename Value>
MTC_PORTABLE Pixel by_channel(Value value) {
  return rgb(value(0), value(1), value(2));
}

MTC_PORTABLE int luma(Pixel pixel) {
  const int sum =
      (19595 * channel(pixel, 0)) + (38470 * channel(pixel, 1)) + (7471 * channel(pixel, 2));
  return (sum + 0x8000) >> 16;
}

struct Box {
  int left = 0;
  int top = 0;
  int width = 0;
  int height = 0;

  int right() const { return left + width; }
  int bottom() const { return top + height; }
  int64_t area() const { return int64_t{width} * height; }
};

// An image, or a part of one in any orientation. Crops and flips only change a view.
struct View {
  Address origin = 0;
  // The distances between neighbours, in pixels.
  int across = 1;
  int down = 0;
  int width = 0;
  int height = 0;

  MTC_PORTABLE Address address(int x, int y) const {
    return origin + (sizeof(Pixel) * ((int64_t{x} * across) + (int64_t{y} * down)));
  }
  MTC_PORTABLE Pixel operator()(int x, int y) const { return *at<const Pixel>(address(x, y)); }
  MTC_PORTABLE Pixel nearest(int x, int y) const {
    return (*this)(clamped(x, 0, width - 1), clamped(y, 0, height - 1));
  }
  // The pixels are numbered row by row.
  MTC_PORTABLE Pixel numbered(uint32_t index) const {
    const auto row = static_cast<uint32_t>(width);
    return (*this)(static_cast<int>(index % row), static_cast<int>(index / row));
  }
  MTC_PORTABLE bool holds(int x, int y) const {
    return x >= 0 && x < width && y >= 0 && y < height;
  }
  MTC_PORTABLE int64_t area() const { return int64_t{width} * height; }

  View part(const Box& box) const {
    return {address(box.left, box.top), across, down, box.width, box.height};
  }
};

// The kernel that makes a new image, whose pixel at x and y is `formula(from, x, y)`.
template <typename Formula>
struct Remake {
  View from;
  Address into;
  uint32_t width;
  Formula formula;

  MTC_PORTABLE void operator()(uint32_t item) const {
    at<Pixel>(into)[item] =
        formula(from, static_cast<int>(item % width), static_cast<int>(item / width));
  }
};

// A list of kernels, or of operations.
template <typename... Types>
struct List {};

}  // namespace mtc::images
