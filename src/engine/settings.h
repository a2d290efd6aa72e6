#pragma once

#include <cstdint>

#include "engine/cpus.h"

namespace mtc {

struct Settings {
  int threads;
  int64_t staging_cap_bytes;
  // Where the threads run. If empty, wherever the thread that starts them does.
  Cpus cpus{};
};

// Reads MTC_LOADER_THREADS, MTC_LOADER_STAGING_MIB and LOCAL_WORLD_SIZE. Throws on a bad value.
Settings settings_from_environment();

}  // namespace mtc
