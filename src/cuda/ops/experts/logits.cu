// A router's logits, by two kernels for different numbers of tokens.
#include "cuda/device/dependency.cuh"
#include "cuda/device/mma_halves.cuh"
#include "cuda/host/launch.hpp"
#include "cuda/ops/operators.hpp"
#include "cuda/ops/quantize/fragment.cuh"

namespace gemm8::impl::gpu {
namespace {

__device__ __forceinline__ void write_logit(const RouterLogits& p, int64_t token, int64_t expert, float sum) {
  static_cast<float*>(p.logits.data)[p.logits.offset(token, expert)] =
      p.bias.type != Type::kAbsent ? sum + p.bias.at(expert) : sum;
}

// ---- A few tokens: the norm and the logits in one launch ----

constexpr int kMostRowThreads = 512;
constexpr int kRowExperts = 2;

__device__ __forceinline__ Spot in_weight(const RouterLogits& p, const Spot& spot, int expert) {
  return {min(int64_t{kRowExperts * blockIdx.x + expert}, p.weight.rows - 1), spot.col, spot.end};
}

// A CTA normalizes a token, a fragment to a thread, and multiplies it by two experts' rows. The CTA after a token's
// last such one writes its sum and its codes instead.
template <Type kType>
__global__ void __launch_bounds__(kMostRowThreads, 2) norm_logits_kernel(const __grid_constant__ RouterLogits p) {
  let_next_kernel_start();
  const Quantization& input = p.input;
  const Norm& norm = input.norm;
  const Spot spot = Fragment<kType>::locate(input.x, blockIdx.y, threadIdx.x);

  Fragment<kType>::prefetch(Matrix{norm.weight.data}, spot);
  if (norm.adds()) Fragment<kType>::prefetch(norm.residual, spot);
  for (int i = 0; i < kRowExperts; ++i) Fragment<kType>::prefetch(p.weight, in_weight(p, spot, i));
  wait_for_earlier_kernels();

  Fragment<kType> values, residual, factors, rows[kRowExperts];
  values.load(input.x, spot);
  if (norm.adds()) residual.load(norm.residual, spot);
  factors.load(Matrix{norm.weight.data}, spot);
  for (int i = 0; i < kRowExperts; ++i) rows[i].load(p.weight, in_weight(p, spot, i));
  const bool writes = blockIdx.x + 1 == gridDim.x;
  if (norm.adds()) values.add(residual);
  if (norm.adds() && writes) values.store(norm.sum, spot);
  values.normalize(inverse_rms(input, team_sum(values.dot(values), blockDim.x)), factors, norm.offset);

  const bool records = threadIdx.x < kRowExperts;
  if (!writes) {
    static_assert(kRowExperts == 2);
    const float2 parts = across_warps(float2{lanes_sum(values.dot(rows[0]), 32), lanes_sum(values.dot(rows[1]), 32)});
    const float2 sums{lanes_sum(parts.x, 32), lanes_sum(parts.y, 32)};
    const int64_t expert = kRowExperts * blockIdx.x + threadIdx.x;
    if (records && expert < p.weight.rows) write_logit(p, spot.row, expert, threadIdx.x == 0 ? sums.x : sums.y);
  } else if (input.dynamic && !input.scales.block_scaled()) {
    const float scale = input.scale_for(__uint_as_float(team_max(values.largest(), blockDim.x)));
    if (records) input.scales.at(spot.row) = scale;
    values.encode(Quotient(scale), input.codes, spot);
  } else {
    values.encode(Quotient(values.cell_scale(input, spot)), input.codes, spot);
  }
}

// ---- Any number of tokens: the logits on mma.sync ----

constexpr int kWarps = 8;  // which share out K

// Eight neighbouring values of a row. mma may take K in any order, as long as it is the same for both operands.
template <Type kType>
struct Octet {
  uint4 pairs;

  __device__ __forceinline__ void load(const Matrix& matrix, int64_t row, int col, int end) {
    const auto* from = static_cast<const uint16_t*>(matrix.data) + row * matrix.row_stride + col;
    pairs = col < end ? *reinterpret_cast<const uint4*>(from) : uint4{};
  }

  __device__ __forceinline__ static void multiply(float (&sums)[4], const Octet (&w)[2], const Octet& x) {
    multiply_halves<kType>(sums, {w[0].pairs.x, w[1].pairs.x, w[0].pairs.y, w[1].pairs.y}, {x.pairs.x, x.pairs.y});
    multiply_halves<kType>(sums, {w[0].pairs.z, w[1].pairs.z, w[0].pairs.w, w[1].pairs.w}, {x.pairs.z, x.pairs.w});
  }
};

// This one takes any types and strides. A value is the sum of two tf32 numbers, so three products come near fp32's.
template <>
struct Octet<Type::kFloat32> {
  float values[8];

