// Splits work over torch's own OpenMP pool.
#pragma once

#include <algorithm>
#include <cstdint>

#ifdef _OPENMP
#include <omp.h>
#endif

namespace shapesafe {

// Below this many bytes, waking the pool costs more than the copy.
constexpr int64_t kParallelBytes = 128 << 10;

// Calls `work(first, last)` on one part of [0, count) a thread. `work` must not throw.
// `threads` comes from Python's `cpu_threads()`, which knows about forks.
template <typename Work>
void parallel_for(int64_t count, [[maybe_unused]] int64_t bytes, [[maybe_unused]] int threads,
                  const Work& work) {
#ifdef _OPENMP
  if (threads > 1 && count > 1 && bytes >= kParallelBytes && !omp_in_parallel()) {
    // The team keeps torch's size, since GCC's OpenMP ends the threads that a team leaves out.
#pragma omp parallel num_threads(threads)
    {
      const int64_t parts = std::min<int64_t>(omp_get_num_threads(), 2 * bytes / kParallelBytes);
      const int64_t share = (count + parts - 1) / parts, first = omp_get_thread_num() * share;
      if (first < count) work(first, std::min(count, first + share));
    }
    return;
  }
#endif
  if (count > 0) work(int64_t{0}, count);
}

}  // namespace shapesafe
