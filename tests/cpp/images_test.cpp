// The Python suite compares these kernels with Pillow. Here they run under the sanitizers.

#include <numeric>

#include "batch.h"
#include "engine/renderer.h"
#include "images/jpeg/file.h"
#include "images/program.h"
#include "jpeg_writer.h"

namespace mtc::test {
namespace {

using Numbers = std::vector<double>;
using Bytes = std::vector<uint8_t>;

// One item that opens a file, and ends as bytes of channels, rows and columns.
class Picture {
 public:
  explicit Picture(const std::string& file) : table_(size_t{4} * 256) {
    const images::JpegFile parsed(file);
    prepared_.resize(parsed.prepared_bytes());
    parsed.prepare(reinterpret_cast<char*>(prepared_.data()));
    std::iota(table_.begin(), table_.end(), 0);
    width = parsed.facts().width;
    height = parsed.facts().height;
    add("jpeg", {}, 0);
  }

  void add(const std::string& name, const Numbers& numbers, int blob = -1) {
    const std::vector<std::string> names = images::operation_names();
    const auto code = static_cast<double>(std::ranges::find(names, name) - names.begin());
    program_.insert(program_.end(), {code, 1.0 * blob, static_cast<double>(numbers.size())});
    program_.insert(program_.end(), numbers.begin(), numbers.end());
    ++program_[0];
  }

  Numbers finished() const {
    Picture whole = *this;
    whole.add("write", {0, 0, 0}, 1);
    return whole.program_;
  }
  std::array<const Bytes*, 2> blobs() const { return {&prepared_, &table_}; }
  std::array<int64_t, 3> sizes() const { return {3, height, width}; }
  std::array<int64_t, 3> strides() const { return {int64_t{height} * width, width, 1}; }

  // It is empty if the item is left to Pillow.
  Bytes rendered() const {
    Bytes pixels(size_t{3} * height * width);
    const Numbers program = finished();
    std::vector items = images::items_of(program);
    images::place_items(items, images::address_of(pixels.data()), sizes(), strides(), 1);
    std::vector<images::Blob> places;
    for (const Bytes* blob : blobs()) {
      places.push_back({std::as_bytes(std::span(*blob)), images::address_of(blob->data())});
    }
    return images::render_on_host(items, places).empty() ? pixels : Bytes();
  }

  std::string restored() const {
    return images::restore_file(
        {reinterpret_cast<const char*>(prepared_.data()), prepared_.size()});
  }

  int width;
  int height;

