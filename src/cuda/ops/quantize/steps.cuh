// What the quantizers' kernels share. Every thread gets a reduction's result, and sums are taken in a fixed order.
#pragma once

#include "cuda/ops/quantize/kernels.hpp"
#include "numeric/zero_point.hpp"

namespace gemm8::impl::gpu {

inline constexpr uint32_t kWholeWarp = 0xFFFFFFFFU;

// These two reduce over aligned runs of `lanes` lanes, a power of two. The whole warp calls them.
__device__ __forceinline__ uint32_t lanes_max(uint32_t value, int lanes) {
  if (lanes >= 32) return __reduce_max_sync(kWholeWarp, value);
  for (int step = 1; step < lanes; step *= 2) value = max(value, __shfl_xor_sync(kWholeWarp, value, step));
  return value;
}

__device__ __forceinline__ float lanes_sum(float value, int lanes) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    if (step < lanes) value += __shfl_xor_sync(kWholeWarp, value, step);
  }
  return value;
}

// Lane i gets the value of warp i, or zero. A kernel may call this once for each type.
template <class T>
__device__ __forceinline__ T across_warps(T value) {
  __shared__ T values[32];
  const unsigned lane = threadIdx.x % 32;
  if (lane == 0) values[threadIdx.x / 32] = value;
  __syncthreads();
  return lane < blockDim.x / 32 ? values[lane] : T{};
}

// A team is a run of lanes, or else the whole block.
__device__ __forceinline__ uint32_t team_max(uint32_t value, int team) {
  value = lanes_max(value, team);
  return team > 32 ? lanes_max(across_warps(value), 32) : value;
}

__device__ __forceinline__ float team_sum(float value, int team) {
  value = lanes_sum(value, team);
  return team > 32 ? lanes_sum(across_warps(value), 32) : value;
}

// Adds up a number for each of a row's fragments, in a binary tree over the fragments' places. Its bits therefore do
// not depend on the team. Member m has the fragments m and m + team. A team of several warps needs a float of `scratch`
// for each of its warps' fragments, and meets once.
template <int kHeld, class Meet>
__device__ __forceinline__ float row_sum(float (&parts)[kHeld], int member, int team, float* scratch,
                                         const Meet& meet) {
  static_assert(kHeld <= 2);
#pragma unroll
  for (float& part : parts) part = lanes_sum(part, team);
  if (team <= 32) return kHeld == 1 ? parts[0] : parts[0] + parts[kHeld - 1];
  const int lane = member % 32;
  const int count = kHeld * team / 32;
#pragma unroll
  for (int i = 0; i < kHeld && lane == 0; ++i) scratch[(i * team + member) / 32] = parts[i];
  meet();
  const float sum = lanes_sum(lane < count ? scratch[lane] : 0, 32);
  return count > 32 ? sum + lanes_sum(lane + 32 < count ? scratch[lane + 32] : 0, 32) : sum;
}

__device__ __forceinline__ ValueRange team_range(ValueRange part, int team) {
  const uint2 keys{lanes_max(part.high_key, team), lanes_max(part.low_key, team)};
  if (team <= 32) return {keys.x, keys.y};
  const uint2 of_warp = across_warps(keys);
  return {lanes_max(of_warp.x, 32), lanes_max(of_warp.y, 32)};
}

__device__ __forceinline__ void record_map(const Quantization& problem, int64_t row, AffineMap map) {
  problem.scales.at(row) = map.scale;
  problem.zero_points.int32_at(row) = map.zero_point;
}

__device__ __forceinline__ AffineMap static_map(const Quantization& problem, int64_t row) {
  return {problem.scales.at(row), problem.zero_points.int32_at(row)};
}

// Every warp works the tensor's scale out for itself, and the grid's first thread records it.
__device__ __forceinline__ float tensor_scale(const Quantization& problem, const Maxima& maxima) {
  uint32_t largest = 0;
#pragma unroll
  for (int first = 0; first < Maxima::kMost; first += 32) {
    const int index = first + threadIdx.x % 32;
    largest = max(largest, index < maxima.count ? maxima.bits[index] : 0);
  }
  const float scale = problem.scale_for(__uint_as_float(lanes_max(largest, 32)));
  if ((blockIdx.x | blockIdx.y | threadIdx.x) == 0) *problem.scales.data = scale;
  return scale;
}

__device__ __forceinline__ float inverse_rms(const Quantization& problem, float sum_of_squares) {
  return 1 / sqrtf(sum_of_squares / static_cast<float>(problem.x.cols) + problem.norm.epsilon);
}

}  // namespace gemm8::impl::gpu
