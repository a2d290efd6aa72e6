#include "images/launch.h"

#include <memory>
#include <span>

#include "images/jpeg/scan.h"
#include "images/passes.h"

namespace mtc::images {
namespace {

// One thread that does a whole team's work.
struct LoneThread {
  template <typename Work>
  static void each(uint32_t count, Work work) {
    for (uint32_t index = 0; index < count; ++index) {
      work(index);
    }
  }

  template <typename Test>
  static bool any(uint32_t count, Test test) {
    bool found = false;
    each(count, [&](uint32_t index) { found |= test(index); });
    return found;
  }
};

template <typename Kernels>
void run_passes(const Launch& launch) {
  for (const Pass& pass : std::span(at<const Pass>(launch.list), launch.count)) {
    visit_kernel(Kernels{}, pass,
                 [&](const auto& kernel) { LoneThread::each(pass.items, kernel); });
  }
}

}  // namespace

void run_on_host(const Launch& launch) {
  if (launch.kind == Launch::Kind::kTransforms) {
    run_passes<TransformKernels>(launch);
  } else if (launch.kind == Launch::Kind::kPixels) {
    run_passes<PixelKernels>(launch);
  } else {
    const auto workspace = std::make_unique<ScanWorkspace>();
    for (const Decoding& decoding : std::span(at<const Decoding>(launch.list), launch.count)) {
      ScanDecoder(decoding, *workspace).run(LoneThread());
    }
  }
}

}  // namespace mtc::images
