// A strip is one thread's 16 elements of a row's cell of 128. The cell's eight lanes take 16-byte vectors in turn, so
// each of their loads is a whole cache line, and a group's scale is worked out once for 16 elements.
#pragma once

#include "cuda/common/convert.cuh"
#include "cuda/quantize/quotient.hpp"
#include "cuda/quantize/reduce.cuh"

namespace gemm8::impl::gpu {

inline constexpr int kStripLength = 16;
inline constexpr int kCellLanes = kCell / kStripLength;

// Where a strip lies. Columns from `end` on read as zeros and are not written: a strip below the matrix has none.
struct Spot {
  int64_t row;
  int col;
  int end;
};

template <Type kType>
class Strip {
 public:
  static constexpr int kWidth = 16 / bytes_of(kType);  // of a vector

  // Strip `index` of a row.
  static __device__ __forceinline__ Spot locate(const Matrix& x, int64_t row, int index) {
    return {row, index / kCellLanes * kCell + index % kCellLanes * kWidth, row < x.rows ? static_cast<int>(x.cols) : 0};
  }

  static __device__ __forceinline__ char* address(const Matrix& matrix, const Spot& spot) {
    return static_cast<char*>(matrix.data) + (spot.row * matrix.row_stride + spot.col) * bytes_of(kType);
  }

  __device__ __forceinline__ void load(const Matrix& matrix, const Spot& spot) {
    const auto* vectors = reinterpret_cast<const uint4*>(address(matrix, spot));
#pragma unroll
    for (int i = 0; i < kVectors; ++i) vectors_[i] = holds(spot, i) ? vectors[i * kCellLanes] : uint4{};
  }

  __device__ __forceinline__ void store(const Matrix& matrix, const Spot& spot) const {
    auto* vectors = reinterpret_cast<uint4*>(address(matrix, spot));
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      if (holds(spot, i)) vectors[i * kCellLanes] = vectors_[i];
    }
  }

  // As magnitude_bits.
  __device__ __forceinline__ uint32_t largest() const {
    if constexpr (kType == Type::kFloat32) {
      uint32_t bits = 0;
#pragma unroll
      for (int i = 0; i < kPairs; ++i) bits = max(bits, larger(get(i)));
      return bits;
    } else {
      Pair most = __habs2(get(0));
#pragma unroll
      for (int i = 1; i < kPairs; ++i) most = __hmax2_nan(most, __habs2(get(i)));
      return larger(widen(most));
    }
  }

  __device__ __forceinline__ float sum_of_squares() const {
    float2 sums{};
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const float2 values = widen(get(i));
      sums = {fmaf(values.x, values.x, sums.x), fmaf(values.y, values.y, sums.y)};
    }
    return sums.x + sums.y;
  }

  __device__ __forceinline__ void add(const Strip& other) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      if constexpr (kType == Type::kFloat32) {
        set(i, {__fadd_rn(get(i).x, other.get(i).x), __fadd_rn(get(i).y, other.get(i).y)});
      } else {
        set(i, __hadd2_rn(get(i), other.get(i)));
      }
    }
  }

  // Each element becomes function(element) x its factor, rounded after both steps.
  template <class Function>
  __device__ __forceinline__ void produce(const Function& function, const Strip& factors) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const float2 values = widen(get(i));
      const Pair results = narrow<kType>(function(values.x), function(values.y));
      if constexpr (kType == Type::kFloat32) {
        set(i, {results.x * factors.get(i).x, results.y * factors.get(i).y});
      } else {
        set(i, __hmul2_rn(results, factors.get(i)));
      }
    }
  }

  __device__ __forceinline__ void silu_mul(const Strip& up) {
    // The quick instructions err by far less than the rounding to 16 bits that follows.
    produce([](float x) { return kType == Type::kFloat32 ? x / (1 + expf(-x)) : __fdividef(x, 1 + __expf(-x)); }, up);
  }

  __device__ __forceinline__ void encode(const Quotient& quotient, const Matrix& codes, const Spot& spot) const {
    float2 values[kPairs];
#pragma unroll
    for (int i = 0; i < kPairs; ++i) values[i] = {quotient.of(widen(get(i)).x), quotient.of(widen(get(i)).y)};
    uint32_t words[kPairs / 2];
    if (codes.type == Type::kFp8) {
#pragma unroll
      for (int i = 0; i < kPairs / 2; ++i) words[i] = to_fp8x4(values[2 * i], values[2 * i + 1]);
    } else {
#pragma unroll
      for (int i = 0; i < kPairs / 2; ++i) words[i] = to_int8x4(values[2 * i], values[2 * i + 1]);
    }
    char* first = static_cast<char*>(codes.data) + spot.row * codes.row_stride + spot.col;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      if (!holds(spot, i)) continue;
      if constexpr (kWidth == 8) {
        reinterpret_cast<uint2*>(first)[i * kCellLanes] = {words[2 * i], words[2 * i + 1]};
      } else {
        reinterpret_cast<uint32_t*>(first)[i * kCellLanes] = words[i];
      }
    }
  }

  // The static scale of the strip's cell, or the dynamic one of its group, which is recorded. The whole warp calls it.
  __device__ __forceinline__ float cell_scale(const Quantization& problem, const Spot& spot) const {
    float& recorded = problem.scales.at(spot.row, spot.col / kCell);
    if (!problem.dynamic) return holds(spot, 0) ? recorded : 1;
    const float scale = problem.scale_for(__uint_as_float(lanes_max(largest(), kCellLanes)));
    if (spot.col % kCell == 0 && holds(spot, 0)) recorded = scale;
    return scale;
  }

 private:
  using Pair = PairOf<kType>;
  static constexpr int kPairs = kStripLength / 2;
  static constexpr int kVectors = kStripLength / kWidth;

  static __device__ __forceinline__ bool holds(const Spot& spot, int vector) {
    return spot.col + vector * kCellLanes * kWidth < spot.end;
  }
  static __device__ __forceinline__ uint32_t larger(float2 pair) {
    return max(magnitude_bits(pair.x), magnitude_bits(pair.y));
  }

  __device__ __forceinline__ Pair get(int index) const {
    Pair pair;
    memcpy(&pair, reinterpret_cast<const char*>(vectors_) + index * sizeof pair, sizeof pair);
    return pair;
  }
  __device__ __forceinline__ void set(int index, Pair pair) {
    memcpy(reinterpret_cast<char*>(vectors_) + index * sizeof pair, &pair, sizeof pair);
  }

  uint4 vectors_[kVectors];
};

}  // namespace gemm8::impl::gpu
