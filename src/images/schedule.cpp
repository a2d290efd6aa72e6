#include "images/schedule.h"

#include <utility>

#include "images/chain.h"
#include "images/jpeg/scan.h"
#include "images/program.h"

namespace mtc::images {
namespace {

size_t aligned(size_t bytes) {
  constexpr size_t kAlignment = 128;
  return (bytes + kAlignment - 1) / kAlignment * kAlignment;
}

// Only counts the bytes that are asked for.
Allocate counting(size_t& total) {
  return [&total](size_t bytes) { return std::exchange(total, total + aligned(bytes)); };
}

const Jpeg& jpeg_in(const Blob& blob) {
  return *reinterpret_cast<const Jpeg*>(blob.bytes.data());
}

Box around(const Box& one, const Box& other) {
  const int left = std::min(one.left, other.left);
  const int top = std::min(one.top, other.top);
  return {left, top, std::max(one.right(), other.right()) - left,
          std::max(one.bottom(), other.bottom()) - top};
}

// What a view shows of an image of this width that lies at address 0.
Box region_of(const View& view, int width) {
  const auto corner = [&](int x, int y) {
    const Address index = view.address(x, y) / sizeof(Pixel);
    return Box{static_cast<int>(index % width), static_cast<int>(index / width), 1, 1};
  };
  return around(corner(0, 0), corner(view.width - 1, view.height - 1));
}

// A pixel's halved chroma takes a part of the neighbouring sample, which may be in the next unit.
Box window_around(const Box& region, const Jpeg& jpeg) {
  const auto units = [](int begin, int end, int size, int blocks) {
    const int first = std::max(begin - (blocks - 1), 0) / (kBlockSide * blocks);
    const int last = std::min(end - 1 + (blocks - 1), size - 1) / (kBlockSide * blocks);
    return std::pair(first, last - first + 1);
  };
  const auto [left, width] = units(region.left, region.right(), jpeg.width, jpeg.luma_across);
  const auto [top, height] = units(region.top, region.bottom(), jpeg.height, jpeg.luma_down);
  return {left, top, width, height};
}

struct FilePlan {
  Decoding decoding;
  int64_t blocks;
  ToRgb to_rgb;
  View view;
};

FilePlan plan_file(const Blob& blob, const Box& region, const Allocate& allocate, Address doubt) {
  const Jpeg& jpeg = jpeg_in(blob);
  const Box window = window_around(region, jpeg);
  const int64_t blocks = window.area() * jpeg.unit_blocks();
  const size_t differences = size_t{ScanDecoder::units_through(jpeg, window)} * jpeg.unit_blocks();
  const Decoding decoding{.jpeg = blob.address,
                          .window = window,
                          .pieces = allocate(jpeg.scan_end().first_piece * sizeof(Piece)),
                          .differences = allocate(differences * sizeof(int16_t)),
                          .blocks = allocate(blocks * sizeof(Block)),
                          .doubt = doubt};
  const ToRgb to_rgb{.blocks = decoding.blocks,
                     .into = allocate(region.area() * sizeof(Pixel)),
                     .window = window,
                     .region = region,
                     .unit_blocks = jpeg.unit_blocks(),
                     .halves_across = jpeg.luma_across - 1,
                     .halves_down = jpeg.luma_down - 1,
                     .chroma_width = ((jpeg.width - 1) / jpeg.luma_across) + 1,
                     .chroma_height = ((jpeg.height - 1) / jpeg.luma_down) + 1};
  const View decoded{to_rgb.into, 1, region.width, region.width, region.height};
  return {decoding, blocks, to_rgb,
          decoded.part({-region.left, -region.top, jpeg.width, jpeg.height})};
}

}  // namespace

Schedule::Schedule(std::span<const Item> items, std::span<const Blob> blobs, size_t group_bytes)
    : items_(items), blobs_(blobs) {
  size_t bytes = 0;
  for (Member& member : measure()) {
    size_t alone = member.bytes;
    if (member.jpeg >= 0) {
      plan_file(blobs_[member.jpeg], member.region, counting(alone), 0);
    }
    if (alone > kMostScratchBytes) {
      too_large_.push_back(member.item);
      continue;
    }
    bool shares = !groups_.empty() && groups_.back().back().jpeg == member.jpeg;
    bytes += shares ? member.bytes : alone;
    if (groups_.empty() || bytes > group_bytes) {
      groups_.emplace_back();
      bytes = alone;
      shares = false;
    }
    if (member.jpeg >= 0) {
      member.decoding = shares ? decodings_ - 1 : decodings_++;
    }
    groups_.back().push_back(member);
    scratch_bytes_ = std::max(scratch_bytes_, bytes);
  }
}

// Plans each item without keeping its passes. In the result, those of one file are neighbours.
std::vector<Schedule::Member> Schedule::measure() const {
  size_t bytes = 0;
  const auto open_jpeg = [&](int blob) {
    const Jpeg& jpeg = jpeg_in(blobs_[blob]);
    return View{0, 1, jpeg.width, jpeg.width, jpeg.height};
  };
  const Chain::Setting setting{blobs_, counting(bytes), open_jpeg, nullptr};
  std::vector<Member> members;
  std::vector<Box> regions(blobs_.size());
  for (size_t index = 0; index < items_.size(); ++index) {
    const std::optional<View> read = Chain(setting, items_[index]).first_read();
    const int jpeg = jpeg_of(items_[index]);
    members.push_back(
        {.item = index, .jpeg = jpeg, .region = {}, .bytes = std::exchange(bytes, 0)});
    if (jpeg >= 0 && read) {
      const Box own = region_of(*read, jpeg_in(blobs_[jpeg]).width);
      regions[jpeg] = regions[jpeg].area() == 0 ? own : around(regions[jpeg], own);
    }
  }
  for (Member& member : members) {
    member.region = member.jpeg >= 0 ? regions[member.jpeg] : Box();
  }
  std::ranges::sort(members, {},
                    [](const Member& each) { return std::pair(each.jpeg, each.item); });
  return members;
}

void Schedule::plan(const std::function<Address(size_t, size_t)>& memory, Address doubts) {
  for (const Group& group : groups_) {
    plan_group(group, memory, doubts);
  }
}

void Schedule::plan_group(const Group& group, const std::function<Address(size_t, size_t)>& memory,
                          Address doubts) {
  size_t used = 0;
  const Allocate allocate = [&](size_t bytes) {
    return memory(std::exchange(used, used + aligned(bytes)), bytes);
  };
  std::vector<Decoding> decodings;
  Stage transforms;
  std::vector<Stage> stages(1);
  View file;
  const Chain::Setting setting{blobs_, allocate, [&](int /*blob*/) { return file; }, &stages};
  int last_jpeg = -1;
  for (const Member& member : group) {
    if (member.jpeg != std::exchange(last_jpeg, member.jpeg)) {
      const FilePlan plan = plan_file(blobs_[member.jpeg], member.region, allocate,
                                      doubts + (member.decoding * sizeof(uint32_t)));
      decodings.push_back(plan.decoding);
      transforms.add<TransformKernels>(plan.blocks, InverseTransform{plan.decoding});
      stages[0].add<PixelKernels>(member.region.area(), plan.to_rgb);
      file = plan.view;
    }
    const Chain planned(setting, items_[member.item]);
  }
  add_launch(Launch::Kind::kScans, decodings, decodings.size());
  add_launch(Launch::Kind::kTransforms, transforms.passes(), transforms.tiles());
  for (const Stage& stage : stages) {
    add_launch(Launch::Kind::kPixels, stage.passes(), stage.tiles());
  }
}

template <typename T>
void Schedule::add_launch(Launch::Kind kind, const std::vector<T>& list, uint32_t tiles) {
  if (!list.empty()) {
    launches_.push_back({kind, lists_.size(), static_cast<uint32_t>(list.size()), tiles});
    const std::span<const std::byte> bytes = std::as_bytes(std::span(list));
    lists_.insert(lists_.end(), bytes.begin(), bytes.end());
  }
}

std::vector<size_t> Schedule::left_to_pillow(std::span<const uint32_t> doubts) const {
  std::vector<size_t> items = too_large_;
  for (const Group& group : groups_) {
    for (const Member& member : group) {
      if (member.jpeg >= 0 && doubts[member.decoding] != 0) {
        items.push_back(member.item);
      }
    }
  }
  return items;
}

std::vector<size_t> render_on_host(std::span<const Item> items, std::span<const Blob> blobs) {
  Schedule schedule(items, blobs);
  std::vector<std::vector<std::byte>> parts;
  std::vector<uint32_t> doubts(schedule.decodings());
  schedule.plan(
      [&](size_t /*offset*/, size_t bytes) { return address_of(parts.emplace_back(bytes).data()); },
      address_of(doubts.data()));
  for (Launch launch : schedule.launches()) {
    launch.list += address_of(schedule.lists().data());
    run_on_host(launch);
  }
  return schedule.left_to_pillow(doubts);
}

}  // namespace mtc::images
