#include "sources/file.h"

#include <stdexcept>
#include <string>

namespace mtc {

void File::read(int64_t offset, std::byte* into, int64_t bytes) const {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t count = pread(fd_.get(), into + done, bytes - done, offset + done);
    if (count > 0) {
      done += count;
    } else if (count == 0) {
      throw std::runtime_error("the file ends before byte " + std::to_string(offset + bytes));
    } else if (errno != EINTR) {
      throw_errno("cannot read the file");
    }
  }
}

}  // namespace mtc
