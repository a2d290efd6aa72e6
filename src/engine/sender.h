#pragma once

#include <c10/util/SmallVector.h>

#include <vector>

#include "device/staging_pool.h"
#include "engine/producers.h"
#include "engine/request.h"
#include "engine/results.h"
#include "engine/scatter.h"
#include "engine/stager.h"
#include "plan/layout.h"

namespace mtc {

// Moves one transfer's bytes. begin() and finish() run alone, and the stager works between them.
class Sender {
 public:
  Sender(const Request& request, const Layout& layout, StagingPool& pool, Way way);

  // Starts the copies that need no staging, and gives the rest to the stager.
  void begin(const Producers& producers, Results& results, int threads);
  Stager& stager() { return stager_; }
  // Follows the last slice. Queues the scatter, and then the request's own work.
  void work_on_device(const Producers& producers);
  // Marks the end of all that was queued, also after a failure. If it throws, nothing is queued.
  void finish();

  // The rest is for after finish().
  bool done() const;
  void make_wait(const DeviceStream& consumer) const;
  // Waits without events, for when a query has failed.
  void drain() const noexcept;
  // Whether a GPU reads the sources themselves, and not a staged copy.
  bool reads_in_place() const { return reads_in_place_; }

 private:
  // One of our lanes, or the caller's stream. See Note [Downloads] and
  // Note [Uploads in the caller's stream].
  struct UsedLane {
    DeviceStream lane;
    EventPtr end;
    // Small downloads, launched together.
    std::vector<Range> gathers;
  };

  UsedLane* find(const DeviceStream& lane);
  UsedLane& use(const DeviceStream& lane);
  UsedLane& use(Device& device, Lane lane, const Producers& producers);
  void follow_early_upload();
  void download(uint32_t buffer, const Producers& producers);
  bool upload_in_place(uint32_t buffer, const Producers& producers);

  const Request* request_;
  const Layout* layout_;
  Device* target_;
  Stager stager_;
  std::vector<std::byte*> buffers_;
  Scatter scatter_;
  // The buffers of carried leaves. See Note [Made and carried leaves].
  std::vector<c10::Storage> carried_;
  c10::SmallVector<UsedLane, 2> lanes_;
  bool reads_in_place_ = false;
};

}  // namespace mtc
