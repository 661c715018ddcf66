// Ends a tile without stopping the pipeline. Each warp works alone: it scales its sums, and sends them out as slabs.
#pragma once

#include "cuda/sm90/multiplier.cuh"
#include "cuda/sm90/slabs.cuh"

namespace gemm8::impl::sm90 {

template <Shape kShape>
class SlabWriter {
 public:
  __device__ __forceinline__ explicit SlabWriter(const Block<kShape>& block)
      : block_(block), p_(block.p), slabs_(block) {}

  // Waits for the tile's scales and bias. Reading them is much of the time that `store` takes, so it starts here.
  __device__ __forceinline__ void before_end() {
    send_held();
    wait_for_phase(block_.factors_full(), parity_);
    parity_ ^= 1;
    if constexpr (kShape.sums != Sums::kGrouped) read_token_scales(block_.warp);
#pragma unroll
    for (int group = 0; group < kReadEarly; ++group) early_[group] = read_factors(group);
    if constexpr (kShape.has_senders()) {
      if (block_.sends()) wait_for_phase(block_.slabs_empty(block_.warp / 4), parity_);
    } else {
      slabs_.wait_for_space();
    }
  }

  __device__ __forceinline__ void store(const Totals<kShape>& totals, Tile tile, bool more_tiles) {
    aim_factors(tile, block_.warp / 4);
    if (more_tiles && block_.sends()) return hand_to_senders(totals, tile);
    slabs_.aim_at(tile, block_.warp);
    // Nothing hides a block's last stores, so each slab leaves as soon as it is ready.
    if (kSlabs > 1 && !more_tiles && slabs_.uses_tma()) return stage_in_turn<true>(totals);
    Results results;
    work_out(results, totals);
    arrive(block_.factors_empty());
    write(results, more_tiles && !kShape.has_senders());
  }

  // For a relay, whose factors have been waited for. The staging space is the other warpgroup's again afterwards.
  __device__ __forceinline__ void store_bands(const Totals<kShape> (&bands)[2], Tile tile) {
#pragma unroll
    for (int band = 0; band < 2; ++band) {
      const int strip = 4 * band + block_.warp % 4;
      read_token_scales(strip);
      if constexpr (kShape.shifts()) {  // whole bands of results would not fit the registers
        aim_factors(tile, band);
        slabs_.use_space(strip);
        stage_in_turn<false>(bands[band]);
        if (band == 1) arrive(block_.factors_empty());
        slabs_.aim_at(tile, strip);
        slabs_.template send<0, kSlabs>();
        continue;
      }
      Results results;
      work_out(results, bands[band]);
      if (band == 1) arrive(block_.factors_empty());
      if (band == 1 && kShape.shares_staging()) slabs_.wait_for_space();
      slabs_.use_space(kShape.shares_staging() ? block_.warp % 4 : strip);
      slabs_.aim_at(tile, strip);
      write(results, false);
    }
    slabs_.wait_for_space();
  }

  __device__ __forceinline__ void after_start() {
    if (!kShape.has_senders() && deferred_) slabs_.template send<0, kStaged>();
  }

  // All blocks end their tiles at about the same time, and memory takes a few steps of the next to absorb the staged
  // slabs. Only then is there room for those that wait in registers.
  __device__ __forceinline__ void beside(int step) {
    if (step == 3) send_held();
  }

  __device__ __forceinline__ void finish() {
    send_held();
    slabs_.wait_for_space();
  }

 private:
  using Results = float[kShape.width / 2];
  static constexpr int kSlabs = Slabs<kShape>::kCount;
  static constexpr int kStaged = Slabs<kShape>::kStaged;
  // Groups of eight channels whose factors there are registers for, beside wgmma's.
  static constexpr int kReadEarly =
      kShape.sums == Sums::kDirect && !kShape.relays() ? std::min(kShape.width / 8, 14) : 0;

  __device__ __forceinline__ Type out_type() const { return p_.product.out.type; }

  __device__ __forceinline__ void read_token_scales(int strip) {
    const uint32_t scales = block_.base + offsetof(Control<kShape>, token_scales) + 4 * (16 * strip + lane() / 4);
    token_scales_[0] = load_float(scales);
    token_scales_[1] = load_float(scales + 4 * 8);
  }

  __device__ __forceinline__ void aim_factors(Tile tile, int band) {
    static_assert(!kShape.shifts() || kReadEarly == 0);
    if (kShape.shifts()) first_pair_ = p_.shifting.first_row(tile, band) / 2;
  }

