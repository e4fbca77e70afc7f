// What the CPU backend asks of the operating system.
#pragma once

#include <cerrno>
#include <cstdint>
#include <optional>

#if __has_include(<sys/mman.h>)  // MinGW has unistd.h, but neither this nor pread.
#include <sys/mman.h>
#include <unistd.h>
#define SHAPESAFE_READS_FILES 1
#else
#define SHAPESAFE_READS_FILES 0
#endif

namespace shapesafe::convert {

// Reads exactly `bytes`. If it cannot, gives errno, or 0 where the file ended.
inline std::optional<int> read_exactly([[maybe_unused]] int64_t file,
                                       [[maybe_unused]] int64_t offset, [[maybe_unused]] char* out,
                                       [[maybe_unused]] int64_t bytes) {
#if SHAPESAFE_READS_FILES
  for (int64_t done = 0; done < bytes;) {
    const int64_t got = pread(static_cast<int>(file), out + done, bytes - done, offset + done);
    if (got == 0) return 0;
    if (got < 0 && errno != EINTR) return errno;
    if (got > 0) done += got;
  }
  return std::nullopt;
#else
  return ENOSYS;
#endif
}

// Maps fresh pages in one call, which is cheaper than a fault on each. Contents are kept.
inline void populate([[maybe_unused]] char* data, [[maybe_unused]] int64_t bytes) {
#ifdef __linux__
  constexpr int kPopulateWrite = 23;  // Older headers lack it, and older kernels just refuse.
  constexpr int64_t kWorthACall = 32 << 10;
  static const uintptr_t page = sysconf(_SC_PAGESIZE);
  if (bytes < kWorthACall) return;
  const uintptr_t address = reinterpret_cast<uintptr_t>(data), first = address & -page;
  // Reused memory is mapped already, and asking costs far less than walking its pages.
  unsigned char resident = 0;
  mincore(reinterpret_cast<void*>((address + bytes / 2) & -page), 1, &resident);
  if (resident & 1) return;
  madvise(reinterpret_cast<void*>(first), address + bytes - first, kPopulateWrite);
#endif
}

}  // namespace shapesafe::convert
