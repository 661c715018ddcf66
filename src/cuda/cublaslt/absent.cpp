#include "cuda/cublaslt/kernel.hpp"

namespace gemm8::impl::cublaslt {

void add_kernel(KernelTable& /*table*/) {}

}  // namespace gemm8::impl::cublaslt
