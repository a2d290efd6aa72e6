#pragma once

#include <array>

#include "images/pixels.h"

namespace mtc::images {

// Note [Prepared files]
// A worker rewrites a baseline JPEG file into a form that needs no search for markers: a Jpeg, a
// Segment for each restart interval and one for the end, the scan without its markers and stuffed
// bytes, some zeros, and the file's original header. Nothing is lost, so the file can be restored
// for Pillow. All that a kernel uses as an index has been checked by then, except the scan's codes.

inline constexpr int kBlockSide = 8;
inline constexpr int kBlockSize = 64;
inline constexpr int kLongestCode = 16;
// A reader may fetch so many bytes past the scan's end.
inline constexpr int kZerosAfterScan = 16;
// The threads that decode one file together. A scan is cut into about as many pieces.
inline constexpr int kDecodingThreads = 512;

// A canonical Huffman code. Both arrays of lengths begin with the length 1.
struct HuffmanCode {
  // All codes of up to this length, padded to 16 bits, are below this.
  std::array<uint16_t, kLongestCode> limit;
  // A code of this length, plus this, is its symbol's index modulo 256.
  std::array<uint8_t, kLongestCode> shift;
  std::array<uint8_t, 256> symbols;

  bool operator==(const HuffmanCode&) const = default;
};

struct Segment {
  uint32_t first_bit;
  uint32_t first_piece;
};

// A unit is the standard's MCU: some blocks of luma, and one of each chroma component.
struct Jpeg {
  int width;
  int height;
  int components;
  // The blocks of luma in a unit, in each direction.
  int luma_across;
  int luma_down;
  uint32_t units_per_segment;
  uint32_t segments;
  uint32_t piece_bits;
  // After so many blocks, the same codes are used again.
  int period;
  uint32_t header_bytes;
  // By component. The steps are in zigzag order, and the code for DC comes before that for AC.
  std::array<std::array<uint16_t, kBlockSize>, kChannels> steps;
  std::array<HuffmanCode, size_t{2} * kChannels> codes;

  MTC_PORTABLE int luma_blocks() const { return luma_across * luma_down; }
  MTC_PORTABLE int unit_blocks() const { return luma_blocks() + components - 1; }
  MTC_PORTABLE int units_across() const { return ((width - 1) / (kBlockSide * luma_across)) + 1; }
  MTC_PORTABLE int units_down() const { return ((height - 1) / (kBlockSide * luma_down)) + 1; }

  MTC_PORTABLE const Segment* segment_list() const {
    return reinterpret_cast<const Segment*>(this + 1);
  }
  MTC_PORTABLE const Segment& scan_end() const { return segment_list()[segments]; }
  MTC_PORTABLE const uint32_t* scan() const {
    return reinterpret_cast<const uint32_t*>(&scan_end() + 1);
  }
};

// The component of a unit's block.
MTC_PORTABLE int component_of(int block, int luma_blocks) {
  return std::max(block - luma_blocks + 1, 0);
}

// The decoding of a part of one file.
struct Decoding {
  Address jpeg;
  // The units whose blocks are kept.
  Box window;
  // A Piece for each piece, an int16_t for each block up to the window's end, and a Block for each
  // block in the window.
  Address pieces;
  Address differences;
  Address blocks;
  // A uint32_t, which is set to 1 if the pixels may not be Pillow's.
  Address doubt;

  MTC_PORTABLE void raise_doubt() const { *at<uint32_t>(doubt) = 1; }
};

// It holds coefficients in zigzag order at first, and then its 64 samples as bytes, row by row.
struct alignas(16) Block {
  std::array<int16_t, kBlockSize> coefficients;
};

}  // namespace mtc::images
