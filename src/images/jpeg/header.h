#pragma once

#include <string>
#include <string_view>

#include "images/jpeg/prepared.h"

namespace mtc::images {

// Reads a file up to its scan, and fills in all but the segments and pieces. Throws
// UnsupportedFile.
Jpeg read_header(std::string_view file, std::string& metadata);

}  // namespace mtc::images
