// Which keys a query sees. The CPU and the CUDA kernel share all of this.
#pragma once

#include "runtime/divisor.h"
#include "runtime/portable.h"

namespace shapesafe::span {

// As `Constants` in shapesafe/_kernels/span/plan.py. Python keeps `keys`, `queries` and every reach
// small enough that positions, their sums and a row's bytes fit in 32 bits. Only offsets need 64.
struct Constants {
  uint64_t inside, outside;  // An element's bits, repeated to fill eight bytes.
  int32_t shift;             // An element has 1 << shift bytes.
  int32_t left, right;       // The greatest distance seen on each side.
  int32_t chunk;             // 0 for none.
  int32_t chunk_reach;       // How many keys before its own chunk a query sees.
  int32_t documents;         // The columns of `lengths`, or -1 where a row is one sequence.
  int32_t pad_left;
  int32_t rescue;  // Whether a query with no key is given one.
};

// The order of `INTEGER_CODES` in native.py.
enum class Integer : int32_t { kConstant, kI64, kI32, kI16, kI8, kU32, kU16, kU8 };

// One integer for each row of the batch, read where and as the caller keeps it.
struct Column {
  int64_t source;  // An address, or the constant itself.
  int64_t stride, document_stride;
  Integer type;

  SHAPESAFE_HD int64_t at(int64_t row, int64_t document = 0) const {
    if (type == Integer::kConstant) return source;
    const int64_t i = row * stride + document * document_stride;
    if (type == Integer::kI64) return read<int64_t>(i);
    if (type == Integer::kI32) return read<int32_t>(i);
    if (type == Integer::kI16) return read<int16_t>(i);
    if (type == Integer::kI8) return read<int8_t>(i);
    if (type == Integer::kU32) return read<uint32_t>(i);
    return type == Integer::kU16 ? read<uint16_t>(i) : read<uint8_t>(i);
  }

 private:
  template <typename T>
  SHAPESAFE_HD int64_t read(int64_t i) const {
    return reinterpret_cast<const T*>(source)[i];
  }
};

struct Plan : Constants {
  int64_t batch;
  int32_t heads, queries, keys;
  int32_t row_bytes;  // With any padding, which is written as `outside`.
  char* out;
  Column lengths, start, q_start, prefix;
  Divisor<int32_t> by_chunk;

  SHAPESAFE_HD int64_t bytes() const { return batch * heads * queries * row_bytes; }
};

constexpr char kOutOfRange[] = "a length or a start does not fit the mask's width";

SHAPESAFE_HD bool row_fits(const Plan& plan, int64_t row) {
  const int64_t start = plan.start.at(row), q_start = plan.q_start.at(row);
  if (start < 0 || start > plan.keys || q_start < 0 || q_start > plan.keys) return false;
  int64_t room = plan.keys - start;
  const int32_t count = plan.documents < 0 ? 1 : plan.documents;
  SHAPESAFE_NO_UNROLL
  for (int32_t document = 0; document < count; ++document) {
    const int64_t length = plan.lengths.at(row, document);
    if (length < 0 || length > room) return false;
    room -= length;
  }
  return plan.prefix.at(row) >= 0;
}

struct Interval {
  int32_t lo, hi;
};

// One row of the batch. Asked for its queries in rising order, it reads each length once.
class Sequence {
 public:
  SHAPESAFE_HD void open(const Plan& plan, int64_t row) {
    row_ = row;
    first_ = end_ = q_start_ = prefix_ = next_document_ = 0;
    if (plan.documents >= 0) return;
    const int32_t length = clamped(plan.lengths.at(row), plan.keys);
    first_ = plan.pad_left ? plan.keys - length : clamped(plan.start.at(row), plan.keys - length);
    end_ = first_ + length;
    q_start_ = clamped(plan.q_start.at(row), plan.keys);
    prefix_ = clamped(plan.prefix.at(row), length);
  }

  // Always within the row, and never with `hi < lo`.
  SHAPESAFE_HD Interval keys_of(const Plan& plan, int32_t query) {
    const int32_t position = q_start_ + query;
    if (plan.documents >= 0) seek_document(plan, position);
    Interval keys = window(plan, position);
    if (plan.chunk) {
      const int32_t own = position < first_
                              ? first_ - plan.chunk
                              : first_ + plan.by_chunk.divide(position - first_) * plan.chunk;
      keys = {larger(keys.lo, own - plan.chunk_reach), smaller(keys.hi, own + plan.chunk)};
    }
    return settled(plan, position, keys);
  }

  // The same, with no branch, for a plan that has neither chunks nor documents.
  SHAPESAFE_HD Interval keys_in_window(const Plan& plan, int32_t query) const {
    return settled(plan, q_start_ + query, window(plan, q_start_ + query));
  }

 private:
  SHAPESAFE_HD Interval window(const Plan& plan, int32_t position) const {
    return {larger(first_, position - plan.left), smaller(end_, position + plan.right + 1)};
  }

  // Adds the prefix, and gives a query with no key its own position, else the first.
  SHAPESAFE_HD Interval settled(const Plan& plan, int32_t position, Interval keys) const {
    const int32_t hi = larger(keys.hi, first_ + prefix_);
    const int32_t spare = position < plan.keys ? position : 0;
    return {keys.lo < hi ? keys.lo : spare, keys.lo < hi ? hi : spare + plan.rescue};
  }

  // On a GPU, other threads run on while one reports a bad row. They must not overflow.
  static SHAPESAFE_HD int32_t clamped(int64_t value, int32_t most) {
    return static_cast<int32_t>(smaller<uint64_t>(value, most));
  }

  SHAPESAFE_HD void seek_document(const Plan& plan, int32_t position) {
    if (position < last_position_) first_ = end_ = next_document_ = 0;  // The next head.
    last_position_ = position;
    SHAPESAFE_NO_UNROLL
    while (position >= end_ && next_document_ < plan.documents) {
      first_ = end_;
      end_ += clamped(plan.lengths.at(row_, next_document_++), plan.keys - end_);
    }
    if (position >= end_) first_ = end_;  // Padding belongs to no document.
  }

  int64_t row_ = 0;
  int32_t first_ = 0, end_ = 0, q_start_ = 0, prefix_ = 0, next_document_ = 0, last_position_ = 0;
};

void check_rows(const Plan& plan);  // On the host. It throws.
void run_cpu(const Plan& plan, int threads);
void run_cuda(const Plan& plan, uintptr_t stream);

}  // namespace shapesafe::span
