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

// One element, repeated to fill a register. Any store of it at an element's address is in phase.
template <typename Register>
struct Repeated {
  Register words{};

  explicit Repeated(uint64_t bits) {
    for (size_t i = 0; i < sizeof(Register) / 8; ++i) words[i] = bits;
  }

  void store(char* to) const { memcpy(to, &words, sizeof(Register)); }
};

// Writes runs one after another. A run ends in whole registers, and the next run covers the
// excess while that line is still in the cache, so no run needs a scalar tail.
template <typename Register>
class RunWriter {
 public:
  RunWriter(char* out, int64_t first, int64_t last) : out_(out), at_(first), last_(last) {}

  void extend_to(int64_t offset, const Repeated<Register>& value, uint64_t bits) {
    if (offset <= at_) return;
    if (offset + kLineBytes > last_) return finish_exactly(smaller(offset, last_), value, bits);
    char *to = out_ + at_, *const end = out_ + offset;
    value.store(to);
    to += kBytes - reinterpret_cast<uintptr_t>(to) % kBytes;
    for (; to < end; to += kLineBytes) {
      for (int i = 0; i < kLineBytes; i += kBytes) value.store(to + i);
    }
    at_ = offset;
  }

 private:
  static constexpr int kBytes = sizeof(Register);

  // What lies past `last_` is another thread's, or not the output at all.
  void finish_exactly(int64_t offset, const Repeated<Register>& value, uint64_t bits) {
    for (; at_ + kBytes <= offset; at_ += kBytes) value.store(out_ + at_);
    const char* bytes = reinterpret_cast<const char*>(&bits);
    for (; at_ < offset; ++at_) out_[at_] = bytes[at_ % 8];
  }

  char* const out_;
  int64_t at_;
  const int64_t last_;
};

// Writes the bytes [first, last), which may begin and end inside a row.
// The plan is a copy, so that the compiler knows that no store changes it.
template <typename Register>
void write_bytes(const Plan plan, int64_t first, int64_t last) {
  const Repeated<Register> inside(plan.inside), outside(plan.outside);
  RunWriter<Register> writer(plan.out, first, last);
  const int64_t first_row = first / plan.row_bytes, plane = first_row / plan.queries;
  int64_t offset = first_row * plan.row_bytes, batch_row = plane / plan.heads;
  int32_t query = static_cast<int32_t>(first_row % plan.queries);
  int32_t head = static_cast<int32_t>(plane % plan.heads);
  for (; offset < last; ++batch_row, head = 0) {
    Sequence sequence;
    sequence.open(plan, batch_row);
    for (; head < plan.heads && offset < last; ++head, query = 0) {
      for (; query < plan.queries && offset < last; ++query, offset += plan.row_bytes) {
        const Interval keys = sequence.keys_of(plan, query);
        writer.extend_to(offset + (keys.lo << plan.shift), outside, plan.outside);
        writer.extend_to(offset + (keys.hi << plan.shift), inside, plan.inside);
      }
    }
  }
  writer.extend_to(last, outside, plan.outside);
}

#ifdef SHAPESAFE_X86
SHAPESAFE_AVX2_ENTRY void write_bytes_avx2(const Plan& plan, int64_t first, int64_t last) {
  write_bytes<Register32>(plan, first, last);
}
#endif

}  // namespace

void run_cpu(const Plan& plan, int threads) {
  for (int64_t row = 0; row < plan.batch; ++row) {
    if (!row_fits(plan, row)) throw std::runtime_error(kOutOfRange);
  }
  const int64_t bytes = plan.bytes();
  advise_output(plan.out, bytes);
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
