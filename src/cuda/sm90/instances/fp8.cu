// The kernels for FP8 with tensor or row scales.
#include "cuda/sm90/instances/add.cuh"

namespace gemm8::impl::sm90 {

void add_fp8(Instances& list) {
  const Add<Type::kFp8, Accumulation::kPromoted> fp8{list};
  fp8.swap_ab<64, 16, 32, 64, 128>();
  fp8.swap_ab<128, 16, 32, 64>();
  fp8.cooperative<48, 64, 80, 96, 112, 128, 160, 192, 224, 256>();
}

}  // namespace gemm8::impl::sm90
