#include "plan/cast.h"

#include <c10/util/ScopeExit.h>
#include <c10/util/TypeCast.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <tuple>
#include <type_traits>
#include <utility>

#include "plan/limits.h"

#ifdef __x86_64__
#include <immintrin.h>
#else
#include <fpu_control.h>
#endif

namespace mtc {
namespace {

using c10::BFloat16;
using c10::Half;

// In the order of Number.
using Types =
    std::tuple<bool, uint8_t, int8_t, int16_t, int32_t, int64_t, Half, BFloat16, float, double>;
constexpr size_t kTypes = std::tuple_size_v<Types>;

using Loop = void (*)(const std::byte*, std::byte*, int64_t);

// c10's own has a branch, which keeps the compiler from using vectors.
[[gnu::always_inline]] inline BFloat16 rounded_to_bfloat16(float value) {
  constexpr uint32_t kNan = 0x7FC0;
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
  return {static_cast<uint16_t>(std::isnan(value) ? kNan : rounded), BFloat16::from_bits()};
}

template <typename From, typename Into>
[[gnu::always_inline]] inline void convert(const std::byte* __restrict from,
                                           std::byte* __restrict into, int64_t count) {
  for (int64_t index = 0; index < count; ++index) {
    std::conditional_t<std::is_same_v<From, bool>, uint8_t, From> stored;
    std::memcpy(&stored, from + (index * sizeof(From)), sizeof(From));
    const auto value = static_cast<From>(stored);
    Into result;
    if constexpr (std::is_same_v<Into, BFloat16>) {
      result = rounded_to_bfloat16(static_cast<float>(value));
    } else if constexpr (std::is_same_v<Into, Half>) {
      result = static_cast<float>(value);
    } else {
      result = static_cast<Into>(value);  // NOLINT(bugprone-signed-char-misuse,cert-str34-c)
    }
    std::memcpy(into + (index * sizeof(Into)), &result, sizeof(Into));
  }
}

template <typename From, typename Into>
struct Portable {
  static void loop(const std::byte* from, std::byte* into, int64_t count) {
    convert<From, Into>(from, into, count);
  }
};

#ifdef __x86_64__

template <typename From, typename Into>
struct Avx2 {
  [[gnu::target("avx2,f16c")]] static void loop(const std::byte* from, std::byte* into,
                                                int64_t count) {
    if constexpr (std::is_same_v<Into, Half>) {
      constexpr int64_t kAtOnce = 64;
      for (; count >= kAtOnce; count -= kAtOnce, from += kAtOnce * sizeof(From)) {
        std::array<float, kAtOnce> floats;  // NOLINT(cppcoreguidelines-pro-type-member-init)
        convert<From, float>(from, reinterpret_cast<std::byte*>(floats.data()), kAtOnce);
        for (int64_t at = 0; at < kAtOnce; at += 8, into += sizeof(__m128i)) {
          _mm_storeu_si128(
              reinterpret_cast<__m128i*>(into),
              _mm256_cvtps_ph(_mm256_loadu_ps(&floats[at]), _MM_FROUND_TO_NEAREST_INT));
        }
      }
    }
    convert<From, Into>(from, into, count);
  }
};

#endif

template <template <typename, typename> typename Kind, size_t kPair>
constexpr Loop loop_at() {
  using From = std::tuple_element_t<kPair / kTypes, Types>;
  using Into = std::tuple_element_t<kPair % kTypes, Types>;
  if constexpr (std::is_integral_v<Into> && !std::is_integral_v<From>) {
    return nullptr;
  } else {
    return &Kind<From, Into>::loop;
  }
}

template <size_t... kPairs>
std::array<Loop, sizeof...(kPairs)> best_loops(std::index_sequence<kPairs...> /*pairs*/) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) {  // Every such CPU has F16C.
    return {loop_at<Avx2, kPairs>()...};
  }
#endif
  return {loop_at<Portable, kPairs>()...};
}

