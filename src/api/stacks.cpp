#include "api/stacks.hpp"

#include "core/error.hpp"
#include "core/names.hpp"

namespace gemm8::impl {

void expect_type_of(const NamedMatrix& matrix, const NamedMatrix& other) {
  if (matrix.type == other.type) return;
  fail(GEMM8_BAD_TYPE, matrix.name, " has type ", name_of(matrix.type), ", but ", other.name, " has ",
       name_of(other.type), ": expected the same");
}

NamedWeights read_weights(Operands& operands, const WeightNames& names, const gemm8_tensor& w,
                          const gemm8_scales& scales, const gemm8_tensor& bias, bool stacked,
                          const NamedMatrix* activation) {
  const NamedStack codes = operands.stack(names.w, w, kCodes, stacked);
  if (activation != nullptr && is_code(activation->type)) expect_type_of(*activation, codes);
  if (codes.type == Type::kInt8 && codes.cols > kMaxInt8Depth) {
    fail(GEMM8_BAD_VALUE, codes, ": with int8, expected K of at most ", kMaxInt8Depth, ", so that sums fit 32 bits");
  }
  const StackedScales grids = operands.stacked_scales(names.scales, scales, codes);
  WeightStack stack{codes, grids, {}, codes.stride, grids.stride, 0};
  if (!is_present(bias)) return {codes, stack};

  if (stacked) {
    const NamedMatrix rows = operands.matrix(names.bias, bias, kFloats);
    if (rows.rows != codes.count || rows.cols != codes.rows) {
      fail(GEMM8_BAD_VALUE, rows, ", but ", codes, ": expected [", codes.count, ", ", codes.rows, "]");
    }
    stack.bias = {rows.data, rows.type, rows.col_stride};
    stack.bias_stride = rows.row_stride;
  } else {
    stack.bias = operands.vector_for(names.bias, bias, kFloats, codes, codes.rows);
  }
  return {codes, stack};
}

}  // namespace gemm8::impl
