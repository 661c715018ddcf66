#include "core/error.hpp"
#include "cuda/common/operators.hpp"

namespace gemm8::impl::gpu {

size_t quantize_workspace_bytes(const Quantization&) { return 0; }
void quantize(const Quantization&, const Context&) { fail(GEMM8_UNSUPPORTED, "no CUDA quantizer yet"); }
void look_up(const Lookup&, const Context&) { fail(GEMM8_UNSUPPORTED, "no CUDA lookup yet"); }

}  // namespace gemm8::impl::gpu
