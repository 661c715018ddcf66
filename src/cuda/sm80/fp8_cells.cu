#include "cuda/sm80/tile_kernel.cuh"

namespace gemm8::impl::sm80 {

template void launch_tiles<Sums::kFp8Cells>(size_t, const Job&, const Context&);

}  // namespace gemm8::impl::sm80
