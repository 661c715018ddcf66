// A router's kernels: its logits, and their top-k.
#include "cuda/device/dependency.cuh"
#include "cuda/device/top_k.cuh"
#include "cuda/host/launch.hpp"
#include "cuda/ops/operators.hpp"
#include "cuda/ops/quantize/fragment.cuh"

namespace gemm8::impl::gpu {
namespace {

__device__ __forceinline__ float with_bias(const RouterLogits& p, int64_t expert, float sum) {
  return p.bias.type != Type::kAbsent ? sum + p.bias.at(expert) : sum;
}

// ---- A few tokens: the norm and the logits in one launch ----

constexpr int kMostRowThreads = 512;
constexpr int kRowExperts = 2;

// A CTA normalizes a token, a fragment to a thread, and multiplies it by two experts' rows. The CTA after a token's
// last such one writes its sum and its codes instead.
template <Type kType>
__global__ void __launch_bounds__(kMostRowThreads, 2) norm_logits_kernel(const __grid_constant__ RouterLogits p) {
  let_next_kernel_start();
  const Quantization& input = p.input;
  const Norm& norm = input.norm;
  const Spot spot = Fragment<kType>::locate(input.x, blockIdx.y, threadIdx.x);
  const int first = kRowExperts * blockIdx.x;
  const auto row_of = [&](int i) { return Spot{min(int64_t{first + i}, p.weight.rows - 1), spot.col, spot.end}; };
  Fragment<kType>::prefetch(Matrix{norm.weight.data}, spot);
  if (norm.adds()) Fragment<kType>::prefetch(norm.residual, spot);
  for (int i = 0; i < kRowExperts; ++i) Fragment<kType>::prefetch(p.weight, row_of(i));
  wait_for_earlier_kernels();

  Fragment<kType> values, residual, factors, rows[kRowExperts];
  values.load(input.x, spot);
  if (norm.adds()) residual.load(norm.residual, spot);
  factors.load(Matrix{norm.weight.data}, spot);
  for (int i = 0; i < kRowExperts; ++i) rows[i].load(p.weight, row_of(i));
  const bool writes = blockIdx.x + 1 == gridDim.x;
  if (norm.adds()) values.add(residual);
  if (norm.adds() && writes) values.store(norm.sum, spot);
  values.normalize(inverse_rms(input, team_sum(values.dot(values), blockDim.x)), factors, norm.offset);

  if (!writes) {
    static_assert(kRowExperts == 2);
    const float2 parts = across_warps(float2{lanes_sum(values.dot(rows[0]), 32), lanes_sum(values.dot(rows[1]), 32)});
    const float2 sums{lanes_sum(parts.x, 32), lanes_sum(parts.y, 32)};
    const int64_t expert = first + threadIdx.x;
    if (threadIdx.x >= kRowExperts || expert >= p.weight.rows) return;
    static_cast<float*>(p.logits.data)[p.logits.offset(spot.row, expert)] =
        with_bias(p, expert, threadIdx.x == 0 ? sums.x : sums.y);
  } else if (input.dynamic && !input.scales.block_scaled()) {
    const float scale = input.scale_for(__uint_as_float(team_max(values.largest(), blockDim.x)));
    if (threadIdx.x == 0) input.scales.at(spot.row) = scale;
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

  __device__ __forceinline__ void load(const Matrix& matrix, int64_t row, int col) {
    const auto* from = static_cast<const uint16_t*>(matrix.data) + row * matrix.row_stride + col;
    pairs = col < matrix.cols ? *reinterpret_cast<const uint4*>(from) : uint4{};
  }

  __device__ __forceinline__ static void multiply(float (&sums)[4], const Octet (&w)[2], const Octet& x) {
#define GEMM8_MMA(type, first, second)                                                                \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                                          \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                          \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                    \
      : "r"(w[0].pairs.first), "r"(w[1].pairs.first), "r"(w[0].pairs.second), "r"(w[1].pairs.second), \
        "r"(x.pairs.first), "r"(x.pairs.second))
    if constexpr (kType == Type::kBFloat16) {
      GEMM8_MMA("bf16", x, y);
      GEMM8_MMA("bf16", z, w);
    } else {
      GEMM8_MMA("f16", x, y);
      GEMM8_MMA("f16", z, w);
    }
#undef GEMM8_MMA
  }
};

// This one takes any types and strides. A value is the sum of two tf32 numbers, so three products come near fp32's.
template <>
struct Octet<Type::kFloat32> {
  float values[8];

