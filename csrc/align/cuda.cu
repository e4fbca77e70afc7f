// Turns a plan into launches of the align kernel.
#include <algorithm>

#include "align/fold_threads.h"
#include "align/threads.h"

namespace shapesafe::align {
namespace {

template <typename T, typename Index>
struct Launcher {
  static constexpr int64_t kSize = Chunk<T>::kSize;
  // Else ptxas spills, or waits between loads, to fit more blocks.
  static constexpr int kLeastBlocks = 1;

  const Plan& plan;
  T* out;
  const void* const* inputs;
  uintptr_t stream;

  void copy() const {
    constexpr size_t kSources = CopyPlan<T, Index>::kSources;
    for (size_t first = 0; first < plan.sources.size(); first += kSources) {
      CopyPlan<T, Index> made{out, fill_value<T>(plan), {}, {}, {}};
      int64_t blocks = 0;
      for (size_t s = 0; s < std::min(kSources, plan.sources.size() - first); ++s) {
        made.sources[s] = source(first + s);
        made.places[s] = place(plan.sources[first + s]);
        blocks += ceil_div<int64_t>(made.places[s].count, kSize * kBlockThreads);
        made.end_blocks[s] = static_cast<int32_t>(blocks);
      }
      launch<Copy, kLeastBlocks>(made, blocks * kBlockThreads, stream);
    }
  }

  void add() const {
    if (plan.sources.size() < 2) return;  // The whole sum is the resize kernel's.
    const AddPlan<T, Index> made{out, fill_value<T>(plan), place(plan.sources[0]), source(0),
                                 source(1)};
    launch<Add, kLeastBlocks>(made, ceil_div(plan.total, kSize), stream);
  }

  void fold() const {
    FoldPlan<T, Index> made{};
    made.out = out;
    made.source = source(0);
    made.size = made.out_stride = 1;
    for (Index a = 0, out_stride = 1; a < made.source.rank; ++a) {
      const Axis<Index>& axis = made.source.axes[a];
      made.inverse_scales[a] = 1 / axis.scale;
      if (axis.unchanged() && axis.size > made.size) {
        made.size = axis.size, made.out_stride = out_stride;
        made.source_stride = axis.source_stride;
      }
      out_stride *= axis.size;
    }
    made.groups_along = ceil_div<Index>(made.size, made.size < kPlaneGroup ? 1 : kPlaneGroup);
    made.by_out_stride = Divisor<Index>::of(made.out_stride);
    made.by_groups_along = Divisor<Index>::of(made.groups_along);
    made.groups = index(made.source.has_chunks ? plan.total / kSize
                                               : plan.total / made.size * made.groups_along);
    launch<Fold, kLeastBlocks>(made, made.groups, stream);
  }

  static Index index(int64_t value) { return static_cast<Index>(value); }

  DeviceSource<T, Index> source(size_t s) const {
    DeviceSource<T, Index> made{static_cast<const T*>(inputs[s]), plan.mode, 0, false, {}};
    const auto& axes = plan.sources[s].axes;
    for (auto axis = axes.rbegin(); axis != axes.rend(); ++axis) {
      if (axis->size == 1 && axis->unchanged()) continue;
      made.axes[made.rank++] = {{index(axis->size), index(axis->source_size),
                                 index(axis->source_stride), index(axis->shift), axis->scale},
                                index(-axis->size),
                                Divisor<Index>::of(index(axis->size))};
    }
    const Axis<Index>& row = made.axes[0];  // With rank 0 it is all zeros, and maps to offset 0.
    made.has_chunks = reinterpret_cast<uintptr_t>(made.data) % kChunkBytes == 0 &&
                      row.unchanged() && row.source_stride == 1 && row.size % kSize == 0;
    for (int a = 1; a < made.rank; ++a) made.has_chunks &= made.axes[a].source_stride % kSize == 0;
    return made;
  }

  Place<Index> place(const Source& source) const {
    const int64_t pieces = plan.total / plan.period;
    const int64_t gap = pieces == 1 ? 0 : plan.period - source.length;
    return {index(pieces * source.length), index(source.begin), index(gap),
            Divisor<Index>::of(index(source.length)),
            (source.begin | gap | (gap ? source.length : 0)) % kSize == 0};
  }
};

// Calls `visit` with a launcher whose indices are as narrow as the plan allows.
template <typename T, typename Visit>
void with_launcher(T, const Plan& plan, void* out, const void* const* inputs, uintptr_t stream,
                   const Visit& visit) {
  // Half of the 32-bit range, since a reflection doubles a size, and blocks overhang.
  constexpr int64_t kNarrowLimit = int64_t{1} << 30;
  int64_t reach = plan.total;
  for (const Source& source : plan.sources) {
    reach = std::max(reach, source.extent);
    for (const auto& axis : source.axes) reach = std::max(reach, axis.source_size);
  }
  T* const to = static_cast<T*>(out);
  if (reach < kNarrowLimit) return visit(Launcher<T, int32_t>{plan, to, inputs, stream});
  visit(Launcher<T, int64_t>{plan, to, inputs, stream});
}

}  // namespace

void run_cuda(const Plan& plan, void* out, const void* const* inputs, uintptr_t stream) {
  if (plan.op == Op::kCopy) {
    return with_width(plan.width, [&](auto zero) {
      with_launcher(zero, plan, out, inputs, stream, [](const auto& each) { each.copy(); });
    });
  }
  with_number(plan.number, [&](auto zero) {
    with_launcher(zero, plan, out, inputs, stream,
                  [&](const auto& each) { plan.op == Op::kFold ? each.fold() : each.add(); });
  });
}

}  // namespace shapesafe::align
