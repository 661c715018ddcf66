// The cooperative kernel's epilogue for hidden codes. A thread holds both factors of its hidden values, and four lanes
// hold a token's whole group, whose scale needs no other warp. They write its codes from their registers.
#pragma once

#include "cuda/device/hidden.cuh"
#include "cuda/sm90/kernel/epilogue_terms.cuh"
#include "cuda/sm90/kernel/mainloop.cuh"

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

  // Unless it is `real`, the tile has no tokens, and it touches neither global memory nor a barrier.
  __device__ __forceinline__ void store(Totals<kConfig>& totals, const WorkTile& tile, bool real) const {
    const float static_scale = real ? gpu::static_scale_of(p_.hidden) : 1;
    const Steps steps{real ? ~0U : 1U << cta_.warp};
    float results[2 * kSums];
    apply_terms(results, totals, steps);
    if (real) arrive(cta_.terms_empty());
    const Activation& activation = p_.hidden.activation;
    if (activation.gating == Gating::kInterleaved) [[unlikely]] {
      separate(results);
    }
    if (activation.gated()) [[likely]] {
      with_formula(activation, [&](const auto& formula) {
        steps.template for_each<2, 4, kSums>([&](int i) { results[i] = formula(results[i], results[kSums + i]); });
      });
      return write_group(results, tile, tile.channel, static_scale, steps);
    }
#pragma unroll 1
    for (int col = 2 * tile.channel; col < min(2 * tile.channel + 2 * kScaleBlock, cols()); col += kScaleBlock) {
      with_formula(activation, [&](const auto& formula) {
        steps.template for_each<2, 4, kSums>([&](int i) { results[i] = formula(results[i], 1); });
      });
      write_group(results, tile, col, static_scale, steps);
#pragma unroll
      for (int i = 0; i < kSums; ++i) results[i] = results[kSums + i];
    }
  }

 private:
  static constexpr int kSums = kScaleBlock / 2;  // of half a tile, in a thread

  // The epilogue has eight steps. In a rehearsal each warp takes one, so that their code is fetched side by side.
  struct Steps {
    unsigned taken;

    __device__ __forceinline__ bool has(int step) const { return (taken >> step & 1) != 0; }

    // Calls work(i) for i up to kCount, in kSteps steps from kFirst on.
    template <int kFirst, int kSteps, int kCount, class Work>
    __device__ __forceinline__ void for_each(const Work& work) const {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        if (!has(kFirst + step)) continue;
#pragma unroll
        for (int i = 0; i < kCount / kSteps; ++i) work(step * (kCount / kSteps) + i);
      }
    }
  };

  __device__ __forceinline__ int cols() const { return static_cast<int>(p_.gemm.out.cols); }
  __device__ __forceinline__ bool interleaves() const { return p_.hidden.activation.gating == Gating::kInterleaved; }

  __device__ __forceinline__ void apply_terms(float (&results)[2 * kSums], Totals<kConfig>& totals, Steps steps) const {
    memcpy(results, totals, sizeof results);
    if (terms_.are_idle()) return;
    steps.template for_each<0, 2, 2 * kScaleBlock / 8>([&](int run) {
      const ChannelPair pair = terms_.read_channels(run);
#pragma unroll
      for (int i = 0; i < 4; ++i) results[4 * run + i] = terms_.result(totals[4 * run + i], i, pair);
    });
  }

  // Moves interleaved gates to the first half. Of a run's eight hidden values, lane q of four then has q and 4 + q, in
  // place of 2 q and 2 q + 1.
  __device__ __forceinline__ static void separate(float (&results)[2 * kSums]) {
    float halves[2 * kSums];
#pragma unroll
    for (int i = 0; i < 2 * kSums; ++i) halves[i % 2 * kSums + i / 8 * 4 + (i & 2) + i / 4 % 2] = results[i];
#pragma unroll
    for (int i = 0; i < 2 * kSums; ++i) results[i] = halves[i];
  }

  // The first half of `values`, which starts at the hidden value `col`.
  __device__ __forceinline__ void write_group(float (&values)[2 * kSums], const WorkTile& tile, int col,
                                              float static_scale, Steps steps) const {
    if (cols() - col < kScaleBlock) [[unlikely]] {
      const int left = cols() - col - fresh_lane() % 4 * (interleaves() ? 1 : 2);
      const int second = interleaves() ? 4 : 1;
#pragma unroll
      for (int i = 0; i < kSums; ++i) values[i] = 8 * (i / 4) < left - i % 2 * second ? values[i] : 0;
    }
    if (steps.has(6)) write<0>(values, tile, col, static_scale);
    if (steps.has(7)) write<1>(values, tile, col, static_scale);
  }

  // Each of four lanes has two codes of each of four runs. Afterwards lane i has all eight of run i.
  __device__ __forceinline__ uint2 transpose(uint32_t first_runs, uint32_t last_runs, int member) const {
    const bool odd = member % 2 != 0;
    const bool late = member % 4 >= 2;
    const uint32_t received = __shfl_xor_sync(~0U, late ? first_runs : last_runs, 2);
    const uint32_t low = late ? received : first_runs;
    const uint32_t high = late ? last_runs : received;
    const uint32_t own = __byte_perm(low, high, odd ? 0x7632 : 0x5410);
    const uint32_t other = __shfl_xor_sync(~0U, __byte_perm(low, high, odd ? 0x5410 : 0x7632), 1);
    const uint32_t swap = odd ? 0x4444 : 0;
    return {__byte_perm(own, other, (interleaves() ? 0x6240 : 0x5410) ^ swap),
            __byte_perm(own, other, (interleaves() ? 0x7351 : 0x7632) ^ swap)};
  }

  // One of a thread's two tokens. The rows of codes are padded to whole tiles.
  template <int kToken>
  __device__ __forceinline__ void write(const float (&values)[2 * kSums], const WorkTile& tile, int col,
                                        float static_scale) const {
    const auto at = [&](int run, int i) { return values[4 * run + 2 * kToken + i]; };
    float2 most{};
#pragma unroll
    for (int run = 0; run < kScaleBlock / 8; ++run) most = gpu::larger_magnitudes(most, {at(run, 0), at(run, 1)});
    uint32_t amax = max(magnitude_bits(most.x), magnitude_bits(most.y));
    amax = max(amax, __shfl_xor_sync(~0U, amax, 1));
    const gpu::HiddenQuantizer<kConfig.format> quantizer(max(amax, __shfl_xor_sync(~0U, amax, 2)), p_.hidden,
                                                         static_scale);
    const auto codes = [&](int run) { return quantizer.codes(at(run, 0), at(run, 1), at(run + 1, 0), at(run + 1, 1)); };

    const int member = fresh_lane();
    const int token = 16 * cta_.warp + member / 4 + 8 * kToken;
    const int64_t row = tile.token + token;
    const Matrix& out = p_.gemm.out;
    uint8_t* to = static_cast<uint8_t*>(out.data) + row * out.row_stride + col + 8 * (member % 4);
#pragma unroll
    for (int run = 0; run < kScaleBlock / 8; run += 4) {
      const uint2 eight = transpose(codes(run), codes(run + 2), member);
      if (token < tile.tokens) store_global(to + 8 * run, eight.x, eight.y);
    }
    const Scales& scales = p_.hidden.scales;
    if (token < tile.tokens && member % 4 == 0 && scales.block_scaled())
      scales.at(row, col / kScaleBlock) = quantizer.scale;
  }

  const Cta<kConfig>& cta_;
  const Parameters<kConfig>& p_;
  TermReader<kConfig> terms_;
  uint32_t parity_ = 0;
};

template <Config kConfig>
requires(kConfig.activates()) __device__ __forceinline__ void consume_cooperatively(const Cta<kConfig>& cta) {
  GatedEpilogue<kConfig> epilogue(cta);
  TileIterator<kConfig> tiles(cta);
  Consumer<kConfig> consumer(cta);
  const Schedule& schedule = cta.p.schedule;
  gpu::wait_and_run(schedule.spares == 0 || cluster_index() >= schedule.clusters, [&](bool real) {
    for (bool more = !real || !tiles.none(); more; more = real && tiles.advance()) {
      Totals<kConfig> totals;
      if (!real) {
        for (auto& total : totals) total = 0;
      } else if (!consumer.cooperative(totals, tiles.current(), epilogue)) {
        epilogue.skip();
        continue;
      }
      epilogue.store(totals, real ? tiles.current() : WorkTile{}, real);
    }
  });
  consumer.finish();
}

}  // namespace gemm8::impl::sm90
