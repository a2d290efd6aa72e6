#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

namespace mtc {

[[noreturn]] inline void throw_errno(const char* doing) {
  throw std::system_error(errno, std::generic_category(), doing);
}

// A private duplicate of a file descriptor, so that its owner may close the original.
class Descriptor {
 public:
  explicit Descriptor(int original) : fd_(fcntl(original, F_DUPFD_CLOEXEC, 0)) {
    if (fd_ < 0) {
      throw_errno("cannot duplicate a file descriptor");
    }
  }
  ~Descriptor() { close(fd_); }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;

  int get() const { return fd_; }

 private:
  int fd_;
};

}  // namespace mtc
