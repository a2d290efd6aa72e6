#pragma once

#include <cstdint>

// nvcc reads this file too, so it names nothing of torch's.

namespace mtc {

enum class Number : uint8_t {
  kBool,
  kUInt8,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kHalf,
  kBFloat16,
  kFloat,
  kDouble,
  kRaw,  // bits that are copied as they are
};

}  // namespace mtc
