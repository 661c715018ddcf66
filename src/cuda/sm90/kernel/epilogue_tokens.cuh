// The swap-AB kernel for groups of few tokens, where streaming the weights is all the time. Its CTAs are persistent,
// and take at most half of a multiprocessor: an expert layer's second GEMM fills its pipeline beside the first.
// With few tiles, a cluster splits the K of each.
//
//   warps 0-7   consumers: multiply 128 channels by the tile's tokens. If gated, the gate's and then the up's.
//   warp 8      loads the weight
//   warp 9      gathers the tokens
//
// The sums go through shared memory, as [token][channel]. A warp then takes a token, and a lane four of its channels.
#pragma once

#include "cuda/device/hidden.cuh"
#include "cuda/sm90/kernel/epilogue_terms.cuh"
#include "cuda/sm90/kernel/load_gather.cuh"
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
__device__ __forceinline__ void lay_out_sums(const Totals<kConfig>& totals, Total<kConfig>* sums, int warp) {
  constexpr int kPitch = kConfig.sums_pitch();
  auto* mine = sums + 2 * (lane() % 4) * kPitch + 16 * warp + lane() / 4;
#pragma unroll
  for (int i = 0; i < kConfig.width / 2; ++i) mine[(i / 4 * 8 + i % 2) * kPitch + i / 2 % 2 * 8] = totals[i];
}

template <Config kConfig>
class TokenEpilogue {
 public:
  static constexpr int kPasses = kConfig.passes();

  __device__ __forceinline__ explicit TokenEpilogue(const Cta<kConfig>& cta) : cta_(cta), p_(cta.p) {}

  __device__ __forceinline__ void store(const Totals<kConfig> (&totals)[kPasses], const WorkTile& tile) const {
    const int split = p_.schedule.tile.split;
    cta_.sync_consumers();  // they have read the last tile's sums, or under a split the pipeline's stages
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      lay_out_sums<kConfig>(totals[pass], sums() + pass * kScaleBlock, cta_.warp);
    if (split > 1) {
      release_shared_to_cluster();
      cluster_arrive();
      cluster_wait();
    } else {
      cta_.sync_consumers();
    }
#pragma unroll 1
    for (int token = cta_.rank.split + split * cta_.warp; token < tile.tokens; token += 8 * split) {
      float results[kPasses][4];
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) work_out(results[pass], tile, token, pass * kScaleBlock + 4 * lane());
      if constexpr (kConfig.gated()) {
        const int64_t row = tile.token + token;
        const float scale = gpu::write_hidden<kConfig.format>(results, gpu::Gate(p_.activation_function), p_.gemm.out,
                                                              row, tile.channel + 4 * lane());
        if (lane() == 0) p_.out_scales.at(row, tile.channel / kScaleBlock) = scale;
      } else {
        write(results[0], tile, token);
      }
    }
    cta_.meet_if_split();
  }

 private:
  using Sum = Total<kConfig>;

  __device__ __forceinline__ Sum* sums() const { return reinterpret_cast<Sum*>(cta_.memory() + p_.layout.results); }

  // The parts of a split are added in the order of K, wherever the token lies in its tile.
  __device__ __forceinline__ void work_out(float (&results)[4], const WorkTile& tile, int token, int index) const {
    const uint32_t address = shared_address(sums() + token * kConfig.sums_pitch() + index);
    Sum totals[4]{};
    const auto add = [&](uint4 bits) {
      const auto part = bit_cast<std::array<Sum, 4>>(bits);
#pragma unroll
      for (int i = 0; i < 4; ++i) totals[i] += part[i];
    };
    if (p_.schedule.tile.split == 1) {
      add(load_shared(address));
    } else {
#pragma unroll 2
      for (int rank = 0; rank < p_.schedule.tile.split; ++rank) add(load_from_cluster(in_cta(address, rank)));
    }

    const GemmProblem& gemm = p_.gemm;
    const GroupStrides offsets = cta_.offsets(tile);
    TokenTerms of_token;
    ChannelTerms of_channels[4];
    if (kConfig.direct()) of_token.scale = (&gemm.scale_a.at(tile.token + token))[offsets.scale_a];
    if (kConfig.direct() || gemm.bias.data != nullptr) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int64_t row = cta_.weight_row(tile, index + i);
        const Vector& bias = gemm.bias;
        if (kConfig.direct()) of_channels[i].scale = (&gemm.scale_w.at(row))[offsets.scale_w];
        if (bias.data == nullptr) continue;
        of_channels[i].bias = gpu::from_float_bits(
            gpu::load_float_bits(bias.data, bias.type, offsets.bias + row * bias.stride), bias.type);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) results[i] = epilogue(totals[i], of_token, of_channels[i]);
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
  const GroupedParameters& p_;
};

// The ids can be read a microsecond or two before the table. Meanwhile each consumer warp keeps memory busy with the
// first two stages of some tile that the first slots will need.
template <Config kConfig>
__device__ __forceinline__ void prefetch_by_ids(const Cta<kConfig>& cta) {
  const GroupedParameters& p = cta.p;
  const unsigned index = cta.warp * gridDim.x + blockIdx.x;
  if (2 * index >= p.early_boxes) return;
  const unsigned split = p.schedule.tile.split;
  const unsigned rows = ceil_div(static_cast<unsigned>(p.gemm.n()), kScaleBlock);
  const unsigned per_token = p.routing.slots();
  const unsigned slots = per_token * static_cast<unsigned>(p.gemm.m());
  const unsigned slot = index / split / rows % slots;
  const int k_block = p.scheduler.k_blocks[index % split].first + 2 * (index / split / rows / slots);
  const int expert = p.routing.expert_of(slot / per_token, slot % per_token);
  if (expert < 0 || !elect_one()) return;
  for (int step = 0; step < 2; ++step) {
    prefetch_box<3>(p.weight, {(k_block + step) * kBlockK, static_cast<int>(index / split % rows) * kScaleBlock,
                               p.strides.w != 0 ? expert : 0});
  }
}

template <Config kConfig>
__device__ __forceinline__ void run_grouped_swap_ab(const GroupedParameters& p) {
  const Cta<kConfig> cta{p};
  cta.start();
  if (cta.warp >= kConfig.consumer_warps()) {
    cta.warp == kConfig.consumer_warps() ? produce_weight(cta) : GatherLoader<kConfig>(cta, 0).run();
    return cta.attend_split();
  }
  if (kConfig.gated()) prefetch_by_ids(cta);
  TileIterator<kConfig> tiles(cta);
  Consumer<kConfig> consumer(cta);
  gpu::wait_for_earlier_kernels();
  if (tiles.none()) return cta.attend_split();
  do {
    const WorkTile tile = tiles.current();
    Totals<kConfig> totals[kConfig.passes()]{};
#pragma unroll
    for (int pass = 0; pass < kConfig.passes(); ++pass) consumer.stream(totals[pass]);
    TokenEpilogue<kConfig>(cta).store(totals, tile);
  } while (tiles.advance());
}

template <Type kFormat, Accumulation kAccumulation, int kWidth, Form kForm>
__global__ void __maxnreg__(kWidth <= 16 ? 64 : 96) grouped_swap_ab(const __grid_constant__ GroupedParameters p) {
  run_grouped_swap_ab<Config{Family::kSwapAB, kFormat, kAccumulation, 2, kWidth, kForm}>(p);
}

}  // namespace gemm8::impl::sm90
