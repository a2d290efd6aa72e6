#include "images/jpeg/header.h"

#include <optional>

#include "images/jpeg/file.h"

namespace mtc::images {
namespace {

using namespace std::string_view_literals;

constexpr int64_t kMostPixels = 64'000'000;
constexpr int kLongestSide = 65'500;
constexpr size_t kTables = 4;

enum Marker : uint8_t {
  kBaseline = 0xC0,
  kExtended = 0xC1,
  kProgressive = 0xC2,
  kCodes = 0xC4,
  kScan = 0xDA,
  kSteps = 0xDB,
  kRestartInterval = 0xDD,
  kJfif = 0xE0,
  kAdobe = 0xEE,
  kLastApplication = 0xEF,
  kComment = 0xFE,
};

void require(bool holds, const char* reason = "have a damaged or unusual header") {
  if (!holds) {
    throw UnsupportedFile(reason);
  }
}

class Cursor {
 public:
  explicit Cursor(std::string_view bytes) : rest_(bytes) {}

  std::string_view rest() const { return rest_; }
  std::string_view take(size_t count) {
    require(count <= rest_.size());
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }
  uint8_t byte() { return take(1)[0]; }
  uint16_t word() {
    const uint8_t high = byte();
    return high << 8 | byte();
  }
  // The two halves of a byte, the high one first.
  std::pair<size_t, size_t> halves() {
    const uint8_t both = byte();
    return {both >> 4U, both & 15U};
  }

 private:
  std::string_view rest_;
};

HuffmanCode code_of(std::string_view counts, std::string_view symbols, bool is_for_dc) {
  HuffmanCode result{};
  uint32_t code = 0;
  uint32_t index = 0;
  for (size_t length = 1; length <= kLongestCode; ++length, code *= 2) {
    const auto count = static_cast<uint8_t>(counts[length - 1]);
    result.shift.at(length - 1) = index - code;
    code += count;
    index += count;
    require(code < 1U << length);  // No code may be all ones.
    result.limit.at(length - 1) = code << (kLongestCode - length);
  }
  std::ranges::copy(symbols, result.symbols.begin());
  require(!is_for_dc || std::ranges::max(result.symbols) <= 15);
  return result;
}

class HeaderReader {
 public:
  Jpeg read(std::string_view file, std::string& metadata) {
    require(file.starts_with("\xFF\xD8"), "are no JPEG files");
    Cursor cursor(file.substr(2));
    for (uint8_t marker = 0; marker != kScan;) {
      const std::string_view segment = cursor.rest();
      require(cursor.byte() == 0xFF);
      marker = cursor.byte();
      const size_t length = cursor.word();
      require(length >= 2);
      Cursor body(cursor.take(length - 2));
      read_segment(marker, body);
      require(body.rest().empty());
      if (marker >= kJfif) {
        metadata += segment.substr(0, 2 + length);
      }
    }
    jpeg_.header_bytes = file.size() - cursor.rest().size();
    return jpeg_;
  }

 private:
  struct Component {
    uint8_t id;
    size_t steps;
  };

  void read_segment(uint8_t marker, Cursor& body) {
    require(marker != kProgressive, "are progressive");
    if (marker == kBaseline || marker == kExtended) {
      read_frame(body);
    } else if (marker == kCodes) {
      read_codes(body);
    } else if (marker == kSteps) {
      read_steps(body);
    } else if (marker == kRestartInterval) {
      jpeg_.units_per_segment = body.word();
    } else if (marker == kScan) {
      read_scan_header(body);
    } else {
      require(marker == kComment || (marker >= kJfif && marker <= kLastApplication));
      const std::string_view text = body.take(body.rest().size());
      is_jfif_ |= marker == kJfif && text.size() >= 14 && text.starts_with("JFIF\0"sv);
      if (marker == kAdobe && text.size() >= 12 && text.starts_with("Adobe")) {
        adobe_transform_ = text[11];
      }
    }
  }

