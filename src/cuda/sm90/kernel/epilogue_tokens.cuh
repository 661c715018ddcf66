// The epilogue of swap-AB for grouped GEMMs, and for hidden codes. The sums go through shared memory, as
// [token][channel]. A warp then takes a token, and a lane a quad of each 128 channels. Under split-K the cluster's CTAs
// share out the tokens, and read each other's sums.
#pragma once

#include "cuda/device/hidden.cuh"
#include "cuda/sm90/kernel/epilogue_terms.cuh"
#include "cuda/sm90/kernel/mainloop.cuh"

namespace gemm8::impl::sm90 {

// Makes this thread's writes to its own CTA's shared memory visible to the cluster after the next barrier.
__device__ __forceinline__ void release_shared_to_cluster() {
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
}

__device__ __forceinline__ uint4 load_from_cluster(uint32_t address) {
  uint4 value;
  asm volatile("ld.shared::cluster.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "r"(address)
               : "memory");
  return value;
}

template <Config kConfig>
class TokenEpilogue {
 public:
  static constexpr int kPasses = kConfig.passes();

  __device__ __forceinline__ explicit TokenEpilogue(const Cta<kConfig>& cta) : cta_(cta), p_(cta.p) {}

  // Before the mainloop. A thread's terms are those of the channel and the token of its own number.
  __device__ __forceinline__ void request(const WorkTile& tile) {
    const GemmProblem& gemm = p_.gemm;
    const GroupStrides offsets = cta_.offsets(tile);
    const auto own = static_cast<int>(threadIdx.x);
    if constexpr (kConfig.activates()) {
      if (own == 0 && p_.hidden.static_scale != nullptr) gpu::prefetch_to_l2(p_.hidden.static_scale);
    }
    if (!has_terms()) return;
    const int64_t row = cta_.weight_row(tile, own);
    if (gemm.bias.data != nullptr) {
      bias_ = gpu::load_float_bits(gemm.bias.data, gemm.bias.type, offsets.bias + row * gemm.bias.stride);
    }
    if (kConfig.block_scaled()) return;
    channel_scale_ = (&gemm.scale_w.at(row))[offsets.scale_w];
    if (!kConfig.quantizes()) token_scale_ = (&gemm.scale_a.at(cta_.activation_row(tile, own)))[offsets.scale_a];
  }

  // Unless it is `real`, it writes nothing, and meets no other warp.
  __device__ __forceinline__ void store(const Totals<kConfig> (&totals)[kPasses], const WorkTile& tile,
                                        bool real = true) const {
    if constexpr (kConfig.activates()) {
      const gpu::HiddenWriter<kConfig.format> writer(p_.hidden, p_.gemm.out, tile.channel, real);
      for_each_token(totals, tile, real, [&](auto& results, int token) {
        writer.write(results, tile.token + token, token_step(), real ? tile.token + tile.tokens : 0);
      });
    } else {
      for_each_token(totals, tile, real, [&](auto& results, int token) { write(results[0][0], tile, token); });
    }
  }

 private:
  using Sum = Total<kConfig>;
  static constexpr int kChannels = kPasses * kConfig.channels();
  static constexpr int kTogether = kConfig.grouped() ? 1 : kConfig.width / 16;  // tokens, whose latencies overlap

  __device__ __forceinline__ Sum* sums() const { return reinterpret_cast<Sum*>(cta_.memory() + p_.layout.results); }
  __device__ __forceinline__ int split() const { return p_.schedule.tile.split; }
  __device__ __forceinline__ int first_token() const { return cta_.rank.split + split() * cta_.warp; }
  __device__ __forceinline__ int token_step() const { return 8 * split(); }

  __device__ __forceinline__ int index_of(int quad) const {
    if constexpr (kConfig.activates()) return gpu::HiddenWriter<kConfig.format>::index_of(p_.hidden, quad);
    return 4 * lane();
  }

  __device__ __forceinline__ bool has_terms() const { return !kConfig.block_scaled() || p_.gemm.bias.data != nullptr; }

  // The channels' scales and their bias follow the tokens, as two more rows. A token's scale ends its own row.
  __device__ __forceinline__ uint32_t place(int row, int index) const {
    return shared_address(sums() + row * kConfig.sums_pitch() + index);
  }

  __device__ __forceinline__ void sort(const Totals<kConfig> (&totals)[kPasses]) const {
    constexpr int kPitch = kConfig.sums_pitch();
    cta_.sync_consumers();  // they have read the last tile's sums, or with one tile the pipeline's stages
    Sum* mine = sums() + 2 * (lane() % 4) * kPitch + 16 * cta_.warp + lane() / 4;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
#pragma unroll
      for (int i = 0; i < kConfig.width / 2; ++i) {
        mine[(i / 4 * 8 + i % 2) * kPitch + pass * kScaleBlock + i / 2 % 2 * 8] = totals[pass][i];
      }
    }
    const auto own = static_cast<int>(threadIdx.x);
    if (has_terms() && own < kChannels) {
      store_shared(place(kConfig.tokens(), own), channel_scale_);
      store_shared(place(kConfig.tokens() + 1, own), gpu::from_float_bits(bias_, p_.gemm.bias.type));
    }
    if (!kConfig.block_scaled() && own < kConfig.tokens()) {
      store_shared(place(own, kChannels), kConfig.quantizes() ? cta_.header().token_scales[own] : token_scale_);
    }
    cta_.sync_consumers();
    if (split() == 1) return;
    release_shared_to_cluster();
    cluster_arrive();
    cluster_wait();
  }

