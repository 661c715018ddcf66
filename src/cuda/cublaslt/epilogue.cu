// The epilogue as a kernel of its own, for sums that cuBLASLt has left in memory.
#include "core/epilogue_terms.hpp"
#include "cuda/cublaslt/kernels.hpp"
#include "cuda/device/dependency.cuh"
#include "cuda/device/finish.cuh"
#include "cuda/host/launch.hpp"

namespace gemm8::impl::cublaslt {
namespace {

constexpr int kThreads = 128;
constexpr int kTokens = 8;  // of a thread, whose loads are all under way before its first store

struct Job {
  GemmProblem gemm;
  Matrix sums;
};

__global__ void __launch_bounds__(kThreads) epilogue_kernel(const __grid_constant__ Job job) {
  gpu::let_next_kernel_start();
  const GemmProblem& gemm = job.gemm;
  const int64_t channel = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * kQuad;
  // The last rows first: they are the likeliest to be still in the cache.
  const int64_t first_token = (gridDim.y - 1 - blockIdx.y) * kTokens;
  gpu::Finisher finisher;
  finisher.aim_at(gemm, channel);
  gpu::wait_for_earlier_kernels();
  if (channel >= gemm.n()) return;

  uint4 sums[kTokens];
  TokenTerms terms[kTokens];
#pragma unroll
  for (int i = 0; i < kTokens; ++i) {
    const int64_t token = min(first_token + i, gemm.m() - 1);
    sums[i] =
        *reinterpret_cast<const uint4*>(static_cast<const uint32_t*>(job.sums.data) + job.sums.offset(token, channel));
    terms[i] = token_terms(gemm, token);
  }
  finisher.load(gemm);
  const bool exact = job.sums.type == Type::kInt32;
#pragma unroll
  for (int i = 0; i < kTokens; ++i) {
    if (first_token + i < gemm.m()) finisher.store(gemm, first_token + i, sums[i], exact, terms[i]);
  }
}

}  // namespace

void launch_epilogue(const GemmProblem& gemm, const Matrix& sums, const Context& context) {
  const dim3 blocks(ceil_div(gemm.n(), kThreads * kQuad), ceil_div(gemm.m(), kTokens));
  gpu::launch(epilogue_kernel, {blocks, kThreads}, context, Job{gemm, sums});
}

}  // namespace gemm8::impl::cublaslt
