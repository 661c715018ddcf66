// The zero points of asymmetric INT8 activations, as the quantizer and the products take them.
#pragma once

#include "api/operands.hpp"
#include "core/error.hpp"
#include "core/names.hpp"

namespace gemm8::impl {

// `name` is the argument that asks for zero points. Computed ones are by row.
inline void expect_asymmetric_form(const char* name, Type codes, const Scales& scales, bool dynamic) {
  if (codes != Type::kInt8) {
    fail(GEMM8_BAD_TYPE, name, " is set, but the codes have type ", name_of(codes), ": zero points need int8");
  }
  if (scales.block_scaled() || (dynamic && scales.granularity != Granularity::kRow)) {
    fail(GEMM8_UNSUPPORTED, name, " is set, but there are ", dynamic ? "dynamic " : "", name_of(scales.granularity),
         " scales: zero points need row scales, or given tensor scales");
  }
}

// One for each row of `owner`. An input may also be one for all.
inline Vector read_zero_points(const gemm8_tensor& tensor, const NamedMatrix& owner, Access access,
                               Operands& operands) {
  const bool shared = access == Access::kRead && tensor.sizes[0] == 1;
  Vector vector =
      operands.vector_for("zero_points", tensor, only(Type::kInt32), owner, shared ? 1 : owner.rows, access);
  if (shared) vector.stride = 0;
  return vector;
}

}  // namespace gemm8::impl
