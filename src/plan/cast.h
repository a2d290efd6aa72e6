#pragma once

#include <c10/core/ScalarType.h>

#include <cstddef>
#include <cstdint>

#include "plan/number.h"

namespace mtc {

// kRaw for a dtype that we do not cast.
Number number_of(c10::ScalarType dtype);

// Whether cast() gives the bits that `.to()` gives on every device, NaN payloads aside. A float
// that no integer can hold, for one, comes out differently on each.
bool can_cast(c10::ScalarType from, c10::ScalarType into);

// Neither address has to be aligned.
void cast(c10::ScalarType from_type, const std::byte* from, c10::ScalarType into_type,
          std::byte* into, int64_t count);

}  // namespace mtc
