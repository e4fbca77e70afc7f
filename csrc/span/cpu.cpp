// The span kernel on the CPU. Seen flat, a mask is runs of two values in turn.
#include <stdexcept>

#include "runtime/pages.h"
#include "runtime/parallel.h"
#include "runtime/simd.h"
#include "span/geometry.h"

namespace shapesafe::span {
namespace {

constexpr int64_t kLineBytes = 64;

#ifdef __GNUC__
using Register16 = uint64_t __attribute__((vector_size(16)));
using Register32 = uint64_t __attribute__((vector_size(32)));
#else
using Register16 = uint64_t[2];
#endif

// A register of whole elements, so a store of it at any element's address is in phase.
template <typename Register>
struct Lanes {
  Register words{};

  explicit Lanes(uint64_t bits) {
    for (size_t i = 0; i < sizeof(Register) / 8; ++i) words[i] = bits;
  }

  void store(char* to) const { memcpy(to, &words, sizeof(Register)); }
};

// Writes runs one after another, over the bytes [first, last) of the output.
template <typename Register>
class RunWriter {
 public:
  RunWriter(const Plan& plan, int64_t first, int64_t last)
      : inside_(plan.inside), outside_(plan.outside), out_(plan.out), at_(first), last_(last) {}

  // `lo` and `hi` are offsets from each row's first byte.
  void write_rows(int64_t offset, int64_t row_bytes, const int32_t* lo, const int32_t* hi,
                  int32_t count) {
    for (int32_t i = 0; i < count;) {
      const int64_t room = last_ - kLineBytes - offset;
      if (offset < at_ || room < row_bytes) {
        write_exactly(offset + lo[i], outside_);
        write_exactly(offset + hi[i], inside_);
        offset += row_bytes;
        ++i;
        continue;
      }
      const int64_t stop = smaller<int64_t>(count, i + room / row_bytes);
      char *at = out_ + at_, *row = out_ + offset;
      const Lanes<Register> inside = inside_, outside = outside_;
      for (; i < stop; ++i, row += row_bytes) {
        at = write_with_excess(at, row + lo[i], outside);
        at = write_with_excess(at, row + hi[i], inside);
      }
      at_ = at - out_;
      offset = row - out_;
    }
  }

  void finish() { write_exactly(last_, outside_); }

 private:
  static constexpr int kBytes = sizeof(Register);

  // Ends in whole registers, up to a line too far. The next run covers the excess while that line
  // is still in the cache, so no run needs a scalar tail.
  static char* write_with_excess(char* to, char* end, const Lanes<Register>& value) {
    value.store(to);
    to += kBytes - reinterpret_cast<uintptr_t>(to) % kBytes;
    for (; to < end; to += kLineBytes) {
      for (int i = 0; i < kLineBytes; i += kBytes) value.store(to + i);
    }
    return end;
  }

  // For the rows at both ends: what lies past `last_` is another thread's, or not output at all.
  void write_exactly(int64_t end, const Lanes<Register>& value) {
    end = smaller(end, last_);
    if (end - at_ > kLineBytes) {
      at_ = write_with_excess(out_ + at_, out_ + end - kLineBytes, value) - out_;
    }
    if (at_ >= end) return;
    char line[kLineBytes];
    for (int i = 0; i < kLineBytes; i += kBytes) value.store(line + i);
    memcpy(out_ + at_, line, end - at_);
    at_ = end;
  }

  const Lanes<Register> inside_, outside_;
  char* const out_;
  int64_t at_;
  const int64_t last_;
};

// Writes the bytes [first, last), which may begin and end inside a row.
// The plan is a copy, so that the compiler knows that no store changes it.
template <typename Register>
void write_bytes(const Plan plan, int64_t first, int64_t last) {
  // Intervals are worked out a group at a time, in a loop that is free to use SIMD.
  constexpr int32_t kGroup = 256;
  int32_t lo[kGroup], hi[kGroup], count = 0;
  RunWriter<Register> writer(plan, first, last);
  int64_t row = first / plan.row_bytes;
  const int64_t last_row = ceil_div<int64_t>(last, plan.row_bytes), plane = row / plan.queries;
  auto query = static_cast<int32_t>(row % plan.queries);
  auto head = static_cast<int32_t>(plane % plan.heads);
  for (int64_t batch_row = plane / plan.heads; row < last_row; ++batch_row, head = 0) {
    Sequence sequence;
    sequence.open(plan, batch_row);
    for (; head < plan.heads && row < last_row; ++head, query = 0) {
      while (query < plan.queries && row < last_row) {
        const auto more = static_cast<int32_t>(
            smaller<int64_t>(smaller(kGroup - count, plan.queries - query), last_row - row));
        const auto keep = [&](int32_t i, Interval keys) {
          lo[count + i] = keys.lo << plan.shift;
          hi[count + i] = keys.hi << plan.shift;
        };
        if (plan.documents < 0 && !plan.chunk) {
          for (int32_t i = 0; i < more; ++i) keep(i, sequence.keys_in_window(plan, query + i));
        } else {
          for (int32_t i = 0; i < more; ++i) keep(i, sequence.keys_of(plan, query + i));
        }
        query += more;
        row += more;
        count += more;
        if (count == kGroup || row == last_row) {
          writer.write_rows((row - count) * plan.row_bytes, plan.row_bytes, lo, hi, count);
          count = 0;
        }
      }
    }
  }
  writer.finish();
}

#ifdef SHAPESAFE_X86
SHAPESAFE_AVX2_ENTRY void write_bytes_avx2(const Plan& plan, int64_t first, int64_t last) {
  write_bytes<Register32>(plan, first, last);
}
#endif

}  // namespace

void check_rows(const Plan& plan) {
  for (int64_t row = 0; row < plan.batch; ++row) {
    if (!row_fits(plan, row)) throw std::runtime_error(kOutOfRange);
  }
}

void run_cpu(const Plan& plan, int threads) {
  const int64_t bytes = plan.bytes();
  prepare_output(plan.out, bytes, threads);
  parallel_for(ceil_div(bytes, kLineBytes), bytes, threads, [&](int64_t first, int64_t last) {
    first *= kLineBytes;
    last = smaller(last * kLineBytes, bytes);
#ifdef SHAPESAFE_X86
    if (has_avx2()) return write_bytes_avx2(plan, first, last);
#endif
    write_bytes<Register16>(plan, first, last);
  });
}

}  // namespace shapesafe::span
