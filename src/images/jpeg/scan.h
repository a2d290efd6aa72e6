#pragma once

#include "images/jpeg/symbols.h"

namespace mtc::images {

// Note [Decoding in pieces]
// A decoder that starts at a wrong bit of a Huffman code soon falls into step with the right one.
// So a scan is cut into pieces, and a thread skims each from a guess. In each further lap, a piece
// whose neighbour has ended elsewhere than it began starts again from there. The first piece of a
// segment is right from the start, so when a lap changes nothing, all are right. The pieces' counts
// of blocks then say where each one's coefficients belong, and a last lap writes them.
// Whatever libjpeg would have to repair raises the doubt, and so does a file that takes too many
// laps. Pillow then decodes that file.

struct Position {
  uint32_t bit;
  // The block within the file's period, and the coefficient within the block.
  uint16_t block;
  uint16_t coefficient;
};

struct Piece {
  Position begin;
  Position end;
  // Its last symbol is the last one that begins before this bit.
  uint32_t stop_bit;
  uint32_t segment;
  // How many blocks end in it, and later how many have ended before it in its segment.
  uint32_t blocks;
  bool is_first;
  bool is_last;
  bool is_stale;
};

// The memory that the threads of one decoding share.
struct ScanWorkspace {
  struct DcSums {
    std::array<uint16_t, kChannels> by_component;
    bool has_restart;
  };

  SymbolTables tables;
  std::array<DcSums, kDecodingThreads> sums;
};

// Decodes the coefficients in a window. A `Team` has `each(count, work)`, which shares out the
// calls of `work(index)` and waits for them, and `any(count, test)`, which does so for a condition.
class ScanDecoder {
 public:
  MTC_PORTABLE ScanDecoder(const Decoding& decoding, ScanWorkspace& workspace)
      : decoding_(decoding),
        jpeg_(at<const Jpeg>(decoding.jpeg)),
        workspace_(&workspace),
        pieces_(at<Piece>(decoding.pieces)),
        luma_blocks_(jpeg_->luma_blocks()),
        unit_blocks_(jpeg_->unit_blocks()),
        units_across_(jpeg_->units_across()),
        needed_units_(units_through(*jpeg_, decoding.window)) {}

  MTC_PORTABLE static uint32_t units_through(const Jpeg& jpeg, const Box& window) {
    return ((window.top + window.height - 1) * jpeg.units_across()) + window.left + window.width;
  }

  template <typename Team>
  MTC_PORTABLE void run(Team team) const {
    const uint32_t segments = ((needed_units_ - 1) / jpeg_->units_per_segment) + 1;
    const uint32_t pieces = jpeg_->segment_list()[segments].first_piece;
    team.each(2 * jpeg_->components * SymbolTables::kEntries,
              [&](uint32_t entry) { workspace_->tables.fill(*jpeg_, entry); });
    team.each(pieces, [&](uint32_t piece) { guess(piece, segments); });
    const uint32_t most_laps = std::max(kMostSerialBits / jpeg_->piece_bits, 8U);
    uint32_t laps = 0;
    do {
      if (++laps > most_laps) {
        decoding_.raise_doubt();
        return;
      }
      team.each(pieces, [&](uint32_t piece) { skim(pieces_[piece]); });
    } while (team.any(pieces, [&](uint32_t piece) { return follow_neighbour(piece); }));
    team.each(segments, [&](uint32_t segment) { count_blocks(segment); });
    clear_blocks(team);
    team.each(pieces, [&](uint32_t piece) { write(pieces_[piece]); });
    add_up_dc(team);
  }

 private:
  // The laps of one file may take as long as one thread takes for so many bits.
  static constexpr uint32_t kMostSerialBits = 1U << 22U;
  using DcSums = ScanWorkspace::DcSums;

  MTC_PORTABLE void guess(uint32_t piece, uint32_t segments) const {
    const Segment* list = jpeg_->segment_list();
    uint32_t low = 0;
    for (uint32_t high = segments; high - low > 1;) {
      const uint32_t middle = (low + high) / 2;
      (list[middle].first_piece <= piece ? low : high) = middle;
    }
    const uint32_t bit =
        list[low].first_bit + ((piece - list[low].first_piece) * jpeg_->piece_bits);
    pieces_[piece] = {.begin = {.bit = bit, .block = 0, .coefficient = 0},
                      .end = {},
                      .stop_bit = std::min(bit + jpeg_->piece_bits, list[low + 1].first_bit),
                      .segment = low,
                      .blocks = 0,
                      .is_first = piece == list[low].first_piece,
                      .is_last = piece + 1 == list[low + 1].first_piece,
                      .is_stale = true};
  }

  MTC_PORTABLE uint32_t code_for(int block, int coefficient) const {
    return (2 * component_of(block, luma_blocks_)) + (coefficient > 0 ? 1 : 0);
  }

  MTC_PORTABLE void skim(Piece& piece) const {
    if (!piece.is_stale || piece.is_last) {
      return;
    }
    BitReader reader(jpeg_->scan(), piece.begin.bit);
    const uint32_t stop_bit = piece.stop_bit;
    const int period = jpeg_->period;
    int block = piece.begin.block;
    int coefficient = piece.begin.coefficient;
    uint32_t blocks = 0;
    while (reader.bit() < stop_bit) {
      const Symbol symbol =
          workspace_->tables.find(*jpeg_, code_for(block, coefficient), reader.window());
      reader.skip(symbol.bits());
      coefficient += symbol.advance();
      if (coefficient >= kBlockSize) {
        coefficient = 0;
        block = block + 1 == period ? 0 : block + 1;
        ++blocks;
      }
    }
    piece.end = {reader.bit(), static_cast<uint16_t>(block), static_cast<uint16_t>(coefficient)};
    piece.blocks = blocks;
  }

