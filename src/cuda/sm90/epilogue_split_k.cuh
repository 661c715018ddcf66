// The epilogue of a block's only tile. It goes through shared memory, which transposes the tile under swap-AB, adds up
// the parts of a split K, and gives whole runs of channels.
//
// Every block of a split lays out its sums as [token][channel]. Each then takes a share of the tokens, reads all
// blocks' sums for them, and adds these in a fixed order. A thread keeps to one quad of four channels.
#pragma once

#include "cuda/sm90/epilogue_terms.cuh"
#include "cuda/sm90/mainloop.cuh"

namespace gemm8::impl::sm90 {

template <Config kConfig>
__device__ __forceinline__ void lay_out_sums(const Totals<kConfig>& totals, Total<kConfig>* sums, int warp) {
  constexpr int kPitch = kConfig.sums_pitch();
  const int row = 16 * warp + lane() / 4;
  const int col = 2 * (lane() % 4);
  auto* mine = sums + (kConfig.swapped() ? col * kPitch + row : row * kPitch + col);
#pragma unroll
  for (int i = 0; i < kConfig.width / 2; i += 2) {
    const int down = 8 * (i / 2 % 2);
    const int across = 8 * (i / 4);
    if constexpr (kConfig.swapped()) {
      mine[across * kPitch + down] = totals[i];
      mine[(across + 1) * kPitch + down] = totals[i + 1];
    } else {
      *reinterpret_cast<uint2*>(mine + down * kPitch + across) = {bit_cast<uint32_t>(totals[i]),
                                                                  bit_cast<uint32_t>(totals[i + 1])};
    }
  }
}

template <Config kConfig>
class SplitKEpilogue {
 public:
  __device__ __forceinline__ SplitKEpilogue(const Block<kConfig>& block, const WorkTile& tile)
      : block_(block), p_(block.p), out_(block.p.product.out), tile_(tile) {
    const Share share = p_.token_shares[block.rank.split];
    first_token_ = share.first;
    end_token_ = min(share.first + share.count, tile.tokens);
    channels_ = min(p_.schedule.tile.channels, static_cast<int>(out_.cols) - tile.channel);

    const int token = first_token_ + static_cast<int>(threadIdx.x / kQuads);
    const bool busy = threadIdx.x < kTokensAtOnce * kQuads && channel() < channels_;
    const int bytes = out_.type == Type::kFloat32 ? 4 : 2;
    walk_ = {token, busy ? end_token_ : 0, shared_address(sums() + token * kPitch + channel()),
             static_cast<std::byte*>(out_.data) +
                 ((tile.token + token) * out_.row_stride + tile.channel + channel()) * bytes,
             out_.row_stride * bytes * kTokensAtOnce};
    // Worked out here and now, since swap-AB has time before its mainloop and none after.
    asm volatile("" : "+r"(walk_.token), "+r"(walk_.end), "+r"(walk_.sums), "+l"(walk_.out));
  }

  // The tile's scales and bias have been delivered.
  __device__ __forceinline__ void store(const Totals<kConfig>& totals) const {
    const int split = p_.schedule.tile.split;
    block_.sync_consumers();  // the space is the pipeline's, which other warps may still multiply from
    lay_out_sums<kConfig>(totals, sums(), block_.warp);
    if (split > 1) {
      release_shared_to_cluster();
      cluster_arrive();
    }
    const ChannelPair* mine = block_.header().channels + channel() / 2;
    const ChannelPair terms[2]{mine[0], mine[1]};
    if (split == 1) {
      block_.sync_consumers();
      add_up<1>(terms);
    } else {
      cluster_wait();
      split == 2 ? add_up<2>(terms) : split <= 4 ? add_up<4>(terms) : add_up<kMaxCluster>(terms);
    }
    if (!p_.stores_quads) [[unlikely]] {
      store_elements();
    }
    block_.meet_if_split();
  }

 private:
  using Sum = Total<kConfig>;
  static constexpr int kThreads = Block<kConfig>::kConsumerThreads;
  static constexpr int kPitch = kConfig.sums_pitch();
  static constexpr int kQuads = kConfig.channels() / 4;
  static constexpr int kTokensAtOnce = kThreads / kQuads;

  // A thread's way down its quad.
  struct Walk {
    int token;
    int end;
    uint32_t sums;
    std::byte* out;
    int64_t out_step;
  };

