// Quantizes rows that are held in registers between their one read and their one write.
//
// A team of threads takes a row: a few lanes if it is short, else a block. Before a GEMM of few tokens this kernel
// is pure latency, much of it in fetching instructions that have left the caches since the layer before. So a small
// input gets a thread for each fragment, which halves the code. If its rows are too long for that and multiprocessors
// are spare, several blocks find a row's scale and each encodes a share.
#include <algorithm>
#include <bit>

#include "cuda/device/dependency.cuh"
#include "cuda/host/launch.hpp"
#include "cuda/ops/quantize/fragment.cuh"

namespace gemm8::impl::gpu {
namespace {

constexpr int kMostThreads = 1024;
constexpr int kUsualThreads = 128;

// As many as fill 32 registers, with a producer's second operand.
__host__ __device__ constexpr int fragments_per_thread(Type type, Prologue prologue, bool dense) {
  return (dense ? 8 / bytes_of(type) : 2) / (prologue == Prologue::kNone ? 1 : 2);
}

struct Rows {
  int team;
  int team_shift;  // turns a thread's index into its team's
  int teams;       // in a block
  int rehearsers;  // the first blocks, which have no rows and do not wait
  bool small;
  float most_steps;
  Quantization problem;
};

// Left to choose, the compiler saves registers by loading `up` only after it has used x.
template <Type kType, Prologue kPrologue, int kFragments, bool kDense, bool kZeroPoints>
__global__ void __launch_bounds__(kMostThreads, kPrologue != Prologue::kNone ? 1 : 0)
    rows_kernel(const __grid_constant__ Rows rows) {
  let_gemm_start();
  const Quantization& problem = rows.problem;
  const int member = threadIdx.x & ((1 << rows.team_shift) - 1);
  const bool rehearses = kPrologue == Prologue::kRmsNorm && blockIdx.x < rows.rehearsers;
  const unsigned block = blockIdx.x - (kPrologue == Prologue::kRmsNorm ? rows.rehearsers : 0);
  const int64_t row = rehearses ? problem.x.rows : block * rows.teams + (threadIdx.x >> rows.team_shift);
  const Spot first = Fragment<kType, kDense>::locate(problem.x, row, member);
  const Norm& norm = problem.norm;
  const int step = rows.team * kFragmentLength;
  const auto spot = [&](int fragment) { return Spot{row, first.col + fragment * step, first.end}; };
  const auto for_each_fragment = [&](const auto& work) {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      if (i == 0 || i * step < static_cast<int>(problem.x.cols)) work(i);
    }
  };

  if (kPrologue == Prologue::kRmsNorm && rows.small) {
    // Asked for after the wait, these would queue behind the next GEMM's early loads. All blocks share the weight.
    for_each_fragment([&](int i) {
      if (block < 2) Fragment<kType>::prefetch(Matrix{norm.weight.data}, spot(i));
      if (norm.adds()) Fragment<kType>::prefetch(norm.residual, spot(i));
    });
  } else if (rows.small) {
    for_each_fragment([&](int i) { Fragment<kType, kDense>::prefetch(problem.x, spot(i)); });
    if (member == 0 && first.end > 0) {
      prefetch_to_l2(static_cast<char*>(problem.codes.data) + row * problem.codes.row_stride);
      prefetch_to_l2(&problem.scales.at(row));
      if (kZeroPoints) prefetch_to_l2(&problem.zero_points.int32_at(row));
    }
  }
  if (!rehearses) wait_for_earlier_kernels();

  Fragment<kType, kDense> fragments[kFragments];
#pragma unroll
  for (int i = 0; i < kFragments; ++i) fragments[i].load(problem.x, spot(i));
  const float limit = problem.limit();

  if constexpr (kPrologue != Prologue::kNone) {
    Fragment<kType, kDense> factors[kFragments];
    const auto load = [&](auto& to, const Matrix& matrix) {
#pragma unroll
      for (int i = 0; i < kFragments; ++i) to[i].load(matrix, spot(i));
    };
    if constexpr (kPrologue == Prologue::kGate) {
      load(factors, problem.up);
      for_each_fragment([&](int i) { fragments[i].produce(SigmoidUnit(problem.activation), factors[i]); });
    } else {
      Fragment<kType, kDense> residuals[kFragments];
      if (norm.adds()) load(residuals, norm.residual);
      load(factors, Matrix{norm.weight.data});
      if (norm.adds()) {
        for_each_fragment([&](int i) {
          fragments[i].add(residuals[i]);
          fragments[i].store(norm.sum, spot(i));
        });
      }
      float squares[kFragments]{};
      for_each_fragment([&](int i) { squares[i] = fragments[i].dot(fragments[i]); });
      __shared__ float scratch[kFragments * kMostThreads / 32];
      const float factor = inverse_rms(problem, row_sum(squares, member, rows.team, scratch, [] { __syncthreads(); }));
      for_each_fragment([&](int i) {
        fragments[i].normalize(factor, factors[i], norm.offset);
        if (problem.normalized.type != Type::kAbsent) fragments[i].store(problem.normalized, spot(i));
      });

      if (!problem.dynamic || problem.scales.block_scaled()) {
        for_each_fragment([&](int i) {
          fragments[i].encode(Quotient(fragments[i].cell_scale(problem, spot(i))), problem.codes, spot(i));
        });
        return;
      }
    }
  }

