// A fragment is one thread's 16 elements of a row's cell of 128. The cell's eight lanes take 16-byte vectors in turn,
// so each of their loads is a whole cache line, and a group's scale is worked out once for 16 elements.
#pragma once

#include "cuda/device/convert.cuh"
#include "cuda/device/dependency.cuh"
#include "cuda/device/shuffle.cuh"
#include "cuda/ops/quantize/quotient.hpp"
#include "cuda/ops/quantize/steps.cuh"

namespace gemm8::impl::gpu {

// Where a fragment lies. Columns from `end` on read as zeros and are not written: a fragment below the matrix has none.
struct Spot {
  int64_t row;
  int col;
  int end;
};

// Of each half of a pair. Only `larger` keeps a NaN.
__device__ __forceinline__ float2 smaller(float2 x, float2 y) { return {fminf(x.x, y.x), fminf(x.y, y.y)}; }
__device__ __forceinline__ float2 larger(float2 x, float2 y) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x.x) : "f"(y.x));
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x.y) : "f"(y.y));
  return x;
}
template <Type kType>
__device__ __forceinline__ Halves<kType> smaller(Halves<kType> x, Halves<kType> y) {
  if constexpr (kType == Type::kFloat16) {
    asm("min.f16x2 %0, %0, %1;" : "+r"(x.bits) : "r"(y.bits));
  } else {
    asm("min.bf16x2 %0, %0, %1;" : "+r"(x.bits) : "r"(y.bits));
  }
  return x;
}
template <Type kType>
__device__ __forceinline__ Halves<kType> larger(Halves<kType> x, Halves<kType> y) {
  if constexpr (kType == Type::kFloat16) {
    asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(x.bits) : "r"(y.bits));
  } else {
    asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(x.bits) : "r"(y.bits));
  }
  return x;
}

// Unless `kDense`, rows are merely contiguous, and a vector is one element.
template <Type kType, bool kDense = true>
class Fragment {
 public:
  static constexpr int kWidth = kDense ? 16 / bytes_of(kType) : 1;  // of a vector

  // Fragment `index` of a row.
  static __device__ __forceinline__ Spot locate(const Matrix& x, int64_t row, int index) {
    return {row, index / kGroupLanes * kScaleBlock + index % kGroupLanes * kWidth,
            row < x.rows ? static_cast<int>(x.cols) : 0};
  }

  static __device__ __forceinline__ char* address(const Matrix& matrix, const Spot& spot) {
    return static_cast<char*>(matrix.data) + (spot.row * matrix.row_stride + spot.col) * bytes_of(kType);
  }

  // Takes the misses in the caches and the page tables while there is nothing else to do.
  static __device__ __forceinline__ void prefetch(const Matrix& matrix, const Spot& spot) {
    const int col = spot.col / kScaleBlock * kScaleBlock + spot.col % kScaleBlock / kWidth * kFragmentLength;
    if (col < spot.end) prefetch_to_l2(address(matrix, {spot.row, col, spot.end}));
  }

  __device__ __forceinline__ void load(const Matrix& matrix, const Spot& spot) {
    const auto* vectors = reinterpret_cast<const Vector*>(address(matrix, spot));
#pragma unroll
    for (int i = 0; i < kVectors; ++i) vectors_[i] = holds(spot, i) ? vectors[i * kGroupLanes] : Vector{};
  }

