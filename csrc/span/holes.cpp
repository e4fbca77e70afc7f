// Masks with padding between real tokens, on the CPU: reading one, and writing one in one pass.
#include "span/holes.h"

#include <cstring>
#include <vector>

#include "runtime/pages.h"
#include "runtime/parallel.h"

namespace shapesafe::span {
namespace {

// Calls `work` with a zero of the unsigned type that has this many bytes.
template <typename Work>
auto with_element(int64_t bytes, const Work& work) {
  if (bytes == 1) return work(uint8_t{});
  if (bytes == 2) return work(uint16_t{});
  return bytes == 4 ? work(uint32_t{}) : work(uint64_t{});
}

template <typename T>
int64_t read_rows(const T* row, int64_t batch, int64_t keys, Kept out) {
  T all_bits = 0;
  int64_t holes = 0;
  for (int64_t b = 0; b < batch; ++b, row += keys, out.holes += keys) {
    int64_t first = 0, end = keys;
    while (first < end && !row[first]) ++first;
    while (first < end && !row[end - 1]) --end;
    out.start[b] = first;
    out.lengths[b] = end - first;
    memset(out.holes, 0, keys);
    for (int64_t key = first; key < end; ++key) {
      all_bits |= row[key];
      out.holes[key] = ~row[key] & 1;
      holes += ~row[key] & 1;
    }
  }
  return all_bits > 1 ? -1 : holes;
}

// For each sequence, the row of a query that sees every key. Then one that sees none.
template <typename T>
std::vector<T> whole_rows(const Plan& plan, const uint8_t* holes) {
  const int64_t stride = plan.row_bytes / sizeof(T), keys = plan.keys;
  const auto inside = static_cast<T>(plan.inside), outside = static_cast<T>(plan.outside);
  std::vector<T> rows((plan.batch + 1) * stride, outside);
  for (int64_t b = 0; b < plan.batch; ++b, holes += keys) {
    T* const row = rows.data() + b * stride;
    for (int64_t key = 0; key < keys; ++key) row[key] = holes[key] ? outside : inside;
  }
  return rows;
}

// A query's row is its sequence's whole row inside its interval, and the blank row outside.
void copy_rows(const Plan plan, const char* whole, int64_t row, int64_t last) {
  const char* const blank = whole + plan.batch * plan.row_bytes;
  const int64_t per_sequence = int64_t{plan.heads} * plan.queries;
  for (int64_t b = row / per_sequence; row < last; ++b) {
    const char* const own = whole + b * plan.row_bytes;
    Sequence sequence;
    sequence.open(plan, b);
    auto query = static_cast<int32_t>(row % plan.queries);
    for (const int64_t stop = smaller(last, (b + 1) * per_sequence); row < stop; ++row) {
      const Interval keys = sequence.keys_of(plan, query);
      const int32_t lo = keys.lo << plan.shift, hi = keys.hi << plan.shift;
      char* const out = plan.out + row * plan.row_bytes;
      if (lo) memcpy(out, blank, lo);
      memcpy(out + lo, own + lo, hi - lo);
      memcpy(out + hi, blank + hi, plan.row_bytes - hi);
      if (++query == plan.queries) query = 0;
    }
  }
}

}  // namespace

int64_t read_keep(const void* keep, int64_t element_bytes, int64_t batch, int64_t keys, Kept out) {
  return with_element(element_bytes, [&](auto zero) {
    return read_rows(static_cast<const decltype(zero)*>(keep), batch, keys, out);
  });
}

void run_cpu_with_holes(const Plan& plan, const uint8_t* holes, int threads) {
  prepare_output(plan.out, plan.bytes(), threads);
  with_element(int64_t{1} << plan.shift, [&](auto zero) {
    const auto whole = whole_rows<decltype(zero)>(plan, holes);
    const int64_t rows = plan.batch * plan.heads * plan.queries;
    parallel_for(rows, plan.bytes(), threads, [&](int64_t first, int64_t last) {
      copy_rows(plan, reinterpret_cast<const char*>(whole.data()), first, last);
    });
  });
}

}  // namespace shapesafe::span
