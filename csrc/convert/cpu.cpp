// The CPU backend. A copy is read straight into its destination; a cast goes through the cache.
#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "convert/avx2.h"
#include "convert/geometry.h"
#include "convert/system.h"
#include "runtime/parallel.h"

namespace shapesafe::convert {
namespace {

// What is read before it is cast. With its output, it stays within a 512 KB L2.
constexpr int64_t kScratchBytes = 128 << 10;
// Pieces end where huge pages do: two threads that fault on one page would both clear one.
constexpr int64_t kPieceBytes = 2 << 20;
// The most that a thread takes at once. Long shares keep reads sequential; short ones balance.
constexpr int64_t kShareBytes = 16 << 20;
// One NaN sends its whole run down the scalar path, so runs are kept short.
constexpr int64_t kRunValues = 4096;

// Values [first, first + count) of a job.
struct Piece {
  int64_t job, first, count;
};

// A tensor made from a buffer need not be aligned.
template <typename T>
T load_unaligned(const T* source) {
  T value;
  memcpy(&value, static_cast<const void*>(source), sizeof(T));
  return value;
}

// As avx2::convert, in a loop that the compiler can vectorise for any processor.
template <typename From, typename To>
int64_t convert_portable(const From* source, To* out, int64_t count, float scale) {
  uint32_t beyond = 0;
  for (int64_t i = 0; i < count; ++i) {
    const float value = decode(load_unaligned(source + i)) * scale;
    beyond |= Traits<To>::kLargest - (bit_cast<uint32_t>(value) & kMagnitude);
    out[i] = encode<To>(value);
  }
  return beyond >> 31 ? 0 : count;
}

// Returns whether any value was out of range. `first` is the place of `source[0]` in the job.
using Cast = bool (*)(const char* source, char* out, int64_t count, const ScaleGrid& grid,
                      int64_t first);

template <typename From, typename To>
bool cast(const char* source_bytes, char* out_bytes, int64_t count, const ScaleGrid& grid,
          int64_t first) {
  const From* source = reinterpret_cast<const From*>(source_bytes);
  To* out = reinterpret_cast<To*>(out_bytes);
  const bool vectors = has_avx2();
  bool out_of_range = false;
  for (int64_t i = 0; i < count;) {
    const ScaleRun run = grid.at(first + i);
    const int64_t end = i + std::min({run.length, kRunValues, count - i});
#ifdef SHAPESAFE_X86
    if (vectors) i += avx2::convert(source + i, out + i, end - i, run.scale);
#endif
    if (!vectors) i += convert_portable(source + i, out + i, end - i, run.scale);
    for (; i < end; ++i) {
      out[i] = convert_one<From, To>(load_unaligned(source + i), run.scale, out_of_range);
    }
  }
  return out_of_range;
}

Cast find_cast(const Job& job) {
  return with_format(job.from, [&](auto from) {
    return with_format(job.to, [](auto to) -> Cast { return cast<decltype(from), decltype(to)>; });
  });
}

class Loader {
 public:
  Loader(const Job* jobs, int32_t* flags) : jobs_(jobs), flags_(flags) {}

  bool failed() const { return failed_.load(std::memory_order_relaxed); }
  ReadFailure failure() const { return failure_; }

  void run(const Piece& piece, char* scratch) {
    const Job& job = jobs_[piece.job];
    const int64_t in_width = width_of(job.from), out_width = width_of(job.to);
    const int64_t source = job.source + piece.first * in_width;
    char* out = reinterpret_cast<char*>(job.out) + piece.first * out_width;
    populate(out, piece.count * out_width);
    if (job.from == kBytes) {
      if (job.file < 0) {
        memcpy(out, reinterpret_cast<const char*>(source), piece.count);
      } else {
        read(piece.job, source, out, piece.count);
      }
      return;
    }
    const Cast cast = find_cast(job);
    const ScaleGrid grid = ScaleGrid::of(job);
    const int64_t step = kScratchBytes / in_width;
    for (int64_t done = 0; done < piece.count; done += step) {
      const int64_t count = std::min(step, piece.count - done), at = source + done * in_width;
      if (job.file >= 0 && !read(piece.job, at, scratch, count * in_width)) return;
      const char* values = job.file < 0 ? reinterpret_cast<const char*>(at) : scratch;
      if (cast(values, out + done * out_width, count, grid, piece.first + done)) {
        const std::lock_guard<std::mutex> lock(mutex_);
        flags_[job.tag] = 1;
      }
    }
  }

 private:
  bool read(int64_t job, int64_t offset, char* out, int64_t bytes) {
    const std::optional<int> error = read_exactly(jobs_[job].file, offset, out, bytes);
    if (!error) return true;
    const std::lock_guard<std::mutex> lock(mutex_);
    if (!failed() || job < failure_.job) failure_ = {job, *error};
    failed_ = true;
    return false;
  }

  const Job* jobs_;
  int32_t* flags_;
  std::mutex mutex_;
  std::atomic<bool> failed_{false};
  ReadFailure failure_;
};

}  // namespace

ReadFailure run_cpu(const Job* jobs, int64_t count, int32_t* flags, int threads) {
  int64_t bytes = 0;
  for (int64_t j = 0; j < count; ++j) bytes += jobs[j].count * width_of(jobs[j].to);
  const int64_t share_bytes = std::clamp(bytes / (8 * threads), kParallelBytes, kShareBytes);

  // Share s is pieces [shares[s], shares[s + 1]).
  std::vector<Piece> pieces;
  std::vector<size_t> shares{0};
  int64_t filled = 0;
  for (int64_t j = 0; j < count; ++j) {
    const int64_t width = width_of(jobs[j].to);
    for (int64_t first = 0; first < jobs[j].count;) {
      const int64_t room = kPieceBytes - (jobs[j].out + first * width) % kPieceBytes;
      pieces.push_back({j, first, std::min(ceil_div(room, width), jobs[j].count - first)});
      first += pieces.back().count;
      filled += pieces.back().count * width;
      if (filled >= share_bytes) {
        shares.push_back(pieces.size());
        filled = 0;
      }
    }
  }
  if (filled > 0) shares.push_back(pieces.size());

  const int64_t workers = std::min<int64_t>(threads, shares.size() - 1);
  const std::unique_ptr<char[]> scratch(new char[workers * kScratchBytes]);
  Loader loader(jobs, flags);
  std::atomic<size_t> next{0};
  parallel_for(workers, bytes, threads, [&](int64_t worker, int64_t) {
    for (size_t s = next++; s + 1 < shares.size() && !loader.failed(); s = next++) {
      for (size_t p = shares[s]; p < shares[s + 1]; ++p) {
        loader.run(pieces[p], &scratch[worker * kScratchBytes]);
      }
    }
  });
  return loader.failure();
}

}  // namespace shapesafe::convert