  __device__ __forceinline__ Sum* sums() const { return reinterpret_cast<Sum*>(block_.memory() + p_.layout.results); }

  __device__ __forceinline__ static int channel() { return 4 * static_cast<int>(threadIdx.x % kQuads); }

  // For a split of up to kRanks. Another block's memory is far, so a thread keeps several loads in flight.
  template <int kRanks>
  __device__ __forceinline__ void add_up(const ChannelPair (&terms)[2]) const {
    Walk walk = walk_;
    int ranks[kRanks];  // from this block on, so that no block is read by all at once
#pragma unroll
    for (int i = 0; i < kRanks; ++i) {
      ranks[i] = block_.rank.split + i - (block_.rank.split + i >= p_.schedule.tile.split ? p_.schedule.tile.split : 0);
    }
    constexpr int kStep = 4 * kTokensAtOnce * kPitch;
    constexpr int kBatch =
        std::clamp(ceil_div(kConfig.tokens(), kRanks * kTokensAtOnce), 1, std::min(4, kMaxCluster / kRanks));
#pragma unroll 1
    for (; walk.token < walk.end; walk.token += kBatch * kTokensAtOnce, walk.sums += kBatch * kStep) {
      uint4 parts[kBatch][kRanks];
      float token_scales[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const bool inside = walk.token + i * kTokensAtOnce < walk.end;
        const uint32_t address = walk.sums + (inside ? i * kStep : 0);
        token_scales[i] = block_.header().token_scales[walk.token + (inside ? i * kTokensAtOnce : 0)];
#pragma unroll
        for (int rank = 0; rank < kRanks; ++rank) {
          parts[i][rank] = {};
          if (rank == 0) {
            parts[i][rank] = load_shared(address);
          } else if (inside && (2 * rank <= kRanks || rank < p_.schedule.tile.split)) {
            parts[i][rank] = load_from_cluster(in_block(address, ranks[rank]));
          }
        }
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i, walk.out += walk.out_step) {
        const auto result = [&](uint32_t uint4::*member, int index) {
          Sum total = bit_cast<Sum>(parts[i][0].*member);
#pragma unroll
          for (int rank = 1; rank < kRanks; ++rank) total += bit_cast<Sum>(parts[i][rank].*member);
          return result_of<kConfig>(total, token_scales[i], terms[index / 2], index % 2);
        };
        const float4 results{result(&uint4::x, 0), result(&uint4::y, 1), result(&uint4::z, 2), result(&uint4::w, 3)};
        if (walk.token + i * kTokensAtOnce < walk.end) write(results, walk.out, walk.sums + i * kStep);
      }
    }
  }

  __device__ __forceinline__ void write(float4 results, std::byte* out, uint32_t own_sums) const {
    if (!p_.stores_quads) [[unlikely]] {
      store_shared(own_sums, results);  // no other block reads this one's tokens
    } else {
      store_quad(out, out_.type, results);
    }
  }

  // For a result of any strides and alignment.
  __device__ __forceinline__ void store_elements() const {
    block_.sync_consumers();
    const auto* results = reinterpret_cast<const float*>(sums());
#pragma unroll 1
    for (int token = first_token_ + block_.warp; token < end_token_; token += kThreads / 32) {
      const int64_t row = out_.offset(tile_.token + token, tile_.channel);
#pragma unroll
      for (int i = 0; i < ceil_div(kConfig.channels(), 32); ++i) {
        const int channel = 32 * i + lane();
        const float result = results[token * kPitch + min(channel, kConfig.channels() - 1)];
        const int64_t offset = row + channel * out_.col_stride;
        const uint16_t narrow = out_.type == Type::kBFloat16 ? to_bfloat16(result) : to_float16(result);
        if (channel < channels_ && out_.type == Type::kFloat32) static_cast<float*>(out_.data)[offset] = result;
        if (channel < channels_ && out_.type != Type::kFloat32) static_cast<uint16_t*>(out_.data)[offset] = narrow;
      }
    }
  }

  const Block<kConfig>& block_;
  const DenseParameters& p_;
  const Matrix& out_;
  WorkTile tile_;
  int first_token_;  // of those in the tile that this block stores
  int end_token_;
  int channels_;
  Walk walk_;
};

}  // namespace gemm8::impl::sm90
