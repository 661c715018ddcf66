#include "cuda/cublaslt/kernels.hpp"

namespace gemm8::impl::cublaslt {

void add_kernels(KernelTable& /*table*/, Ask /*stand_in*/) {}

}  // namespace gemm8::impl::cublaslt
