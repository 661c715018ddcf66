// The two warps that feed the consumers: one loads operand tiles by TMA, the other scales and bias.
#pragma once

#include "cuda/sm90/block.cuh"

namespace gemm8::impl::sm90 {

// Runs in one thread.
template <Shape kShape>
class OperandLoader {
 public:
  __device__ __forceinline__ explicit OperandLoader(const Block<kShape>& block)
      : block_(block), p_(block.p), schedule_(block.p.schedule) {}

  __device__ __forceinline__ void run() {
    const int depth = block_.depth.count;
    int unit = block_.first_unit();
    aim_at(unit);
    if (schedule_.lead < 0) gpu::let_next_kernel_start();

    // Memory would idle while the kernel before this one ends. A prefetch is safe even if that one writes the weight.
    const int early = p_.product.constant_weight ? min(schedule_.stages, depth) : 0;
    const int ahead = schedule_.stages + schedule_.prefetch;
    for (int step = 0; step < early; ++step) load_weight(step, step);
    if (schedule_.flags & kRowPrefetch) {
      const int from = column(early);
      const int bytes = min(column(min(ahead, depth)), static_cast<int>(p_.product.k()) & ~15) - from;
      const int last = min(weight_row_ + schedule_.channels_per_load(), static_cast<int>(p_.product.n()));
      if (bytes > 0) {
        for (int row = weight_row_; row < last; ++row) prefetch_run(static_cast<const char*>(p_.product.w.data) + row * p_.product.w.row_stride + from, bytes, p_.prefetch_policy);
      }
    } else {
      for (int step = early; step < min(ahead, depth); ++step) prefetch_weight(step);
    }
    gpu::wait_for_earlier_kernels();

    Cursor cursor;
    for (int step = 0; step < early; ++step, cursor.advance(schedule_.stages)) load_activation(step, step);
    for (int step = early;; step = 0) {
      const bool last_unit = unit + schedule_.clusters >= p_.order.count();
      for (; step < depth; ++step, cursor.advance(schedule_.stages)) {
        if (last_unit && depth - step <= schedule_.lead) gpu::let_next_kernel_start();
        wait_for_phase(block_.empty(cursor.stage), cursor.parity ^ 1);
        load_weight(cursor.stage, step);
        load_activation(cursor.stage, step);
        if ((schedule_.flags & kRolling) && step >= schedule_.stages && step + schedule_.prefetch < depth) prefetch_weight(step + schedule_.prefetch);
      }
      if (last_unit) break;
      aim_at(unit += schedule_.clusters);
    }
    gpu::let_next_kernel_start();
  }

 private:
  // Of a multicast operand, this block loads the half that its rank names.
  __device__ __forceinline__ int half(Multicast operand, int rows) const {
    return schedule_.multicast == operand ? block_.pair_rank * (rows / 2) : 0;
  }

  __device__ __forceinline__ void aim_at(int unit) {
    const Tile tile = block_.tile(unit);
    weight_row_ = tile.channel + half(Multicast::kWeight, schedule_.channels);
    activation_row_ = tile.token + half(Multicast::kActivation, schedule_.tokens);
  }

  __device__ __forceinline__ int column(int step) const { return (block_.depth.first + step) * kStageDepth; }

  __device__ __forceinline__ void load(const CUtensorMap& map, Multicast operand, int offset, int stage, int step, int row,
                                       uint64_t policy) const {
    const uint32_t to = block_.ring() + stage * p_.layout.stage_bytes + offset;
    if (schedule_.multicast == operand) {
      multicast_box(to, map, column(step), row, block_.full(stage), policy, 3U << block_.rank_of(block_.split_rank, 0));
    } else {
      load_box(to, map, column(step), row, block_.full(stage), policy);
    }
  }

  // Also tells the barrier of all the stage's bytes, whoever loads them, and those past an edge too.
  __device__ __forceinline__ void load_weight(int stage, int step) const {
    arrive_expecting(block_.full(stage), (schedule_.channels + schedule_.tokens) * kStageDepth);
    const int offset = half(Multicast::kWeight, schedule_.channels) * kStageDepth;
    load(p_.weight, Multicast::kWeight, offset, stage, step, weight_row_, p_.weight_policy);
  }

  __device__ __forceinline__ void load_activation(int stage, int step) const {
    const int offset = p_.layout.activation + half(Multicast::kActivation, schedule_.tokens) * kStageDepth;
    load(p_.activation, Multicast::kActivation, offset, stage, step, activation_row_, p_.activation_policy);
  }

  __device__ __forceinline__ void prefetch_weight(int step) const { prefetch_box(p_.weight, column(step), weight_row_, p_.prefetch_policy); }

