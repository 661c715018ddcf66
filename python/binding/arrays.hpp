// From Python's arrays, of any rank, to the C ABI's matrices and grids of scales.
#pragma once

#include <initializer_list>
#include <optional>
#include <ostream>
#include <span>

#include "call.hpp"

namespace gemm8::python {

using Sizes = std::span<const int64_t>;

struct Shape {
  Sizes leading;
  std::optional<int64_t> last = std::nullopt;

  bool fits(Sizes sizes) const;
};
std::ostream& operator<<(std::ostream& text, const Shape& shape);

struct Types {
  uint32_t mask;  // a bit for each gemm8_type
  const char* names;
};
inline constexpr Types kFloats{1U << GEMM8_FLOAT32 | 1U << GEMM8_FLOAT16 | 1U << GEMM8_BFLOAT16,
                               "float16, bfloat16 or float32"};
inline constexpr Types kCodes{1U << GEMM8_FLOAT8_E4M3 | 1U << GEMM8_INT8, "float8_e4m3fn or int8"};
inline constexpr Types kFloatsOrCodes{kFloats.mask | kCodes.mask, "float16, bfloat16, float32, float8_e4m3fn or int8"};
inline constexpr Types kBytes{1U << GEMM8_UINT8, "uint8"};
inline constexpr Types kExpertCodes{kCodes.mask | kBytes.mask, "float8_e4m3fn, int8, or the uint8 of pack_mxfp4"};
inline constexpr Types kFp8{1U << GEMM8_FLOAT8_E4M3, "float8_e4m3fn"};
inline constexpr Types kInt8{1U << GEMM8_INT8, "int8"};
inline constexpr Types kBools{1U << GEMM8_INT8, "bool"};
inline constexpr Types kFloat32{1U << GEMM8_FLOAT32, "float32"};
inline constexpr Types kInt32{1U << GEMM8_INT32, "int32"};
inline constexpr Types kIds{1U << GEMM8_INT32 | 1U << GEMM8_INT64, "int32 or int64"};

enum class Granularity { kTensor, kRow, kGroup, kBlock };

std::optional<Granularity> read_granularity(Call& call, const char* name);
gemm8_scales cells(Granularity granularity);

enum class Presence { kRequired, kOptional };

// An array argument. An absent one gives absent tensors.
class Array {
 public:
  Array(Call& call, const char* name, Types types, Presence presence = Presence::kRequired);

  explicit operator bool() const { return array_ != nullptr; }
  const char* name() const { return argument_.name; }
  gemm8_type type() const { return type_; }
  gemm8_device device() const { return device_; }
  Sizes sizes() const { return {array_->shape, static_cast<size_t>(array_->ndim)}; }
  Sizes leading() const { return sizes().first(sizes().size() - 1); }

  void expect_rank(int rank, const char* expected) const;
  void expect_shape(const Shape& shape) const;
  void expect_device_of(const Array& other) const;

  gemm8_tensor vector() const;  // every dimension folded into one
  gemm8_tensor matrix() const;  // the leading dimensions folded into rows
  gemm8_tensor tensor() const;  // as it is, once its rank has been checked

  // These scales over `matrix`. Unless stated, the granularity is read off their shape.
  gemm8_scales over(const Array& matrix, std::optional<Granularity> stated) const;
  // The same over a stack of rank 3. They are one matrix's with the count in front, or one element for all.
  // Over packed MXFP4 they are what pack_mxfp4 gave.
  gemm8_scales over_stack(const Array& stack, std::optional<Granularity> stated) const;
  // Whether these scales fit only a stack, and not its rows taken as one matrix.
  bool has_grid_for_each_of(const Array& stack, std::optional<Granularity> stated) const;

 private:
  gemm8_tensor fold(size_t dimensions) const;
  int64_t count(Sizes sizes) const;

  const Call& call_;
  Argument argument_;
  const DLTensor* array_ = nullptr;
  gemm8_type type_ = GEMM8_ABSENT;
  gemm8_device device_{};
};

inline bool is_float(const Array& array) { return (kFloats.mask >> array.type() & 1U) != 0; }

inline void expect_one_device(const Array& first, std::initializer_list<const Array*> others) {
  for (const Array* other : others) other->expect_device_of(first);
}

}  // namespace gemm8::python
