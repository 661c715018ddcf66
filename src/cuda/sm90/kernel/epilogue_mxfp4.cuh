// The epilogues after mainloop_mxfp4.cuh, where a thread has four neighbouring channels of each of its tokens. Floats
// are stored straight from there. For hidden codes, one piece of the tokens at a time goes through shared memory as
// [token][channel], and eight lanes then take each token.
#pragma once

#include "cuda/device/hidden.cuh"
#include "cuda/sm90/kernel/load_gather.cuh"
#include "cuda/sm90/kernel/mainloop_mxfp4.cuh"
#include "numeric/epilogue.hpp"

namespace gemm8::impl::sm90 {

template <Config kConfig>
class QuadEpilogue {
  using Loop = WideningConsumer<kConfig>;

 public:
  // Before the mainloop, each thread asks for the terms of the channel of its own number.
  __device__ __forceinline__ QuadEpilogue(const Cta<kConfig>& cta, const WorkTile& tile) : cta_(cta), p_(cta.p) {
    const GroupStrides offsets = cta.offsets(tile);
    const Vector& bias = p_.gemm.bias;
    const int64_t row = cta.weight_row(tile, static_cast<int>(threadIdx.x));
    scale_ = (&p_.gemm.scale_w.at(row))[offsets.scale_w];
    if (bias.data != nullptr) bias_ = gpu::load_float_bits(bias.data, bias.type, offsets.bias + row * bias.stride);
  }

  __device__ __forceinline__ void store(typename Loop::Totals& totals, const WorkTile& tile) {
    const int member = fresh_lane();
    const float bias = gpu::from_float_bits(bias_, p_.gemm.bias.type);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      channels_[i] = {__shfl_sync(~0U, scale_, member / 4 * 4 + i), __shfl_sync(~0U, bias, member / 4 * 4 + i)};
    }
    const int channel = mxfp4::kStripRows * cta_.warp + member / 4 * 4;
    if constexpr (kConfig.activates()) {
      write_hidden(totals, tile, channel, member % 4 * 2);
    } else if (tile.channel + channel < p_.gemm.out.cols) {
      const Type type = p_.gemm.out.type;
      if (type == Type::kBFloat16) return write<Type::kBFloat16>(totals, tile, channel, member % 4 * 2);
      if (type == Type::kFloat16) return write<Type::kFloat16>(totals, tile, channel, member % 4 * 2);
      write<Type::kFloat32>(totals, tile, channel, member % 4 * 2);
    }
  }

 private:
  static constexpr int kOwnTokens = Loop::kTokens / 4;  // of a piece, in a thread

  // From a thread's first token of a piece to its token i.
  static constexpr int token_offset(int i) { return i / 2 * 8 + i % 2; }

  __device__ __forceinline__ float4 results(const typename Loop::Sums (&halves)[2], int i) const {
    const auto result = [&](int j) {
      return fmaf(halves[j / 2][i / 2 * 4 + j % 2 * 2 + i % 2], channels_[j].scale, channels_[j].bias);
    };
    return {result(0), result(1), result(2), result(3)};
  }

  template <Type kType>
  __device__ __forceinline__ void write(const typename Loop::Totals& totals, const WorkTile& tile, int channel,
                                        int first) const {
    const Matrix& out = p_.gemm.out;
    void* to = advanced(out.data, kType, (tile.token + first) * out.row_stride + tile.channel + channel);
#pragma unroll
    for (int i = 0; i < Loop::kPieces * kOwnTokens; ++i) {
      const float4 quad = results(totals[i / kOwnTokens], i % kOwnTokens);
      if (token_offset(i) < tile.tokens - first) store_quad(to, kType, quad);
      to = advanced(to, kType, (token_offset(i + 1) - token_offset(i)) * out.row_stride);
    }
  }

  __device__ __forceinline__ uint32_t place(int token, int index) const {
    return cta_.base + p_.layout.results + 4 * (token * kConfig.sums_pitch() + index);
  }

