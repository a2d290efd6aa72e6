#pragma once

#include <cstdint>

namespace mtc {

struct Settings {
  int threads;
  int64_t staging_cap_bytes;
};

// Reads MTC_LOADER_THREADS and MTC_LOADER_STAGING_MIB. Throws on a bad value.
// `local_ranks` is the number of training processes that share this machine.
Settings settings_from_environment(int local_ranks);

}  // namespace mtc
