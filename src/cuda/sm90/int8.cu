// The kernels for INT8 with tensor or row scales.
#include "cuda/sm90/families.cuh"

namespace gemm8::impl::sm90 {

void add_int8(std::vector<Instance>& list) {
  using Int8 = Instances<Type::kInt8, Sums::kDirect>;
  Int8::decode<64, 16, 32, 64, 128>(list);
  Int8::decode<128, 16, 32, 64, 128>(list);
  Int8::tile<48, 64, 80, 96, 112, 128, 160, 192, 224, 256>(list);
  Int8::relay<96, 112, 128, 144, 160, 176, 192>(list);
}

}  // namespace gemm8::impl::sm90
