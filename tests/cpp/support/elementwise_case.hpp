// One call of gemm8_quantize, gemm8_dequantize or gemm8_embedding, checked against the oracle.
#pragma once

#include "support/device_test.hpp"
#include "support/oracle.hpp"

namespace gemm8::test {

enum class Values {
  kOrdinary,
  kNearTies,    // within a few places of halfway between two codes, under static scales
  kNotFinite,   // NaNs and infinities in a few cells
  kAnyFinite,   // each row has a magnitude of its own, from zero and subnormal up to the largest
  kEveryInput,  // the bits count up, so 65536 elements hold every 16-bit value
};

struct QuantizeCase {
  int64_t rows = 1;
  int64_t cols = 1;
  gemm8_type x = GEMM8_BFLOAT16;
  gemm8_type codes = GEMM8_FLOAT8_E4M3;
  Cell cell = kPerRow;
  bool static_scales = false;
  Values values = Values::kOrdinary;
  Limits limits;
  bool limit_on_device = false;
  int32_t producer = GEMM8_PRODUCER_NONE;
  bool residual = false;
  double offset = 0;
  Layout layout_x = Layout::kDense;
  Layout layout_codes = Layout::kDense;
  Layout layout_scales = Layout::kDense;
  Layout layout_others = Layout::kDense;  // of a producer's operands
  uint64_t seed = 0;
};

void check_quantize(DeviceTest& test, const QuantizeCase& problem);

struct LookupCase {
  int64_t rows = 1;  // of the table
  int64_t cols = 1;
  gemm8_type table = GEMM8_FLOAT8_E4M3;
  Cell cell = kPerRow;  // with codes
  gemm8_type out = GEMM8_BFLOAT16;
  gemm8_type ids = GEMM8_ABSENT;  // without a type, the call is gemm8_dequantize
  int64_t tokens = 0;             // some of their ids lie outside the table
  int64_t first_id = 0;
  Layout layout_table = Layout::kDense;
  Layout layout_out = Layout::kDense;
  Layout layout_others = Layout::kDense;  // of the scales and the ids
  uint64_t seed = 0;
};

void check_lookup(DeviceTest& test, const LookupCase& problem);

}  // namespace gemm8::test
