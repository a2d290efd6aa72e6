#pragma once

#include <c10/util/SmallVector.h>

#include <vector>

#include "device/staging_pool.h"
#include "engine/producers.h"
#include "engine/request.h"
#include "engine/results.h"
#include "plan/gather.h"
#include "plan/layout.h"
#include "plan/slices.h"

namespace mtc {

// Moves one transfer's bytes. begin() and finish() run alone; between them, threads send slices.
class Sender {
 public:
  // `cheap` is for a transfer that one thread sends from its cache.
  Sender(const Request& request, const Layout& layout, StagingPool& pool, bool cheap);

  // Starts the copies that need no staging, and cuts the rest into slices.
  void begin(const Producers& producers, Results& results);
  size_t slices() const { return slices_.size(); }
  void send(size_t slice);
  void scatter();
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
  struct UsedLane {
    DeviceStream lane;
    EventPtr end;
    // Small downloads, launched together.
    RecycledVector<Range> gathers;
  };

  UsedLane& use(Device& device, Lane lane, const Producers& producers);
  void download(uint32_t buffer, const Producers& producers);
  bool upload_in_place(uint32_t buffer, const Producers& producers);
  void plan_scatter(Results& results);
  void fill(const Span& span, std::byte* into) const;
  void stage_and_send(std::span<const Span> spans, std::byte* staging) const;

  const Request* request_;
  const Layout* layout_;
  StagingPool* pool_;
  Device* target_;
  Stores stores_;
  Slices slices_;
  std::vector<std::byte*> buffers_;
  std::vector<c10::Storage> carriers_;
  RecycledVector<Range> scatters_;
  c10::SmallVector<UsedLane, 2> lanes_;
  // The event of a transfer's only slice also marks the end of the free lane.
  EventPtr only_slice_sent_;
  bool reads_in_place_ = false;
};

}  // namespace mtc
