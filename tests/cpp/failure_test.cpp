#include "batch.h"

namespace mtc::test {
namespace {

struct Scenario {
  const char* name;
  bool download;
  bool busy;
  Options options;
};

class FailureTest : public ::testing::TestWithParam<Scenario> {};

// Returns whether an error reached the caller.
bool run_to_end(Engine& engine, Request request, FakeGpu::Stall stall) {
  try {
    const auto transfer = engine.start(std::move(request), true);
    stall.reset();
    engine.advance(transfer, Phase::kDone);
    transfer->take_results();
    return transfer->error() != nullptr;
  } catch (const std::runtime_error&) {
    return true;
  }
}

TEST_P(FailureTest, EachFailingCallIsAnErrorThatLeaksNothingAndSparesTheNextTransfer) {
  const Scenario& scenario = GetParam();
  int64_t call = 0;
  for (bool injected = true; injected; ++call) {
    SCOPED_TRACE(call);
    FakeGpu gpu;
    Engine engine({.threads = 2, .staging_cap_bytes = kMiB});
    Device& target = scenario.download ? cpu_device() : gpu;
    Batch batch;
    batch.with_variety();
    for (const int64_t size : {int64_t{40}, 300 * kKiB}) {
      Batch::Array& array = batch.add(size, 1, scenario.download ? Origin::kDevice : Origin::kHost);
      gpu.pin(array.memory.data(), size);
    }
    FakeGpu::Stall stall = gpu.stall(gpu.current_stream());
    if (!scenario.busy) {
      stall.reset();
      gpu.drain_all();
    }

    gpu.fail_call(call);
    const bool failed =
        run_to_end(engine, batch.request(target, gpu, scenario.options), std::move(stall));
    injected = gpu.has_failed();
    gpu.fail_call(std::numeric_limits<int64_t>::max());
    EXPECT_EQ(failed, injected);
    EXPECT_EQ(gpu.live_allocations(), 0);

    const auto next = engine.start(batch.request(target, gpu, scenario.options), true);
    engine.advance(next, Phase::kDone);
    ASSERT_FALSE(next->error());
    batch.expect_in(next->take_results());
  }
  EXPECT_GT(call, 5);
}

const auto kScenarios = std::to_array<Scenario>({
    {"Upload", false, false, {}},
    {"UploadBehindWork", false, true, {}},
    {"IndependentUpload", false, false, {.independent = true}},
    {"PageableUpload", false, false, {.pinned_staging = false}},
    {"Download", true, true, {}},
    {"PageableDownload", true, true, {.pinned_staging = false}},
});

INSTANTIATE_TEST_SUITE_P(Transfers, FailureTest, ::testing::ValuesIn(kScenarios),
                         [](const auto& info) { return info.param.name; });

}  // namespace
}  // namespace mtc::test
