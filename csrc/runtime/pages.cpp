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
// From this size up glibc always maps fresh memory, so every page of the output faults.
constexpr int64_t kFreshBytes = 32 << 20;
// From this size up, asking whether the pages are there costs under a hundredth of the writing.
constexpr int64_t kWorthAsking = 4 << 20;
constexpr int kPopulateWrite = 23;  // Older headers lack it, and older kernels just refuse.

char* page_of(void* address) {
  static const uintptr_t page = sysconf(_SC_PAGESIZE);
  return reinterpret_cast<char*>(reinterpret_cast<uintptr_t>(address) & -page);
}

// Huge pages are several times quicker than small ones when they reuse memory that was freed just
// now. But a virtual machine's host takes back large free blocks after two seconds, and the first
// output on huge pages then costs as much as four on small ones. So a loop must have run that long
// before it switches, and a few calls in a row never pay. A loop shows as outputs that lie where a
// recent one did. Threads may race here: it only decides on advice.
bool continues_a_loop(uintptr_t first, uintptr_t end) {
  struct Output {
    std::atomic<uintptr_t> first, end;
    std::atomic<double> seconds;
    std::atomic<int> earlier;  // How many came before it in its loop, up to kCallsBeforeSwitch.
  };
  constexpr int kRemembered = 16, kCallsBeforeSwitch = 4;
  constexpr double kRecentSeconds = 2;
  static Output recent[kRemembered];
  static std::atomic<unsigned> count;
  const double now =
      std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
  int earlier = 0;
  for (const Output& each : recent) {
    const auto shared =
        static_cast<int64_t>(std::min(end, each.end.load()) - std::max(first, each.first.load()));
    if (now - each.seconds < kRecentSeconds && 2 * shared > static_cast<int64_t>(end - first)) {
      earlier = std::clamp(each.earlier + 1, earlier, kCallsBeforeSwitch);
    }
  }
  Output& slot = recent[count++ % kRemembered];
  slot.first = first, slot.end = end, slot.seconds = now, slot.earlier = earlier;
  return earlier == kCallsBeforeSwitch;
}

}  // namespace

bool advise_output(void* data, int64_t bytes) {
  static const bool wanted = [] {
    const char* setting = std::getenv("SHAPESAFE_HUGE_PAGES");
    return setting == nullptr || std::strcmp(setting, "0") != 0;
  }();
  const uintptr_t address = reinterpret_cast<uintptr_t>(data);
  if (bytes < kFreshBytes || !wanted || !continues_a_loop(address, address + bytes)) {
    return false;
  }
  const uintptr_t first = (address + kHugePage - 1) & -kHugePage;
  const uintptr_t last = (address + bytes) & -kHugePage;
  return madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE) == 0;
}

bool needs_mapping(void* data, int64_t bytes) {
  if (bytes < kWorthAsking || advise_output(data, bytes)) return false;
  unsigned char resident = 0;
  mincore(page_of(static_cast<char*>(data) + bytes / 2), 1, &resident);
  return !(resident & 1);
}

void map_pages(void* data, int64_t bytes) {
  madvise(page_of(data), static_cast<char*>(data) + bytes - page_of(data), kPopulateWrite);
}

}  // namespace shapesafe

#else

bool shapesafe::advise_output(void*, int64_t) { return false; }
bool shapesafe::needs_mapping(void*, int64_t) { return false; }
void shapesafe::map_pages(void*, int64_t) {}

#endif

void shapesafe::prepare_output(void* data, int64_t bytes, int threads) {
  if (!needs_mapping(data, bytes)) return;
  parallel_for(bytes, bytes, threads, [&](int64_t first, int64_t last) {
    map_pages(static_cast<char*>(data) + first, last - first);
  });
}
