#include "plan/stream_copy.h"

#include <algorithm>
#include <cstdint>
#include <cstring>

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>
#endif

namespace mtc {
namespace {

constexpr size_t kLine = 64;
constexpr size_t kPage = 4096;
// The hardware prefetcher follows one stream a page, so several pages are copied side by side.
constexpr size_t kPagesAtOnce = 8;
constexpr size_t kBlock = kPage * kPagesAtOnce;

// Copies whole blocks to a destination that is aligned to a cache line.
using BlockCopier = void (*)(std::byte*, const std::byte*, size_t);

void copy_plainly(std::byte* into, const std::byte* from, size_t bytes) {
  std::memcpy(into, from, bytes);
}

#ifdef __x86_64__

// The offset of the n-th line to copy.
template <size_t kPages = kPagesAtOnce>
constexpr size_t line_offset(size_t line) {
  const size_t in_group = line % (kPages * kPage / kLine);
  return ((line - in_group) * kLine) + (in_group % kPages * kPage) + (in_group / kPages * kLine);
}

[[gnu::target("avx512f")]] void copy_avx512(std::byte* into, const std::byte* from, size_t bytes) {
  for (size_t line = 0; line < bytes / kLine; ++line) {
    const size_t at = line_offset(line);
    _mm512_stream_si512(reinterpret_cast<__m512i*>(into + at), _mm512_loadu_si512(from + at));
  }
  _mm_sfence();
}

[[gnu::target("avx2")]] void copy_avx2(std::byte* into, const std::byte* from, size_t bytes) {
  for (size_t line = 0; line < bytes / kLine; ++line) {
    const size_t at = line_offset(line);
    const auto* source = reinterpret_cast<const __m256i*>(from + at);
    auto* target = reinterpret_cast<__m256i*>(into + at);
    _mm256_stream_si256(target, _mm256_loadu_si256(source));
    _mm256_stream_si256(target + 1, _mm256_loadu_si256(source + 1));
  }
  _mm_sfence();
}

[[gnu::target("avx512f,cldemote,prfchw")]] void copy_and_demote(std::byte* into,
                                                                const std::byte* from,
                                                                size_t bytes) {
  // Here the destination is read too, which doubles the streams.
  constexpr size_t kPages = kPagesAtOnce / 2;
  constexpr size_t kSourceLead = 128;
  constexpr size_t kDestinationLead = 16;
  const size_t lines = bytes / kLine;
  for (size_t line = 0; line < lines; ++line) {
    if (line + kSourceLead < lines) {
      __builtin_prefetch(from + line_offset<kPages>(line + kSourceLead), 0, 1);
    }
    if (line + kDestinationLead < lines) {
      __builtin_prefetch(into + line_offset<kPages>(line + kDestinationLead), 1);
    }
    const size_t at = line_offset<kPages>(line);
    _mm512_store_si512(into + at, _mm512_loadu_si512(from + at));
    _cldemote(into + at);  // A CPU without this instruction skips it.
  }
}

#endif

struct Copiers {
  BlockCopier streaming = copy_plainly;
  BlockCopier demoting = copy_plainly;
  bool can_demote = false;
};

Copiers best_copiers() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f")) {
    unsigned features = 0;
    unsigned unused = 0;
    __get_cpuid_count(7, 0, &unused, &unused, &features, &unused);
    return {.streaming = copy_avx512,
            .demoting = copy_and_demote,
            .can_demote = (features & bit_CLDEMOTE) != 0};
  }
  if (__builtin_cpu_supports("avx2")) {
    return {.streaming = copy_avx2};
  }
#endif
  return {};
}

const Copiers& copiers() {
  static const Copiers best = best_copiers();
  return best;
}

void copy_with(BlockCopier copy_blocks, std::byte* into, const std::byte* from, size_t bytes) {
  const size_t head = std::min(bytes, -reinterpret_cast<uintptr_t>(into) % kLine);
  const size_t body = (bytes - head) / kBlock * kBlock;
  std::memcpy(into, from, head);
  copy_blocks(into + head, from + head, body);
  std::memcpy(into + head + body, from + head + body, bytes - head - body);
}

}  // namespace

void stream_copy(std::byte* into, const std::byte* from, size_t bytes) {
  copy_with(copiers().streaming, into, from, bytes);
}

void demoting_copy(std::byte* into, const std::byte* from, size_t bytes) {
  copy_with(copiers().demoting, into, from, bytes);
}

bool can_demote() {
  return copiers().can_demote;
}

}  // namespace mtc
