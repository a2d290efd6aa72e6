#pragma once

#include <cstdint>

namespace mtc {

struct Settings {
  int threads;
  int64_t staging_cap_bytes;
};

// Reads MTC_LOADER_THREADS, MTC_LOADER_STAGING_MIB and LOCAL_WORLD_SIZE. Throws on a bad value.
Settings settings_from_environment();

}  // namespace mtc
