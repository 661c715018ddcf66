// The kernels for a weight whose rows start at any byte.
#include "cuda/sm90/families.cuh"

namespace gemm8::impl::sm90 {

// Shared memory's bandwidth bounds the tiles, so fast accumulation would gain nothing. One wgmma of 160 columns needs
// more registers than their threads start with, so only tiles that are promoted in halves can be that wide.
void add_unaligned(std::vector<Instance>& list) {
  using Fp8 = Instances<Type::kFp8, Sums::kPromoted, Mends::kWeight>;
  Fp8::decode<64, 16, 64>(list);
  Fp8::tile<64, 80, 96, 128, 160>(list);

  using Int8 = Instances<Type::kInt8, Sums::kDirect, Mends::kWeight>;
  Int8::decode<64, 16, 64>(list);
  Int8::tile<64, 80, 96, 128>(list);

  using Fp8Cells = Instances<Type::kFp8, Sums::kGrouped, Mends::kWeight>;
  Fp8Cells::decode<64, 16, 64>(list);
  Fp8Cells::tile<64, 96, 128, 160>(list);

  using Int8Cells = Instances<Type::kInt8, Sums::kGrouped, Mends::kWeight>;
  Int8Cells::decode<64, 16, 64>(list);
  Int8Cells::tile<128>(list);
}

}  // namespace gemm8::impl::sm90
