// The one way that a CUDA kernel is launched. Built without nvcc, it runs each thread on the host.
#pragma once

#include <stdexcept>
#include <string>

#include "runtime/portable.h"

#ifdef __CUDACC__
#include <cuda_runtime.h>
#else
#include <typeinfo>
#endif

namespace shapesafe {

constexpr int kBlockThreads = 256;
constexpr int kChunkBytes = 16;

// What a thread moves in one instruction.
template <typename T>
struct alignas(kChunkBytes) Chunk {
  static constexpr int kSize = kChunkBytes / sizeof(T);
  T values[kSize];
};

template <typename T>
SHAPESAFE_HD Chunk<T> load_chunk(const void* aligned) {
#ifdef __CUDA_ARCH__
  return bit_cast<Chunk<T>>(__ldg(static_cast<const uint4*>(aligned)));
#else
  return *static_cast<const Chunk<T>*>(aligned);
#endif
}

template <typename T>
SHAPESAFE_HD void store_chunk(void* aligned, const Chunk<T>& chunk) {
#ifdef __CUDA_ARCH__
  __stwb(static_cast<uint4*>(aligned), bit_cast<uint4>(chunk));
#else
  *static_cast<Chunk<T>*>(aligned) = chunk;
#endif
}

#ifdef __CUDACC__
template <typename Body, int kLeastBlocks, typename Plan>
__global__ void __launch_bounds__(kBlockThreads, kLeastBlocks)
    kernel(const __grid_constant__ Plan plan) {
  Body::run(plan, int64_t{blockIdx.x} * kBlockThreads + threadIdx.x);
}
#else
// Where a test has set this, it is given each launch, and no thread runs.
extern "C" {
[[gnu::visibility("default")]] inline void (*shapesafe_on_launch)(const char* body,
                                                                  const char* type,
                                                                  const void* plan, int64_t bytes,
                                                                  int64_t blocks, int threads);
}
#endif

// Runs `Body::run(plan, thread)` on at least `threads` threads: the last block has spare ones.
// The caller has entered the device. Nothing here allocates, copies or waits.
// `kLeastBlocks` of 0 lets ptxas choose the registers, and it may spill to fit one more block.
template <typename Body, int kLeastBlocks = 0, typename Plan>
void launch(const Plan& plan, int64_t threads, [[maybe_unused]] uintptr_t stream) {
  static_assert(sizeof(Plan) <= 4096, "a kernel's arguments must fit in 4 KB");
  const int64_t blocks = ceil_div<int64_t>(threads, kBlockThreads);
  if (blocks == 0) return;
  if (blocks > INT32_MAX) throw std::length_error("the output is too large for one launch");
#ifdef __CUDACC__
  kernel<Body, kLeastBlocks, Plan>
      <<<static_cast<unsigned>(blocks), kBlockThreads, 0, reinterpret_cast<cudaStream_t>(stream)>>>(
          plan);
  if (const cudaError_t error = cudaGetLastError(); error != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA launch failed: ") + cudaGetErrorString(error));
  }
#else
  if (const auto take = shapesafe_on_launch) {
    return take(typeid(Body).name(), typeid(Plan).name(), &plan, sizeof(Plan), blocks,
                kBlockThreads);
  }
  // Backwards, so that a thread that writes past its own chunk is not covered up by the next.
  for (int64_t thread = blocks * kBlockThreads; thread-- > 0;) Body::run(plan, thread);
#endif
}

}  // namespace shapesafe
