// The kernels for FP8 under fast_accum. Up to 64 tokens there are none: promotion is free there.
#include "cuda/sm90/instances/add.cuh"

namespace gemm8::impl::sm90 {

void add_fp8_fast(Instances& list) {
  const Add<Type::kFp8, Accumulation::kDirect> fast{list};
  fast.swap_ab<64, 128>();
  fast.swap_ab<128, 128>();
  fast.cooperative<48, 64, 80, 96, 112, 128, 160, 192, 224, 256>();
  fast.pingpong<96, 112, 128, 144, 160, 176, 192>();
}

}  // namespace gemm8::impl::sm90