  __device__ __forceinline__ void load(const Matrix& matrix, int64_t row, int col, int end) {
    uint32_t bits[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      bits[i] = col + i < end ? load_float_bits(matrix.data, matrix.type, matrix.offset(row, col + i)) : 0;
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = from_float_bits(bits[i], matrix.type);
  }

  __device__ __forceinline__ uint32_t part(int i, bool low) const {
    const uint32_t high = __float_as_uint(values[i]) & 0xFFFFE000U;
    return low ? __float_as_uint(values[i] - __uint_as_float(high)) : high;
  }

  __device__ __forceinline__ static void multiply(float (&sums)[4], const Octet (&w)[2], const Octet& x) {
#pragma unroll
    for (int step = 0; step < 12; ++step) {
      const int i = step / 3 * 2;
      const bool low_w = step % 3 == 0;
      const bool low_x = step % 3 == 1;
      asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
          "{%0, %1, %2, %3};"
          : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
          : "r"(w[0].part(i, low_w)), "r"(w[1].part(i, low_w)), "r"(w[0].part(i + 1, low_w)),
            "r"(w[1].part(i + 1, low_w)), "r"(x.part(i, low_x)), "r"(x.part(i + 1, low_x)));
    }
  }
};

// A CTA makes 16 x kSide experts' logits for 8 x kSide tokens. No logit's bits depend on the tile. Without a
// bound on CTAs, the compiler saves registers by waiting for each load before the next.
template <Type kType, int kSide>
__global__ void __launch_bounds__(32 * kWarps, 1) logits_kernel(const __grid_constant__ RouterLogits p) {
  constexpr int kSteps = kType == Type::kFloat32 ? 1 : 8 / kSide;  // under way at once
  let_next_kernel_start();
  const Matrix& x = p.input.x;
  const int lane = static_cast<int>(threadIdx.x % 32);
  const int warp = static_cast<int>(threadIdx.x / 32);
  const auto expert_tiles = static_cast<unsigned>(ceil_div(p.weight.rows, 16 * kSide));
  const int64_t first_expert = blockIdx.x % expert_tiles * 16 * kSide;
  const int64_t first_token = int64_t{blockIdx.x / expert_tiles} * 8 * kSide;
  const auto expert = [&](int i) { return min(first_expert + 8 * i + lane / 4, p.weight.rows - 1); };
  const int line = 128 / bytes_of(p.weight.type);
  for (int col = line * (4 * warp + lane % 4); first_token == 0 && col < p.weight.cols; col += line * 4 * kWarps) {
    for (int i = 0; i < 2 * kSide; ++i)
      prefetch_to_l2(advanced(p.weight.data, p.weight.type, p.weight.offset(expert(i), col)));
  }

  __shared__ float parts[kWarps][8 * kSide][16 * kSide + 4];
  wait_and_run(kSide == 1, [&](bool real) {
    const int end = real ? static_cast<int>(x.cols) : 0;
    float sums[kSide][kSide][4]{};
    int first = 32 * warp;
#pragma unroll 1
    do {
      Octet<kType> rows[kSteps][kSide][2], tokens[kSteps][kSide];
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const int col = first + 32 * kWarps * step + 8 * (lane % 4);
#pragma unroll
        for (int i = 0; i < 2 * kSide; ++i) rows[step][i / 2][i % 2].load(p.weight, expert(i), col, end);
#pragma unroll
        for (int i = 0; i < kSide; ++i)
          tokens[step][i].load(x, min(first_token + 8 * i + lane / 4, x.rows - 1), col, end);
      }
#pragma unroll
      for (int i = 0; i < kSteps * kSide * kSide; ++i) {
        const int step = i / (kSide * kSide), down = i / kSide % kSide, across = i % kSide;
        Octet<kType>::multiply(sums[down][across], rows[step][down], tokens[step][across]);
      }
    } while ((first += 32 * kWarps * kSteps) < end);

#pragma unroll
    for (int i = 0; i < 4 * kSide * kSide; ++i) {
      const int down = i / 4 / kSide, across = i / 4 % kSide;
      parts[warp][8 * across + lane % 4 * 2 + i % 2][16 * down + lane / 4 + i / 2 % 2 * 8] = sums[down][across][i % 4];
    }
    __syncthreads();
#pragma unroll 1
    for (int i = static_cast<int>(threadIdx.x); i < 128 * kSide * kSide; i += 32 * kWarps) {
      const int token = i / (16 * kSide), id = i % (16 * kSide);
      float sum = 0;
#pragma unroll
      for (const auto& part : parts) sum += part[token][id];
      if (real && first_token + token < x.rows && first_expert + id < p.weight.rows) {
        write_logit(p, first_token + token, first_expert + id, sum);
      }
    }
    if (!real) __syncthreads();
  });
}

// The largest tile that leaves enough multiprocessors a CTA.
template <Type kType>
void launch_logits(const RouterLogits& problem, const Context& context) {
  const Matrix& logits = problem.logits;
  const int side = logits.rows * logits.cols / context.hardware.multiprocessors < 256 ? 1 : 2;
  const dim3 tiles(ceil_div(logits.cols, 16 * side) * ceil_div(logits.rows, 8 * side));
  launch(side == 1 ? logits_kernel<kType, 1> : logits_kernel<kType, 2>,
         {.blocks = tiles, .threads = 32 * kWarps, .among_gemms = true}, context, problem);
}

}  // namespace

void router_logits(const RouterLogits& problem, const Context& context) {
  const Quantization& input = problem.input;
  RouterLogits plain = problem;
  if (input.prologue == Prologue::kRmsNorm) {
    const dim3 blocks(ceil_div(problem.weight.rows, kRowExperts) + 1, input.x.rows);
    const int64_t threads = round_up(ceil_div(input.x.cols, kScaleBlock) * kGroupLanes, 32);
    if (!problem.batch_invariant && !input.norm.in_place && problem.has_aligned_halves() && is_dense(input) &&
        threads <= kMostRowThreads && blocks.x * input.x.rows <= 4 * context.hardware.multiprocessors) {
      return launch(
          input.x.type == Type::kBFloat16 ? norm_logits_kernel<Type::kBFloat16> : norm_logits_kernel<Type::kFloat16>,
          {.blocks = blocks, .threads = static_cast<int>(threads), .among_gemms = true}, context, problem);
    }
    quantize(input, context);
    plain.input.x = input.normalized;
  }
  if (!plain.has_aligned_halves()) return launch_logits<Type::kFloat32>(plain, context);
  plain.weight.type == Type::kBFloat16 ? launch_logits<Type::kBFloat16>(plain, context)
                                       : launch_logits<Type::kFloat16>(plain, context);
}

}  // namespace gemm8::impl::gpu
