// Adds the splits' partial sums, always in the same order, and finishes the product.
#include "core/epilogue_terms.hpp"
#include "cuda/common/dependency.cuh"
#include "cuda/common/launch.hpp"
#include "cuda/sm80/finish.cuh"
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
  const Product& product = job.product;
  const Place place = reduction.quads_per_token.split(blockIdx.x * kThreads + threadIdx.x);
  if (place.row >= product.m()) return;
  // The product lets this kernel start only after its own wait, so all inputs but its sums are ready.
  const TokenTerms terms = token_terms(product, place.row);
  Finisher finisher;
  finisher.aim_at(product, place.piece * kQuad);
  finisher.load(product);
  const uint32_t* first = job.partials + job.partial_offset(0, place.row, place.piece * kQuad);
  gpu::wait_for_earlier_kernels();

  uint4 parts[kMostSplits] = {};
#pragma unroll
  for (int split = 0; split < kMostSplits; ++split) {
    if (split < job.splits) parts[split] = *reinterpret_cast<const uint4*>(first + job.partial_offset(split, 0, 0));
  }

  const bool exact = sums_of(product) == Sums::kExact;
  const auto add = [&](uint32_t x, uint32_t y) {
    return exact ? x + y : __float_as_uint(__uint_as_float(x) + __uint_as_float(y));
  };
  uint4 sums{};
#pragma unroll
  for (const uint4& part : parts)
    sums = {add(sums.x, part.x), add(sums.y, part.y), add(sums.z, part.z), add(sums.w, part.w)};
  finisher.store(product, place.row, sums, exact, terms);
}

}  // namespace

void launch_reduction(const Job& job, const Context& context) {
  const int64_t quads = ceil_div(job.product.n(), kQuad);
  const dim3 blocks(ceil_div(job.product.m() * quads, kThreads));
  gpu::launch(reduce_kernel, {.blocks = blocks, .threads = kThreads, .among_products = true}, context,
              Reduction{Divisor(quads), job});
}

}  // namespace gemm8::impl::sm80
