// A product's tensors on the host. They are read by the formats' definitions, with none of the library's conversions.
#pragma once

#include <filesystem>
#include <gemm8/gemm8.hpp>

namespace gemm8::cli {

// A row-major matrix, or a vector as its one row.
class Array {
 public:
  // With all bits set, which is NaN in every float type.
  explicit Array(const gemm8_tensor& like);

  static double bytes_of(const gemm8_tensor& tensor);

  gemm8_type type() const { return type_; }
  int64_t rows() const { return rows_; }
  int64_t cols() const { return cols_; }
  std::vector<std::byte>& bytes() { return bytes_; }
  const std::vector<std::byte>& bytes() const { return bytes_; }

  float at(int64_t row, int64_t col) const;

  // As NumPy's .npy. It has neither FP8 nor bf16, so those become float32.
  void save(const std::filesystem::path& path) const;

 private:
  gemm8_type type_;
  int32_t rank_;
  int64_t rows_;
  int64_t cols_;
  std::vector<std::byte> bytes_;
};

// The value of a float type that is nearest to `value`, ties to even.
float rounded_to(gemm8_type type, float value);

struct Operands {
  // Seeded random inputs: normal FP8, INT8 over its whole range, and scales that bring both near one.
  explicit Operands(const gemm8_product_args& layout);

  void save(const std::filesystem::path& folder) const;

  Array a, w, scale_a, scale_w, bias, out;  // without a bias, `bias` has no bytes
};

}  // namespace gemm8::cli
