// Picks each token's experts from a router's logits, with a warp for each token.
#include "cuda/device/dependency.cuh"
#include "cuda/device/top_k.cuh"
#include "cuda/host/launch.hpp"
#include "cuda/ops/operators.hpp"

namespace gemm8::impl::gpu {
namespace {

constexpr int kTopKWarps = 4;

template <int kHeld>
__global__ void __launch_bounds__(32 * kTopKWarps) top_k_kernel(const __grid_constant__ TopK p) {
  let_next_kernel_start();
  const int64_t token = min(int64_t{blockIdx.x} * kTopKWarps + threadIdx.x / 32, p.ids.rows - 1);
  prefetch_for_top_k(p.router, token);
  wait_and_run(gridDim.x <= 256, [&](bool real) {
    const Slot chosen = TopKSearch<kHeld>(p.router, token, real).run();
    if (real) write_slots(p, token, chosen);
  });
}

}  // namespace

void top_k(const TopK& problem, const Context& context) {
  const dim3 blocks(ceil_div(problem.ids.rows, kTopKWarps));
  const int64_t experts = problem.router.logits.cols;
  launch(experts <= 128   ? top_k_kernel<4>
         : experts <= 384 ? top_k_kernel<12>
                          : top_k_kernel<kMostRoutedExperts / 32>,
         {.blocks = blocks, .threads = 32 * kTopKWarps, .among_gemms = true}, context, problem);
}

}  // namespace gemm8::impl::gpu
