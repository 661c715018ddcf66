// The CUDA back end of a build without CUDA.
#include "core/backend.hpp"
#include "core/error.hpp"

namespace gemm8::impl {

const Backend& cuda_backend() { fail(GEMM8_NO_DEVICE, "this build of gemm8 has no CUDA back end: build it with nvcc"); }

}  // namespace gemm8::impl
