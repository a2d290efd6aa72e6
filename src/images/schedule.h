#pragma once

#include <functional>
#include <span>
#include <vector>

#include "images/launch.h"
#include "images/step.h"

namespace mtc::images {

// The launches that render some items. The items are divided into groups that take turns in the
// same scratch memory, and those of one file share its decoding within a group.
class Schedule {
 public:
  // An item that needs more than this by itself is left to Pillow.
  static constexpr size_t kMostScratchBytes = size_t{1} << 30U;

  // The arguments must outlive this object. A group takes `group_bytes` unless it has one item.
  Schedule(std::span<const Item> items, std::span<const Blob> blobs,
           size_t group_bytes = kMostScratchBytes / 2);

  size_t scratch_bytes() const { return scratch_bytes_; }
  // How many files are decoded.
  size_t decodings() const { return decodings_; }

  // `memory(offset, bytes)` gives a part of the scratch memory. `doubts` is a zeroed uint32_t for
  // each decoding.
  void plan(const std::function<Address(size_t, size_t)>& memory, Address doubts);

  // The rest is for after plan(). Kernels read a copy of these bytes.
  const std::vector<std::byte>& lists() const { return lists_; }
  // Each one's `list` is an offset in lists().
  const std::vector<Launch>& launches() const { return launches_; }
  // The items that Pillow has to make, given the doubts after the launches.
  std::vector<size_t> left_to_pillow(std::span<const uint32_t> doubts) const;

 private:
  struct Member {
    size_t item;
    int jpeg;
    // The part of that file which any item reads.
    Box region;
    size_t bytes;
    // The index of its decoding, if it has one.
    size_t decoding = 0;
  };
  using Group = std::vector<Member>;

  std::vector<Member> measure() const;
  void plan_group(const Group& group, const std::function<Address(size_t, size_t)>& memory,
                  Address doubts);
  template <typename T>
  void add_launch(Launch::Kind kind, const std::vector<T>& list, uint32_t tiles);

  std::span<const Item> items_;
  std::span<const Blob> blobs_;
  std::vector<Group> groups_;
  std::vector<size_t> too_large_;
  size_t scratch_bytes_ = 0;
  size_t decodings_ = 0;
  std::vector<std::byte> lists_;
  std::vector<Launch> launches_;
};

// Renders on this thread, and returns the items that are left to Pillow. Each part of the scratch
// memory is an allocation of its own, so a sanitizer sees a kernel that leaves its part.
std::vector<size_t> render_on_host(std::span<const Item> items, std::span<const Blob> blobs);

}  // namespace mtc::images
