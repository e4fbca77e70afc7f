// The CUDA backend. Each thread writes one 16-byte chunk of one job's output.
#include <map>
#include <utility>

#include "convert/geometry.h"
#include "runtime/launch.h"

namespace shapesafe::convert {
namespace {

struct Task {
  const char* source;
  char* out;
  int64_t count;
  int32_t* flag;
  ScaleGrid grid;
};

// As many jobs of one pair of formats as fit in a kernel's arguments.
struct Plan {
  static constexpr int kTasks = 28;
  int32_t count;
  int64_t thread_ends[kTasks];
  Task tasks[kTasks];
};

// The task that `thread` works on, or null for a spare. `thread` becomes its chunk of that task.
SHAPESAFE_HD const Task* find_task(const Plan& plan, int64_t& thread) {
  int32_t low = 0, high = plan.count;
  while (low < high) {
    const int32_t middle = (low + high) / 2;
    if (thread < plan.thread_ends[middle]) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  if (low == plan.count) return nullptr;
  if (low > 0) thread -= plan.thread_ends[low - 1];
  return &plan.tasks[low];
}

SHAPESAFE_HD bool is_aligned(const Task& task) {
  const uintptr_t source = reinterpret_cast<uintptr_t>(task.source);
  return (source | reinterpret_cast<uintptr_t>(task.out)) % kChunkBytes == 0;
}

// The values that make one chunk of output: from 4 to 64 bytes.
template <typename T, int kCount>
struct alignas(sizeof(T) * kCount < kChunkBytes ? sizeof(T) * kCount : kChunkBytes) Values {
  T values[kCount];
};

template <typename T, int kCount>
SHAPESAFE_HD Values<T, kCount> load_values(const T* aligned) {
#ifdef __CUDA_ARCH__
  constexpr int kBytes = alignof(Values<T, kCount>);
  using Word =
      std::conditional_t<kBytes == 16, uint4, std::conditional_t<kBytes == 8, uint2, uint32_t>>;
  constexpr int kWords = sizeof(T) * kCount / kBytes;
  Values<Word, kWords> words;
  SHAPESAFE_UNROLL
  for (int i = 0; i < kWords; ++i)
    words.values[i] = __ldg(reinterpret_cast<const Word*>(aligned) + i);
  return bit_cast<Values<T, kCount>>(words);
#else
  return *reinterpret_cast<const Values<T, kCount>*>(aligned);
#endif
}

struct Copy {
  static SHAPESAFE_HD void run(const Plan& plan, int64_t thread) {
    const Task* task = find_task(plan, thread);
    if (task == nullptr) return;
    const int64_t first = thread * kChunkBytes, end = smaller(first + kChunkBytes, task->count);
    if (end - first == kChunkBytes && is_aligned(*task)) {
      store_chunk(task->out + first, load_chunk<uint32_t>(task->source + first));
      return;
    }
    SHAPESAFE_NO_UNROLL
    for (int64_t i = first; i < end; ++i) task->out[i] = task->source[i];
  }
};

template <typename From, typename To>
struct Cast {
  static constexpr int kCount = Chunk<To>::kSize;

  static SHAPESAFE_HD void run(const Plan& plan, int64_t thread) {
    const Task* task = find_task(plan, thread);
    if (task == nullptr) return;
    const From* source = reinterpret_cast<const From*>(task->source);
    To* out = reinterpret_cast<To*>(task->out);
    const int64_t first = thread * kCount, end = smaller(first + kCount, task->count);
    const ScaleRun run = task->grid.at(first);
    bool out_of_range = false;
    if (end - first == kCount && run.length >= kCount && is_aligned(*task)) {
      const auto in = load_values<From, kCount>(source + first);
      Chunk<To> chunk;
      SHAPESAFE_UNROLL
      for (int i = 0; i < kCount; ++i) {
        chunk.values[i] = convert_one<From, To>(in.values[i], run.scale, out_of_range);
      }
      store_chunk(out + first, chunk);
    } else {
      SHAPESAFE_NO_UNROLL
      for (int64_t i = first; i < end; ++i) {
        out[i] = convert_one<From, To>(source[i], task->grid.at(i).scale, out_of_range);
      }
    }
    // Every writer stores the same value, so the race is harmless.
    if (out_of_range) *task->flag = 1;
  }
};

void flush(Plan& plan, int64_t from, int64_t to, uintptr_t stream) {
  if (plan.count == 0) return;
  const int64_t threads = plan.thread_ends[plan.count - 1];
  if (from == kBytes) {
    launch<Copy>(plan, threads, stream);
  } else {
    with_format(from, [&](auto a) {
      with_format(to,
                  [&](auto b) { launch<Cast<decltype(a), decltype(b)>>(plan, threads, stream); });
    });
  }
  plan.count = 0;
}

}  // namespace

void run_cuda(const Job* jobs, int64_t count, int32_t* flags, uintptr_t stream) {
  std::map<std::pair<int64_t, int64_t>, Plan> plans;
  for (const Job* job = jobs; job != jobs + count; ++job) {
    Plan& plan = plans[{job->from, job->to}];
    const int64_t chunks = ceil_div<int64_t>(job->count * width_of(job->to), kChunkBytes);
    plan.thread_ends[plan.count] = chunks + (plan.count ? plan.thread_ends[plan.count - 1] : 0);
    plan.tasks[plan.count++] = {reinterpret_cast<const char*>(job->source),
                                reinterpret_cast<char*>(job->out), job->count, flags + job->tag,
                                ScaleGrid::of(*job)};
    if (plan.count == Plan::kTasks) flush(plan, job->from, job->to, stream);
  }
  for (auto& [formats, plan] : plans) flush(plan, formats.first, formats.second, stream);
}

}  // namespace shapesafe::convert