 private:
  Bytes prepared_;
  Bytes table_;
  Numbers program_{0};
};

int draw(std::mt19937& random, int least, int most) {
  return least + static_cast<int>(random() % (most - least + 1));
}

JpegRecipe random_recipe(std::mt19937& random) {
  const int across = draw(random, 0, 2);
  return {.width = draw(random, 1, 70),
          .height = draw(random, 1, 70),
          .luma_across = across,
          .luma_down = across == 0 ? 0 : draw(random, 1, 2),
          .restart_interval = draw(random, 0, 1) * draw(random, 1, 9),
          .details = draw(random, 0, 40),
          .seed = static_cast<unsigned>(random())};
}

void add_random_step(Picture& picture, std::mt19937& random) {
  const auto number = [&](int least, int most) { return 1.0 * draw(random, least, most); };
  const auto share = [&] { return number(-300, 300) / 100; };
  const int kind = draw(random, 0, 8);
  if (kind <= 2) {
    picture.width = draw(random, 1, 40);
    picture.height = draw(random, 1, 40);
  }
  const double width = picture.width;
  const double height = picture.height;
  const double skew = number(0, 1) * share();
  const std::array<std::pair<const char*, Numbers>, 9> steps{{
      {"crop", {number(-9, 70), number(-9, 70), width, height, 5}},
      {"resize", {width, height, number(0, 1), number(0, 1)}},
      {"affine",
       {width, height, number(0, 3), 5, share(), skew, 9 * share(), skew, share(), share()}},
      {"transpose", {number(0, 1), number(0, 1), 1}},
      {"point", {}},
      {"spread", {number(0, 1)}},
      {"enhance", {number(0, 3), share()}},
      {"hue", {number(0, 255)}},
      {"blur", {number(0, 9) / 3, number(0, 9) / 3}},
  }};
  picture.add(steps.at(kind).first, steps.at(kind).second, 1);
  if (kind == 3) {
    std::swap(picture.width, picture.height);
  }
}

TEST(ImagesTest, FlatBlocksHaveTheirLevels) {
  const JpegRecipe recipe{
      .width = 803, .height = 400, .luma_across = 0, .luma_down = 0, .details = 0};
  const Bytes pixels = Picture(JpegWriter(recipe).file()).rendered();
  ASSERT_FALSE(pixels.empty());
  for (int index = 0; index < recipe.width * recipe.height; ++index) {
    const int block = (index / recipe.width / 8 * 101) + (index % recipe.width / 8);
    ASSERT_EQ(pixels[index], JpegWriter::level_of(block));
  }
}

// With a restart after each unit, no thread has to guess where a code begins.
TEST(ImagesTest, PiecesFallIntoStepAndTheFileCanBeRestored) {
  std::mt19937 random(0);  // NOLINT(*-random-generator-seed)
  for (int trial = 0; trial < 60; ++trial) {
    JpegRecipe recipe = random_recipe(random);
    const std::string file = JpegWriter(recipe).file();
    recipe.restart_interval = 1;
    const Bytes expected = Picture(JpegWriter(recipe).file()).rendered();
    ASSERT_FALSE(expected.empty());
    EXPECT_EQ(Picture(file).rendered(), expected);
    EXPECT_EQ(Picture(file + "after the end").restored(), file);
  }
}

TEST(ImagesTest, NoDamageAndNoChainOfStepsLeavesItsMemory) {
  std::mt19937 random(1);  // NOLINT(*-random-generator-seed)
  std::array<int, 3> refused_doubted_made{};
  for (int trial = 0; trial < 1500; ++trial) {
    std::string file = JpegWriter(random_recipe(random)).file();
    for (int damage = draw(random, 0, 3); damage > 0; --damage) {
      const size_t place = random() % (draw(random, 0, 3) == 0 ? 120 : file.size());
      file.replace(place, draw(random, 0, 2), draw(random, 0, 2), static_cast<char>(random()));
    }
    try {
      Picture picture(file);
      EXPECT_TRUE(file.starts_with(picture.restored()));
      for (int steps = draw(random, 0, 4); steps > 0; --steps) {
        add_random_step(picture, random);
      }
      ++refused_doubted_made.at(picture.rendered().empty() ? 1 : 2);
    } catch (const images::UnsupportedFile&) {
      ++refused_doubted_made[0];
    }
  }
  EXPECT_GT(std::ranges::min(refused_doubted_made), 100);
}

TEST(ImagesTest, GroupsTakeTurnsInTheScratchMemory) {
  const Picture picture(JpegWriter({}).file());
  const Numbers program = picture.finished();
  const std::vector<images::Item> items(6, images::items_of(program)[0]);
  const std::vector<images::Blob> blobs(2, {std::as_bytes(std::span(*picture.blobs()[0]))});
  const images::Schedule together(items, blobs);
  const images::Schedule apart(items, blobs, 1);
  EXPECT_EQ(together.decodings(), 1);
  EXPECT_EQ(apart.decodings(), items.size());
  EXPECT_EQ(apart.scratch_bytes(), together.scratch_bytes());
}

TEST(ImagesTest, ATransferRendersOnTheDeviceOrFailsCleanlyAtAnyCall) {
  Picture picture(JpegWriter({}).file());
  picture.add("blur", {1, 1});
  for (int64_t call = 0, failures = 1; failures > 0; ++call) {
    SCOPED_TRACE(call);
    FakeGpu gpu;
    Engine engine({.threads = 2, .staging_cap_bytes = kMiB});
    Request request{.target = current_stream_of(gpu)};
    const int64_t one = 1;
    request.leaves.add(
        {.sizes = picture.sizes(), .strides = picture.strides(), .origin = Origin::kMade}, false,
        true);
    for (const Bytes* blob : picture.blobs()) {
      const auto* data = reinterpret_cast<const std::byte*>(blob->data());
      const int64_t size = std::ssize(*blob);
      request.leaves.add({.data = data, .sizes = size, .strides = one}, true, true).carried = true;
    }
    const auto rendering = std::make_shared<Rendering>();
    std::vector<Renderer::Job> jobs{{.made = 0, .program = picture.finished()}};
    request.device_work = {std::make_shared<Renderer>(jobs, std::vector<size_t>{1, 2}, rendering)};
    gpu.fail_call(call);
    try {
      const auto transfer = engine.start(std::move(request), true);
      engine.advance(transfer, Phase::kDone);
      failures = gpu.has_failed() ? 1 : 0;
      if (transfer->error() == nullptr) {
        const at::TensorBase made = transfer->take_results().take_tensor(0);
        EXPECT_EQ(std::memcmp(bytes_of(made.storage()), picture.rendered().data(), made.nbytes()),
                  0);
        EXPECT_EQ(rendering->made_images(), 1);
      }
    } catch (const std::runtime_error&) {
      EXPECT_TRUE(gpu.has_failed());
    }
  }
}

}  // namespace
}  // namespace mtc::test
