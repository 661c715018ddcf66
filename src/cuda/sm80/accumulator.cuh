// The mainloop's arithmetic: from a stage in shared memory to a warp's sums.
#pragma once

#include "cuda/sm80/ring.cuh"

namespace gemm8::impl::sm80 {

// A warp's part of the tile, as fragments of 16 channels x 8 tokens. Element e of a lane's fragment is channel
// lane / 4 + 8 (e / 2), token 2 (lane % 4) + e % 2.
template <class S>
class Accumulator {
 public:
  __device__ __forceinline__ Accumulator(uint32_t ring, const Matrix& w, int first_channel) {
    constexpr int kWarpsDown = S::kChannels / S::kWarpChannels;
    const int lane = threadIdx.x % 32;
    const int warp = S::kTeams > 1 ? threadIdx.x / 32 % S::kTeamWarps : threadIdx.x / 32;
    const int top = warp % kWarpsDown * S::kWarpChannels;
    const int left = warp / kWarpsDown * S::kWarpTokens;
    channel_ = top + lane / 4;
    token_ = left + 2 * (lane % 4);
    w_row_ = ring + (top + lane % 16) * S::kDepth + 16 * (lane / 16 ^ lane % 8);
    a_row_ = ring + S::kWeightBytes + (left + lane % 8) * S::kDepth + 16 * (lane / 8 ^ lane % 8);
    a_pair_ = ring + S::kWeightBytes + (left + lane % 8 + lane / 16 * 8) * S::kDepth + 16 * (lane / 8 % 2 ^ lane % 8);
    if constexpr (S::kUnaligned) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {  // rows 16 apart are equally misaligned
        const int row = channel_ + 8 * i;
        const uint32_t skip = (reinterpret_cast<uintptr_t>(w.data) + (first_channel + row) * w.row_stride) % 16;
        w_words_[i] = ring + row * S::kPitch + skip / 4 * 4 + 4 * (lane % 4);
        w_shifts_[i] = 8 * skip;
      }
    }
  }

  // `scales` is null unless they come by cell.
  __device__ __forceinline__ void add_cell(int stage, int cell, const float* scales) {
    const uint32_t offset = stage * S::kStageBytes + cell * kScaleBlock;
    if constexpr (S::kExact) {
#pragma unroll
      for (int turn = 0; turn < 2 / S::kTeams; ++turn) {
        const int half = turn + team();
        uint4 a[kAcross];
        load_tokens(a, offset, half);
#pragma unroll
        for (int i = 0; i < kDown; ++i) multiply_half(totals_[i], a, offset, i, half);
      }
    } else {
      uint4 a[2][kAcross];
      load_tokens(a[0], offset, 0);
      load_tokens(a[1], offset, 1);
#pragma unroll
      for (int i = 0; i < kDown; ++i) {
        typename S::Partial partials[kAcross][4] = {};
        multiply_half(partials, a[0], offset, i, 0);
        multiply_half(partials, a[1], offset, i, 1);
        if (scales == nullptr) {
          for_each_in_row(i, [&](int j, int e, int, int) { totals_[i][j][e] += value_of(partials[j][e]); });
        } else {
          for_each_in_row(i, [&](int j, int e, int channel, int token) {
            totals_[i][j][e] =
                scaled_sum(value_of(partials[j][e]), scales[S::kChannels + token], scales[channel], totals_[i][j][e]);
          });
        }
      }
    }
  }

  // The operands of 32 of K, for a loop that loads one slice while it multiplies another.
  struct Slice {
    uint4 w[S::kWarpChannels / 16];
    uint4 a[S::kWarpTokens / 16];  // two fragments each
  };

  __device__ __forceinline__ void load(Slice& slice, int stage, int col) const {
    const uint32_t offset = stage * S::kStageBytes;
#pragma unroll
    for (int j = 0; j < kAcross / 2; ++j) slice.a[j] = load_matrices((a_pair_ ^ col) + offset + 16 * j * S::kDepth);
#pragma unroll
    for (int i = 0; i < kDown; ++i) slice.w[i] = load_weights(offset, i, col);
  }

  __device__ __forceinline__ void add(const Slice& slice) {
#pragma unroll
    for (int i = 0; i < kDown; ++i) {
#pragma unroll
      for (int j = 0; j < kAcross / 2; ++j) {
        multiply(totals_[i][2 * j], slice.w[i], {slice.a[j].x, slice.a[j].y});
        multiply(totals_[i][2 * j + 1], slice.w[i], {slice.a[j].z, slice.a[j].w});
      }
    }
  }

  __device__ __forceinline__ void store(typename S::Shared& shared) const {
#pragma unroll
    for (int i = 0; i < kDown; ++i) {
      for_each_in_row(
          i, [&](int j, int e, int channel, int token) { shared.sums[team()][token][channel] = totals_[i][j][e]; });
    }
  }

 private:
  static constexpr int kDown = S::kWarpChannels / 16;
  static constexpr int kAcross = S::kWarpTokens / 8;

  __device__ __forceinline__ static int team() { return S::kTeams > 1 ? threadIdx.x / 32 / S::kTeamWarps : 0; }

  template <class Work>
  __device__ __forceinline__ void for_each_in_row(int i, const Work& work) const {
#pragma unroll
    for (int j = 0; j < kAcross; ++j) {
#pragma unroll
      for (int e = 0; e < 4; ++e) work(j, e, channel_ + 16 * i + 8 * (e / 2), token_ + 8 * j + e % 2);
    }
  }

  // A half is 64 of K. Rows start on multiples of 128 bytes, so moving along one is an XOR of the swizzled address.
  __device__ __forceinline__ void load_tokens(uint4 (&a)[kAcross], uint32_t offset, int half) const {
#pragma unroll
    for (int j = 0; j < kAcross; ++j) a[j] = load_matrices((a_row_ ^ 64 * half) + offset + 8 * j * S::kDepth);
  }

  __device__ __forceinline__ uint4 load_weights(uint32_t offset, int i, int col) const {
    offset += 16 * i * S::kPitch;
    if constexpr (S::kUnaligned) {
      const auto word = [&](int row, int chunk) {
        return load_shifted(w_words_[row] + offset + col + 16 * chunk, w_shifts_[row]);
      };
      return {word(0, 0), word(1, 0), word(0, 1), word(1, 1)};
    } else {
      return load_matrices((w_row_ ^ col) + offset);
    }
  }

  template <class Sum>
  __device__ __forceinline__ void multiply_half(Sum (&sums)[kAcross][4], const uint4 (&a)[kAcross], uint32_t offset,
                                                int i, int half) const {
    const uint4 first = load_weights(offset, i, 64 * half);
    const uint4 second = load_weights(offset, i, 64 * half + 32);
#pragma unroll
    for (int j = 0; j < kAcross; ++j) multiply(sums[j], first, {a[j].x, a[j].y});
#pragma unroll
    for (int j = 0; j < kAcross; ++j) multiply(sums[j], second, {a[j].z, a[j].w});
  }

  typename S::Total totals_[kDown][kAcross][4] = {};
  int channel_;
  int token_;
  uint32_t w_row_;
  uint32_t a_row_;
  uint32_t a_pair_;
  uint32_t w_words_[2];  // in place of w_row_, if rows are unaligned
  uint32_t w_shifts_[2];
};

}  // namespace gemm8::impl::sm80
