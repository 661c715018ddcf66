// What a first GEMM's epilogue needs to make hidden codes.
//
// Its tile has two halves of 128 weight rows: the gate's and the up projection's, or else 256 rows in order. So it
// makes one whole group of hidden values, or two if they are ungated, and their scales need no other CTA. Whatever the
// gating, the tiles' first channels go up in steps of 128, to half of the weight's rows.
#pragma once

#include "core/problems.hpp"

namespace gemm8::impl::gpu {

struct HiddenOutput {
  Activation activation;
  Scales scales;                        // written if they are by group
  const float* static_scale = nullptr;  // optional: every group's
  int row_factor = 1;                   // from a tile's channel to its first weight row
  int second_half = 0;                  // and from there to its second half

  GEMM8_HOST_DEVICE int weight_row(int channel, int index) const {
    return channel * row_factor + index % kScaleBlock + index / kScaleBlock * second_half;
  }
};

inline HiddenOutput hidden_output(const Activation& activation, const Scales& scales, const float* static_scale,
                                  int64_t inner) {
  const bool halves = activation.gating == Gating::kHalves;
  return {activation, scales, static_scale, halves ? 1 : 2, halves ? static_cast<int>(inner) : kScaleBlock};
}

inline int64_t hidden_channels(const Matrix& weight) { return ceil_div(weight.rows, 2); }

}  // namespace gemm8::impl::gpu