  // Returns whether the piece has to be skimmed again.
  MTC_PORTABLE bool follow_neighbour(uint32_t index) const {
    Piece& piece = pieces_[index];
    const Position begin = piece.is_first ? piece.begin : pieces_[index - 1].end;
    piece.is_stale = begin.bit != piece.begin.bit || begin.block != piece.begin.block ||
                     begin.coefficient != piece.begin.coefficient;
    piece.begin = begin;
    return piece.is_stale && !piece.is_last;
  }

  MTC_PORTABLE void count_blocks(uint32_t segment) const {
    const Segment* list = jpeg_->segment_list();
    const uint32_t end = list[segment + 1].first_piece;
    uint32_t before = 0;
    for (uint32_t piece = list[segment].first_piece; piece < end; ++piece) {
      const uint32_t blocks = pieces_[piece].blocks;
      pieces_[piece].blocks = before;
      before += blocks;
    }
  }

  template <typename Team>
  MTC_PORTABLE void clear_blocks(Team team) const {
    struct alignas(16) Zeros {
      std::array<int16_t, 8> values;
    };
    const uint32_t blocks = decoding_.window.width * decoding_.window.height * unit_blocks_;
    team.each(blocks * (sizeof(Block) / sizeof(Zeros)),
              [&](uint32_t index) { at<Zeros>(decoding_.blocks)[index] = {}; });
  }

  // The unit's first block, or null outside the window.
  MTC_PORTABLE Block* blocks_of(uint32_t unit) const {
    const Box& window = decoding_.window;
    const int x = static_cast<int>(unit % units_across_) - window.left;
    const int y = static_cast<int>(unit / units_across_) - window.top;
    const bool is_inside = x >= 0 && x < window.width && y >= 0 && y < window.height;
    return is_inside
               ? at<Block>(decoding_.blocks) + (int64_t{(y * window.width) + x} * unit_blocks_)
               : nullptr;
  }

  MTC_PORTABLE void write(const Piece& piece) const {
    const uint32_t first_unit = piece.segment * jpeg_->units_per_segment;
    const uint32_t stop_unit =
        std::min(first_unit + jpeg_->units_per_segment, uint32_t{needed_units_});
    uint32_t unit = first_unit + (piece.blocks / unit_blocks_);
    if (unit >= stop_unit) {
      return;
    }
    BitReader reader(jpeg_->scan(), piece.begin.bit);
    const uint32_t stop_bit = piece.stop_bit;
    auto block = static_cast<int>(piece.blocks % unit_blocks_);
    int coefficient = piece.begin.coefficient;
    Block* blocks = blocks_of(unit);
    bool is_sound = true;
    while (reader.bit() < stop_bit && unit < stop_unit) {
      const uint32_t window = reader.window();
      const Symbol symbol = workspace_->tables.find(*jpeg_, code_for(block, coefficient), window);
      reader.skip(symbol.bits());
      const bool has_value = symbol.value_bits() > 0;
      const auto value = static_cast<int16_t>(has_value ? symbol.value(window) : 0);
      const int next = coefficient + symbol.advance();
      is_sound &= symbol.advance() > 0 && (!has_value || next <= kBlockSize);
      if (coefficient == 0) {
        at<int16_t>(decoding_.differences)[(unit * unit_blocks_) + block] = value;
      } else if (has_value && blocks != nullptr && next <= kBlockSize) {
        blocks[block].coefficients[next - 1] = value;
      }
      coefficient = next < kBlockSize ? next : 0;
      if (next >= kBlockSize && ++block == unit_blocks_) {
        block = 0;
        blocks = blocks_of(++unit);
      }
    }
    const bool overruns = reader.bit() > jpeg_->segment_list()[piece.segment + 1].first_bit;
    if (!is_sound || overruns || (piece.is_last && unit < stop_unit)) {
      decoding_.raise_doubt();
    }
  }

  // A block holds its DC coefficient as a difference from the last block of its component.
  template <typename Team>
  MTC_PORTABLE void add_up_dc(Team team) const {
    auto& sums = workspace_->sums;
    team.each(kDecodingThreads, [&](uint32_t share) { sums[share] = add_up(share, {}, false); });
    team.each(kChannels, [&](uint32_t component) {
      uint16_t before = 0;
      for (DcSums& share : sums) {
        const uint16_t own = share.by_component[component];
        share.by_component[component] = before;
        before = own + (share.has_restart ? 0 : before);
      }
    });
    team.each(kDecodingThreads, [&](uint32_t share) { add_up(share, sums[share], true); });
  }

  MTC_PORTABLE DcSums add_up(uint32_t share, DcSums sums, bool writes) const {
    const uint32_t units = ((needed_units_ - 1) / kDecodingThreads) + 1;
    const uint32_t stop = std::min((share + 1) * units, uint32_t{needed_units_});
    for (uint32_t unit = share * units; unit < stop; ++unit) {
      if (unit % jpeg_->units_per_segment == 0) {
        sums = {.by_component = {}, .has_restart = true};
      }
      Block* blocks = writes ? blocks_of(unit) : nullptr;
      for (int block = 0; block < unit_blocks_; ++block) {
        uint16_t& sum = sums.by_component[component_of(block, luma_blocks_)];
        sum += at<const int16_t>(decoding_.differences)[(unit * unit_blocks_) + block];
        if (blocks != nullptr) {
          blocks[block].coefficients[0] = static_cast<int16_t>(sum);
        }
      }
    }
    return sums;
  }

  Decoding decoding_;
  const Jpeg* jpeg_;
  ScanWorkspace* workspace_;
  Piece* pieces_;
  int luma_blocks_;
  int unit_blocks_;
  uint32_t units_across_;
  uint32_t needed_units_;
};

}  // namespace mtc::images
