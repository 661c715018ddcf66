// An expert layer's first GEMM for many tokens: the cooperative kernel, with gathered tokens and a gated epilogue.
// A tile has 128 gate channels and the same 128 of the up projection. So a thread holds both factors of its hidden
// values, and four lanes hold a token's whole group, whose scale needs no other warp.
//
//   warps 0-7     consumers: each multiplies 16 tokens, and writes their codes from its registers
//   warp 8        loads the weight
//   warp 9        loads the epilogue's terms
//   warps 10, 11  gather the tokens
#pragma once

#include "cuda/device/hidden.cuh"
#include "cuda/sm90/kernel/gemm_cooperative.cuh"
#include "cuda/sm90/kernel/load_gather.cuh"

namespace gemm8::impl::sm90 {

template <Config kConfig>
class GatedEpilogue {
 public:
  __device__ __forceinline__ explicit GatedEpilogue(const Cta<kConfig>& cta) : cta_(cta), p_(cta.p), terms_(cta) {}

  __device__ __forceinline__ void after_start() {}
  __device__ __forceinline__ void beside(int /*step*/) {}
  __device__ __forceinline__ void before_end() {
    wait_for_phase(cta_.terms_full(), parity_);
    parity_ ^= 1;
    terms_.read_tokens(cta_.warp);
  }

  __device__ __forceinline__ void skip() const { arrive(cta_.terms_empty()); }

  __device__ __forceinline__ void store(Totals<kConfig>& totals, const WorkTile& tile) const {
    float values[kSums];
    activate(values, totals);
    arrive(cta_.terms_empty());
    const int channels = static_cast<int>(p_.gemm.out.cols) - tile.channel;
    if (channels < kScaleBlock) [[unlikely]] {
      const int first = 2 * (fresh_lane() % 4);
#pragma unroll
      for (int i = 0; i < kSums; ++i) values[i] = first + 8 * (i / 4) + i % 2 < channels ? values[i] : 0;
    }
    write<0>(values, tile);
    write<1>(values, tile);
  }

 private:
  static constexpr int kSums = kScaleBlock / 2;  // of the gate, in a thread

  __device__ __forceinline__ void activate(float (&values)[kSums], Totals<kConfig>& totals) const {
    const gpu::Gate gate(p_.activation_function);
    float results[2 * kSums];
    if constexpr (kConfig.block_scaled()) memcpy(results, totals, sizeof results);
    if (!terms_.are_idle()) {
#pragma unroll
      for (int run = 0; run < 2 * kScaleBlock / 8; ++run) {
        const ChannelPair pair = terms_.read_channels(run);
#pragma unroll
        for (int i = 0; i < 4; ++i) results[4 * run + i] = terms_.result(totals[4 * run + i], i, pair);
      }
    }
#pragma unroll
    for (int i = 0; i < kSums; ++i) values[i] = gate(results[i], results[kSums + i]);
  }

  // Each of four lanes has two codes of each of four runs. Afterwards lane i has all eight of run i.
  __device__ __forceinline__ static uint2 transpose(uint32_t first_runs, uint32_t last_runs, int member) {
    const bool odd = member % 2 != 0;
    const bool late = member % 4 >= 2;
    const uint32_t received = __shfl_xor_sync(~0U, late ? first_runs : last_runs, 2);
    const uint32_t low = late ? received : first_runs;
    const uint32_t high = late ? last_runs : received;
    const uint32_t own = __byte_perm(low, high, odd ? 0x7632 : 0x5410);
    const uint32_t other = __shfl_xor_sync(~0U, __byte_perm(low, high, odd ? 0x5410 : 0x7632), 1);
    return {__byte_perm(own, other, odd ? 0x1054 : 0x5410), __byte_perm(own, other, odd ? 0x3276 : 0x7632)};
  }

  // One of a thread's two tokens. The rows of codes are padded to whole tiles.
  template <int kToken>
  __device__ __forceinline__ void write(const float (&values)[kSums], const WorkTile& tile) const {
    const auto at = [&](int run, int i) { return values[4 * run + 2 * kToken + i]; };
    float2 most{};
#pragma unroll
    for (int run = 0; run < kScaleBlock / 8; ++run) most = gpu::larger_magnitudes(most, {at(run, 0), at(run, 1)});
    uint32_t amax = max(magnitude_bits(most.x), magnitude_bits(most.y));
    amax = max(amax, __shfl_xor_sync(~0U, amax, 1));
    const gpu::HiddenQuantizer<kConfig.format> quantizer(max(amax, __shfl_xor_sync(~0U, amax, 2)));
    const auto codes = [&](int run) { return quantizer.codes(at(run, 0), at(run, 1), at(run + 1, 0), at(run + 1, 1)); };

    const int member = fresh_lane();
    const int token = 16 * cta_.warp + member / 4 + 8 * kToken;
    const int64_t row = tile.token + token;
    const Matrix& out = p_.gemm.out;
    uint8_t* to = static_cast<uint8_t*>(out.data) + row * out.row_stride + tile.channel + 8 * (member % 4);
#pragma unroll
    for (int run = 0; run < kScaleBlock / 8; run += 4) {
      const uint2 eight = transpose(codes(run), codes(run + 2), member);
      if (token < tile.tokens) store_global(to + 8 * run, eight.x, eight.y);
    }
    if (token < tile.tokens && member % 4 == 0) p_.out_scales.at(row, tile.channel / kScaleBlock) = quantizer.scale;
  }

  const Cta<kConfig>& cta_;
  const Parameters<kConfig>& p_;
  TermReader<kConfig> terms_;
  uint32_t parity_ = 0;
};

template <Config kConfig>
__device__ __forceinline__ void consume_gated(const Cta<kConfig>& cta) {
  GatedEpilogue<kConfig> epilogue(cta);
  TileIterator<kConfig> tiles(cta);
  Consumer<kConfig> consumer(cta);
  for (bool more = !tiles.none(); more; more = tiles.advance()) {
    Totals<kConfig> totals;
    consumer.cooperative(totals, tiles.current(), epilogue) ? epilogue.store(totals, tiles.current()) : epilogue.skip();
  }
  consumer.finish();
}

template <Config kConfig>
__device__ __forceinline__ void run_gated_cooperative(const GroupedParameters& p) {
  const Cta<kConfig> cta{p};
  cta.start();
  const int producer = cta.warp - kConfig.consumer_warps();
  if (producer >= 0) {
    release_registers<72>();
    if (producer == 0) {
      produce_weight(cta);
    } else if (producer == 1) {
      assist_epilogue(cta, 0);
    } else {
      GatherLoader<kConfig>(cta, producer - 2).run();
    }
  } else {
    claim_registers<216>();
    consume_gated(cta);
  }
}

template <Type kFormat, Accumulation kAccumulation>
__global__ void __launch_bounds__(384, 1) gated_cooperative(const __grid_constant__ GroupedParameters p) {
  run_gated_cooperative<Config{Family::kCooperative, kFormat, kAccumulation, 2, 2 * kScaleBlock, Form::kGated}>(p);
}

}  // namespace gemm8::impl::sm90
