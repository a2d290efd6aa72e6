#include "engine/cpus.h"

#include <dlfcn.h>
#include <unistd.h>

#include <vector>

namespace mtc {
namespace {

// OpenMP's runtime is torch's, and is not linked.
template <typename Function>
Function* from_openmp(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
}

// The CPUs of each place that OpenMP binds threads to, if it binds them.
std::vector<std::vector<int>> openmp_places() {
  const auto binds = from_openmp<int()>("omp_get_proc_bind");
  const auto count = from_openmp<int()>("omp_get_num_places");
  const auto size = from_openmp<int(int)>("omp_get_place_num_procs");
  const auto list = from_openmp<void(int, int*)>("omp_get_place_proc_ids");
  std::vector<std::vector<int>> places;
  if (binds == nullptr || count == nullptr || size == nullptr || list == nullptr || binds() == 0) {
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

// OpenMP binds the main thread to its first place. Any other affinity is the user's own choice.
Cpus Cpus::of_process() {
  const Cpus main_thread = of(getpid());
  Cpus all;
  for (const std::vector<int>& place : openmp_places()) {
    const bool first = all.count() == 0;
    for (const int id : place) {
      CPU_SET(id, &all.set_);
    }
    if (first && all != main_thread) {
      return main_thread;
    }
  }
  return all.count() == 0 ? main_thread : all;
}

}  // namespace mtc
