#include "images/jpeg/file.h"

#include <cstring>

#include "images/jpeg/header.h"

namespace mtc::images {
namespace {

// It bounds a piece, and so the time of one lap. See Note [Decoding in pieces].
constexpr size_t kMostScanBytes = size_t{32} << 20U;
constexpr uint32_t kFewestPieceBits = 512;
constexpr char kEndMarker = '\xD9';

char restart_marker(size_t segments_before) {
  return static_cast<char>(0xD0 + ((segments_before - 1) % 8));
}

uint32_t parts_of(uint32_t whole, uint32_t part) {
  return (whole + part - 1) / part;
}

size_t header_offset(uint32_t segments, size_t scan_bytes) {
  return sizeof(Jpeg) + ((segments + 1) * sizeof(Segment)) + scan_bytes + kZerosAfterScan;
}

[[noreturn]] void refuse_damage() {
  throw UnsupportedFile("are cut short or damaged");
}

}  // namespace

JpegFile::JpegFile(std::string_view bytes) : bytes_(bytes), jpeg_(read_header(bytes, metadata_)) {
  read_scan();
  const uint32_t units = jpeg_.units_across() * jpeg_.units_down();
  if (jpeg_.units_per_segment == 0 || jpeg_.units_per_segment > units) {
    jpeg_.units_per_segment = units;
  }
  jpeg_.segments = segments_.size() - 1;
  // Each block takes two bits or more, so a small file cannot claim much memory.
  const bool can_hold_all = segments_.back().first_bit >= 2 * units * jpeg_.unit_blocks();
  if (jpeg_.segments != parts_of(units, jpeg_.units_per_segment) || !can_hold_all) {
    refuse_damage();
  }
  cut_into_pieces();
}

void JpegFile::read_scan() {
  segments_.push_back({});
  size_t bytes_so_far = 0;
  for (std::string_view rest = bytes_.substr(jpeg_.header_bytes);;) {
    const size_t found = rest.find('\xFF');
    if (found == std::string_view::npos || found + 1 == rest.size()) {
      refuse_damage();
    }
    const char marker = rest[found + 1];
    bytes_so_far += runs_.emplace_back(rest.substr(0, marker == 0 ? found + 1 : found)).size();
    if (bytes_so_far > kMostScanBytes) {
      throw UnsupportedFile("are larger than 32 MiB");
    }
    rest.remove_prefix(found + 2);
    if (marker == 0) {
      continue;
    }
    if (marker != kEndMarker && marker != restart_marker(segments_.size())) {
      refuse_damage();
    }
    end_segment(bytes_so_far);
    if (marker == kEndMarker) {
      return;
    }
  }
}

void JpegFile::end_segment(size_t bytes_so_far) {
  const auto bit = static_cast<uint32_t>(8 * bytes_so_far);
  if (bit == segments_.back().first_bit) {
    refuse_damage();
  }
  segments_.push_back({.first_bit = bit, .first_piece = 0});
}

void JpegFile::cut_into_pieces() {
  // Each segment ends in a short piece. Few segments leave room for those among the threads.
  const uint32_t whole_pieces = kDecodingThreads - std::min(jpeg_.segments, kDecodingThreads / 2U);
  jpeg_.piece_bits = std::max(parts_of(segments_.back().first_bit, whole_pieces), kFewestPieceBits);
  for (size_t index = 1; index < segments_.size(); ++index) {
    const Segment& before = segments_[index - 1];
    const uint32_t bits = segments_[index].first_bit - before.first_bit;
    segments_[index].first_piece = before.first_piece + parts_of(bits, jpeg_.piece_bits);
  }
}

size_t JpegFile::prepared_bytes() const {
  const size_t header = header_offset(jpeg_.segments, segments_.back().first_bit / 8);
  return (header + jpeg_.header_bytes + 7) / 8 * 8;
}

void JpegFile::prepare(char* into) const {
  char* const end = into + prepared_bytes();
  const auto append = [&](const void* from, size_t bytes) {
    std::memcpy(into, from, bytes);
    into += bytes;
  };
  append(&jpeg_, sizeof(jpeg_));
  append(segments_.data(), segments_.size() * sizeof(Segment));
  for (const std::string_view run : runs_) {
    append(run.data(), run.size());
  }
  into = std::fill_n(into, kZerosAfterScan, '\0');
  append(bytes_.data(), jpeg_.header_bytes);
  std::fill(into, end, '\0');
}

std::string restore_file(std::string_view prepared) {
  const auto& jpeg = *reinterpret_cast<const Jpeg*>(prepared.data());
  const size_t header = header_offset(jpeg.segments, jpeg.scan_end().first_bit / 8);
  std::string file(prepared.substr(header, jpeg.header_bytes));
  file.reserve(prepared.size() + (prepared.size() / 16));
  const std::string_view scan = prepared.substr(header_offset(jpeg.segments, 0) - kZerosAfterScan);
  for (uint32_t index = 1; index <= jpeg.segments; ++index) {
    const size_t begin = jpeg.segment_list()[index - 1].first_bit / 8;
    std::string_view rest = scan.substr(begin, (jpeg.segment_list()[index].first_bit / 8) - begin);
    for (size_t found = 0; (found = rest.find('\xFF')) != std::string_view::npos;) {
      file.append(rest.substr(0, found + 1)).push_back('\0');
      rest.remove_prefix(found + 1);
    }
    file.append(rest).append({'\xFF', index == jpeg.segments ? kEndMarker : restart_marker(index)});
  }
  return file;
}

}  // namespace mtc::images
