// One product or linear call, with its data and its expected result, for any number of kernels to run.
#pragma once

#include "support/device_test.hpp"
#include "support/oracle.hpp"

namespace gemm8::test {

enum class Codes {
  kOrdinary,
  kWhole,     // FP8 codes of -3 .. 3, whose sums even a short accumulator holds: one lost term shows
  kAny,       // every finite code
  kWithNan,   // a NaN code in a few rows of each operand
  kConstant,  // the longest sums: all 1 in FP8, all -128 in INT8
};

struct ProductCase {
  int64_t m = 1;
  int64_t n = 1;
  int64_t k = 1;
  gemm8_type type = GEMM8_FLOAT8_E4M3;
  Cell cell_a = kPerRow;
  Cell cell_w = kPerRow;
  gemm8_type out = GEMM8_BFLOAT16;
  gemm8_type bias = GEMM8_ABSENT;
  uint64_t options = 0;
  Codes codes = Codes::kWhole;  // INT8 codes take the full range unless kConstant

  gemm8_type x = GEMM8_ABSENT;  // with a type, the call is gemm8_linear
  bool static_scales = false;
  Limits limits;

  Layout layout_a = Layout::kDense;
  Layout layout_w = Layout::kDense;
  Layout layout_out = Layout::kDense;
  Layout layout_scale_a = Layout::kDense;
  Layout layout_scale_w = Layout::kDense;
  Layout layout_bias = Layout::kDense;

  uint64_t seed = 0;
  int64_t first_row = 0;  // the activation is these rows of an endless one
};

std::string describe(const ProductCase& problem);

class ProductRun {
 public:
  ProductRun(DeviceTest& test, const ProductCase& problem);

  // Those that accept the call and that GEMM8_TEST_KERNELS selects, the default first.
  const std::vector<std::string>& kernels() const { return kernels_; }

  // An empty name leaves the choice to the library.
  void check(const std::string& kernel);
  void check_all();

  // Turns a linear call into the product of the oracle's codes and scales.
  void use_codes();

  // Of the last kernel checked.
  const Tensor& result() const { return out_; }

 private:
  void find_kernels();
  std::string run(const std::string& kernel);

  DeviceTest& test_;
  std::string description_;
  Tensor x_;
  Operands operands_;
  Tensor out_;
  Expected expected_{0, 0};
  gemm8_product_args args_{};
  std::vector<std::string> kernels_;
  std::vector<uint8_t> passed_;  // the image of a right result: an equal one needs no second look
};

}  // namespace gemm8::test
