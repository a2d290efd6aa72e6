#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <span>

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
  std::span<const std::byte> view() const { return {data_, static_cast<size_t>(bytes_)}; }

  // Page-locks the range for as long as it is mapped, unless another thread has.
  void pin(Device& gpu);
  bool pinned() const { return pinned_by_ != nullptr; }

 private:
  std::byte* data_;
  int64_t offset_;
  int64_t bytes_;
  int process_;
  std::mutex pinning_;
  std::atomic<Device*> pinned_by_ = nullptr;
};

}  // namespace mtc
