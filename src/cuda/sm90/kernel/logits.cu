// A router's logits, as a plain 16-bit GEMM: one warp loads a tile's tokens and experts, and one warpgroup multiplies
// them.
#include "cuda/device/dependency.cuh"
#include "cuda/sm90/kernel/logits.hpp"
#include "cuda/sm90/kernel/ptx.cuh"
#include "cuda/sm90/kernel/wgmma.cuh"

namespace gemm8::impl::sm90 {
namespace {

using P = LogitsParameters;
constexpr int kTokenBytes = P::kTokens * P::kCols * 2;

// Adds 16 of K.
template <Type kType>
__device__ __forceinline__ void wgmma_halves(float (&d)[P::kExperts / 2], uint64_t rows, uint64_t cols) {
  int add = 1;
#define GEMM8_WGMMA_HALVES(type)                                                        \
  asm volatile(                                                                         \
      "{ .reg .pred p; setp.ne.s32 p, %2, 0;\n"                                         \
      "wgmma.mma_async.sync.aligned.m64n128k16.f32." type "." type " {" GEMM8_SLOTS_128 \
      "}, "                                                                             \
      "%0, %1, p, 1, 1, 0, 0; }"                                                        \
      : "+l"(rows), "+l"(cols), "+r"(add), GEMM8_SUMS_128("+f"))
  if constexpr (kType == Type::kBFloat16) {
    GEMM8_WGMMA_HALVES("bf16");
  } else {
    GEMM8_WGMMA_HALVES("f16");
  }
#undef GEMM8_WGMMA_HALVES
}

template <Type kType>
__global__ void __launch_bounds__(P::kThreads) logits(const __grid_constant__ P p) {
  extern __shared__ __align__(1024) uint4 stages[];
  __shared__ uint64_t barriers[2][P::kStages];
  const auto full = [&](unsigned step) { return shared_address(&barriers[0][step % P::kStages]); };
  const auto empty = [&](unsigned step) { return shared_address(&barriers[1][step % P::kStages]); };
  const auto stage = [&](unsigned step) { return shared_address(stages) + step % P::kStages * P::kStageBytes; };
  gpu::let_next_kernel_start();
  if (threadIdx.x < P::kStages)
    init_barrier(full(threadIdx.x), 1), init_barrier(empty(threadIdx.x), 4), publish_barriers();
  __syncthreads();
  const int warp = uniform(static_cast<int>(threadIdx.x / 32));
  const auto first_token = static_cast<int>(blockIdx.x * P::kTokens);
  const auto first_expert = static_cast<int>(blockIdx.y * P::kExperts);
  if (warp == 4 && elect_one()) prefetch_map(p.x), prefetch_map(p.weight);
  gpu::wait_for_earlier_kernels();

  if (warp == 4) {
#pragma unroll 1
    for (int step = 0; step < p.steps; ++step) {
      wait_for_phase(empty(step), (step / P::kStages + 1) % 2);
      if (!elect_one()) continue;
      arrive_expecting(full(step), P::kStageBytes);
      load_box<2>(stage(step), p.x, {step * P::kCols, first_token, 0}, full(step), kEvictNormal);
      load_box<2>(stage(step) + kTokenBytes, p.weight, {step * P::kCols, first_expert, 0}, full(step), kEvictNormal);
    }
    return;
  }

  float sums[P::kExperts / 2]{};
  fence_operands(sums);
#pragma unroll 1
  for (int step = 0; step < p.steps; ++step) {
    const uint32_t rows = stage(step) % (1U << 18) / 16;
    wait_for_phase(full(step), step / P::kStages % 2);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int i = 0; i < 8; i += 2)
      wgmma_halves<kType>(sums, descriptor(rows + i), descriptor(rows + kTokenBytes / 16 + i));
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    wait_for_wgmma<1>();
    if (step > 0 && lane() == 0) arrive(empty(step - 1));
  }
  wait_for_wgmma<0>();
  fence_operands(sums);

  const Matrix& out = p.logits;
  const int first = first_expert + lane() % 4 * 2;
  const int left = static_cast<int>(out.cols) - first;
  if (p.bias.type != Type::kAbsent) {
#pragma unroll
    for (int i = 0; i < P::kExperts / 4; ++i) {
      const int64_t expert = first + min(i / 2 * 8 + i % 2, left - 1);
      const float bias =
          gpu::from_float_bits(gpu::load_float_bits(p.bias.data, p.bias.type, expert * p.bias.stride), p.bias.type);
      sums[i / 2 * 4 + i % 2] += bias, sums[i / 2 * 4 + 2 + i % 2] += bias;
    }
  }
  // The last pair of an odd row ends in its padding.
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int token = first_token + 16 * warp + 8 * half + lane() / 4;
    auto* pairs = reinterpret_cast<float2*>(static_cast<float*>(out.data) + token * out.row_stride + first);
#pragma unroll
    for (int run = 0; run < P::kExperts / 8; ++run) {
      if (token < out.rows && 8 * run < left) pairs[4 * run] = {sums[4 * run + 2 * half], sums[4 * run + 2 * half + 1]};
    }
  }
}

}  // namespace

const void* logits_kernel(Type type) {
  return reinterpret_cast<const void*>(type == Type::kBFloat16 ? logits<Type::kBFloat16> : logits<Type::kFloat16>);
}

}  // namespace gemm8::impl::sm90
