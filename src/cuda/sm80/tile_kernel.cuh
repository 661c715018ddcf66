// A block makes one tile of the GEMM, over one split of K.
//
// Every thread both copies and multiplies, through a ring of stages. One barrier a step says both that this stage has
// arrived and that everyone has left the last, which is then refilled.
// At the end the sums cross shared memory, so that results are written along channels.
#pragma once

#include <utility>

#include "cuda/device/dependency.cuh"
#include "cuda/device/finish.cuh"
#include "cuda/host/launch.hpp"
#include "cuda/sm80/accumulator.cuh"

namespace gemm8::impl::sm80 {

template <Sums kSums, size_t kIndex, class S = Shape<kSums, kIndex>>
__global__ void __launch_bounds__(S::kThreads, 1) tile_kernel(const __grid_constant__ Job job) {
  extern __shared__ __align__(128) uint8_t shared_bytes[];
  auto& shared = *reinterpret_cast<typename S::Shared*>(shared_bytes);
  const auto ring = static_cast<uint32_t>(__cvta_generic_to_shared(shared_bytes));
  if (!S::kDecodes) gpu::let_next_kernel_start();

  const GemmProblem& gemm = job.gemm;
  const bool block_scaled = kSums == Sums::kInt8Cells || (kSums == Sums::kFp8Cells && gemm.block_scaled());
  const Position position = job.position(blockIdx.x);
  const int first_channel = position.channel_tile * S::kChannels;
  const int first_token = position.token_tile * S::kTokens;
  const int begin = job.first_step(blockIdx.y);
  const int end = job.first_step(blockIdx.y + 1);
  const int depth = static_cast<int>(gemm.k());

  const std::conditional_t<S::kUnaligned, UnalignedLoader<S>, Loader<S, S::kChannels>> weights(gemm.w, first_channel,
                                                                                               ring);
  const Loader<S, S::kTokens> tokens(gemm.a, first_token, ring + S::kWeightBytes);
  const auto fill = [&](int step, int stage, bool with_weights) {
    if (step >= end) return;
    if (with_weights) weights.load(gemm.w, step, stage);
    tokens.load(gemm.a, step, stage);
    if (block_scaled) load_cell_scales<S>(shared.scales[stage], gemm, first_channel, first_token, step);
  };

  // Weights that are read early join the first group of copies.
  const bool early = S::kDecodes && gemm.constant_weight;
  const int early_steps = early ? min(S::kStages - 1, end - begin) : 0;
#pragma unroll 1
  for (int stage = 0; stage < early_steps; ++stage) weights.load(gemm.w, begin + stage, stage);
  if (S::kDecodes && blockIdx.x < job.early_blocks && threadIdx.x < S::kChannels) {
    const int from = (begin + early_steps) * S::kDepth;
    const int bytes = min(job.early_bytes, min(end * S::kDepth, depth & ~15) - from);
    const int channel = first_channel + threadIdx.x;
    if (bytes > 0 && channel < gemm.n()) {
      const uint8_t* row = static_cast<const uint8_t*>(gemm.w.data) + gemm.w.offset(channel, from);
      prefetch_span(row - reinterpret_cast<uintptr_t>(row) % 16, bytes);
    }
  }
  constexpr int kQuads = S::kChannels / kQuad;
  const int quad = threadIdx.x % kQuads * kQuad;
  gpu::Finisher finisher;
  if (S::kDecodes) finisher.aim_at(gemm, first_channel + quad);  // larger tiles cannot spare the registers

  // With few warps, each branch counts. The steps before this one need no checks and no scales.
  const int plain_end = S::kUnaligned || block_scaled ? 0 : depth / S::kDepth;
  gpu::wait_for_earlier_kernels();
  if (early && begin + early_steps <= plain_end) {
#pragma unroll
    for (int stage = 0; stage < S::kStages - 1; ++stage) {
      tokens.copies(begin + stage, stage, stage < early_steps).issue(gemm.a, 0, 1);
      commit_copies();
    }
  } else {
#pragma unroll 1
    for (int stage = 0; stage < S::kStages - 1; ++stage) {
      fill(begin + stage, stage, !early);
      commit_copies();
    }
  }

  float* token_scales = shared.scales[0][0];
  float* zero_points = shared.scales[1][0];  // as bits
  const bool asymmetric = S::kExact && gemm.has_zero_points();
  if (job.splits == 1) {
    if (!block_scaled && threadIdx.x < S::kTokens && first_token + threadIdx.x < gemm.m()) {
      copy_async(&token_scales[threadIdx.x], &gemm.scale_a.at(first_token + threadIdx.x));
      if (asymmetric) copy_async(&zero_points[threadIdx.x], &gemm.zero_points.int32_at(first_token + threadIdx.x));
    }
    if (S::kDecodes) finisher.load(gemm);
  }

  Accumulator<S> accumulator(ring, gemm.w, first_channel);
  const auto for_each_step = [&](const auto& work) {
#pragma unroll 1
    for (int step = begin, stage = 0, last = S::kStages - 1; step < end; ++step) {
      const int following = stage + 1 < S::kStages ? stage + 1 : 0;
      work(step, last, stage, following);
      last = stage;
      stage = following;
    }
  };
  const auto await_stage = [] {
    wait_for_copies<S::kStages - 2>();
    __syncthreads();
  };
  if constexpr (S::kDecodes || !S::kExact) {
    for_each_step([&](int step, int last, int stage, int /*following*/) {
      const int next = step + S::kStages - 1;
      if (S::kDecodes && end - next <= job.lead) gpu::let_next_kernel_start();
      await_stage();
      if (next >= plain_end && next < end) {
        fill(next, last, true);
      } else if constexpr (!S::kUnaligned) {
        weights.copies(next, last, next < end).issue(gemm.w, 0, 1);
        tokens.copies(next, last, next < end).issue(gemm.a, 0, 1);
      }
      commit_copies();
#pragma unroll
      for (int cell = 0; cell < S::kCells; ++cell) {
        // A cell beyond K holds zeros, but has no scales.
        if (cell > 0 && block_scaled && step * S::kDepth + cell * kScaleBlock >= depth) break;
        accumulator.add_cell(stage, cell, block_scaled ? shared.scales[stage][cell] : nullptr);
      }
    });
  } else {
    // The tensor cores bound this tile. So copies are spread among the multiplications, and a slice is loaded ahead,
    // across the barrier too. The very last load is never used.
    static_assert(S::kDepth == 4 * 32);
    typename Accumulator<S>::Slice slices[2];
    await_stage();
    accumulator.load(slices[0], 0, 0);
    for_each_step([&](int step, int last, int stage, int following) {
      const int next = step + S::kStages - 1;
      const bool spreads = next < end && tokens.is_whole(gemm.a, next);
      if (!spreads) fill(next, last, true);
      auto weight_copies = weights.copies(next, last, spreads);
      auto token_copies = tokens.copies(next, last, spreads);
#pragma unroll
      for (int part = 0; part < 3; ++part) {
        accumulator.load(slices[(part + 1) % 2], stage, 32 * (part + 1));
        weight_copies.issue(gemm.w, part, 3);
        token_copies.issue(gemm.a, part, 3);
        accumulator.add(slices[part % 2]);
      }
      commit_copies();
      await_stage();
      accumulator.load(slices[0], following, 0);
      accumulator.add(slices[1]);
    });
  }

  if (!S::kDecodes) {
    finisher.aim_at(gemm, first_channel + quad);
    finisher.load(gemm);
  }
  wait_for_copies<0>();
  __syncthreads();
  accumulator.store(shared);
  __syncthreads();
  if (first_channel + quad >= gemm.n()) return;
  const auto sums_at = [&](int row) {
    const auto of = [&](int team) { return *reinterpret_cast<const uint4*>(&shared.sums[team][row][quad]); };
    const uint4 first = of(0);
    const uint4 second = S::kTeams > 1 ? of(S::kTeams - 1) : uint4{};
    return uint4{first.x + second.x, first.y + second.y, first.z + second.z, first.w + second.w};
  };
  const auto terms_at = [&](int row) {
    return TokenTerms{block_scaled ? 1 : token_scales[row], asymmetric ? __float_as_int(zero_points[row]) : 0};
  };
  const int rows = min(S::kTokens, static_cast<int>(gemm.m()) - first_token);
  if (!S::kDecodes && rows == S::kTokens && finisher.writes_halves(gemm)) {  // with no branch, rows overlap
#pragma unroll 8
    for (int first = 0; first < S::kTokens; first += S::kThreads / kQuads) {
      const int row = first + threadIdx.x / kQuads;
      finisher.store<true>(gemm, first_token + row, sums_at(row), S::kExact, terms_at(row));
    }
    return;
  }
#pragma unroll 1
  for (int row = threadIdx.x / kQuads; row < rows; row += S::kThreads / kQuads) {
    const uint4 sums = sums_at(row);
    if (S::kDecodes && job.splits > 1) {
      *reinterpret_cast<uint4*>(job.partials +
                                job.partial_offset(blockIdx.y, first_token + row, first_channel + quad)) = sums;
    } else {
      finisher.store(gemm, first_token + row, sums, S::kExact, terms_at(row));
    }
  }
}

template <Sums kSums, size_t kIndex>
constexpr auto kernel_for() -> void (*)(Job) {
  if constexpr (kTiles[kIndex].serves(kSums)) {
    return tile_kernel<kSums, kIndex>;
  } else {
    return nullptr;
  }
}

template <Sums kSums, size_t... kIndices>
auto kernels_for(std::index_sequence<kIndices...> /*indices*/) {
  return std::array{kernel_for<kSums, kIndices>()...};
}

template <Sums kSums>
void launch_tiles(size_t tile, const Job& job, const Context& context) {
  const auto kernels = kernels_for<kSums>(std::make_index_sequence<kTiles.size()>());
  const dim3 blocks(job.token_tiles * job.channel_tiles, job.splits);
  gpu::launch(kernels[tile], {blocks, kTiles[tile].threads(kSums), kTiles[tile].shared_bytes()}, context, job);
}

}  // namespace gemm8::impl::sm80
