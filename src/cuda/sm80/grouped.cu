// A block makes one tile of one group, with the dense kernel's pipeline and mainloop. It takes any layout: aligned rows
// come by cp.async, and all others by the byte. MXFP4 weights are widened on their way to shared memory.
//
// For an expert layer's first GEMM, a block runs the mainloop twice: on the tile's first 128 rows, whose results it
// keeps in registers, and on its second. In the epilogue a warp has one token's 128 channels, four to a lane.
#include "cuda/device/accesses.cuh"
#include "cuda/device/dependency.cuh"
#include "cuda/device/hidden.cuh"
#include "cuda/host/launch.hpp"
#include "cuda/sm80/accumulator.cuh"
#include "cuda/sm80/grouped.hpp"
#include "numeric/epilogue.hpp"
#include "numeric/mxfp4.hpp"

namespace gemm8::impl::sm80 {
namespace {

// A thread's part in copying `kRows` rows that may lie anywhere: one chunk of every kPass-th row.
template <class S, int kRows>
class GatheringLoader {
 public:
  // The tile's row r is the matrix's row source_of(r). Rows from `count` on are left as they are.
  template <class SourceOf>
  __device__ __forceinline__ GatheringLoader(const Matrix& matrix, int count, uint32_t ring, const SourceOf& source_of)
      : aligned_(matrix.has_aligned_rows()) {
    const int row = static_cast<int>(threadIdx.x) / kChunks;
    target_ = ring + row * kScaleBlock + 16 * (chunk() ^ row % 8);
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const int own = row + turn * kPass;
      rows_[turn] =
          own < count ? static_cast<const uint8_t*>(matrix.data) + source_of(own) * matrix.row_stride : nullptr;
    }
  }

  // Columns beyond the matrix become zeros.
  __device__ __forceinline__ void load(const Matrix& matrix, int step, int stage) const {
    const int col = step * kScaleBlock + 16 * chunk();
    const int bytes = static_cast<int>(matrix.cols) - col;
    const uint32_t target = target_ + stage * S::kStageBytes;
    if (aligned_ && bytes >= 16) {
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        if (rows_[turn] != nullptr) gpu::copy_async_piece(target + turn * kPass * kScaleBlock, rows_[turn] + col);
      }
      return;
    }
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if (rows_[turn] == nullptr) continue;
      const uint8_t* from = rows_[turn] + col * matrix.col_stride;
#pragma unroll 1
      for (int first = 0; first < 16; first += 8) {
        uint64_t word = 0;
#pragma unroll
        for (int i = 0; i < 8; ++i, from += matrix.col_stride)
          word |= uint64_t{first + i < bytes ? *from : 0U} << 8 * i;
        asm volatile("st.shared.b64 [%0], %1;" ::"r"(target + turn * kPass * kScaleBlock + first), "l"(word)
                     : "memory");
      }
    }
  }

 private:
  static constexpr int kChunks = kScaleBlock / 16;
  static constexpr int kPass = S::kThreads / kChunks;
  static constexpr int kTurns = ceil_div(kRows, kPass);
  static_assert(S::kDepth == kScaleBlock && kPass % 8 == 0);

  __device__ __forceinline__ static int chunk() { return static_cast<int>(threadIdx.x) % kChunks; }

  bool aligned_;
  uint32_t target_;
  const uint8_t* rows_[kTurns];
};

// The same for `count` rows of MXFP4 from `first` on, which starts a strip.
template <class S>
__device__ __forceinline__ void widen_stage(const Matrix& w, int first, int count, int step, uint32_t stage) {
  for (int index = static_cast<int>(threadIdx.x); index < count * (kScaleBlock / 16); index += S::kThreads) {
    const int row = index / (kScaleBlock / 16);
    const int chunk = index % (kScaleBlock / 16);
    const int col = step * kScaleBlock + 16 * chunk;
    const auto* strip = static_cast<const uint8_t*>(w.data) + w.offset((first + row) / mxfp4::kStripRows, 0);
    std::array<uint32_t, 4> codes{};
    if (col < w.cols) codes = mxfp4::widen_piece(strip, row % mxfp4::kStripRows, col);
    gpu::accesses::store_shared(stage + row * kScaleBlock + 16 * (chunk ^ row % 8), impl::bit_cast<float4>(codes));
  }
}

// What a block multiplies in one run of the mainloop.
struct Operands {
  const GemmProblem& gemm;
  const int* token_of_row;
  int first_row;  // of the result
  int rows;
  int first_channel;  // of the weight
  int channels;

  __device__ __forceinline__ int64_t token(int row) const {
    return token_of_row != nullptr ? token_of_row[first_row + row] : first_row + row;
  }
};

