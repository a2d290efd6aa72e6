#pragma once

#include "images/jpeg/prepared.h"

// The kernels that turn coefficients into pixels, in the integers that libjpeg uses by default.

namespace mtc::images {

// The place of a row and a column in the zigzag order, which runs along the diagonals.
MTC_PORTABLE constexpr int zigzag(int row, int column) {
  const bool is_late = row + column >= kBlockSide;
  const int down = is_late ? kBlockSide - 1 - row : row;
  const int across = is_late ? kBlockSide - 1 - column : column;
  const int diagonal = down + across;
  const int place = (diagonal * (diagonal + 1) / 2) + (diagonal % 2 == 1 ? down : across);
  return is_late ? kBlockSize - 1 - place : place;
}

// Replaces a block's coefficients by its samples. An item is a block in the window.
struct InverseTransform {
  Decoding decoding;

  MTC_PORTABLE void operator()(uint32_t item) const {
    const Jpeg& jpeg = *at<const Jpeg>(decoding.jpeg);
    const int in_unit = static_cast<int>(item % jpeg.unit_blocks());
    const auto& steps = jpeg.steps[component_of(in_unit, jpeg.luma_blocks())];
    Block* const place = at<Block>(decoding.blocks) + item;
    const Block block = *place;
    std::array<Line, kBlockSide> columns;
    bool is_tame = true;
    MTC_UNROLL
    for (int column = 0; column < kBlockSide; ++column) {
      Line line;
      MTC_UNROLL
      for (int row = 0; row < kBlockSide; ++row) {
        line[row] = block.coefficients[zigzag(row, column)] * steps[zigzag(row, column)];
      }
      columns[column] = transformed(line, 11, is_tame);
    }
    Samples samples{};
    MTC_UNROLL
    for (int row = 0; row < kBlockSide; ++row) {
      Line line;
      MTC_UNROLL
      for (int column = 0; column < kBlockSide; ++column) {
        line[column] = columns[column][row];
      }
      line = transformed(line, 18, is_tame);
      MTC_UNROLL
      for (int column = 0; column < kBlockSide; ++column) {
        is_tame &= is_below(line[column], 512);  // Beyond that, libjpeg's builds differ.
        const uint32_t sample = clamped(line[column] + 128, 0, 255);
        samples.words[(2 * row) + (column / 4)] |= sample << (8 * (column % 4));
      }
    }
    *reinterpret_cast<Samples*>(place) = samples;
    if (!is_tame) {
      decoding.raise_doubt();
    }
  }

 private:
  using Line = std::array<int, kBlockSide>;
  struct alignas(16) Samples {
    std::array<uint32_t, kBlockSize / 4> words;
  };

  MTC_PORTABLE static bool is_below(int value, uint32_t bound) {
    return static_cast<uint32_t>(value) + bound < 2 * bound;
  }

  // libjpeg's accurate transform is linear until it rounds, so these are the entries of its matrix,
  // in units of 2^-13. Its vector code adds pairs of inputs in 16 bits, which tame ones fit. The
  // sums here are unsigned, so that those of other inputs may wrap.
  MTC_PORTABLE static Line transformed(const Line& line, int shift, bool& is_tame) {
    std::array<uint32_t, kBlockSide> in;
    MTC_UNROLL
    for (int index = 0; index < kBlockSide; ++index) {
      is_tame &= is_below(line[index], 8192);
      in[index] = line[index];
    }
    const uint32_t half = 1U << (shift - 1);
    const uint32_t sum = (8192 * (in[0] + in[4])) + half;
    const uint32_t difference = (8192 * (in[0] - in[4])) + half;
    const uint32_t outer = (10703 * in[2]) + (4433 * in[6]);
    const uint32_t inner = (4433 * in[2]) - (10704 * in[6]);
    const std::array even{sum + outer, difference + inner, difference - inner, sum - outer};
    const std::array odd{(11363 * in[1]) + (9633 * in[3]) + (6437 * in[5]) + (2260 * in[7]),
                         (9633 * in[1]) - (2259 * in[3]) - (11362 * in[5]) - (6436 * in[7]),
                         (6437 * in[1]) - (11362 * in[3]) + (2261 * in[5]) + (9633 * in[7]),
                         (2260 * in[1]) - (6436 * in[3]) + (9633 * in[5]) - (11363 * in[7])};
    Line out;
    MTC_UNROLL
    for (int index = 0; index < 4; ++index) {
      out[index] = static_cast<int>(even[index] + odd[index]) >> shift;
      out[7 - index] = static_cast<int>(even[index] - odd[index]) >> shift;
    }
    return out;
  }
};

// Makes the pixels of a region from the samples of the window around it. An item is a pixel.
struct ToRgb {
  Address blocks;
  Address into;
  Box window;
  Box region;
  int unit_blocks;
  // Each is 1 where chroma has half the resolution, and otherwise 0.
  int halves_across;
  int halves_down;
  int chroma_width;
  int chroma_height;

  MTC_PORTABLE void operator()(uint32_t item) const {
    const int x = region.left + static_cast<int>(item % region.width);
    const int y = region.top + static_cast<int>(item / region.width);
    const int block = (((y >> 3) & halves_down) << halves_across) + ((x >> 3) & halves_across);
    const int gray = sample(x >> (3 + halves_across), y >> (3 + halves_down), block, x, y);
    const int blue = unit_blocks == 1 ? 0 : chroma(unit_blocks - 2, x, y) - 128;
    const int red = unit_blocks == 1 ? 0 : chroma(unit_blocks - 1, x, y) - 128;
    at<Pixel>(into)[item] = rgb(gray + (((91881 * red) + 32768) >> 16),
                                gray + ((32768 - (22554 * blue) - (46802 * red)) >> 16),
                                gray + (((116130 * blue) + 32768) >> 16));
  }

 private:
  MTC_PORTABLE int sample(int unit_x, int unit_y, int block, int x, int y) const {
    const int unit = ((unit_y - window.top) * window.width) + unit_x - window.left;
    const Address first = blocks + (sizeof(Block) * ((unit * unit_blocks) + block));
    return at<const uint8_t>(first)[((y & 7) * kBlockSide) + (x & 7)];
  }

  // A halved direction takes three parts of the nearer sample, and one of the farther.
  MTC_PORTABLE int chroma(int block, int x, int y) const {
    const auto read = [&](int u, int v) { return sample(u >> 3, v >> 3, block, u, v); };
    const int near_x = x >> halves_across;
    const int near_y = y >> halves_down;
    if (halves_across + halves_down == 0 || (halves_across == 1 && chroma_width <= 2)) {
      return read(near_x, near_y);
    }
    const int far_x = clamped(near_x + (2 * (x & 1)) - 1, 0, chroma_width - 1);
    const int far_y = clamped(near_y + (2 * (y & 1)) - 1, 0, chroma_height - 1);
    if (halves_down == 0) {
      return ((3 * read(near_x, y)) + read(far_x, y) + 1 + (x & 1)) >> 2;
    }
    const int nearer = (3 * read(near_x, near_y)) + read(near_x, far_y);
    if (halves_across == 0) {
      return (nearer + 1 + (y & 1)) >> 2;
    }
    return ((3 * (nearer + read(far_x, near_y))) + read(far_x, far_y) + 8 - (x & 1)) >> 4;
  }
};

}  // namespace mtc::images
