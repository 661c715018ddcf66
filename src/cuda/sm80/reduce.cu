// Adds the splits' partial sums, always in the same order, and finishes the GEMM.
#include "core/epilogue_terms.hpp"
#include "cuda/device/dependency.cuh"
#include "cuda/device/finish.cuh"
#include "cuda/host/launch.hpp"
#include "cuda/sm80/tiles.hpp"
#include "numeric/divisor.hpp"

namespace gemm8::impl::sm80 {
namespace {

constexpr int kThreads = 128;

struct Reduction {
  Divisor quads_per_token;
  Job job;
};

__global__ void __launch_bounds__(kThreads) reduce_kernel(const __grid_constant__ Reduction reduction) {
  gpu::let_next_kernel_start();
  const Job& job = reduction.job;
  const GemmProblem& gemm = job.gemm;
  const Place place = reduction.quads_per_token.split(blockIdx.x * kThreads + threadIdx.x);
  if (place.row >= gemm.m()) return;
  // The GEMM lets this kernel start only after its own wait, so all inputs but its sums are ready.
  const TokenTerms terms = token_terms(gemm, place.row);
  gpu::Finisher finisher;
  finisher.aim_at(gemm, place.piece * kQuad);
  finisher.load(gemm);
  const uint32_t* first = job.partials + job.partial_offset(0, place.row, place.piece * kQuad);
  gpu::wait_for_earlier_kernels();

  uint4 parts[kMostSplits] = {};
#pragma unroll
  for (int split = 0; split < kMostSplits; ++split) {
    if (split < job.splits) parts[split] = *reinterpret_cast<const uint4*>(first + job.partial_offset(split, 0, 0));
  }

  const bool exact = sums_of(gemm) == Sums::kExact;
  const auto add = [&](uint32_t x, uint32_t y) {
    return exact ? x + y : __float_as_uint(__uint_as_float(x) + __uint_as_float(y));
  };
  uint4 sums{};
#pragma unroll
  for (const uint4& part : parts)
    sums = {add(sums.x, part.x), add(sums.y, part.y), add(sums.z, part.z), add(sums.w, part.w)};
  finisher.store(gemm, place.row, sums, exact, terms);
}

}  // namespace

void launch_reduction(const Job& job, const Context& context) {
  const int64_t quads = ceil_div(job.gemm.n(), kQuad);
  const dim3 blocks(ceil_div(job.gemm.m() * quads, kThreads));
  gpu::launch(reduce_kernel, {.blocks = blocks, .threads = kThreads, .among_gemms = true}, context,
              Reduction{Divisor(quads), job});
}

}  // namespace gemm8::impl::sm80
