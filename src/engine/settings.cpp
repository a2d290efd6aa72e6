#include "engine/settings.h"

#include <oneapi/tbb/info.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

#include "engine/cpus.h"
#include "plan/limits.h"

namespace mtc {
namespace {

// More threads than this add no memory bandwidth that the bus could use.
constexpr int kMostUsefulThreads = 12;
// Enough to fill some blocks while the others are on the bus.
constexpr int kDefaultStagingMiB = 64;

std::string_view variable(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): read under the GIL
  return value == nullptr ? "" : value;
}

std::optional<int> positive_number(std::string_view text) {
  int number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc() || end != text.end() || number < 1) {
    return std::nullopt;
  }
  return number;
}

int setting(const char* name, int fallback, int most) {
  const std::string_view text = variable(name);
  if (text.empty()) {
    return fallback;
  }
  const std::optional<int> number = positive_number(text);
  if (!number || *number > most) {
    throw std::invalid_argument(std::string(name) + " must be a whole number from 1 to " +
                                std::to_string(most) + ", got '" + std::string(text) + "'");
  }
  return *number;
}

// oneTBB honours a cgroup's quota, but counts the CPUs of the main thread, when it is first asked.
int within_quota(const Cpus& cpus) {
  const pid_t main_thread = getpid();
  const Cpus before = Cpus::of(main_thread);
  if (before == cpus) {
    return tbb::info::default_concurrency();
  }
  cpus.bind(main_thread);
  const int usable = tbb::info::default_concurrency();
  before.bind(main_thread);
  return usable;
}

int share_of_cpus(int ranks) {
  const Cpus cpus = Cpus::of_process();
  const int usable = within_quota(cpus);
  // A rank that is bound to fewer CPUs than its launcher has been given its share already.
  const int launcher = Cpus::of(getppid()).count();
  const int shared = cpus.count() < launcher ? launcher : usable;
  const int share = std::min(usable, shared / ranks);
  // Past four, three quarters: idle workers spin, and the caller needs a CPU too.
  return std::clamp(std::max(share * 3 / 4, std::min(share, 4)), 1, kMostUsefulThreads);
}

}  // namespace

Settings settings_from_environment(int local_ranks) {
  return {.threads = setting("MTC_LOADER_THREADS", share_of_cpus(std::max(local_ranks, 1)), 256),
          .staging_cap_bytes = setting("MTC_LOADER_STAGING_MIB", kDefaultStagingMiB, 65536) * kMiB};
}

}  // namespace mtc
