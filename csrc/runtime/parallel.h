// Splits work over torch's own threads. The extension links no thread library, since a second pool
// would fight torch's for the cores. Python hands it torch's entry points instead.
#pragma once

#include <algorithm>
#include <cstdint>

namespace shapesafe {

// Below this many bytes, waking the pool costs more than the copy.
constexpr int64_t kParallelBytes = 128 << 10;

// Runs the parts [first, last) of a loop.
using RunParts = void (*)(int64_t first, int64_t last, void* loop);

// As in shapesafe/_runtime/torch_private/threads.py. Any may be null.
struct ThreadEntries {
  int32_t (*torch_parallel_for)(int64_t begin, int64_t end, int64_t grain, RunParts, void* loop);
  void (*start_team)(void (*)(void*), void* context, unsigned threads, unsigned flags);
  int (*team_size)();
  int (*place_in_team)();
};

void use_threads(const ThreadEntries& given);

// Returns whether torch has given the extension a way to use its threads.
bool has_threads();

// Calls `run` on each of [0, parts) once, with a thread for each where it can.
void run_on_threads(int64_t parts, int threads, RunParts run, void* loop);

// Calls `work(first, last)` on one part of [0, count) a thread. `work` must not throw.
// `threads` comes from Python's `cpu_threads()`, which knows about forks.
template <typename Work>
void parallel_for(int64_t count, int64_t bytes, int threads, const Work& work) {
  const int64_t parts = std::min({int64_t{threads}, count, 2 * bytes / kParallelBytes});
  if (parts <= 1) {
    if (count > 0) work(int64_t{0}, count);
    return;
  }
  struct Loop {
    const Work& work;
    int64_t count, share;
  } loop{work, count, (count + parts - 1) / parts};
  const RunParts run = [](int64_t first, int64_t last, void* context) {
    const Loop& loop = *static_cast<Loop*>(context);
    const int64_t begin = first * loop.share, end = std::min(loop.count, last * loop.share);
    if (begin < end) loop.work(begin, end);
  };
  run_on_threads(parts, threads, run, &loop);
}

}  // namespace shapesafe