  __device__ __forceinline__ void write_hidden(const typename Loop::Totals& totals, const WorkTile& tile, int channel,
                                               int first) const {
    const Activation& activation = p_.hidden.activation;
    const int col = tile.channel * (activation.gated() ? 1 : 2);
    const int groups = activation.gated() || col + kScaleBlock >= p_.gemm.out.cols ? 1 : 2;
#pragma unroll 1
    for (int done = 0; done < tile.tokens; done += Loop::kTokens) {
      cta_.sync_consumers();  // they have read the piece before
#pragma unroll
      for (int piece = 0; piece < Loop::kPieces; ++piece) {
        if (Loop::kPieces > 1 && done != piece * Loop::kTokens) continue;
#pragma unroll
        for (int i = 0; i < kOwnTokens; ++i)
          store_shared(place(first + token_offset(i), channel), results(totals[piece], i));
      }
      cta_.sync_consumers();
#pragma unroll 1
      for (int group = 0; group < groups && done + 4 * cta_.warp < tile.tokens; ++group) {
        write_group(tile.token + done, tile.tokens - done, col, group);
      }
    }
  }

  // A lane makes 16 of a token's shuffled codes: the same word of each 32 hidden values.
  __device__ __forceinline__ void write_group(int first_row, int rows, int first_col, int group) const {
    const Activation& activation = p_.hidden.activation;
    const Matrix& out = p_.gemm.out;
    const int token = 4 * cta_.warp + fresh_lane() / 8;
    const int word = fresh_lane() % 8;
    const int col = first_col + group * kScaleBlock;
    const bool interleaved = activation.gating == Gating::kInterleaved;
    float4 gates[4], ups[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int index = (32 * i + 4 * word) * (interleaved ? 2 : 1);
      gates[i] = bit_cast<float4>(load_shared(place(token, index + group * kScaleBlock)));
      ups[i] = bit_cast<float4>(load_shared(place(token, index + (interleaved ? 4 : kScaleBlock))));
    }
    if (activation.gating != Gating::kHalves) [[unlikely]] {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float4 a = gates[i], b = ups[i];
        gates[i] = interleaved ? float4{a.x, a.z, b.x, b.z} : a;
        ups[i] = interleaved ? float4{a.y, a.w, b.y, b.w} : float4{1, 1, 1, 1};
      }
    }
    float4 values[4];
    with_formula(activation, [&](const auto& formula) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float4 a = gates[i], b = ups[i];
        values[i] = {formula(a.x, b.x), formula(a.y, b.y), formula(a.z, b.z), formula(a.w, b.w)};
      }
    });
    const int left = static_cast<int>(out.cols) - col;
    if (left < kScaleBlock) [[unlikely]] {
#pragma unroll
      for (int i = 1; i < 4; ++i) values[i] = 32 * i < left ? values[i] : float4{};
    }
    float2 most{};
#pragma unroll
    for (const float4& quad : values) {
      most = gpu::larger_magnitudes(gpu::larger_magnitudes(most, {quad.x, quad.y}), {quad.z, quad.w});
    }
    uint32_t amax = max(magnitude_bits(most.x), magnitude_bits(most.y));
#pragma unroll
    for (int step = 1; step < 8; step *= 2) amax = max(amax, __shfl_xor_sync(~0U, amax, step));
    const gpu::HiddenQuantizer<Type::kFp8> quantizer(amax, p_.hidden, 0);
    const auto codes = [&](int i) { return quantizer.codes(values[i].x, values[i].y, values[i].z, values[i].w); };
    if (token >= rows) return;
    const int64_t row = first_row + token;
    static_cast<uint4*>(advanced(out.data, Type::kFp8, row * out.row_stride + col))[word] = {codes(0), codes(1),
                                                                                             codes(2), codes(3)};
    if (word == 0) p_.hidden.scales.at(row, col / kScaleBlock) = quantizer.scale;
  }

  const Cta<kConfig>& cta_;
  const Parameters<kConfig>& p_;
  float scale_;
  uint32_t bias_ = 0;  // as stored
  ChannelTerms channels_[4];
};

template <Config kConfig>
requires(kConfig.widens()) __device__ __forceinline__ void consume_swapped(const Cta<kConfig>& cta) {
  if constexpr (kConfig.activates()) prefetch_by_ids(cta);
  TileIterator<kConfig> tiles(cta);
  WideningConsumer<kConfig> consumer(cta);
  gpu::wait_for_earlier_kernels();
  for (bool more = !tiles.none(); more; more = tiles.advance()) {
    QuadEpilogue<kConfig> epilogue(cta, tiles.current());
    typename WideningConsumer<kConfig>::Totals totals{};
    consumer.run(totals, tiles.current().tokens);
    epilogue.store(totals, tiles.current());
  }
}

}  // namespace gemm8::impl::sm90
