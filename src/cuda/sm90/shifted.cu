// The kernels for results whose rows start at any element. With a short K, those are much of the work.
#include "cuda/sm90/families.cuh"

namespace gemm8::impl::sm90 {

void add_shifted(std::vector<Instance>& list) {
  Instances<Type::kFp8, Sums::kPromoted, Mends::kResults>::tile<192>(list);
  Instances<Type::kFp8, Sums::kGrouped, Mends::kResults>::tile<192>(list);
  Instances<Type::kFp8, Sums::kDirect, Mends::kResults>::relay<192>(list);
  Instances<Type::kInt8, Sums::kDirect, Mends::kResults>::relay<192>(list);
}

}  // namespace gemm8::impl::sm90
