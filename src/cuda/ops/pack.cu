// Packs MXFP4 weights. A warp takes each task.
#include "cuda/device/dependency.cuh"
#include "cuda/host/launch.hpp"
#include "cuda/ops/operators.hpp"

namespace gemm8::impl::gpu {
namespace {

constexpr int kWarps = 8;

__global__ void __launch_bounds__(32 * kWarps) pack_kernel(const __grid_constant__ Packing p) {
  wait_for_earlier_kernels();
  for (int64_t task = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32; task < p.tasks();
       task += int64_t{gridDim.x} * kWarps) {
    p.run(task, static_cast<int>(threadIdx.x % 32), 32, [](int value) { return __reduce_max_sync(~0U, value); });
  }
}

}  // namespace

void pack(const Packing& problem, const Context& context) {
  launch(pack_kernel, {dim3(std::min<int64_t>(ceil_div(problem.tasks(), kWarps), 1 << 20)), 32 * kWarps}, context,
         problem);
}

}  // namespace gemm8::impl::gpu