  const auto encode_share = [&](const auto& quotient) {
    for_each_fragment([&](int i) {
      if ((i & (gridDim.y - 1)) == blockIdx.y) fragments[i].encode(quotient, problem.codes, spot(i));
    });
  };
  const bool records = member == 0 && blockIdx.y == 0 && first.end > 0;
  if constexpr (kZeroPoints) {
    if (!problem.dynamic) return encode_share(ShiftedQuotient(static_map(problem, first.end > 0 ? row : 0)));
    ValueRange range;
    for_each_fragment([&](int i) { fragments[i].widen_range(range, spot(i)); });
    const AffineMap map = dynamic_map(team_range(range, rows.team), rows.most_steps, limit, problem.min_scale);
    if (records) record_map(problem, row, map);
    return encode_share(ShiftedQuotient(map));
  }

  uint32_t largest = 0;
  for_each_fragment([&](int i) { largest = max(largest, fragments[i].largest()); });
  const float amax = __uint_as_float(team_max(largest, rows.team));
  const float scale = dynamic_scale(amax, problem.codes.type, limit, problem.min_scale);
  if (records) problem.scales.at(row) = scale;
  encode_share(Quotient(scale));
}

template <Type kType, Prologue kPrologue, bool kZeroPoints = false>
auto dense_kernel(bool spread) {
  return spread ? rows_kernel<kType, kPrologue, 1, true, kZeroPoints>
                : rows_kernel<kType, kPrologue, fragments_per_thread(kType, kPrologue, true), true, kZeroPoints>;
}

// Blocks that start during a GEMM go where there is most room, so they pile up on the few multiprocessors that it left
// idle, and end up to 2 us after the rest. The blocks of a cluster are spread out.
int cluster_for(const Quantization& problem, int64_t blocks, const Hardware& hardware) {
  if (hardware.capability != 90 || !is_small(problem.x)) return 1;
  const int most = problem.prologue == Prologue::kRmsNorm ? 8 : 2;
  const auto size = static_cast<int>(std::bit_floor<uint64_t>(std::min<int64_t>(blocks, most)));
  return hardware.clusters.at(size) > 0 ? size : 1;
}

// A GEMM of more than 64 tokens asks for its first weights all at once, and a norm's instructions would queue behind
// those. So some blocks run through them beforehand. They may not read a limit that lies in memory.
bool rehearses(const Quantization& problem) {
  return problem.prologue == Prologue::kRmsNorm && problem.x.rows > 64 && is_small(problem.x) &&
         problem.amax_limit_pointer == nullptr;
}

}  // namespace

int64_t longest_held_row(const Quantization& problem) {
  return int64_t{kMostThreads} * kFragmentLength *
         fragments_per_thread(problem.x.type, problem.prologue, is_dense(problem));
}

void quantize_rows(const Quantization& problem, const Context& context) {
  const Matrix& x = problem.x;
  const bool dense = is_dense(problem);
  const int fragments = static_cast<int>(round_up(x.cols, kScaleBlock) / kFragmentLength);
  const bool norm = problem.prologue == Prologue::kRmsNorm;
  const bool spread = is_small(x) && dense && fragments <= kMostThreads;
  int team = spread ? fragments : ceil_div(fragments, fragments_per_thread(x.type, problem.prologue, dense));
  team = team > 32 ? round_up(team, 32) : std::max<int>(kGroupLanes, std::bit_ceil<unsigned>(team));
  const int teams = team > 32 ? 1 : kUsualThreads / team;
  const int64_t blocks = ceil_div(x.rows, teams);

  int shares = 1;  // never with a residual, which one block would overwrite under another
  while (!norm && 2 * shares <= ceil_div(fragments, team) && 2 * shares * blocks <= context.hardware.multiprocessors) {
    shares *= 2;
  }

  const auto kernel = with_float_type(x.type, [&](auto type) {
    if (problem.has_zero_points()) return dense_kernel<type(), Prologue::kNone, true>(spread);
    if (norm) return dense_kernel<type(), Prologue::kRmsNorm>(spread);
    if (problem.prologue == Prologue::kGate) return dense_kernel<type(), Prologue::kGate>(spread);
    if (dense) return dense_kernel<type(), Prologue::kNone>(spread);
    return rows_kernel<type(), Prologue::kNone, fragments_per_thread(type(), Prologue::kNone, false), false, false>;
  });
  const int team_shift = std::countr_zero<unsigned>(team > 32 ? kMostThreads : team);
  const int cluster = cluster_for(problem, blocks, context.hardware);
  const int rehearsers = rehearses(problem) ? cluster - static_cast<int>(blocks % cluster) : 0;
  const Grid grid{dim3(round_up(rehearsers + blocks, cluster), shares), team * teams, 0, dim3(cluster), is_small(x)};
  launch(kernel, grid, context, Rows{team, team_shift, teams, rehearsers, is_small(x), most_steps(x.cols), problem});
}

}  // namespace gemm8::impl::gpu
