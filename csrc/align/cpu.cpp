// Splits the align kernel's work over threads, in pieces that stay in the cache.
#include "align/cpu.h"

#include <algorithm>

#include "runtime/pages.h"
#include "runtime/parallel.h"

namespace shapesafe::align {
namespace {

// A task copies this much of each source. Channels-last sources share cache lines of the output,
// so the second must come while the first one's are still in the L2.
constexpr int64_t kTaskBytes = 192 << 10;

// Where neither operand of an add lies as the output does, one is aligned in pieces that fit the
// L1.
constexpr int64_t kPieceBytes = 16 << 10;

// Maps the pages under elements [first, last) of a source. Where the sources alternate within a
// task, the first maps those of all.
void map_part(const Plan& plan, const Source& source, void* out, int64_t first, int64_t last) {
  const auto map = [&](int64_t at, int64_t count) {
    map_pages(static_cast<char*>(out) + at * plan.width, count * plan.width);
  };
  const int64_t piece = first / source.length, pieces = ceil_div(last, source.length) - piece;
  if (pieces > 2)
    return source.begin == 0 ? map(piece * plan.period, pieces * plan.period) : void();
  const int64_t split = std::min(last, (piece + 1) * source.length);
  map(piece * plan.period + source.begin + first % source.length, split - first);
  if (split < last) map((piece + 1) * plan.period + source.begin, last - split);
}

void copy(const CpuPlan& plan, void* out, const void* const* inputs, int threads) {
  const int64_t bytes = plan.total * plan.width, sources = plan.sources.size();
  const int64_t rounds = ceil_div(bytes, kTaskBytes * sources * threads);
  const int64_t tasks = bytes < kParallelBytes ? 1 : rounds * threads;
  const bool is_fresh = plan.mode != Mode::kLinear && needs_mapping(out, bytes, threads);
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
          if (is_fresh) map_part(plan, source, out, edge(task), edge(task + 1));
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

void add(const CpuPlan& plan, void* out, const void* const* inputs, int threads) {
  const size_t other = is_flat(plan, plan.sources[0]) ? 0 : 1, mapped = 1 - other;
  const int64_t most = kPieceBytes / plan.width;
  const int64_t row = std::min(plan.sources[0].axes.back().size, plan.sources[1].axes.back().size);
  const int64_t piece = row <= most ? most / row * row : most;
  const int64_t pieces = ceil_div(plan.total, piece);
  // A thread reads two operands, so it is worth waking at a smaller output than for a copy.
  parallel_for(pieces, 2 * plan.total * plan.width, threads, [&](int64_t first, int64_t last) {
    first *= piece;
    last = std::min(last * piece, plan.total);
    if (is_flat(plan, plan.sources[other])) {
      return add_range(plan, mapped, out, inputs[mapped], inputs[other], first, last);
    }
    alignas(64) char aligned[kPieceBytes];
    for (int64_t at = first; at < last; at += piece) {
      void* origin =
          reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(aligned) - at * plan.width);
      copy_range(plan, other, origin, inputs[other], at, std::min(at + piece, last));
      add_range(plan, mapped, out, inputs[mapped], origin, at, std::min(at + piece, last));
    }
  });
}

}  // namespace

void run_cpu(const CpuPlan& plan, void* out, const void* const* inputs, int threads) {
  if (plan.op == Op::kCopy) return copy(plan, out, inputs, threads);
  prepare_output(out, plan.total * plan.width, threads);
  if (plan.op == Op::kFold) return fold(plan, out, inputs[0], threads);
  add(plan, out, inputs, threads);
}

}  // namespace shapesafe::align
