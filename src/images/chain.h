#pragma once

#include <functional>
#include <optional>

#include "images/passes.h"

namespace mtc::images {

// Gives memory that is aligned to 16 bytes, and lasts until its group has been rendered.
using Allocate = std::function<Address(size_t bytes)>;

class Stage {
 public:
  template <typename Kernels, typename Kernel>
  void add(int64_t items, const Kernel& kernel) {
    static_assert(sizeof(Kernel) <= sizeof(Pass::arguments));
    Pass& pass = passes_.emplace_back();
    pass.first_tile = tiles_;
    pass.items = static_cast<uint32_t>(items);
    pass.kernel = index_of<Kernel>(Kernels{});
    std::memcpy(pass.arguments.data(), &kernel, sizeof(kernel));
    tiles_ += ((pass.items - 1) / kTileItems) + 1;
  }

  const std::vector<Pass>& passes() const { return passes_; }
  uint32_t tiles() const { return tiles_; }

 private:
  std::vector<Pass> passes_;
  uint32_t tiles_ = 0;
};

// What an operation plans with: the item's image so far, and the passes that lead to it.
// See Note [Passes and stages].
class Chain {
 public:
  struct Setting {
    std::span<const Blob> blobs;
    Allocate allocate;
    // Gives the view of a whole file, of which only the part that is read need exist.
    std::function<View(int blob)> open_jpeg;
    // Null if the passes are not wanted. The first stage is for those that need no pixels.
    std::vector<Stage>* stages;
  };

  Chain(const Setting& setting, const Item& item) : setting_(&setting), canvas_(item.canvas) {
    for (const Step& step : item.steps) {
      plan(Operations{}, step);
    }
  }

  // The part of its source that the item reads.
  const std::optional<View>& first_read() const { return first_read_; }

  Address address_of(int blob) const { return setting_->blobs[blob].address; }
  const Canvas& canvas() const { return canvas_; }
  Address allocate(size_t bytes) const { return setting_->allocate(bytes); }
  Address allocate_zeros(size_t bytes) {
    const Address memory = allocate(bytes);
    prepare(static_cast<int64_t>(bytes / sizeof(uint32_t)), Clear{memory});
    return memory;
  }

  void open_jpeg(int blob) { view_ = setting_->open_jpeg(blob); }
  // A kernel must get its view from read(), since nothing else is sure to be decoded.
  const View& view() const { return view_; }
  void look_at(const View& view) { view_ = view; }
  const View& read() {
    first_read_ = first_read_.value_or(view_);
    return view_;
  }

  // Adds a pass that runs before all of the item's others.
  template <typename Kernel>
  void prepare(int64_t items, const Kernel& kernel) {
    add_to(0, items, kernel);
  }
  // Adds a pass that follows all of the item's others.
  template <typename Kernel>
  void add(int64_t items, const Kernel& kernel) {
    add_to(++last_stage_, items, kernel);
  }

  // Replaces the image by one whose pixels the formula gives. Two buffers take turns.
  template <typename Formula>
  void remake(int width, int height, const Formula& formula) {
    const int64_t pixels = int64_t{width} * height;
    std::swap(current_, spare_);
    if (current_.pixels < pixels) {
      current_ = {.address = allocate(pixels * sizeof(Pixel)), .pixels = pixels};
    }
    add(pixels, Remake<Formula>{read(), current_.address, static_cast<uint32_t>(width), formula});
    view_ = {current_.address, 1, width, width, height};
  }
  template <typename Formula>
  void remake(const Formula& formula) {
    remake(view_.width, view_.height, formula);
  }

 private:
  struct Buffer {
    Address address = 0;
    int64_t pixels = 0;
  };

  template <typename... Each>
  void plan(List<Each...> /*operations*/, const Step& step) {
    size_t index = 0;
    ((index++ == step.operation ? Each::plan(*this, step) : void()), ...);
  }

  template <typename Kernel>
  void add_to(size_t stage, int64_t items, const Kernel& kernel) {
    if (std::vector<Stage>* stages = setting_->stages) {
      stages->resize(std::max(stages->size(), stage + 1));
      (*stages)[stage].add<PixelKernels>(items, kernel);
    }
  }

  const Setting* setting_;
  Canvas canvas_;
  View view_;
  std::optional<View> first_read_;
  Buffer current_;
  Buffer spare_;
  size_t last_stage_ = 0;
};

}  // namespace mtc::images
