// The two places where a request extends the engine: work on the device, and the outputs' memory.

#include "batch.h"

namespace mtc::test {
namespace {

using SeamsTest = EngineTest;

// Reads every output on the device, once it is let through.
class Reader final : public DeviceWork {
 public:
  explicit Reader(FakeGpu& gpu) : gpu_(&gpu) {}

  void plan(const Request& request, const Layout& layout, Results& results) override {
    for (size_t leaf = 0; leaf < request.leaves.size(); ++leaf) {
      outputs_.emplace_back(results.output(layout, leaf), request.leaves[leaf].bytes);
    }
  }

  void queue(const DeviceStream& lane) override {
    gpu_->enqueue(lane.stream, [this] {
      for (const std::span<std::byte> output : outputs_) {
        seen_.emplace_back(output.begin(), output.end());
      }
      allowed_.get_future().wait();
    });
  }

  void let_finish() { allowed_.set_value(); }
  const std::vector<std::byte>& seen(size_t leaf) const { return seen_.at(leaf); }

 private:
  FakeGpu* gpu_;
  std::vector<std::span<std::byte>> outputs_;
  std::vector<std::vector<std::byte>> seen_;
  std::promise<void> allowed_;
};

TEST_F(SeamsTest, DeviceWorkSeesEveryLeafAndTheTransferEndsAfterIt) {
  for (unsigned bits = 0; bits < 16; ++bits) {
    SCOPED_TRACE(bits);
    const auto bit = [&](unsigned index) { return ((bits >> index) & 1U) != 0; };
    Batch batch;
    const std::array arrays{&batch.add(70), &batch.add(bit(0) ? kMiB + 1 : 9), &batch.add(500)};
    if (bit(1)) {
      gpu.pin(arrays[2]->memory.data(), arrays[2]->size);
    }
    // With a pinned leaf, both lanes have copies. Either may be the later one.
    FakeGpu::Stall producer = gpu.stall(gpu.current_stream());
    FakeGpu::Stall bus = gpu.stall(gpu.stream(Lane::kFree));
    const auto reader = std::make_shared<Reader>(gpu);
    Request request = batch.request(gpu, gpu, {.independent = bit(2)});
    request.device_work = {reader};
    const auto transfer = engine.start(std::move(request), true);
    (bit(3) ? producer : bus).reset();
    EXPECT_FALSE(transfer->await(Phase::kDone, shortly()));
    (bit(3) ? bus : producer).reset();
    EXPECT_FALSE(transfer->await(Phase::kDone, shortly()));
    reader->let_finish();
    expect_arrives(batch, transfer);
    for (size_t leaf = 0; leaf < arrays.size(); ++leaf) {
      EXPECT_TRUE(reader->seen(leaf) == arrays.at(leaf)->memory) << "leaf " << leaf;
    }
    gpu.unpin(arrays[2]->memory.data());
  }
}

// Hands out neighbouring granules of one block, whose other bytes are in use.
class Neighbours final : public OutputMemory {
 public:
  static constexpr std::byte kInUse{0x5A};

  Neighbours(FakeGpu& gpu, int64_t granules)
      : block_(gpu.allocate(granules * kGranuleBytes, gpu.current_stream())) {
    std::ranges::fill(bytes(), kInUse);
  }

  c10::Storage take(const Request& /*request*/, size_t leaf, int64_t size) const override {
    return {c10::Storage::use_byte_size_t(), static_cast<size_t>(size),
            c10::DataPtr(&bytes()[leaf * kGranuleBytes], c10::kCPU)};
  }
  bool owns_padding() const override { return false; }
  void use_on(const c10::Storage& /*storage*/, const DeviceStream& /*consumer*/) const override {}

  std::span<std::byte> bytes() const { return {bytes_of(block_), block_.nbytes()}; }

 private:
  c10::Storage block_;
};

TEST_F(SeamsTest, NoByteAroundTheCallersMemoryIsWritten) {
  constexpr int64_t kLeaves = 4;
  constexpr int64_t kSize = 100;
  gpu.allocate_from_blocks(1, kMiB);
  for (const bool pack : {false, true}) {
    Batch batch;
    std::vector expected(kLeaves * kGranuleBytes, Neighbours::kInUse);
    for (int64_t leaf = 0; leaf < kLeaves; ++leaf) {
      std::ranges::copy(batch.add(kSize).memory, &expected[leaf * kGranuleBytes]);
    }
    const auto memory = std::make_shared<Neighbours>(gpu, kLeaves);
    Request request = batch.request(gpu, gpu, {.pack = pack, .independent = true});
    request.output_memory = memory;
    expect_arrives(batch, engine.start(std::move(request), true));
    EXPECT_TRUE(std::ranges::equal(memory->bytes(), expected)) << "pack " << pack;
  }
}

}  // namespace
}  // namespace mtc::test