  __device__ __forceinline__ void store(const Matrix& matrix, const Spot& spot) const {
    auto* vectors = reinterpret_cast<Vector*>(address(matrix, spot));
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      if (holds(spot, i)) vectors[i * kGroupLanes] = vectors_[i];
    }
  }

  // Calls visit(column, vector) for each vector, also for those beyond the row's end.
  template <class Visit>
  __device__ __forceinline__ void for_each_vector(const Spot& spot, const Visit& visit) const {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) visit(spot.col + i * kGroupLanes * kWidth, vectors_[i]);
  }

  // As magnitude_bits.
  __device__ __forceinline__ uint32_t largest() const {
    Pair most{};
#pragma unroll
    for (int i = 0; i < kPairs; ++i) most = larger_magnitudes(most, get(i));
    return max(magnitude_bits(widen(most).x), magnitude_bits(widen(most).y));
  }

  // Only for dense fragments, in which a pair lies within one vector. The high end carries a NaN.
  __device__ __forceinline__ void widen_range(ValueRange& range, const Spot& spot) const {
    if (!holds(spot, 0)) return;
    Pair low = get(0);
    Pair high = low;
#pragma unroll
    for (int i = 1; i < kPairs; ++i) {
      if (!holds(spot, 2 * i / kWidth)) continue;
      low = smaller(low, get(i));
      high = larger(high, get(i));
    }
    const float2 ends = widen(high);
    range.add(fminf(widen(low).x, widen(low).y));
    range.add(larger(ends, float2{ends.y, ends.x}).x);
  }

  __device__ __forceinline__ float dot(const Fragment& other) const {
    float2 sums{};
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const float2 values = widen(get(i));
      const float2 others = widen(other.get(i));
      sums = {fmaf(values.x, others.x, sums.x), fmaf(values.y, others.y, sums.y)};
    }
    return sums.x + sums.y;
  }

  __device__ __forceinline__ void add(const Fragment& other) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) set(i, plus(get(i), other.get(i)));
  }

  // Each element becomes function(element) x its factor, rounded after both steps.
  template <class Function>
  __device__ __forceinline__ void produce(const Function& function, const Fragment& factors) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const float2 values = widen(get(i));
      set(i, times(narrow<kType>(function(values.x), function(values.y)), factors.get(i)));
    }
  }

  // The last steps of a norm, given the row's inverse RMS.
  __device__ __forceinline__ void normalize(float factor, const Fragment& weights, float offset) {
    if (offset == 0) return produce([=](float h) { return h * factor; }, weights);
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const float2 values = widen(get(i));
      const float2 weight = widen(weights.get(i));
      set(i, narrow<kType>(values.x * factor * (offset + weight.x), values.y * factor * (offset + weight.y)));
    }
  }

  // Calls store(i, codes) for each vector.
  template <class Scaling, class Store>
  __device__ __forceinline__ void encode(const Scaling& quotient, Type type, const Store& store) const {
    float2 values[kPairs];
#pragma unroll
    for (int i = 0; i < kPairs; ++i) values[i] = {quotient.of(widen(get(i)).x), quotient.of(widen(get(i)).y)};
    uint32_t words[kPairs / 2];
    if (type == Type::kFp8) {
#pragma unroll
      for (int i = 0; i < kPairs / 2; ++i) words[i] = to_fp8x4(values[2 * i], values[2 * i + 1]);
    } else {
#pragma unroll
      for (int i = 0; i < kPairs / 2; ++i) words[i] = to_int8x4(values[2 * i], values[2 * i + 1]);
    }
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      Bytes<kWidth> vector;
      memcpy(&vector, reinterpret_cast<const char*>(words) + i * kWidth, kWidth);
      store(i, vector);
    }
  }

  template <class Scaling>
  __device__ __forceinline__ void encode(const Scaling& quotient, const Matrix& codes, const Spot& spot) const {
    encode(quotient, codes.type, [&](int i, Bytes<kWidth> vector) {
      char* first = static_cast<char*>(codes.data) + spot.row * codes.row_stride + spot.col;
      if (holds(spot, i)) reinterpret_cast<Bytes<kWidth>*>(first)[i * kGroupLanes] = vector;
    });
  }

  // The same in shuffle.cuh's order, with the zeros that end the row's last cell.
  template <class Scaling>
  __device__ __forceinline__ void encode_shuffled(const Scaling& quotient, const Matrix& codes,
                                                  const Spot& spot) const {
    if (spot.col >= round_up(spot.end, kScaleBlock)) return;
    encode(quotient, Type::kFp8, [&](int i, Bytes<kWidth> vector) {
      store_shuffled(static_cast<char*>(codes.data) + spot.row * codes.row_stride, spot.col + i * kGroupLanes * kWidth,
                     holds(spot, i) ? vector : Bytes<kWidth>{});
    });
  }

  static __device__ __forceinline__ bool holds(const Spot& spot, int vector) {
    return spot.col + vector * kGroupLanes * kWidth < spot.end;
  }

  // The static scale of the fragment's cell, or the dynamic one of its group, which is recorded. The whole warp calls
  // it.
  __device__ __forceinline__ float cell_scale(const Quantization& problem, const Spot& spot) const {
    float& recorded = problem.scales.at(spot.row, spot.col / kScaleBlock);
    if (!problem.dynamic) return holds(spot, 0) ? recorded : 1;
    const float scale = problem.scale_for(__uint_as_float(lanes_max(largest(), kGroupLanes)));
    if (spot.col % kScaleBlock == 0 && holds(spot, 0)) recorded = scale;
    return scale;
  }

 private:
  using Pair = PairOf<kType>;
  using Vector = Bytes<kWidth * bytes_of(kType)>;
  static constexpr int kPairs = kFragmentLength / 2;
  static constexpr int kVectors = kFragmentLength / kWidth;

  __device__ __forceinline__ Pair get(int index) const {
    Pair pair;
    memcpy(&pair, reinterpret_cast<const char*>(vectors_) + index * sizeof pair, sizeof pair);
    return pair;
  }
  __device__ __forceinline__ void set(int index, Pair pair) {
    memcpy(reinterpret_cast<char*>(vectors_) + index * sizeof pair, &pair, sizeof pair);
  }

  Vector vectors_[kVectors];
};

}  // namespace gemm8::impl::gpu