  void read_frame(Cursor& body) {
    require(components_.empty() && body.byte() == 8);
    jpeg_.height = body.word();
    jpeg_.width = body.word();
    jpeg_.components = body.byte();
    require(std::min(jpeg_.width, jpeg_.height) > 0 &&
            std::max(jpeg_.width, jpeg_.height) <= kLongestSide);
    require(int64_t{jpeg_.width} * jpeg_.height <= kMostPixels, "have over 64 million pixels");
    require(jpeg_.components == 1 || jpeg_.components == kChannels, "are CMYK");
    for (int index = 0; index < jpeg_.components; ++index) {
      const uint8_t id = body.byte();
      const auto [across, down] = body.halves();
      const size_t most = index == 0 ? 2 : 1;
      require(across >= 1 && across <= most && down >= 1 && down <= most, "have an odd sampling");
      if (index == 0) {  // The unit of a gray image is one block, whatever it says.
        jpeg_.luma_across = jpeg_.components == 1 ? 1 : static_cast<int>(across);
        jpeg_.luma_down = jpeg_.components == 1 ? 1 : static_cast<int>(down);
      }
      require(std::ranges::count(components_, id, &Component::id) == 0);
      components_.push_back({.id = id, .steps = body.byte()});
    }
  }

  void read_codes(Cursor& body) {
    while (!body.rest().empty()) {
      const auto [kind, table] = body.halves();
      const std::string_view counts = body.take(kLongestCode);
      size_t symbols = 0;
      for (const char count : counts) {
        symbols += static_cast<uint8_t>(count);
      }
      require(kind < 2 && table < kTables && symbols <= 256);
      codes_.at(kind).at(table) = code_of(counts, body.take(symbols), kind == 0);
    }
  }

  void read_steps(Cursor& body) {
    while (!body.rest().empty()) {
      const auto [is_wide, table] = body.halves();
      require(is_wide < 2 && table < kTables);
      for (uint16_t& step : steps_.at(table).emplace()) {
        step = is_wide == 1 ? body.word() : body.byte();
      }
    }
  }

  template <typename Table>
  static const Table& defined(const std::array<std::optional<Table>, kTables>& all, size_t index) {
    if (const std::optional<Table>* table = index < kTables ? &all.at(index) : nullptr;
        table != nullptr && table->has_value()) {
      return **table;
    }
    throw UnsupportedFile("lack a table");
  }

  void read_scan_header(Cursor& body) {
    require(!components_.empty());
    require(body.byte() == components_.size(), "have several scans");
    require(jpeg_.components == 1 || !is_stored_as_rgb(), "are stored as RGB");
    jpeg_.period = 1;
    for (size_t index = 0; index < components_.size(); ++index) {
      require(body.byte() == components_[index].id);
      const auto [dc, ac] = body.halves();
      jpeg_.steps.at(index) = defined(steps_, components_[index].steps);
      const HuffmanCode& for_dc = jpeg_.codes.at(2 * index) = defined(codes_[0], dc);
      const HuffmanCode& for_ac = jpeg_.codes.at((2 * index) + 1) = defined(codes_[1], ac);
      if (for_dc != jpeg_.codes[0] || for_ac != jpeg_.codes[1]) {
        jpeg_.period = jpeg_.unit_blocks();
      }
    }
    require(body.take(3) == "\x00\x3F\x00"sv);
  }

  // This is libjpeg's guess.
  bool is_stored_as_rgb() const {
    if (is_jfif_ || adobe_transform_) {
      return !is_jfif_ && adobe_transform_ == 0;
    }
    return std::ranges::equal(components_, "RGB"sv, {}, &Component::id);
  }

  Jpeg jpeg_{};
  std::vector<Component> components_;
  std::array<std::optional<std::array<uint16_t, kBlockSize>>, kTables> steps_;
  std::array<std::array<std::optional<HuffmanCode>, kTables>, 2> codes_;
  bool is_jfif_ = false;
  std::optional<char> adobe_transform_;
};

}  // namespace

Jpeg read_header(std::string_view file, std::string& metadata) {
  return HeaderReader().read(file, metadata);
}

}  // namespace mtc::images
