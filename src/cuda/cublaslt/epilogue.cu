// The epilogue as a kernel of its own, for sums that cuBLASLt has left in memory.
#include "core/epilogue_terms.hpp"
#include "cuda/common/dependency.cuh"
#include "cuda/common/launch.hpp"
#include "cuda/cublaslt/kernels.hpp"
#include "cuda/sm80/finish.cuh"

namespace gemm8::impl::cublaslt {
namespace {

using sm80::kQuad;

constexpr int kThreads = 128;
constexpr int kTokens = 8;  // of a thread, whose loads are all under way before its first store

struct Job {
  Product product;
  Matrix sums;
};

__global__ void __launch_bounds__(kThreads) epilogue_kernel(const __grid_constant__ Job job) {
  gpu::let_next_kernel_start();
  const Product& product = job.product;
  const int64_t channel = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * kQuad;
  // The last rows first: they are the likeliest to be still in the cache.
  const int64_t first_token = (gridDim.y - 1 - blockIdx.y) * kTokens;
  sm80::Finisher finisher;
  finisher.aim_at(product, channel);
  gpu::wait_for_earlier_kernels();
  if (channel >= product.n()) return;

  uint4 sums[kTokens];
  TokenTerms terms[kTokens];
#pragma unroll
  for (int i = 0; i < kTokens; ++i) {
    const int64_t token = min(first_token + i, product.m() - 1);
    sums[i] =
        *reinterpret_cast<const uint4*>(static_cast<const uint32_t*>(job.sums.data) + job.sums.offset(token, channel));
    terms[i] = token_terms(product, token);
  }
  finisher.load(product);
  const bool exact = job.sums.type == Type::kInt32;
#pragma unroll
  for (int i = 0; i < kTokens; ++i) {
    if (first_token + i < product.m()) finisher.store(product, first_token + i, sums[i], exact, terms[i]);
  }
}

}  // namespace

void launch_epilogue(const Product& product, const Matrix& sums, const Context& context) {
  const dim3 blocks(ceil_div(product.n(), kThreads * kQuad), ceil_div(product.m(), kTokens));
  gpu::launch(epilogue_kernel, {blocks, kThreads}, context, Job{product, sums});
}

}  // namespace gemm8::impl::cublaslt