  __device__ __forceinline__ void load(const Matrix& matrix, int64_t row, int col) {
    uint32_t bits[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      bits[i] = col + i < matrix.cols ? load_float_bits(matrix.data, matrix.type, matrix.offset(row, col + i)) : 0;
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

// A CTA makes 16 x kDown experts' logits for 8 x kAcross tokens. No logit's bits depend on the tile.
template <Type kType, int kDown, int kAcross>
__global__ void __launch_bounds__(32 * kWarps) logits_kernel(const __grid_constant__ RouterLogits p) {
  constexpr int kSteps = kType == Type::kFloat32 ? 1 : kDown == 1 ? 4 : kDown == 2 ? 2 : 1;  // under way at once
  let_next_kernel_start();
  const Matrix& x = p.input.x;
  const int lane = static_cast<int>(threadIdx.x % 32);
  const int warp = static_cast<int>(threadIdx.x / 32);
  const auto expert_tiles = static_cast<unsigned>(ceil_div(p.weight.rows, 16 * kDown));
  const int64_t first_expert = blockIdx.x % expert_tiles * 16 * kDown;
  const int64_t first_token = int64_t{blockIdx.x / expert_tiles} * 8 * kAcross;
  const auto expert = [&](int i) { return min(first_expert + 8 * i + lane / 4, p.weight.rows - 1); };
  if (kDown == 1 && first_token == 0) {
    const int step = 128 / bytes_of(p.weight.type);
    for (int col = step * (4 * warp + lane % 4); col < p.weight.cols; col += step * 4 * kWarps) {
      for (int i = 0; i < 2; ++i)
        prefetch_to_l2(advanced(p.weight.data, p.weight.type, p.weight.offset(expert(i), col)));
    }
  }
  wait_for_earlier_kernels();

  float sums[kDown][kAcross][4]{};
#pragma unroll 1
  for (int first = 32 * warp; first < x.cols; first += 32 * kWarps * kSteps) {
    Octet<kType> rows[kSteps][kDown][2], tokens[kSteps][kAcross];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int col = first + 32 * kWarps * step + 8 * (lane % 4);
#pragma unroll
      for (int i = 0; i < 2 * kDown; ++i) rows[step][i / 2][i % 2].load(p.weight, expert(i), col);
#pragma unroll
      for (int i = 0; i < kAcross; ++i) tokens[step][i].load(x, min(first_token + 8 * i + lane / 4, x.rows - 1), col);
    }
#pragma unroll
    for (int i = 0; i < kSteps * kDown * kAcross; ++i) {
      const int step = i / (kDown * kAcross), down = i / kAcross % kDown, across = i % kAcross;
      Octet<kType>::multiply(sums[down][across], rows[step][down], tokens[step][across]);
    }
  }

  __shared__ float parts[kWarps][8 * kAcross][16];
#pragma unroll
  for (int down = 0; down < kDown; ++down) {
    if (down > 0) __syncthreads();
#pragma unroll
    for (int i = 0; i < 4 * kAcross; ++i) {
      parts[warp][i / 4 * 8 + lane % 4 * 2 + i % 2][lane / 4 + i / 2 % 2 * 8] = sums[down][i / 4][i % 4];
    }
    __syncthreads();
    for (int i = static_cast<int>(threadIdx.x); i < 128 * kAcross; i += 32 * kWarps) {
      float sum = 0;
#pragma unroll
      for (const auto& part : parts) sum += part[i / 16][i % 16];
      const int64_t token = first_token + i / 16;
      const int64_t id = first_expert + 16 * down + i % 16;
      if (token >= x.rows || id >= p.weight.rows) continue;
      static_cast<float*>(p.logits.data)[p.logits.offset(token, id)] = with_bias(p, id, sum);
    }
  }
}

template <Type kType, int kDown, int kAcross>
void launch_logits(const RouterLogits& problem, const Context& context) {
  const dim3 blocks(ceil_div(problem.weight.rows, 16 * kDown) * ceil_div(problem.logits.rows, 8 * kAcross));
  launch(logits_kernel<kType, kDown, kAcross>, {.blocks = blocks, .threads = 32 * kWarps, .among_gemms = kDown < 4},
         context, problem);
}

// The largest tile that leaves most multiprocessors a CTA.
template <Type kType>
void launch_logits(const RouterLogits& problem, const Context& context) {
  const int64_t each = problem.logits.rows * problem.logits.cols / context.hardware.multiprocessors;
  if (each < 256) return launch_logits<kType, 1, 1>(problem, context);
  if constexpr (kType != Type::kFloat32) {
    if (each >= 3000) return launch_logits<kType, 4, 8>(problem, context);
  }
  launch_logits<kType, 2, 2>(problem, context);
}

// ---- The top-k ----

constexpr int kTopKWarps = 4;

__global__ void __launch_bounds__(32 * kTopKWarps) top_k_kernel(const __grid_constant__ TopK p) {
  let_next_kernel_start();
  const int64_t token = int64_t{blockIdx.x} * kTopKWarps + threadIdx.x / 32;
  const int slot = static_cast<int>(threadIdx.x % 32);
  const Vector& bias = p.router.correction_bias;
  if (bias.type != Type::kAbsent && blockIdx.x == 0) {
    for (int64_t id = threadIdx.x; id < p.router.logits.cols; id += blockDim.x) {
      prefetch_to_l2(advanced(bias.data, bias.type, id * bias.stride));
    }
  }
  wait_for_earlier_kernels();
  if (token >= p.ids.rows) return;
  const Slot chosen = top_k_of<kMostRoutedExperts>(p.router, token);
  if (slot >= p.ids.cols) return;
  static_cast<int32_t*>(p.ids.data)[p.ids.offset(token, slot)] = chosen.id;
  static_cast<float*>(p.weights.data)[p.weights.offset(token, slot)] = chosen.weight;
}

bool has_halves_like(const Matrix& weight, const Matrix& x) {
  return bytes_of(x.type) == 2 && weight.type == x.type && x.cols % 8 == 0 && weight.has_aligned_rows() &&
         x.has_aligned_rows();
}

}  // namespace

void router_logits(const RouterLogits& problem, const Context& context) {
  const Quantization& input = problem.input;
  RouterLogits plain = problem;
  if (input.prologue == Prologue::kRmsNorm) {
    const dim3 blocks(ceil_div(problem.weight.rows, kRowExperts) + 1, input.x.rows);
    const int64_t threads = round_up(ceil_div(input.x.cols, kScaleBlock) * kGroupLanes, 32);
    if (!problem.batch_invariant && !input.norm.in_place && has_halves_like(problem.weight, input.x) &&
        is_dense(input) && threads <= kMostRowThreads &&
        blocks.x * input.x.rows <= 4 * context.hardware.multiprocessors) {
      return launch(
          input.x.type == Type::kBFloat16 ? norm_logits_kernel<Type::kBFloat16> : norm_logits_kernel<Type::kFloat16>,
          {.blocks = blocks, .threads = static_cast<int>(threads), .among_gemms = true}, context, problem);
    }
    quantize(input, context);
    plain.input.x = input.normalized;
  }
  if (!has_halves_like(plain.weight, plain.input.x)) return launch_logits<Type::kFloat32>(plain, context);
  plain.weight.type == Type::kBFloat16 ? launch_logits<Type::kBFloat16>(plain, context)
                                       : launch_logits<Type::kFloat16>(plain, context);
}

void top_k(const TopK& problem, const Context& context) {
  const dim3 blocks(ceil_div(problem.ids.rows, kTopKWarps));
  launch(top_k_kernel, {.blocks = blocks, .threads = 32 * kTopKWarps, .among_gemms = true}, context, problem);
}

}  // namespace gemm8::impl::gpu
