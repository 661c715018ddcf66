// A call's tensors on the host. They are read by the formats' definitions, with none of the library's conversions.
#pragma once

#include <filesystem>
#include <gemm8/gemm8.hpp>

namespace gemm8::cli {

// A row-major matrix, a vector as its one row, or a stack of matrices one below the other.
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

  // The tensor of a stack, in this memory.
  gemm8_tensor as_stack() { return tensor(bytes_.data(), type_, cpu(), {shape_[0], shape_[1], shape_[2]}); }

  // Copies: of some rows, and of one of `count` equal runs of rows.
  Array rows_from(int64_t first, int64_t count) const;
  Array part(int64_t index, int64_t count) const { return rows_from(index * (rows_ / count), rows_ / count); }

  // As NumPy's .npy. It has neither FP8 nor bf16, so those become float32. An absent array removes the
  // file, since an earlier dump's would pass for this one's.
  void save(const std::filesystem::path& path) const;

 private:
  gemm8_type type_;
  std::vector<int64_t> shape_;
  int64_t rows_;
  int64_t cols_;
  std::vector<std::byte> bytes_;
};

// The value of a float type that is nearest to `value`, ties to even.
float rounded_to(gemm8_type type, float value);

// A stack of MXFP4 weights as checkpoints hold them, which is what the reference reads and a dump has.
struct Mxfp4 {
  bool is_present() const { return blocks.type() != GEMM8_ABSENT; }
  int64_t cols() const { return 2 * blocks.cols(); }
  float at(int64_t row, int64_t col) const;  // with its exponent applied

  Array blocks{gemm8_tensor{}};
  Array exponents{gemm8_tensor{}};
};

struct Operands {
  // Seeded random inputs: normal FP8, INT8 over its whole range, and scales that bring both near one.
  explicit Operands(const gemm8_product_args& layout);
  explicit Operands(const gemm8_grouped_args& layout);  // with groups of equal size

  void save(const std::filesystem::path& folder) const;

  Array a, w, scale_a, scale_w, bias, out;  // one that the call lacks has no bytes
  Array offsets{gemm8_tensor{}};
  Mxfp4 unpacked;  // if `w` is packed
};

struct LayerOperands {
  // Seeded random inputs, with scales that keep each product's results near one.
  explicit LayerOperands(const gemm8_expert_args& layout);

  // Gives each token different experts, uniformly at random.
  void route(uint64_t seed);

  void save(const std::filesystem::path& folder) const;

  int64_t inner() const { return unpacked2.is_present() ? unpacked2.cols() : w2.cols(); }

  int64_t experts;
  Array x, scale_x, w13, scale13, bias13, w2, scale2, bias2, topk_ids, topk_weights, out;
  Mxfp4 unpacked13, unpacked2;  // if the weights are packed
};

}  // namespace gemm8::cli
