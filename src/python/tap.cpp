#include "python/tap.h"

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include <utility>

#include "device/backends.h"

namespace mtc {

Tap::Tap(Spec spec, bool settled, double longest_pull, bool gathers, bool runs_users_code)
    : spec_(std::move(spec)),
      settled_(settled),
      longest_pull_(longest_pull),
      gathers_(gathers),
      runs_users_code_(runs_users_code),
      modes_(modes_now()) {}

Tap::Modes Tap::modes_now() const {
  return {.grad = c10::GradMode::is_enabled(),
          .inference = c10::InferenceMode::is_enabled(),
          .stream = device_for(spec_.destination.device).current_stream()};
}

bool Tap::finds_stream_idle() const {
  Device& device = device_for(spec_.destination.device);
  // The other allocators and the pools of users need their outputs moved at delivery.
  return device.tracks_use() && !device.is_capturing(modes_.stream) &&
         device.is_idle(modes_.stream);
}

bool Tap::start_copy(Entry& entry, bool& stream_is_idle, bool takes_early) const {
  if (entry.ended || !entry.error.is_none()) {
    return false;
  }
  const auto start = [&] {
    Walk walk = walk_batch(entry.batch, spec_);
    stream_is_idle &= walk.moved.empty() && !walk.tree.has_custom_nodes();
    const bool settled = settled_ || (stream_is_idle && !runs_users_code_);
    return CopyPtr(
        new Copy(std::move(walk), spec_, {.settled = settled, .stream_is_idle = stream_is_idle}));
  };
  entry.start_copy(start, takes_early);
  if (!entry.error.is_none()) {
    return false;
  }
  if (entry.early) {
    return true;
  }
  Copy& copy = entry.copy.cast<Copy&>();
  if (gathers_) {
    copy.send();  // The sampler or the step may write to the table next.
  }
  return copy.release_sources(false);
}

}  // namespace mtc
