// The kernels for FP8 under fast_accum. Up to 64 tokens there are none: promotion is free there.
#include "cuda/sm90/families.cuh"

namespace gemm8::impl::sm90 {

void add_fp8_fast(std::vector<Instance>& list) {
  using Fast = Instances<Type::kFp8, Sums::kDirect>;
  Fast::decode<64, 128>(list);
  Fast::decode<128, 128>(list);
  Fast::tile<48, 64, 80, 96, 112, 128, 160, 192, 224, 256>(list);
  Fast::relay<96, 112, 128, 144, 160, 176, 192>(list);
}

}  // namespace gemm8::impl::sm90
