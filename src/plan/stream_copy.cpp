#include "plan/stream_copy.h"

#include <algorithm>
#include <cstdint>
#include <cstring>

#ifdef __x86_64__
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

// The offset of the n-th line to copy.
constexpr size_t line_offset(size_t line) {
  const size_t in_block = line % (kBlock / kLine);
  return ((line - in_block) * kLine) + (in_block % kPagesAtOnce * kPage) +
         (in_block / kPagesAtOnce * kLine);
}

#ifdef __x86_64__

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

#endif

BlockCopier best_copier() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f")) {
    return copy_avx512;
  }
  if (__builtin_cpu_supports("avx2")) {
    return copy_avx2;
  }
#endif
  return
      [](std::byte* into, const std::byte* from, size_t bytes) { std::memcpy(into, from, bytes); };
}

}  // namespace

void stream_copy(std::byte* into, const std::byte* from, size_t bytes) {
  static const BlockCopier copy_blocks = best_copier();
  const size_t head = std::min(bytes, -reinterpret_cast<uintptr_t>(into) % kLine);
  const size_t body = (bytes - head) / kBlock * kBlock;
  std::memcpy(into, from, head);
  copy_blocks(into + head, from + head, body);
  std::memcpy(into + head + body, from + head + body, bytes - head - body);
}

}  // namespace mtc
