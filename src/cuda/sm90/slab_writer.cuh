// Ends a tile of the tile family without stopping the pipeline. Each warp works alone on its 16 tokens: it lays out a
// slab of 128 bytes a token in shared memory, and leaves the rest to TMA.
#pragma once

#include "cuda/sm90/multiplier.cuh"

namespace gemm8::impl::sm90 {

template <Shape kShape>
class SlabWriter {
 public:
  __device__ __forceinline__ explicit SlabWriter(const Block<kShape>& block)
      : block_(block), p_(block.p), out_(block.p.product.out) {
    if (p_.stores_by_tma && block.warp == 0 && elect_one()) {
      prefetch_map(p_.slab);
      if (kShape.width % 64 != 0) prefetch_map(p_.last_slab);
    }
  }

  // With `defer`, TMA is only told of the slabs once the next tile has started, by `go_on`.
  __device__ __forceinline__ void store(const Totals<kShape>& totals, Tile tile, bool defer) {
    tile_ = {tile.token + 16 * block_.warp, tile.channel};
    defer_ = defer && p_.stores_by_tma;
    if (elect_one()) wait_for_stores<0>();
    __syncwarp();
    token_scales_[0] = block_.control().token_scales[16 * block_.warp + lane() / 4];
    token_scales_[1] = block_.control().token_scales[16 * block_.warp + lane() / 4 + 8];
    if (out_.type == Type::kBFloat16) {
      store_narrow<Type::kBFloat16>(totals);
    } else if (out_.type == Type::kFloat16) {
      store_narrow<Type::kFloat16>(totals);
    } else {
      store_wide(totals);
    }
  }

  // Runs beside each step of the next tile. All blocks end their tiles at about the same time, and memory takes a few
  // steps to absorb the staged slabs; only then is there room for those that wait in registers.
  __device__ __forceinline__ void go_on(int step) {
    if (defer_) [[unlikely]] {
      defer_ = false;
      ship<0, kStaged>();
    }
    if (kShape.holds_results() && holding_ && step == min(3, block_.depth.count - 1)) [[unlikely]] {
      send_held();
    }
  }

  __device__ __forceinline__ void finish() {
    if (kShape.holds_results() && holding_) send_held();
    if (elect_one()) wait_for_stores<0>();
  }

 private:
  static constexpr int kStaged = kShape.holds_results() ? 2 : ceil_div(kShape.width, 64);

  __device__ __forceinline__ static constexpr int cols_of(int slab) { return std::min(64, kShape.width - 64 * slab); }

  // A full slab is swizzled as TMA's descriptor says. What the tile's width leaves over is not.
  template <int kRowBytes>
  __device__ __forceinline__ static int place(int row, int byte) {
    return row * kRowBytes + (kRowBytes == 128 ? byte ^ (row % 8 * 16) : byte);
  }

  __device__ __forceinline__ std::byte* staging() const {
    return block_.memory() + p_.layout.results + block_.warp * p_.layout.results_per_warp;
  }

  // The results for sums 4 * group to 4 * group + 3: two channels of one token, then of the token eight further.
  __device__ __forceinline__ float4 results(const Totals<kShape>& totals, int group) const {
    const ChannelPair pair = block_.control().channels[4 * group + lane() % 4];
    const auto result = [&](int i) {
      return result_of<kShape>(totals[4 * group + i], token_scales_[i / 2], pair.scale[i % 2], pair.bias[i % 2]);
    };
    return {result(0), result(1), result(2), result(3)};
  }

  template <Type kType, int kSlab = 0>
  __device__ __forceinline__ void store_narrow(const Totals<kShape>& totals) {
    constexpr bool kHeld = kSlab >= kStaged;
    uint32_t fresh[16];
    uint32_t(&packed)[16] = kHeld ? held_[kSlab % 2] : fresh;
#pragma unroll
    for (int group = 0; group < cols_of(kSlab) / 8; ++group) {
      const float4 values = results(totals, 8 * kSlab + group);
      packed[2 * group] = pack<kType>(values.x, values.y);
      packed[2 * group + 1] = pack<kType>(values.z, values.w);
    }
    if constexpr (kHeld) {
      holding_ = true;
    } else {
      send<kSlab>(packed);
    }
    if constexpr (64 * (kSlab + 1) < kShape.width) store_narrow<kType, kSlab + 1>(totals);
  }

