// The kernels for group and block scales.
#include "cuda/sm90/instances/add.cuh"

namespace gemm8::impl::sm90 {

void add_block_scaled(Instances& list) {
  const Add<Type::kFp8, Accumulation::kBlockScaled> fp8{list};
  fp8.swap_ab<64, 16, 32, 64, 128>();
  fp8.swap_ab<128, 16, 32, 64>();
  fp8.cooperative<48, 64, 80, 96, 112, 128, 160, 192, 224, 256>();

  Add<Type::kFp8, Accumulation::kGroupScaled>{list}.cooperative<192>();

  const Add<Type::kInt8, Accumulation::kBlockScaled> int8{list};
  int8.swap_ab<64, 16, 32, 64>();
  int8.swap_ab<128, 64>();
  int8.cooperative<128>();
}

}  // namespace gemm8::impl::sm90
