#pragma once

#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "images/jpeg/prepared.h"

namespace mtc::images {

// Says why a file is left to Pillow, as words that can follow "files that".
class UnsupportedFile : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A baseline JPEG file in which every marker is in order. See Note [Prepared files].
class JpegFile {
 public:
  // `bytes` may be anything, and must outlive this object. Throws UnsupportedFile for any file that
  // libjpeg might refuse or repair.
  explicit JpegFile(std::string_view bytes);

  const Jpeg& facts() const { return jpeg_; }
  // The application segments and comments, with their markers.
  const std::string& metadata() const { return metadata_; }
  // A multiple of 8.
  size_t prepared_bytes() const;
  void prepare(char* into) const;

 private:
  void read_scan();
  void end_segment(size_t bytes_so_far);
  void cut_into_pieces();

  std::string_view bytes_;
  std::string metadata_;
  Jpeg jpeg_{};
  std::vector<Segment> segments_;
  // The scan's own bytes, between its markers and stuffed bytes.
  std::vector<std::string_view> runs_;
};

// The file that was prepared, up to its end marker. `prepared` is aligned as a Jpeg.
std::string restore_file(std::string_view prepared);

}  // namespace mtc::images
