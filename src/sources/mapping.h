#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "device/device.h"

namespace mtc {

// A range of a shared file, mapped into this process. A forked child does not inherit it.
class Mapping {
 public:
  Mapping(int fd, int64_t offset, int64_t bytes);
  ~Mapping();
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;

  std::byte* data() const { return data_; }
  int64_t offset() const { return offset_; }
  int64_t bytes() const { return bytes_; }

  // Page-locks the range for as long as it is mapped.
  void pin(Device& gpu);
  bool pinned() const { return pinned_by_ != nullptr; }

 private:
  std::byte* data_;
  int64_t offset_;
  int64_t bytes_;
  int process_;
  std::atomic<Device*> pinned_by_ = nullptr;
};

}  // namespace mtc
