#pragma once

#include <array>
#include <bit>
#include <random>
#include <string>
#include <utility>

namespace mtc::test {

struct JpegRecipe {
  int width = 40;
  int height = 24;
  // Both are 0 for a gray file.
  int luma_across = 2;
  int luma_down = 2;
  int restart_interval = 0;
  // How many coefficients of a block are drawn, besides the first.
  int details = 20;
  unsigned seed = 0;
};

// Writes baseline files of random coefficients. They depend on the seed, and not on the restarts.
// Without details, the n-th block is flat, at the level `level_of(n)`.
class JpegWriter {
 public:
  static int level_of(int block) { return 60 + (block * 37 % 131); }

  explicit JpegWriter(const JpegRecipe& recipe) : recipe_(recipe), random_(recipe.seed) {
    write_header();
    const int luma_blocks = std::max(recipe.luma_across * recipe.luma_down, 1);
    const int blocks = luma_blocks + (is_gray() ? 0 : 2);
    const auto units = [](int size, int side) {
      return ((size - 1) / (8 * std::max(side, 1))) + 1;
    };
    const int total =
        units(recipe.width, recipe.luma_across) * units(recipe.height, recipe.luma_down);
    for (int unit = 0; unit < total; ++unit) {
      if (unit > 0 && recipe.restart_interval > 0 && unit % recipe.restart_interval == 0) {
        end_segment(0xD0 + (((unit / recipe.restart_interval) - 1) % 8));
      }
      for (int block = 0; block < blocks; ++block) {
        write_block(std::max(block - luma_blocks + 1, 0), level_of((unit * blocks) + block) - 128);
      }
    }
    end_segment(0xD9);
  }

  const std::string& file() const { return file_; }

 private:
  static std::string bytes(std::initializer_list<int> values) {
    return {values.begin(), values.end()};
  }
  bool is_gray() const { return recipe_.luma_across == 0; }

  void segment(int marker, const std::string& body) {
    const auto length = static_cast<int>(body.size()) + 2;
    file_ += bytes({0xFF, marker, length >> 8, length & 255}) + body;
  }

  // A symbol is its own code: in 5 bits for DC, and for AC in 9 bits, or 12 in chroma.
  static std::string table(int kind, int length, int symbols) {
    std::string body = bytes({kind}) + std::string(16, '\0');
    body[length] = static_cast<char>(symbols);
    for (int symbol = 0; symbol < symbols; ++symbol) {
      body += static_cast<char>(symbol);
    }
    return body;
  }

  void write_header() {
    const JpegRecipe& r = recipe_;
    file_ = bytes({0xFF, 0xD8});
    segment(0xDB, bytes({0}) + std::string(64, 8));
    const std::string size = bytes({8, r.height >> 8, r.height & 255, r.width >> 8, r.width & 255});
    const int luma = (16 * r.luma_across) + r.luma_down;
    segment(0xC0,
            size + (is_gray() ? bytes({1, 1, 17, 0}) : bytes({3, 1, luma, 0, 2, 17, 0, 3, 17, 0})));
    segment(0xC4, table(0, 5, 16) + table(16, 9, 255) + table(17, 12, 255));
    segment(0xDD, bytes({r.restart_interval >> 8, r.restart_interval & 255}));
    segment(0xDA,
            (is_gray() ? bytes({1, 1, 0}) : bytes({3, 1, 0, 2, 1, 3, 1})) + bytes({0, 63, 0}));
  }

  void put(int value, int count) {
    while (count-- > 0) {
      byte_ = byte_ << 1 | (value >> count & 1);
      if (byte_ >= 256) {
        file_ += byte_ == 511 ? bytes({0xFF, 0}) : bytes({byte_ & 255});
        byte_ = 1;
      }
    }
  }

  void put_symbol(int zeros, int value, int length) {
    const auto size = static_cast<int>(std::bit_width(static_cast<unsigned>(std::abs(value))));
    put((16 * zeros) + size, length);
    put(value < 0 ? value - 1 : value, size);
  }

  void write_block(int component, int dc) {
    put_symbol(0, dc - std::exchange(last_dc_.at(component), dc), 5);
    const int length = component == 0 ? 9 : 12;
    int place = 0;
    for (int detail = 0; detail < recipe_.details && place < 60; ++detail) {
      const auto zeros = static_cast<int>(random_() % 3);
      const auto value = static_cast<int>(random_() % 6) - 3;
      put_symbol(zeros, value == 0 ? 3 : value, length);
      place += zeros + 1;
    }
    put(0, length);
  }

  void end_segment(int marker) {
    while (byte_ != 1) {
      put(1, 1);
    }
    file_ += bytes({0xFF, marker});
    last_dc_ = {};
  }

  JpegRecipe recipe_;
  std::mt19937 random_;
  std::string file_;
  std::array<int, 3> last_dc_{};
  // The bits of the next byte, behind a leading one.
  int byte_ = 1;
};

}  // namespace mtc::test
