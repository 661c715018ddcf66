// The kernels for a weight whose rows start at any byte.
#include "cuda/sm90/families.cuh"

namespace gemm8::impl::sm90 {
namespace {

template <class Realigning>
void add_shapes(std::vector<Instance>& list) {
  Realigning::template decode<64, 16, 64>(list);
  Realigning::template tile<64, 80, 96, 128>(list);
}

}  // namespace

void add_unaligned(std::vector<Instance>& list) {
  add_shapes<Instances<Type::kFp8, Sums::kPromoted, Mends::kWeight>>(list);
  add_shapes<Instances<Type::kInt8, Sums::kDirect, Mends::kWeight>>(list);
  add_shapes<Instances<Type::kFp8, Sums::kGrouped, Mends::kWeight>>(list);

  using Int8Cells = Instances<Type::kInt8, Sums::kGrouped, Mends::kWeight>;
  Int8Cells::decode<64, 16, 64>(list);
  Int8Cells::tile<128>(list);
}

}  // namespace gemm8::impl::sm90
