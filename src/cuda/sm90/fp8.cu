// The kernels for FP8 with tensor or row scales.
#include "cuda/sm90/families.cuh"

namespace gemm8::impl::sm90 {

void add_fp8(std::vector<Instance>& list) {
  using Fp8 = Instances<Type::kFp8, Sums::kPromoted>;
  Fp8::decode<64, 16, 32, 64, 128>(list);
  Fp8::decode<128, 16, 32, 64>(list);
  Fp8::tile<48, 64, 80, 96, 112, 128, 160, 192, 224, 256>(list);
}

}  // namespace gemm8::impl::sm90
