// Turns a plan into launches of the align kernel.
#include <algorithm>

#include "align/threads.h"

namespace shapesafe::align {
namespace {

// As many as fit in a launch's 4 KB of arguments with 64-bit indices.
constexpr int kLaunchSources = 8;

template <typename T, typename Index>
DeviceSource<T, Index> to_device(const Source& source, const void* data) {
  const auto index = [](int64_t value) { return static_cast<Index>(value); };
  DeviceSource<T, Index> made{};
  made.data = static_cast<const T*>(data);
  made.begin = index(source.begin);
  made.length = index(source.length);
  for (auto axis = source.axes.rbegin(); axis != source.axes.rend(); ++axis) {
    if (made.rank > 0 && axis->size == 1 && axis->unchanged()) continue;
    made.axes[made.rank] = {index(axis->size), index(axis->source_size), index(axis->source_stride),
                            index(axis->shift), axis->scale};
    made.sizes[made.rank++] = Divisor<Index>::of(index(axis->size));
  }
  return made;
}

template <typename Body, typename T, typename Index, int kSources>
void launch_all(const Plan& plan, void* out, const void* const* inputs, uintptr_t stream) {
  constexpr int64_t kSize = std::is_same_v<Body, FoldBody> ? 1 : Chunk<T>::kSize;
  const int count = static_cast<int>(plan.sources.size());
  for (int first = 0; first < count; first += kSources) {
    DevicePlan<T, Index, kSources> made{};
    made.out = static_cast<T*>(out);
    made.fill = fill_value<T>(plan);
    made.mode = plan.mode;
    made.source_count = std::min(kSources, count - first);
    for (int s = 0; s < made.source_count; ++s) {
      made.sources[s] = to_device<T, Index>(plan.sources[first + s], inputs[first + s]);
    }
    const bool whole = count <= kSources;
    const auto& last = made.sources[made.source_count - 1];
    made.period = static_cast<Index>(plan.period);
    made.by_period = Divisor<Index>::of(made.period);
    made.begin = made.sources[0].begin;
    made.length = whole ? static_cast<Index>(plan.total) : last.begin + last.length - made.begin;
    // A piece that starts inside a chunk may touch one more.
    const int64_t chunks = ceil_div<int64_t>(made.length, kSize) + !whole;
    made.piece_chunks = static_cast<Index>(chunks);
    made.by_piece_chunks = Divisor<Index>::of(made.piece_chunks);
    made.threads = static_cast<Index>(chunks * (whole ? 1 : plan.total / plan.period));
    launch<Body, sizeof(Index) == 8 ? 2 : 0>(made, made.threads, stream);
  }
}

template <typename Body, int kSources, typename T>
void launch_with_index(T, const Plan& plan, void* out, const void* const* inputs,
                       uintptr_t stream) {
  // Half of the 32-bit range, since a reflection doubles a size, and chunks overhang.
  constexpr int64_t kNarrowLimit = int64_t{1} << 30;
  int64_t reach = plan.total;
  for (const Source& source : plan.sources) {
    reach = std::max(reach, source.extent);
    for (const auto& axis : source.axes) reach = std::max(reach, axis.source_size);
  }
  if (reach < kNarrowLimit)
    return launch_all<Body, T, int32_t, kSources>(plan, out, inputs, stream);
  launch_all<Body, T, int64_t, kSources>(plan, out, inputs, stream);
}

}  // namespace

void run_cuda(const Plan& plan, void* out, const void* const* inputs, uintptr_t stream) {
  if (plan.op == Op::kCopy) {
    return with_width(plan.width, [&](auto zero) {
      launch_with_index<ChunkBody<Copy>, kLaunchSources>(zero, plan, out, inputs, stream);
    });
  }
  with_number(plan.number, [&](auto zero) {
    if (plan.op == Op::kFold)
      return launch_with_index<FoldBody, 1>(zero, plan, out, inputs, stream);
    launch_with_index<ChunkBody<Add>, 2>(zero, plan, out, inputs, stream);
  });
}

}  // namespace shapesafe::align
