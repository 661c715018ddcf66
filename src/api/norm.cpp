#include "api/norm.hpp"

#include <cfloat>

#include "core/error.hpp"

namespace gemm8::impl {
namespace {

bool is_same_matrix(const gemm8_tensor& left, const gemm8_tensor& right) {
  const auto same_side = [&](int axis) {
    return left.sizes[axis] == right.sizes[axis] &&
           (left.sizes[axis] <= 1 || left.strides[axis] == right.strides[axis]);
  };
  return left.data == right.data && left.type == right.type && left.device.kind == right.device.kind &&
         left.device.index == right.device.index && left.rank == right.rank && same_side(0) && same_side(1);
}

}  // namespace

Norm read_norm(const gemm8_norm& norm, const NamedMatrix& x, Operands& operands, const char* weight_name) {
  const bool adds = is_present(norm.residual) || is_present(norm.sum);
  if (!is_present(norm.weight) && !adds && norm.epsilon == 0 && norm.offset == 0) return {};
  if (is_code(x.type)) fail(GEMM8_BAD_TYPE, "norm is set, but ", x.name, " holds codes: expected floats");
  if (!(norm.epsilon >= 0 && norm.epsilon <= FLT_MAX)) {
    fail(GEMM8_BAD_VALUE, "epsilon is ", norm.epsilon, ": expected a finite float32 that is not negative");
  }
  if (!(std::abs(norm.offset) <= FLT_MAX)) {
    fail(GEMM8_BAD_VALUE, "offset is ", norm.offset, ": expected a finite float32");
  }
  const TypeSet type = only(x.type);
  Norm result{operands.vector_for(weight_name, norm.weight, type, x, x.cols),
              {},
              {},
              static_cast<float>(norm.epsilon),
              static_cast<float>(norm.offset)};
  if (!adds) return result;
  const bool in_place = result.in_place = is_same_matrix(norm.residual, norm.sum);
  result.residual = operands.matrix_like("residual", norm.residual, type, x, in_place ? Access::kWrite : Access::kRead);
  result.sum = in_place ? result.residual : operands.matrix_like("sum", norm.sum, type, x, Access::kWrite);
  return result;
}

}  // namespace gemm8::impl
