#include "plan/cast.h"

#include <ATen/Context.h>
#include <gtest/gtest.h>

#include <bit>

namespace mtc::test {
namespace {

TEST(Cast, KeepsSubnormalsAndLeavesTheThreadFlushing) {
  const double tiny = 0x1p-149;
  float ours = 0;
  ASSERT_TRUE(at::Context::setFlushDenormal(true));
  cast(c10::kDouble, reinterpret_cast<const std::byte*>(&tiny), c10::kFloat,
       reinterpret_cast<std::byte*>(&ours), 1);
  const volatile double unknown = tiny;
  const volatile auto plain = static_cast<float>(unknown);
  at::Context::setFlushDenormal(false);
  EXPECT_EQ(std::bit_cast<uint32_t>(ours), 1U);
  EXPECT_EQ(std::bit_cast<uint32_t>(float{plain}), 0U);
}

}  // namespace
}  // namespace mtc::test