  template <class Write>
  __device__ __forceinline__ void for_each_token(const Totals<kConfig> (&totals)[kPasses], const WorkTile& tile,
                                                 bool real, const Write& write) const {
    if (real) sort(totals);
#pragma unroll 1
    for (int token = first_token(); token < tile.tokens; token += kTogether * token_step()) {
      Sum whole[kTogether * kPasses][4]{};
      add_parts(whole, token, real ? tile.tokens : 0);
      float results[kTogether][kPasses][4];
#pragma unroll
      for (int quad = 0; quad < kPasses; ++quad) {
        using Four = std::array<float, 4>;
        const Four scales = kConfig.block_scaled()
                                ? Four{1, 1, 1, 1}
                                : bit_cast<Four>(load_shared(place(kConfig.tokens(), index_of(quad))));
        const Four bias =
            has_terms() ? bit_cast<Four>(load_shared(place(kConfig.tokens() + 1, index_of(quad)))) : Four{};
#pragma unroll
        for (int i = 0; i < kTogether; ++i) {
          const int row = min(token + i * token_step(), tile.tokens - 1);
          const TokenTerms of_token{kConfig.block_scaled() ? 1 : load_float(place(row, kChannels))};
#pragma unroll
          for (int j = 0; j < 4; ++j)
            results[i][quad][j] = epilogue(whole[i * kPasses + quad][j], of_token, {scales[j], bias[j]});
        }
      }
      write(results, token);
      if (!real) return;
    }
    if (real) cta_.meet_if_split();
  }

  // The parts of a split are added in the order of K, wherever the token lies in its tile.
  __device__ __forceinline__ void add_parts(Sum (&whole)[kTogether * kPasses][4], int first, int end) const {
    const auto add = [&](const auto& load) {
#pragma unroll
      for (int i = 0; i < kTogether * kPasses; ++i) {
        const int token = first + i / kPasses * token_step();
        const bool held = (kConfig.grouped() && !kConfig.activates()) || token < end;
        const auto part = bit_cast<std::array<Sum, 4>>(held ? load(place(token, index_of(i % kPasses))) : uint4{});
#pragma unroll
        for (int j = 0; j < 4; ++j) whole[i][j] += part[j];
      }
    };
    if (split() == 1) return add([](uint32_t address) { return load_shared(address); });
#pragma unroll kTogether> 1 ? 1 : 2
    for (int rank = 0; rank < split(); ++rank) {
      add([&](uint32_t address) { return load_from_cluster(in_cta(address, rank)); });
    }
  }

  __device__ __forceinline__ void write(const float (&results)[4], const WorkTile& tile, int token) const {
    const Matrix& out = p_.gemm.out;
    const int channel = tile.channel + 4 * lane();
    const int64_t offset = cta_.offsets(tile).out + out.offset(tile.token + token, channel);
    if (p_.stores_quads) {
      if (channel >= out.cols) return;
      store_quad(advanced(out.data, out.type, offset), out.type, {results[0], results[1], results[2], results[3]});
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (channel + i < out.cols) store_from_float(out.data, out.type, offset + i * out.col_stride, results[i]);
      }
    }
  }

  const Cta<kConfig>& cta_;
  const Parameters<kConfig>& p_;
  float token_scale_ = 1;
  float channel_scale_ = 1;
  uint32_t bias_ = 0;  // as stored
};

template <Config kConfig>
requires(kConfig.sorts_sums()) __device__ __forceinline__ void consume_swapped(const Cta<kConfig>& cta) {
  if constexpr (kConfig.gathers() && kConfig.activates()) prefetch_by_ids(cta);
  TileIterator<kConfig> tiles(cta);
  Consumer<kConfig> consumer(cta);

  const auto run = [&](bool real) {
    if (real && tiles.none()) return cta.attend_split();
    do {
      const WorkTile tile = real || !kConfig.grouped() ? tiles.current() : WorkTile{.tokens = kConfig.tokens()};
      TokenEpilogue<kConfig> epilogue(cta);
      Totals<kConfig> totals[kConfig.passes()]{};
      if (real) {
        epilogue.request(tile);
#pragma unroll
        for (int pass = 0; pass < kConfig.passes(); ++pass) consumer.stream(totals[pass]);
      }
      epilogue.store(totals, tile, real);
    } while (real && tiles.advance());
  };
  if constexpr (kConfig.activates() && !kConfig.quantizes()) {  // a quantizing CTA has no registers for a rehearsal
    gpu::wait_and_run(true, run);
  } else {
    gpu::wait_for_earlier_kernels();
    run(true);
  }
}

}  // namespace gemm8::impl::sm90
