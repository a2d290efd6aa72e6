#pragma once

#include "images/jpeg/prepared.h"

namespace mtc::images {

// What the next bits of a scan mean: a code, and the bits of a coefficient behind it.
struct Symbol {
  // It is zero where a table cannot tell.
  uint16_t packed;

  MTC_PORTABLE static Symbol of(int bits, int value_bits, int advance) {
    return {static_cast<uint16_t>(bits | value_bits << 5 | advance << 9)};
  }
  // The length of the code and of the value together, from 1 to 31.
  MTC_PORTABLE int bits() const { return packed & 31; }
  MTC_PORTABLE int value_bits() const { return packed >> 5 & 15; }
  // By how many coefficients the block goes on. It is zero for bits that are no code.
  MTC_PORTABLE int advance() const { return packed >> 9; }

  // `window` begins with this symbol, which has a value.
  MTC_PORTABLE int value(uint32_t window) const {
    const auto raw = static_cast<int>(window << (bits() - value_bits()) >> (32 - value_bits()));
    return raw >> (value_bits() - 1) != 0 ? raw : raw + 1 - (1 << value_bits());
  }
};

// The symbol that begins these 16 bits, or zero if its code has more than `longest` bits.
MTC_PORTABLE Symbol search(const HuffmanCode& code, bool is_for_dc, uint32_t start, int longest) {
  int length = 1;
  while (length <= longest && start >= code.limit[length - 1]) {
    ++length;
  }
  if (length > longest) {
    return longest == kLongestCode ? Symbol::of(1, 0, 0) : Symbol{0};
  }
  const uint32_t index = (start >> (kLongestCode - length)) + code.shift[length - 1];
  const int zeros = code.symbols[index & 255U] >> 4;
  const int value_bits = code.symbols[index & 255U] & 15;
  const bool ends_block = !is_for_dc && value_bits == 0 && zeros != 15;
  return Symbol::of(length + value_bits, value_bits, ends_block ? kBlockSize : zeros + 1);
}

// Each of a file's codes as one table. Its first half has an entry for every 10 bits. Long codes
// are the highest, so the second half has one for each of the 1,024 highest values of 16 bits.
struct SymbolTables {
  static constexpr uint32_t kShortBits = 10;
  static constexpr uint32_t kHalf = 1U << kShortBits;
  static constexpr uint32_t kEntries = 2 * kHalf;
  static constexpr uint32_t kFirstHigh = (1U << kLongestCode) - kHalf;

  std::array<Symbol, size_t{kEntries} * 2 * kChannels> entries;

  MTC_PORTABLE void fill(const Jpeg& jpeg, uint32_t entry) {
    const uint32_t code = entry / kEntries;
    const uint32_t index = entry % kEntries;
    const bool is_short = index < kHalf;
    const uint32_t start =
        is_short ? index << (kLongestCode - kShortBits) : index - kHalf + kFirstHigh;
    entries[entry] =
        search(jpeg.codes[code], code % 2 == 0, start, is_short ? kShortBits : kLongestCode);
  }

  MTC_PORTABLE Symbol find(const Jpeg& jpeg, uint32_t code, uint32_t window) const {
    const uint32_t start = window >> kLongestCode;
    const uint32_t index =
        start >= kFirstHigh ? start - kFirstHigh + kHalf : window >> (32 - kShortBits);
    const Symbol symbol = entries[(code * kEntries) + index];
    return symbol.packed != 0 ? symbol
                              : search(jpeg.codes[code], code % 2 == 0, start, kLongestCode);
  }
};

class BitReader {
 public:
  MTC_PORTABLE BitReader(const uint32_t* scan, uint32_t bit)
      : next_(scan + (bit / 32) + 2),
        high_(in_order(next_[-2])),
        low_(in_order(next_[-1])),
        fetched_(*next_),
        bit_(bit) {}

  MTC_PORTABLE uint32_t bit() const { return bit_; }
  // The next 32 bits.
  MTC_PORTABLE uint32_t window() const {
#ifdef __CUDA_ARCH__
    return __funnelshift_l(low_, high_, bit_);
#else
    return ((uint64_t{high_} << 32U) | low_) << (bit_ % 32) >> 32U;
#endif
  }
  MTC_PORTABLE void skip(uint32_t bits) {
    const uint32_t before = bit_;
    bit_ += bits;
    if (((before ^ bit_) & 32U) != 0) {
      high_ = low_;
      low_ = in_order(fetched_);
      fetched_ = *++next_;
    }
  }

 private:
  MTC_PORTABLE static uint32_t in_order(uint32_t word) {
#ifdef __CUDA_ARCH__
    return __byte_perm(word, 0, 0x0123);
#else
    return __builtin_bswap32(word);
#endif
  }

  const uint32_t* next_;
  uint32_t high_;
  uint32_t low_;
  // This word is loaded a word early, so that no symbol waits for memory.
  uint32_t fetched_;
  uint32_t bit_;
};

}  // namespace mtc::images
