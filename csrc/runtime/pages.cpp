#include "runtime/pages.h"

#include <cstdlib>
#include <cstring>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace shapesafe {

void advise_output([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  // From this size up glibc always maps fresh memory, so every page of the output faults.
  constexpr int64_t kFreshBytes = 32 << 20;
  static const bool wanted = [] {
    const char* setting = std::getenv("SHAPESAFE_HUGE_PAGES");
    return setting == nullptr || std::strcmp(setting, "0") != 0;
  }();
  if (bytes < kFreshBytes || !wanted) return;
  const uintptr_t address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t first = (address + kHugePage - 1) & -kHugePage;
  const uintptr_t last = (address + bytes) & -kHugePage;
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

}  // namespace shapesafe