// Leaves the tile's sums in shared memory.
template <class S>
__device__ __forceinline__ void mainloop(const Operands& in, typename S::Shared& shared) {
  static_assert(S::kThreads >= S::kRows, "a thread copies one scale of a stage");
  const GemmProblem& gemm = in.gemm;
  const auto ring = static_cast<uint32_t>(__cvta_generic_to_shared(&shared));
  const GatheringLoader<S, S::kChannels> weights(gemm.w, in.channels, ring,
                                                 [&](int row) { return int64_t{in.first_channel} + row; });
  const GatheringLoader<S, S::kTokens> tokens(gemm.a, in.rows, ring + S::kWeightBytes,
                                              [&](int row) { return in.token(row); });

  const bool block_scaled = !S::kExact && gemm.block_scaled();
  const int own = static_cast<int>(threadIdx.x);
  const float* scale = nullptr;
  if (block_scaled && own < in.channels) {
    scale = &gemm.scale_w.at(in.first_channel + own);
  } else if (block_scaled && own >= S::kChannels && own - S::kChannels < in.rows) {
    scale = &gemm.scale_a.at(in.token(own - S::kChannels));
  }
  const int64_t scale_step = own < S::kChannels ? gemm.scale_w.group_stride : gemm.scale_a.group_stride;

  Accumulator<S> accumulator(ring, gemm.w, in.first_channel);
  const int steps = static_cast<int>(ceil_div(gemm.k(), kScaleBlock));
  // Turn `next` fills a stage, and multiplies the one after it. The first turns only fill.
#pragma unroll 1
  for (int next = 0, stage = 0; next < steps + S::kStages - 1; ++next) {
    const bool multiplies = next >= S::kStages - 1;
    if (multiplies) {
      wait_for_copies<S::kStages - 2>();
      __syncthreads();
    }
    if (next < steps) {
      if (!std::is_same_v<typename S::Partial, int32_t> && gemm.w.type == Type::kMxfp4) {
        widen_stage<S>(gemm.w, in.first_channel, in.channels, next, ring + stage * S::kStageBytes);
      } else {
        weights.load(gemm.w, next, stage);
      }
      tokens.load(gemm.a, next, stage);
      if (scale != nullptr) copy_async(&shared.scales[stage][0][own], scale + next * scale_step);
    }
    commit_copies();
    stage = stage + 1 < S::kStages ? stage + 1 : 0;
    if (multiplies) accumulator.add_cell(stage, 0, block_scaled ? shared.scales[stage][0] : nullptr);
  }
  __syncthreads();
  accumulator.store(shared);
  __syncthreads();
}

// A lane's four channels, from sums to unrounded results. Those beyond the weight give zeros.
template <class S>
class Epilogue {
 public:
  __device__ __forceinline__ explicit Epilogue(const Operands& in) : in_(in) {
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      const int64_t channel = int64_t{in.first_channel} + min(quad() + i, in.channels - 1);
      if (!in.gemm.block_scaled()) channels_[i].scale = in.gemm.scale_w.at(channel);
      channels_[i].bias = in.gemm.bias_at(channel);
    }
  }

  __device__ __forceinline__ static int quad() { return static_cast<int>(threadIdx.x) % 32 * kQuad; }

  __device__ __forceinline__ void results(const typename S::Shared& shared, int row, float (&values)[kQuad]) const {
    const TokenTerms token{in_.gemm.block_scaled() ? 1 : in_.gemm.scale_a.at(in_.token(row))};
    using Quad = std::conditional_t<S::kExact, int4, float4>;
    const Quad first = *reinterpret_cast<const Quad*>(&shared.sums[0][row][quad()]);
    typename S::Total sums[kQuad]{first.x, first.y, first.z, first.w};
    if constexpr (S::kTeams > 1) {
      const Quad second = *reinterpret_cast<const Quad*>(&shared.sums[1][row][quad()]);
      sums[0] += second.x, sums[1] += second.y, sums[2] += second.z, sums[3] += second.w;
    }
#pragma unroll
    for (int i = 0; i < kQuad; ++i) values[i] = quad() + i < in_.channels ? epilogue(sums[i], token, channels_[i]) : 0;
  }

 private:
  const Operands& in_;
  ChannelTerms channels_[kQuad];
};

__device__ __forceinline__ void store_results(const Matrix& out, int row, int channel, const float (&values)[kQuad]) {
  const auto count = static_cast<int>(out.cols) - channel;
  if (count >= kQuad && out.type != Type::kFloat32 && out.has_aligned_rows(8)) {
    const auto pair = [&](int i) {
      return out.type == Type::kFloat16 ? gpu::narrow<Type::kFloat16>(values[i], values[i + 1]).bits
                                        : gpu::narrow<Type::kBFloat16>(values[i], values[i + 1]).bits;
    };
    *reinterpret_cast<uint2*>(static_cast<uint16_t*>(out.data) + out.offset(row, channel)) = {pair(0), pair(2)};
    return;
  }
#pragma unroll
  for (int i = 0; i < kQuad; ++i) {
    if (i >= count) break;
    const int64_t offset = out.offset(row, channel + i);
    if (out.type == Type::kFloat32) {
      static_cast<float*>(out.data)[offset] = values[i];
    } else {
      static_cast<uint16_t*>(out.data)[offset] = out.type == Type::kFloat16
                                                     ? gpu::narrow<Type::kFloat16>(values[i], 0).bits
                                                     : gpu::narrow<Type::kBFloat16>(values[i], 0).bits;
    }
  }
}

