// Splits the align kernel's work over threads, in pieces that stay in the cache.
#include "align/cpu.h"

#include <algorithm>

#include "align/arithmetic.h"
#include "runtime/pages.h"
#include "runtime/parallel.h"

namespace shapesafe::align {
namespace {

// A task copies this much of each source. Channels-last sources share cache lines of the output,
// so the second must come while the first one's are still in the L2.
constexpr int64_t kTaskBytes = 192 << 10;

// Both aligned operands of an add, in this size, fit the L1.
constexpr int64_t kAddBytes = 8 << 10;

void copy(const CpuPlan& plan, void* out, const void* const* inputs, int threads) {
  const int64_t bytes = plan.total * plan.width, sources = plan.sources.size();
  const int64_t rounds = ceil_div(bytes, kTaskBytes * sources * threads);
  const int64_t tasks = bytes < kParallelBytes ? 1 : rounds * threads;
  parallel_for(tasks, bytes, threads, [&](int64_t first, int64_t last) {
    for (int64_t task = first; task < last; ++task) {
      for (int64_t s = 0; s < sources; ++s) {
        const Source& source = plan.sources[s];
        const int64_t count = plan.total / plan.period * source.length;
        const int64_t share = ceil_div(count, tasks), row = source.axes.back().size;
        // Whole rows are faster than parts of them.
        const int64_t grain = row <= share ? row : 1;
        const auto edge = [&](int64_t t) { return std::min(t * share, count) / grain * grain; };
        if (edge(task) < edge(task + 1)) {
          copy_range(plan, s, out, inputs[s], edge(task), edge(task + 1));
        }
      }
    }
  });
}

bool is_flat(const Plan& plan, const Source& source) {
  const Axis<int64_t>& row = source.axes.back();
  return row.size == plan.total && row.unchanged() && row.source_stride == 1 &&
         source.extent == plan.total;
}

template <typename T>
void add(const CpuPlan& plan, T* out, const void* const* inputs, int threads) {
  constexpr int64_t kMost = kAddBytes / sizeof(T);
  const int64_t row = std::min(plan.sources[0].axes.back().size, plan.sources[1].axes.back().size);
  const int64_t piece = row <= kMost ? kMost / row * row : kMost;
  const int64_t pieces = ceil_div(plan.total, piece);
  parallel_for(pieces, plan.total * plan.width, threads, [&](int64_t first, int64_t last) {
    alignas(64) T aligned[2][kMost];
    for (int64_t at = first * piece; at < std::min(last * piece, plan.total); at += piece) {
      const int64_t count = std::min(piece, plan.total - at);
      const T* operands[2] = {aligned[0], aligned[1]};
      for (size_t s = 0; s < 2; ++s) {
        if (is_flat(plan, plan.sources[s])) {
          operands[s] = static_cast<const T*>(inputs[s]) + at;
        } else {
          const uintptr_t origin = reinterpret_cast<uintptr_t>(aligned[s]) - at * sizeof(T);
          copy_range(plan, s, reinterpret_cast<void*>(origin), inputs[s], at, at + count);
        }
      }
      with_arithmetic<T>([&](auto math) { math.add(out + at, operands[0], operands[1], count); });
    }
  });
}

}  // namespace

void run_cpu(const CpuPlan& plan, void* out, const void* const* inputs, int threads) {
  advise_output(out, plan.total * plan.width);
  if (plan.op == Op::kCopy) return copy(plan, out, inputs, threads);
  if (plan.op == Op::kFold) return fold(plan, out, inputs[0], threads);
  with_number(plan.number,
              [&](auto zero) { add(plan, static_cast<decltype(zero)*>(out), inputs, threads); });
}

}  // namespace shapesafe::align
