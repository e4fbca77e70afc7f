#include "runtime/pages.h"

#include "runtime/parallel.h"

#ifdef __linux__

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <cstring>

namespace shapesafe {
namespace {

constexpr uintptr_t kHugePage = 2 << 20;
// From this size up glibc maps fresh memory unless its heap has room, so every page faults.
constexpr int64_t kFreshBytes = 32 << 20;
// From this size up, asking whether the pages are there costs under a hundredth of the writing.
constexpr int64_t kWorthAsking = 4 << 20;
constexpr int kPopulateWrite = 23;  // Older headers lack it, and older kernels just refuse.

// Huge pages are several times quicker than small ones when they reuse memory that was freed just
// now. But a virtual machine's host takes back large free blocks after two seconds, and an output
// on huge pages then costs as much as four on small ones. So a single call takes none, the next few
// take those that prove quick, and a loop pays that price only once it has run for as long.
constexpr double kRecentSeconds = 2;
constexpr int kCallsBeforeSwitch = 4;
constexpr double kQuickSeconds = 500e-6;  // For one huge page: less than its small pages take.

char* page_of(void* address) {
  static const uintptr_t page = sysconf(_SC_PAGESIZE);
  return reinterpret_cast<char*>(reinterpret_cast<uintptr_t>(address) & -page);
}

double seconds_now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// How many outputs came before this one in a loop, up to kCallsBeforeSwitch, or 0 if it is to have
// no huge pages. A loop shows as outputs that lie where a recent one did. Threads may race here: it
// only decides on advice.
int count_earlier_in_loop(void* data, int64_t bytes) {
  static const bool wanted = [] {
    const char* setting = std::getenv("SHAPESAFE_HUGE_PAGES");
    return setting == nullptr || std::strcmp(setting, "0") != 0;
  }();
  if (bytes < kFreshBytes || !wanted) return 0;
  struct Output {
    std::atomic<uintptr_t> first, end;
    std::atomic<double> seconds;
    std::atomic<int> earlier;
  };
  constexpr int kRemembered = 16;
  static Output recent[kRemembered];
  static std::atomic<unsigned> count;
  const uintptr_t first = reinterpret_cast<uintptr_t>(data), end = first + bytes;
  const double now = seconds_now();
  int earlier = 0;
  for (const Output& each : recent) {
    const auto shared =
        static_cast<int64_t>(std::min(end, each.end.load()) - std::max(first, each.first.load()));
    if (now - each.seconds < kRecentSeconds && 2 * shared > bytes) {
      earlier = std::clamp(each.earlier + 1, earlier, kCallsBeforeSwitch);
    }
  }
  Output& slot = recent[count++ % kRemembered];
  slot.first = first, slot.end = end, slot.seconds = now, slot.earlier = earlier;
  return earlier;
}

// The whole huge pages that lie in [data, data + bytes).
struct HugePages {
  HugePages(void* data, int64_t bytes)
      : first((reinterpret_cast<uintptr_t>(data) + kHugePage - 1) / kHugePage),
        count((reinterpret_cast<uintptr_t>(data) + bytes) / kHugePage - first) {}
  void* at(int64_t page) const { return reinterpret_cast<void*>((first + page) * kHugePage); }
  bool ask() const { return madvise(at(0), count * kHugePage, MADV_HUGEPAGE) == 0; }
  void decline(int64_t from, int64_t to) const {
    madvise(at(from), (to - from) * kHugePage, MADV_NOHUGEPAGE);
  }

  const uintptr_t first;
  const int64_t count;
};

// Each thread maps huge pages for as long as they have been quick on average, and declines the
// rest. It may fall behind by a tenth of its whole share, so that one slow page does not end it.
void map_while_quick(const HugePages& pages, int threads) {
  parallel_for(pages.count, pages.count * kHugePage, threads, [&](int64_t first, int64_t last) {
    double deadline = seconds_now() + (last - first) * kQuickSeconds / 10;
    for (int64_t page = first; page < last; ++page) {
      map_pages(pages.at(page), 1);
      deadline += kQuickSeconds;
      if (seconds_now() > deadline) return pages.decline(page + 1, last);
    }
  });
}

}  // namespace

void advise_output(void* data, int64_t bytes) {
  if (count_earlier_in_loop(data, bytes) == kCallsBeforeSwitch) HugePages(data, bytes).ask();
}

bool needs_mapping(void* data, int64_t bytes, int threads) {
  if (bytes < kWorthAsking) return false;
  const int earlier = count_earlier_in_loop(data, bytes);
  const HugePages pages(data, bytes);
  if (earlier == kCallsBeforeSwitch && pages.ask()) return false;
  unsigned char resident = 0;
  mincore(page_of(static_cast<char*>(data) + bytes / 2), 1, &resident);
  if (resident & 1) return false;
  if (earlier > 0 && pages.ask()) map_while_quick(pages, threads);
  return true;
}

void map_pages(void* data, int64_t bytes) {
  madvise(page_of(data), static_cast<char*>(data) + bytes - page_of(data), kPopulateWrite);
}

}  // namespace shapesafe

#else

void shapesafe::advise_output(void*, int64_t) {}
bool shapesafe::needs_mapping(void*, int64_t, int) { return false; }
void shapesafe::map_pages(void*, int64_t) {}

#endif

void shapesafe::prepare_output(void* data, int64_t bytes, int threads) {
  if (!needs_mapping(data, bytes, threads)) return;
  parallel_for(bytes, bytes, threads, [&](int64_t first, int64_t last) {
    map_pages(static_cast<char*>(data) + first, last - first);
  });
}
