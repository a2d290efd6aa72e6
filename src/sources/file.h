#pragma once

#include <cstddef>
#include <cstdint>

#include "sources/descriptor.h"

namespace mtc {

// A file that many threads read at once. Unlike a mapping, it reports truncation as an error.
class File {
 public:
  explicit File(int fd) : fd_(fd) {}

  // Reads all of the range, or throws.
  void read(int64_t offset, std::byte* into, int64_t bytes) const;

 private:
  Descriptor fd_;
};

}  // namespace mtc