  __device__ __forceinline__ ChannelPair read_factors(int group) const {
    const uint32_t first = block_.base + offsetof(Control<kShape>, channels);
    return bit_cast<ChannelPair>(load_shared(first + sizeof(ChannelPair) * (first_pair_ + 4 * group + lane() % 4)));
  }

  template <int kFirstCol = 0, int kEndCol = kShape.width>
  __device__ __forceinline__ void work_out(Results& results, const Totals<kShape>& totals) const {
    if constexpr (kShape.sums == Sums::kGrouped) {
      memcpy(results, totals, sizeof results);
      if (p_.product.bias.data == nullptr) return;
    }
#pragma unroll
    for (int group = kFirstCol / 8; group < kEndCol / 8; ++group) {
      const ChannelPair pair = group < kReadEarly ? early_[group] : read_factors(group);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        results[4 * group + i] =
            result_of<kShape>(totals[4 * group + i], token_scales_[i / 2], pair.scale[i % 2], pair.bias[i % 2]);
      }
    }
  }

  template <Type kType>
  __device__ __forceinline__ static void pack_slab(uint32_t (&packed)[16], const Results& results, int slab) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      if (4 * i < Slabs<kShape>::cols_of(slab))
        packed[i] = pack<kType>(results[32 * slab + 2 * i], results[32 * slab + 2 * i + 1]);
    }
  }

  template <Type kType>
  __device__ __forceinline__ void pack_slabs(const Results& results) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      uint32_t fresh[16];
      uint32_t(&packed)[16] = slab < kStaged ? fresh : held_[slab % 2];
      pack_slab<kType>(packed, results, slab);
      if (slab < kStaged) slabs_.stage(slab, packed);
    }
  }

  __device__ __forceinline__ void hand_to_senders(const Totals<kShape>& totals, Tile tile) {
    Results results;
    work_out(results, totals);
    arrive(block_.factors_empty());
    out_type() == Type::kBFloat16 ? pack_slabs<Type::kBFloat16>(results) : pack_slabs<Type::kFloat16>(results);
    arrive(block_.slabs_full(block_.warp / 4));
    if (!p_.stores_by_tma) [[unlikely]] {
      slabs_.copy_own_rows(tile);
    }
  }

  // So that no path keeps the registers.
  __device__ __forceinline__ void hold_nothing() {
    if constexpr (kShape.holds_results()) memset(held_, 0, sizeof held_);
  }

  template <bool kSends, int kSlab = 0>
  __device__ __forceinline__ void stage_in_turn(const Totals<kShape>& totals) {
    Results results;
    uint32_t packed[16];
    work_out<64 * kSlab, 64 * kSlab + Slabs<kShape>::cols_of(kSlab)>(results, totals);
    out_type() == Type::kBFloat16 ? pack_slab<Type::kBFloat16>(packed, results, kSlab)
                                  : pack_slab<Type::kFloat16>(packed, results, kSlab);
    if constexpr (kSlab >= kStaged) slabs_.template wait_for_space<kStaged - 1>();
    slabs_.stage(kSlab, packed);
    if (kSends) slabs_.template send_by_tma<kSlab, kSlab + 1>();
    if constexpr (kSlab + 1 < kSlabs) stage_in_turn<kSends, kSlab + 1>(totals);
    hold_nothing();
  }

  __device__ __forceinline__ void write(const Results& results, bool defer) {
    if (!kShape.shifts() && out_type() == Type::kFloat32) [[unlikely]] {
      slabs_.store_floats(results);
      hold_nothing();
    } else {
      out_type() == Type::kBFloat16 ? pack_slabs<Type::kBFloat16>(results) : pack_slabs<Type::kFloat16>(results);
      holding_ = kShape.holds_results();
      deferred_ = defer;
      if (!deferred_) slabs_.template send<0, kStaged>();
    }
  }

  __device__ __forceinline__ void send_held() {
    if constexpr (kShape.holds_results()) {
      if (!holding_) return;
      holding_ = false;
      slabs_.wait_for_space();
      slabs_.stage(2, held_[0]);
      slabs_.stage(3, held_[1]);
      slabs_.template send<2, kSlabs>();
    }
  }

  const Block<kShape>& block_;
  const Parameters& p_;
  Slabs<kShape> slabs_;
  uint32_t parity_ = 0;
  int first_pair_ = 0;
  float token_scales_[2]{};
  ChannelPair early_[std::max(kReadEarly, 1)];
  uint32_t held_[2][16];
  bool holding_ = false;
  bool deferred_ = false;  // the staged slabs are sent only once the next tile has started
};

}  // namespace gemm8::impl::sm90
