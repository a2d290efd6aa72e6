#include "sources/block.h"

#include "batch.h"

namespace mtc::test {
namespace {

constexpr size_t kObjects = 3;

OutlineNode node(NodeKind kind, uint32_t children, uint32_t key, uint32_t object = kNoObject) {
  return {.kind = static_cast<uint32_t>(kind), .children = children, .key = key, .object = object};
}

// {key 0: [array, array, array], key 1: object 2}
std::vector<std::byte> written(const LeafList& leaves) {
  const OutlineNode array = node(NodeKind::kTensor, 0, kNoObject);
  const std::array outline{
      node(NodeKind::kDict, 2, kNoObject), node(NodeKind::kList, 3, 0), array, array, array,
      node(NodeKind::kObject, 0, 1, 2)};
  const BlockWriter writer(outline, leaves, {});
  std::vector<std::byte> block(writer.bytes());
  writer.write(block.data());
  return block;
}

LeafList read_all(std::span<const std::byte> block) {
  BlockReader reader(block, kObjects);
  LeafList leaves;
  for (size_t index = 0; index < reader.arrays(); ++index) {
    ArrayView view = reader.next_array();
    view.origin = Origin::kBlock;
    leaves.add(view, true, index == 0);
  }
  return leaves;
}

class BlockTest : public EngineTest {
 public:
  BlockTest() {
    batch.add(7);
    batch.add(20, 3);
    batch.add(0);
    block = written(batch.request(gpu, gpu).leaves);
  }

  Batch batch;
  std::vector<std::byte> block;
};

TEST_F(BlockTest, GoesToTheGpuInOneCopyWithoutStaging) {
  expect_arrives(batch,
                 engine.start({.leaves = read_all(block), .target = current_stream_of(gpu)}, true));
  EXPECT_EQ(gpu.copies(), 1);
  EXPECT_EQ(engine.staging_bytes(), 0);
}

TEST_F(BlockTest, FuzzedBlocksAreRefusedOrLieInsideTheirMemory) {
  std::minstd_rand random(block.size());
  const std::array<int64_t, 8> words{0, 1, -1, 65, 1 << 20, int64_t{1} << 40, INT64_MAX, INT64_MIN};
  int refused = 0;
  constexpr int kRounds = 50'000;
  for (int round = 0; round < kRounds; ++round) {
    std::vector<std::byte> damaged = block;
    for (auto edits = random() % 3; edits-- > 0;) {
      const int64_t word = words.at(random() % words.size());
      std::memcpy(&damaged[random() % (damaged.size() / 8) * 8], &word, sizeof(word));
    }
    damaged[random() % damaged.size()] = static_cast<std::byte>(random() >> 8U);
    damaged.resize(random() % 8 == 0 ? random() % damaged.size() : damaged.size());
    damaged.shrink_to_fit();
    try {
      for (const std::span<const std::byte> buffer : buffers_of(damaged)) {
        ASSERT_LE(std::ssize(buffer), damaged.data() + damaged.size() - buffer.data());
      }
      const LeafList leaves = read_all(damaged);
      for (const Leaf& leaf : leaves) {
        ASSERT_LE(leaf.bytes, damaged.data() + damaged.size() - leaf.data);
        std::vector<std::byte> output(leaf.bytes);
        gather(leaves, leaf, 0, leaf.bytes, output.data(), Stores::kCached);
      }
    } catch (const std::runtime_error&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, kRounds / 10);
  EXPECT_LT(refused, kRounds);
}

}  // namespace
}  // namespace mtc::test