  const Block<kShape>& block_;
  const Parameters& p_;
  const Schedule& schedule_;
  int weight_row_ = 0;
  int activation_row_ = 0;
};

// The scales of `kCount` rows of an operand, `kSpan` apart, as a warp copies them to shared memory. Plain copies, unlike
// TMA, take scales of any strides. Rows past the operand's end repeat its last.
template <int kCount, int kSpan = 1>
class ScaleColumn {
 public:
  __device__ __forceinline__ ScaleColumn(const Scales& scales, int first_row, int64_t rows, int group) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      from_[i] = &scales.at(min(first_row + (32 * i + lane()) * kSpan, static_cast<int>(rows) - 1), group);
    }
  }

  // Each call moves on by `stride`, to the next group.
  __device__ __forceinline__ void copy(float* to, int64_t stride) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (32 * i + lane() < kCount) copy_float(shared_address(to + 32 * i + lane()), from_[i]);
      from_[i] += stride;
    }
  }

 private:
  static constexpr int kPerLane = ceil_div(kCount, 32);
  const float* from_[kPerLane];
};

template <Shape kShape>
__device__ __forceinline__ void load_group_scales(const Block<kShape>& block, Tile tile, Cursor& cursor) {
  constexpr int kSpan = kShape.scale_span();
  const Product& product = block.p.product;
  ScaleColumn<kShape.tokens()> tokens(product.scale_a, tile.token, product.m(), block.depth.first);
  ScaleColumn<kShape.channels() / kSpan, kSpan> channels(product.scale_w, tile.channel, product.n(), block.depth.first);
#pragma unroll 1
  for (int step = 0; step < block.depth.count; ++step, cursor.advance(block.p.schedule.stages)) {
    float* rows = block.stage_scales(cursor.stage);
    float* cols = rows + kShape.height();
    wait_for_phase(block.empty(cursor.stage), cursor.parity ^ 1);
    tokens.copy(kShape.swapped() ? cols : rows, product.scale_a.group_stride);
    channels.copy(kShape.swapped() ? rows : cols, product.scale_w.group_stride);
    arrive_when_copied(block.full(cursor.stage));
  }
}

// Tensor or row scales. A lane's first goes `to`, and its others `step` floats further each.
template <int kCount>
__device__ __forceinline__ void copy_scales(const Scales& scales, int first_row, int64_t rows, float* to, int step) {
  const int count = min(kCount, static_cast<int>(rows) - first_row);
  const float* from = scales.data + (first_row + lane()) * scales.row_stride;
#pragma unroll 1
  for (int i = lane(); i < count; i += 32, to += step, from += 32 * scales.row_stride) copy_float(shared_address(to), from);
}

// Every load is issued before the first is used: a short product waits for them.
template <class Bits, Shape kShape>
__device__ __forceinline__ void load_bias(const Block<kShape>& block, Tile tile) {
  constexpr int kPerLane = ceil_div(kShape.channels(), 32);
  const Product& product = block.p.product;
  Bits bits[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const int channel = tile.channel + 32 * i + lane();
    const bool present = product.bias.data != nullptr && channel < product.n();
    bits[i] = present ? static_cast<const Bits*>(product.bias.data)[channel * product.bias.stride] : 0;
  }
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const int index = 32 * i + lane();
    float bias;
    if constexpr (sizeof(Bits) == 4) {
      bias = bits[i];
    } else {
      bias = product.bias.type == Type::kFloat16 ? from_float16(bits[i]) : from_bfloat16(bits[i]);
    }
    if (index < kShape.channels()) block.control().channels[index / 2].bias[index % 2] = bias;
  }
}

template <Shape kShape>
__device__ __forceinline__ void load_factors(const Block<kShape>& block) {
  const Product& product = block.p.product;
  Control<kShape>& control = block.control();
  Cursor cursor;
  uint32_t parity = 0;
  for (int unit = block.first_unit(); unit < block.p.order.count(); unit += block.p.schedule.clusters, parity ^= 1) {
    const Tile tile = block.tile(unit);
    gpu::wait_for_earlier_kernels();
    if constexpr (kShape.sums == Sums::kGrouped) load_group_scales(block, tile, cursor);
    wait_for_phase(block.factors_empty(), parity ^ 1);
    if constexpr (kShape.sums != Sums::kGrouped) {
      copy_scales<kShape.tokens()>(product.scale_a, tile.token, product.m(), control.token_scales + lane(), 32);
      copy_scales<kShape.channels()>(product.scale_w, tile.channel, product.n(),
                                     &control.channels[lane() / 2].scale[lane() % 2], 64);
    }
    if (product.bias.type == Type::kFloat32) {
      load_bias<float>(block, tile);
    } else {
      load_bias<uint16_t>(block, tile);
    }
    wait_for_copies();
    arrive(block.factors_full());
  }
}

// All that the warps after the consumers do.
template <Shape kShape>
__device__ __forceinline__ void run_loaders(const Block<kShape>& block) {
  if (block.warp == kShape.consumer_warps()) {
    if (elect_one()) OperandLoader<kShape>(block).run();
  } else if (block.warp == kShape.consumer_warps() + 1) {
    load_factors(block);
  }
  if (block.p.schedule.split > 1) block.finish();  // the meeting after the partial sums
  block.finish();
}

}  // namespace gemm8::impl::sm90