// A lane has a quad of each half of the tile. This gives it eight neighbouring results of the 256 instead.
__device__ __forceinline__ void pair_up(float (&quads)[2][kQuad]) {
  const int lane = static_cast<int>(threadIdx.x % 32);
#pragma unroll
  for (int i = 0; i < kQuad; ++i) {
    const float first = quads[0][i];
    const float second = quads[1][i];
#pragma unroll
    for (int quad = 0; quad < 2; ++quad) {
      const float of_first = __shfl_sync(~0U, first, (2 * lane + quad) % 32);
      const float of_second = __shfl_sync(~0U, second, (2 * lane + quad) % 32);
      quads[quad][i] = lane < 16 ? of_first : of_second;
    }
  }
}

template <Sums kSums, size_t kIndex, class S = Shape<kSums, kIndex, GroupedTiles>>
__global__ void __launch_bounds__(S::kThreads, 1) grouped_kernel(const __grid_constant__ GroupedJob job) {
  extern __shared__ __align__(128) uint8_t shared_bytes[];
  auto& shared = *reinterpret_cast<typename S::Shared*>(shared_bytes);
  gpu::wait_for_earlier_kernels();
  if (threadIdx.x == 0) gpu::let_next_kernel_read();
  if (static_cast<int>(blockIdx.x) >= job.scheduler.count()) return;

  const gpu::WorkTile tile = job.scheduler.at(static_cast<int>(blockIdx.x), {0, 0});
  const GemmProblem gemm = job.gemm.gemm_of(tile.group);
  const auto n = static_cast<int>(gemm.n());
  constexpr int kWarps = S::kThreads / 32;
  constexpr int kTurns = S::kTokens / kWarps;
  static_assert(S::kTokens % kWarps == 0 && S::kChannels == 32 * kQuad);
  const int warp = static_cast<int>(threadIdx.x) / 32;

  float firsts[kTurns][kQuad] = {};
#pragma unroll 1
  for (int half = 0;; ++half) {
    const int first = min(job.hidden.weight_row(tile.channel, half * S::kChannels), n - 1);
    const Operands in{gemm, job.token_of_row, tile.token, tile.tokens, first, min(S::kChannels, n - first)};
    mainloop<S>(in, shared);
    const Epilogue<S> epilogue(in);
    if (!job.gated()) {
#pragma unroll 1
      for (int row = warp; row < tile.tokens; row += kWarps) {
        float values[kQuad];
        epilogue.results(shared, row, values);
        store_results(gemm.out, tile.token + row, tile.channel + Epilogue<S>::quad(), values);
      }
      return;
    }
    if (half == 1) {
      const gpu::HiddenWriter<kSums == Sums::kFp8Cells ? Type::kFp8 : Type::kInt8> writer(job.hidden, gemm.out,
                                                                                          tile.channel);
#pragma unroll 1
      for (int row = warp; row < tile.tokens; row += kWarps) {
        float results[1][2][kQuad];
        memcpy(results[0][0], firsts[0], sizeof firsts[0]);
        epilogue.results(shared, row, results[0][1]);
        if (job.hidden.activation.gating == Gating::kInterleaved) pair_up(results[0]);
        writer.write(results, tile.token + row, 0, gemm.out.rows);
#pragma unroll
        for (int turn = 1; turn < kTurns; ++turn) memcpy(firsts[turn - 1], firsts[turn], sizeof firsts[0]);
      }
      return;
    }
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if (warp + turn * kWarps < tile.tokens) epilogue.results(shared, warp + turn * kWarps, firsts[turn]);
    }
    __syncthreads();  // the sums lie where the next stages go
  }
}

template <Sums kSums>
void launch_sums(size_t tile, const GroupedJob& job, int blocks, const Context& context) {
  static_assert(GroupedTiles::kAll.size() == 2);
  const Tile& shape = GroupedTiles::kAll[tile];
  gpu::launch(tile == 0 ? grouped_kernel<kSums, 0> : grouped_kernel<kSums, 1>,
              {dim3(blocks), shape.threads(kSums), shape.shared_bytes()}, context, job);
}

}  // namespace

void launch_grouped(size_t tile, const GroupedJob& job, int blocks, const Context& context) {
  switch (sums_of(job.gemm.first)) {
    case Sums::kExact: return launch_sums<Sums::kExact>(tile, job, blocks, context);
    case Sums::kInt8Cells: return launch_sums<Sums::kInt8Cells>(tile, job, blocks, context);
    case Sums::kFp8Cells: return launch_sums<Sums::kFp8Cells>(tile, job, blocks, context);
  }
}

}  // namespace gemm8::impl::sm80