Loop loop_for(c10::ScalarType from_type, c10::ScalarType into_type) {
  static const auto loops = best_loops(std::make_index_sequence<kTypes * kTypes>());
  const auto from = static_cast<size_t>(number_of(from_type));
  const auto into = static_cast<size_t>(number_of(into_type));
  return from < kTypes && into < kTypes ? loops.at((from * kTypes) + into) : nullptr;
}

// The hardware prefetcher follows one stream a page. So while a group of pages is read in order,
// the next group's are asked for side by side.
void prefetch_for(const std::byte* line) {
  constexpr uintptr_t kPages = 8;
  constexpr uintptr_t kPage = 4 * kKiB;
  constexpr uintptr_t kGroup = kPages * kPage;
  const uintptr_t ahead = reinterpret_cast<uintptr_t>(line) + kGroup;
  const uintptr_t index = ahead % kGroup / kCacheLine;
  const uintptr_t address =
      (ahead / kGroup * kGroup) + (index % kPages * kPage) + (index / kPages * kCacheLine);
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 1);  // NOLINT(*-int-to-ptr)
}

// The thread's floating-point control register, and its bits that flush subnormal numbers to zero.
#ifdef __x86_64__
using FloatMode = unsigned;
constexpr FloatMode kFlushes = 0x8040;
FloatMode float_mode() {
  return _mm_getcsr();
}
void set_float_mode(FloatMode mode) {
  _mm_setcsr(mode);
}
#else
using FloatMode = fpu_control_t;
constexpr FloatMode kFlushes = 0x1080000;  // FZ and FZ16 of aarch64.
FloatMode float_mode() {
  FloatMode mode = 0;
  _FPU_GETCW(mode);
  return mode;
}
void set_float_mode(FloatMode mode) {
  _FPU_SETCW(mode);
}
#endif

// We go through a float, and so round twice. These values show whether this torch does too.
bool torch_rounds_twice() {
  constexpr double kLost = 0x1p-40;
  return c10::convert<Half>(1 + 0x1p-11 + kLost) == 1 &&
         c10::convert<BFloat16>(1 + 0x1p-8 + kLost) == 1;
}

}  // namespace

Number number_of(c10::ScalarType dtype) {
  switch (dtype) {
    case c10::kBool:
      return Number::kBool;
    case c10::kByte:
      return Number::kUInt8;
    case c10::kChar:
      return Number::kInt8;
    case c10::kShort:
      return Number::kInt16;
    case c10::kInt:
      return Number::kInt32;
    case c10::kLong:
      return Number::kInt64;
    case c10::kHalf:
      return Number::kHalf;
    case c10::kBFloat16:
      return Number::kBFloat16;
    case c10::kFloat:
      return Number::kFloat;
    case c10::kDouble:
      return Number::kDouble;
    default:
      return Number::kRaw;
  }
}

bool can_cast(c10::ScalarType from, c10::ScalarType into) {
  const bool rounds_twice = from != c10::kFloat && (into == c10::kHalf || into == c10::kBFloat16);
  return loop_for(from, into) != nullptr && (!rounds_twice || torch_rounds_twice());
}

void cast(c10::ScalarType from_type, const std::byte* from, c10::ScalarType into_type,
          std::byte* into, int64_t count) {
  // A GPU keeps its subnormal numbers, whatever torch.set_flush_denormal() did to this thread.
  const FloatMode mode = float_mode();
  const auto set_mode = [mode](FloatMode to) {
    (mode & kFlushes) != 0 ? set_float_mode(to) : void();
  };
  set_mode(mode & ~kFlushes);
  const auto restore = c10::make_scope_exit([&] { set_mode(mode); });
  constexpr int64_t kAtOnce = 256;
  const Loop loop = loop_for(from_type, into_type);
  const auto from_step = static_cast<int64_t>(c10::elementSize(from_type)) * kAtOnce;
  const auto into_step = static_cast<int64_t>(c10::elementSize(into_type)) * kAtOnce;
  for (; count > kAtOnce; count -= kAtOnce, from += from_step, into += into_step) {
    for (int64_t at = 0; at < from_step; at += kCacheLine) {
      prefetch_for(from + at);
    }
    loop(from, into, kAtOnce);
  }
  loop(from, into, count);
}

}  // namespace mtc
