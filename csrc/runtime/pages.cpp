#include "runtime/pages.h"

#ifdef __linux__

#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <cstring>

#include "runtime/parallel.h"

namespace shapesafe {
namespace {

constexpr uintptr_t kHugePage = 2 << 20;
// From this size up glibc always maps fresh memory, so every page of the output faults.
constexpr int64_t kFreshBytes = 32 << 20;
// From this size up, asking whether the pages are there costs under a hundredth of the writing.
constexpr int64_t kWorthAsking = 4 << 20;
constexpr int kPopulateWrite = 23;  // Older headers lack it, and older kernels just refuse.

// Huge pages are several times quicker than small ones when they reuse memory that was freed just
// now. But a virtual machine's host takes back large free blocks after two seconds, and fetching
// one is up to four times slower than small pages. An output that lies where a recent one did is
// in a loop, whose memory has just been freed. Threads may race here: it only decides on advice.
bool reuses_recent_output(uintptr_t first, uintptr_t end) {
  struct Output {
    std::atomic<uintptr_t> first, end;
    std::atomic<double> seconds;
  };
  constexpr int kRemembered = 16;
  constexpr double kRecentSeconds = 2;
  static Output recent[kRemembered];
  static std::atomic<unsigned> count;
  const double now =
      std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
  bool reuses = false;
  for (const Output& each : recent) {
    const auto shared =
        static_cast<int64_t>(std::min(end, each.end.load()) - std::max(first, each.first.load()));
    reuses |= now - each.seconds < kRecentSeconds && 2 * shared > static_cast<int64_t>(end - first);
  }
  Output& slot = recent[count++ % kRemembered];
  slot.first = first, slot.end = end, slot.seconds = now;
  return reuses;
}

}  // namespace

bool advise_output(void* data, int64_t bytes) {
  static const bool wanted = [] {
    const char* setting = std::getenv("SHAPESAFE_HUGE_PAGES");
    return setting == nullptr || std::strcmp(setting, "0") != 0;
  }();
  const uintptr_t address = reinterpret_cast<uintptr_t>(data);
  if (bytes < kFreshBytes || !wanted || !reuses_recent_output(address, address + bytes)) {
    return false;
  }
  const uintptr_t first = (address + kHugePage - 1) & -kHugePage;
  const uintptr_t last = (address + bytes) & -kHugePage;
  return madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE) == 0;
}

// Small pages are mapped many at a time, which is cheaper than a fault on each.
void prepare_output(void* data, int64_t bytes, int threads) {
  if (bytes < kWorthAsking || advise_output(data, bytes)) return;
  static const uintptr_t page = sysconf(_SC_PAGESIZE);
  const uintptr_t address = reinterpret_cast<uintptr_t>(data);
  unsigned char resident = 0;
  mincore(reinterpret_cast<void*>((address + bytes / 2) & -page), 1, &resident);
  if (resident & 1) return;
  const uintptr_t origin = address & -page;
  parallel_for((address + bytes - origin) / page, bytes, threads, [&](int64_t first, int64_t last) {
    madvise(reinterpret_cast<void*>(origin + first * page), (last - first) * page, kPopulateWrite);
  });
}

}  // namespace shapesafe

#else

bool shapesafe::advise_output(void*, int64_t) { return false; }
void shapesafe::prepare_output(void*, int64_t, int) {}

#endif
