// The span kernel on a GPU. It walks the output flat, in aligned chunks that may cross rows.
#include "runtime/launch.h"
#include "span/geometry.h"

#ifdef __CUDACC__
// What `assert` calls. The macro itself is gone from a release build.
extern "C" __device__ void __assertfail(const char* message, const char* file, unsigned line,
                                        const char* function, size_t char_size);
#endif

namespace shapesafe::span {
namespace {

// A thread writes several chunks, a block's width apart, to share its 64-bit divisions and its
// walk through the documents among them.
constexpr int kThreadChunks = 8;
constexpr int kStepBytes = kBlockThreads * kChunkBytes;
constexpr int kBlockBytes = kThreadChunks * kStepBytes;

struct Launch : Plan {
  int64_t total_bytes;
  int32_t sequence_rows;  // heads * queries
  Divisor<int64_t> wide_by_row, wide_by_sequence;
  Divisor<int32_t> by_row, by_sequence, by_queries;
};

SHAPESAFE_HD void refuse_row() {
#ifdef __CUDA_ARCH__
  __assertfail("shapesafe: a length or a start does not fit the mask's width", "span/cuda.cu",
               __LINE__, "span", 1);
#else
  throw std::runtime_error(kOutOfRange);
#endif
}

// A bit for each byte of a chunk that lies before `offset`.
SHAPESAFE_HD uint32_t bytes_before(int32_t offset) {
  return (1u << smaller(larger(offset, 0), int32_t{kChunkBytes})) - 1;
}

SHAPESAFE_HD Chunk<uint32_t> expand(const Launch& plan, uint32_t inside_bits) {
  Chunk<uint32_t> chunk;
  SHAPESAFE_UNROLL
  for (int word = 0; word < 4; ++word) {
    // The product moves each of four bits to the foot of its own byte.
    const uint32_t select = ((inside_bits >> 4 * word & 15) * 0x00204081 & 0x01010101) * 255;
    const uint32_t inside = static_cast<uint32_t>(plan.inside >> word % 2 * 32);
    const uint32_t outside = static_cast<uint32_t>(plan.outside >> word % 2 * 32);
    chunk.values[word] = (inside & select) | (outside & ~select);
  }
  return chunk;
}

struct WriteSpans {
  static SHAPESAFE_HD void run(const Launch& plan, int64_t thread) {
    if (thread < plan.batch && !row_fits(plan, thread)) refuse_row();
    const uint64_t index = thread;
    const int64_t first = index / kBlockThreads * kBlockBytes + index % kBlockThreads * kChunkBytes;
    if (first < plan.total_bytes) write_chunks(plan, first);
  }

  // Past the first chunk every offset is relative to it, and so fits in 32 bits.
  static SHAPESAFE_HD void write_chunks(const Launch& plan, int64_t first) {
    const int64_t first_row = plan.wide_by_row.divide(first);
    const int64_t first_sequence = plan.wide_by_sequence.divide(first_row);
    const auto column_base = static_cast<int32_t>(first - first_row * plan.row_bytes);
    const auto row_base = static_cast<int32_t>(first_row - first_sequence * plan.sequence_rows);
    const auto bytes =
        static_cast<int32_t>(smaller<int64_t>(plan.total_bytes - first, kBlockBytes));

    Sequence sequence;
    Interval keys{};
    int32_t known_row = -1, known_sequence = -1;
    SHAPESAFE_NO_UNROLL
    for (int32_t offset = 0; offset < bytes; offset += kStepBytes) {
      const int32_t size = smaller(bytes - offset, int32_t{kChunkBytes});
      int32_t row = plan.by_row.divide(column_base + offset);
      int32_t row_offset = row * plan.row_bytes - (column_base + offset);
      uint32_t inside_bits = 0;
      SHAPESAFE_NO_UNROLL
      for (; row_offset < size; row_offset += plan.row_bytes, ++row) {
        if (row != known_row) {
          known_row = row;
          const int32_t r = row_base + row, next = plan.by_sequence.divide(r);
          if (next != known_sequence) sequence.open(plan, first_sequence + next);
          known_sequence = next;
          keys = sequence.keys_of(plan, r - plan.by_queries.divide(r) * plan.queries);
        }
        inside_bits |= bytes_before(row_offset + (keys.hi << plan.shift)) &
                       ~bytes_before(row_offset + (keys.lo << plan.shift));
      }
      if (size == kChunkBytes) {
        store_chunk(plan.out + first + offset, expand(plan, inside_bits));
      } else {
        write_tail(plan, plan.out + first + offset, size, inside_bits);
      }
    }
  }

  static SHAPESAFE_HD void write_tail(const Launch& plan, char* to, int32_t size, uint32_t bits) {
    SHAPESAFE_NO_UNROLL
    for (int32_t i = 0; i < size; ++i) {
      to[i] = static_cast<char>((bits >> i & 1 ? plan.inside : plan.outside) >> i % 8 * 8);
    }
  }
};

}  // namespace

void run_cuda(const Plan& plan, uintptr_t stream) {
  const int32_t sequence_rows = plan.heads * plan.queries;
  const Launch whole{plan,
                     plan.bytes(),
                     sequence_rows,
                     Divisor<int64_t>::of(plan.row_bytes),
                     Divisor<int64_t>::of(sequence_rows),
                     Divisor<int32_t>::of(plan.row_bytes),
                     Divisor<int32_t>::of(sequence_rows),
                     Divisor<int32_t>::of(plan.queries)};
  const int64_t writers = ceil_div<int64_t>(whole.total_bytes, kBlockBytes) * kBlockThreads;
  launch<WriteSpans>(whole, larger(writers, plan.batch), stream);
}

}  // namespace shapesafe::span
