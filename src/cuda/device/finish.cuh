// From raw sums to results, four neighbouring channels at a time.
#pragma once

#include "core/problems.hpp"
#include "cuda/device/convert.cuh"
#include "numeric/epilogue.hpp"

namespace gemm8::impl::gpu {

// What a thread needs of its channels, for any number of tokens.
class Finisher {
 public:
  // It reads no memory, so it may come before the wait for earlier kernels. The compiler is kept from putting it off.
  __device__ __forceinline__ void aim_at(const GemmProblem& gemm, int64_t channel) {
    offset_ = channel * gemm.out.col_stride;
    channel_ = static_cast<int>(channel);
    count_ = static_cast<int>(gemm.n() - channel);
    vector_ = count_ >= kQuad &&
              (gemm.out.type == Type::kFloat32 ? gemm.out.has_aligned_rows(16) : gemm.out.has_aligned_rows(8));
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      const int64_t index = min(channel + i, gemm.n() - 1);
      scale_offsets_[i] = index * gemm.scale_w.row_stride;
      bias_offsets_[i] = index * gemm.bias.stride;
      asm volatile("" : "+l"(scale_offsets_[i]), "+l"(bias_offsets_[i]));
    }
  }

  __device__ __forceinline__ void load(const GemmProblem& gemm) {
    const Vector& bias = gemm.bias;
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      scales_[i] = gemm.block_scaled() ? 1 : gemm.scale_w.data[scale_offsets_[i]];
      bias_bits_[i] = bias.data != nullptr ? gpu::load_float_bits(bias.data, bias.type, bias_offsets_[i]) : 0;
    }
    if (!gemm.has_zero_points()) return;
#pragma unroll
    for (int i = 0; i < kQuad; ++i) weight_sums_[i] = gemm.weight_sums.int32_at(channel_ + min(i, count_ - 1));
  }

  __device__ __forceinline__ bool writes_halves(const GemmProblem& gemm) const {
    return vector_ && gemm.out.type != Type::kFloat32;
  }

  // `sums` are int32 if `exact`, else fp32. With group or block scales they are scaled already.
  template <bool kWritesHalves = false>
  __device__ __forceinline__ void store(const GemmProblem& gemm, int64_t token, uint4 sums, bool exact,
                                        const TokenTerms& terms) const {
    const uint32_t bits[kQuad] = {sums.x, sums.y, sums.z, sums.w};
    float values[kQuad];
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      const ChannelTerms channel{scales_[i], gpu::from_float_bits(bias_bits_[i], gemm.bias.type), weight_sums_[i]};
      values[i] = exact ? epilogue(static_cast<int32_t>(bits[i]), terms, channel)
                        : epilogue(__uint_as_float(bits[i]), terms, channel);
    }
    const Matrix& out = gemm.out;
    const int64_t offset = token * out.row_stride + offset_;
    const uint2 halves = out.type == Type::kFloat16 ? packed<Type::kFloat16>(values) : packed<Type::kBFloat16>(values);
    if (kWritesHalves) {
      *reinterpret_cast<uint2*>(static_cast<uint16_t*>(out.data) + offset) = halves;
    } else if (out.type == Type::kFloat32) {
      write(static_cast<float*>(out.data) + offset, out.col_stride, float4{values[0], values[1], values[2], values[3]});
    } else {
      write(static_cast<uint16_t*>(out.data) + offset, out.col_stride, halves);
    }
  }

 private:
  template <class Element, class Quad>
  __device__ __forceinline__ void write(Element* first, int64_t stride, Quad quad) const {
    if (vector_) {
      *reinterpret_cast<Quad*>(first) = quad;
      return;
    }
    Element elements[kQuad];
    memcpy(elements, &quad, sizeof quad);
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      if (i < count_) first[i * stride] = elements[i];
    }
  }

  template <Type kType>
  static __device__ __forceinline__ uint2 packed(const float (&values)[kQuad]) {
    return {gpu::narrow<kType>(values[0], values[1]).bits, gpu::narrow<kType>(values[2], values[3]).bits};
  }

  int64_t offset_;
  int channel_;
  int count_;
  bool vector_;
  int64_t scale_offsets_[kQuad];
  int64_t bias_offsets_[kQuad];
  float scales_[kQuad];
  uint32_t bias_bits_[kQuad];
  int32_t weight_sums_[kQuad] = {};
};

}  // namespace gemm8::impl::gpu
