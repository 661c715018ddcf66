#include "api/stacks.hpp"

#include "core/error.hpp"
#include "core/names.hpp"
#include "numeric/mxfp4.hpp"

namespace gemm8::impl {
namespace {

// The weights that packed bytes stand for. Only their scales tell how many rows the last strip has.
NamedStack weights_in(NamedStack packed, const char* scales_name, const gemm8_scales& scales) {
  const int64_t rows = scales.values.sizes[1];
  if (scales.values.type != GEMM8_FLOAT32 || granularity_of(scales_name, scales) != Granularity::kRow || rows < 0 ||
      rows > kMaxSide || ceil_div(rows, mxfp4::kStripRows) != packed.rows || packed.cols % mxfp4::kPatchBytes != 0) {
    fail(GEMM8_BAD_VALUE, packed, " of uint8: expected it and ", scales_name, " to be the results of pack_mxfp4");
  }
  expect_packed_layout(packed);
  packed.type = Type::kMxfp4;
  packed.rows = rows;
  packed.cols = packed.cols / mxfp4::kPatchBytes * mxfp4::kGroup;
  return packed;
}

}  // namespace

void expect_packed_layout(const NamedStack& packed) {
  if (packed.has_aligned_rows() && packed.stride % 16 == 0) return;
  fail(GEMM8_BAD_VALUE, packed, " of packed weights: expected its rows to be contiguous, and to start on 16 bytes");
}

void expect_type_of(const NamedMatrix& matrix, const NamedMatrix& other) {
  if (matrix.type == other.type) return;
  fail(GEMM8_BAD_TYPE, matrix.name, " has type ", name_of(matrix.type), ", but ", other.name, " has ",
       name_of(other.type), ": expected the same");
}

NamedWeights read_weights(Operands& operands, const WeightNames& names, const gemm8_tensor& w,
                          const gemm8_scales& scales, const gemm8_tensor& bias, Weights kind,
                          const NamedMatrix* activation) {
  const bool stacked = kind != Weights::kMatrix;
  const bool packed = kind == Weights::kExperts && w.type == GEMM8_UINT8;
  const NamedStack stored = operands.stack(names.w, w, packed ? only(Type::kUint8) : kCodes, stacked);
  const NamedStack codes = packed ? weights_in(stored, names.scales, scales) : stored;
  if (packed && activation != nullptr && activation->type == Type::kInt8) {
    fail(GEMM8_BAD_TYPE, activation->name, " has type int8, but ", names.w, " is MXFP4: expected float8_e4m3fn");
  }
  if (!packed && activation != nullptr && is_code(activation->type)) expect_type_of(*activation, codes);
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
