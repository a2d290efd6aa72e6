#include "engine/cpus.h"

#include <dlfcn.h>

#include <vector>

namespace mtc {
namespace {

// The CPUs of each place that OpenMP binds threads to. Its runtime is torch's, and is not linked.
std::vector<std::vector<int>> openmp_places() {
  const auto count = reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "omp_get_num_places"));
  const auto size = reinterpret_cast<int (*)(int)>(dlsym(RTLD_DEFAULT, "omp_get_place_num_procs"));
  const auto list =
      reinterpret_cast<void (*)(int, int*)>(dlsym(RTLD_DEFAULT, "omp_get_place_proc_ids"));
  std::vector<std::vector<int>> places;
  if (count == nullptr || size == nullptr || list == nullptr) {
    return places;
  }
  for (int place = 0; place < count(); ++place) {
    list(place, places.emplace_back(size(place)).data());
  }
  return places;
}

}  // namespace

Cpus Cpus::of(pid_t thread) {
  Cpus cpus;
  sched_getaffinity(thread, sizeof(cpus.set_), &cpus.set_);
  return cpus;
}

Cpus Cpus::of_process() {
  const Cpus own = of(0);
  Cpus all;
  bool bound_by_openmp = false;
  for (const std::vector<int>& ids : openmp_places()) {
    Cpus place;
    for (const int id : ids) {
      CPU_SET(id, &place.set_);
      CPU_SET(id, &all.set_);
    }
    bound_by_openmp |= place == own;
  }
  return bound_by_openmp ? all : own;
}

}  // namespace mtc