  template <int kSlab>
  __device__ __forceinline__ void send(const uint32_t (&packed)[16]) const {
    constexpr int kCols = cols_of(kSlab);
    std::byte* slab = staging() + kSlab % kStaged * kSlabBytes;
#pragma unroll
    for (int i = 0; i < kCols / 16; ++i) {
      store_matrices(shared_address(slab) + place<2 * kCols>(lane() % 16, 32 * i + 16 * (lane() / 16)), packed + 4 * i);
    }
    if (!p_.stores_by_tma) [[unlikely]] {
      copy_out<uint16_t, kCols>(slab, 64 * kSlab);
    } else if (!defer_) {
      ship<kSlab, kSlab + 1>();
    }
  }

  template <int kFirst, int kEnd>
  __device__ __forceinline__ void ship() const {
    fence_before_tma();
    __syncwarp();
    if (elect_one()) {
#pragma unroll
      for (int slab = kFirst; slab < kEnd; ++slab) {
        store_box(cols_of(slab) == 64 ? p_.slab : p_.last_slab, tile_.channel + 64 * slab, tile_.token,
                  shared_address(staging() + slab % kStaged * kSlabBytes));
      }
    }
  }

  __device__ __forceinline__ void send_held() {
    if constexpr (kShape.holds_results()) {
      holding_ = false;
      if (elect_one()) wait_for_stores<1>();
      __syncwarp();
      send<2>(held_[0]);
      if (elect_one()) wait_for_stores<1>();
      __syncwarp();
      send<3>(held_[1]);
    }
  }

  template <int kSlab = 0>
  __device__ __forceinline__ void store_wide(const Totals<kShape>& totals) const {
    constexpr int kCols = std::min(32, kShape.width - 32 * kSlab);
    std::byte* slab = staging();
#pragma unroll
    for (int group = 0; group < kCols / 8; ++group) {
      const float4 values = results(totals, 4 * kSlab + group);
      const int byte = 32 * group + 8 * (lane() % 4);
      *reinterpret_cast<float2*>(slab + place<4 * kCols>(lane() / 4, byte)) = {values.x, values.y};
      *reinterpret_cast<float2*>(slab + place<4 * kCols>(lane() / 4 + 8, byte)) = {values.z, values.w};
    }
    copy_out<float, kCols>(slab, 32 * kSlab);
    if constexpr (32 * (kSlab + 1) < kShape.width) store_wide<kSlab + 1>(totals);
  }

  // For a result of any strides and alignment.
  template <class Element, int kCols>
  __device__ __forceinline__ void copy_out(const std::byte* slab, int first_col) const {
    const int rows = min(16, static_cast<int>(out_.rows) - tile_.token);
    const int cols = min(kCols, static_cast<int>(out_.cols) - tile_.channel - first_col);
    Element* to = static_cast<Element*>(out_.data) + out_.offset(tile_.token, tile_.channel + first_col + lane());
    __syncwarp();
#pragma unroll 1
    for (int first_row = 0; first_row < rows; first_row += 4) {
      Element values[4][ceil_div(kCols, 32)];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
#pragma unroll
        for (int j = 0; j < ceil_div(kCols, 32); ++j) {
          const int col = min(32 * j + lane(), kCols - 1);
          values[i][j] = *reinterpret_cast<const Element*>(slab + place<kCols * sizeof(Element)>(first_row + i, col * sizeof(Element)));
        }
      }
#pragma unroll
      for (int i = 0; i < 4; ++i, to += out_.row_stride) {
#pragma unroll
        for (int j = 0; j < ceil_div(kCols, 32); ++j) {
          if (first_row + i < rows && 32 * j + lane() < cols) to[32 * j * out_.col_stride] = values[i][j];
        }
      }
    }
    __syncwarp();
  }

  const Block<kShape>& block_;
  const Parameters& p_;
  const Matrix& out_;
  Tile tile_{};  // this warp's corner
  float token_scales_[2];
  uint32_t held_[2][16];
  bool holding_ = false;
  bool defer_ = false;
};

}  // namespace gemm8::impl::sm90
