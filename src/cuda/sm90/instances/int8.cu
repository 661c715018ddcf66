// The kernels for INT8 with tensor or row scales.
#include "cuda/sm90/instances/add.cuh"

namespace gemm8::impl::sm90 {

void add_int8(Instances& list) {
  const Add<Type::kInt8, Accumulation::kDirect> int8{list};
  int8.swap_ab<64, 16, 32, 64, 128>();
  int8.swap_ab<128, 16, 32, 64, 128>();
  int8.cooperative<48, 64, 80, 96, 112, 128, 160, 192, 224, 256>();
  int8.pingpong<96, 112, 128, 144, 160, 176, 192>();
}

}  // namespace gemm8::impl::sm90
