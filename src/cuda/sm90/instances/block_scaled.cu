// The kernels for group and block scales.
#include "cuda/sm90/instances/instances.cuh"

namespace gemm8::impl::sm90 {

void add_block_scaled(std::vector<Instance>& list) {
  const Instances<Type::kFp8, Accumulation::kBlockScaled> fp8{list};
  fp8.swap_ab<64, 16, 32, 64, 128>();
  fp8.swap_ab<128, 16, 32, 64>();
  fp8.cooperative<48, 64, 80, 96, 112, 128, 160, 192, 224, 256>();

  const Instances<Type::kInt8, Accumulation::kBlockScaled> int8{list};
  int8.swap_ab<64, 16>();
  int8.swap_ab<128, 64>();
  int8.cooperative<128>();
}

}  // namespace gemm8::impl::sm90
