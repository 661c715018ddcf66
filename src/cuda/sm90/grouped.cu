// The kernels for group and block scales.
#include "cuda/sm90/families.cuh"

namespace gemm8::impl::sm90 {

void add_grouped(std::vector<Instance>& list) {
  using Fp8 = Instances<Type::kFp8, Sums::kGrouped>;
  Fp8::decode<64, 16, 32, 64>(list);
  Fp8::decode<128, 16, 32, 64>(list);
  Fp8::tile<64, 96, 128, 160, 192, 224, 256>(list);

  using Int8 = Instances<Type::kInt8, Sums::kGrouped>;
  Int8::decode<64, 16>(list);
  Int8::decode<128, 64>(list);
  Int8::tile<128>(list);
}

}  // namespace gemm8::impl::sm90
