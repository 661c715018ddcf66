// The end of an expert layer: each token's weighted sum of its slots' results, in the slots' order.
#include "cuda/device/convert.cuh"
#include "cuda/device/dependency.cuh"
#include "cuda/host/launch.hpp"
#include "cuda/ops/experts/stages.hpp"

namespace gemm8::impl::gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kChannels = 8;  // of a thread

struct Combine {
  Routing routing;
  const int* row_of_slot;
  Matrix results;
  Matrix out;
  Divisor threads_per_token;
  bool stores_vectors;
  bool discards;
};

// What has been read leaves L2 first, so the results that were written last may still be found there.
__device__ __forceinline__ uint4 load_once(const void* from) {
  uint4 value;
  asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(from)
               : "memory");
  return value;
}

// Results that are dropped from L2 once they are read are never written to memory. Eight lanes have read each line.
template <int kSlots>
__device__ __forceinline__ void discard(const Matrix& results, const int (&rows)[kSlots], int channel) {
  int row = -1;
#pragma unroll
  for (int i = 0; i < kSlots; ++i) row = threadIdx.x % 8 == i ? rows[i] : row;
  __syncwarp(0xFFU << (threadIdx.x & 24));
  const uint16_t* line = static_cast<const uint16_t*>(results.data) + row * results.row_stride + (channel & ~63);
  if (row >= 0) asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
}

template <Type kType>
__device__ __forceinline__ void store_vector(void* to, const float (&sums)[kChannels]) {
  PairOf<kType> pairs[kChannels / 2];
#pragma unroll
  for (int i = 0; i < kChannels / 2; ++i) pairs[i] = narrow<kType>(sums[2 * i], sums[2 * i + 1]);
  uint4 vectors[sizeof pairs / 16];
  memcpy(vectors, pairs, sizeof pairs);
#pragma unroll
  for (int i = 0; i < sizeof pairs / 16; ++i) static_cast<uint4*>(to)[i] = vectors[i];
}

// A thread has the loads of kSlots slots in flight.
template <int kSlots>
__global__ void __launch_bounds__(kThreads) combine_kernel(const __grid_constant__ Combine p) {
  let_next_kernel_start();
  const auto [token, piece] = p.threads_per_token.split(int64_t{blockIdx.x} * kThreads + threadIdx.x);
  if (token >= p.out.rows) return;
  const int channel = kChannels * piece;
  const auto slots = static_cast<int>(p.routing.slots());
  float sums[kChannels]{};
  int first = 0;
  do {
    int rows[kSlots];
    float weights[kSlots];
#pragma unroll
    for (int i = 0; i < kSlots; ++i) rows[i] = first + i < slots ? p.row_of_slot[token * slots + first + i] : -1;
    if (p.routing.weights.type == Type::kFloat32) {
#pragma unroll
      for (int i = 0; i < kSlots; ++i) {
        const auto* all = static_cast<const float*>(p.routing.weights.data);
        weights[i] = first + i < slots ? all[p.routing.weights.offset(token, first + i)] : 0;
      }
    } else {
#pragma unroll
      for (int i = 0; i < kSlots; ++i) weights[i] = first + i < slots ? p.routing.weight_of(token, first + i) : 0;
    }
    wait_for_earlier_kernels();

    uint4 results[kSlots];
#pragma unroll
    for (int i = 0; i < kSlots; ++i) {
      const uint16_t* from = static_cast<const uint16_t*>(p.results.data) + rows[i] * p.results.row_stride + channel;
      results[i] = rows[i] >= 0 ? load_once(from) : uint4{};
    }
#pragma unroll
    for (int i = 0; i < kSlots; ++i) {
      const float weight = rows[i] >= 0 ? weights[i] : 0;
      const uint32_t pairs[kChannels / 2]{results[i].x, results[i].y, results[i].z, results[i].w};
#pragma unroll
      for (int j = 0; j < kChannels / 2; ++j) {
        const float2 pair = widen(Halves<Type::kBFloat16>{pairs[j]});
        sums[2 * j] = fmaf(weight, pair.x, sums[2 * j]);
        sums[2 * j + 1] = fmaf(weight, pair.y, sums[2 * j + 1]);
      }
    }
    if (p.discards) discard(p.results, rows, channel);
  } while ((first += kSlots) < slots);

  void* to = static_cast<std::byte*>(p.out.data) + p.out.offset(token, channel) * bytes_of(p.out.type);
  if (!p.stores_vectors) {
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
      if (channel + i < p.out.cols) p.out.set(token, channel + i, sums[i]);
    }
  } else if (p.out.type == Type::kBFloat16) {
    store_vector<Type::kBFloat16>(to, sums);
  } else if (p.out.type == Type::kFloat16) {
    store_vector<Type::kFloat16>(to, sums);
  } else {
    store_vector<Type::kFloat32>(to, sums);
  }
}

}  // namespace

void combine(const ExpertLayer& layer, const ExpertBuffers& buffers, const Context& context) {
  const int64_t threads_per_token = ceil_div(layer.hidden(), kChannels);
  const int64_t blocks = ceil_div(layer.tokens() * threads_per_token, kThreads);
  const bool cached = buffers.results.rows * layer.hidden() * 2 <= context.hardware.cache_bytes / 2;
  launch(layer.routing.slots() <= 2 ? combine_kernel<2> : combine_kernel<8>,
         {.blocks = dim3(blocks), .threads = kThreads, .among_gemms = blocks <= 4 * context.hardware.multiprocessors},
         context,
         Combine{layer.routing, buffers.row_of_slot, buffers.results, layer.out, Divisor(threads_per_token),
                 layer.out.has_aligned_rows() && layer.hidden() % kChannels == 0, cached && layer.hidden() % 64 == 0});
}

}  // namespace gemm8::impl::gpu
