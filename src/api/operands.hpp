// Checks the tensors of one call, each alone and against those before it, and turns them into a problem's parts.
#pragma once

#include "api/overlap.hpp"
#include "core/kernel.hpp"
#include "gemm8/gemm8.h"

namespace gemm8::impl {

using TypeSet = uint32_t;
constexpr TypeSet only(Type type) { return 1U << static_cast<int>(type); }
inline constexpr TypeSet kFloats = only(Type::kFloat32) | only(Type::kFloat16) | only(Type::kBFloat16);
inline constexpr TypeSet kCodes = only(Type::kFp8) | only(Type::kInt8);
inline constexpr TypeSet kIds = only(Type::kInt32) | only(Type::kInt64);

enum class Access { kRead, kWrite };

// A query has no data, so its pointers may be null, and cannot overlap.
enum class Purpose { kRun, kQuery };

// A matrix that knows its argument's name, for messages.
struct NamedMatrix : Matrix {
  const char* name;
};

std::ostream& operator<<(std::ostream& stream, const NamedMatrix& matrix);  // w is [4096, 14336]

// Matrices of one shape at a fixed distance, in elements. The base describes the first.
struct NamedStack : NamedMatrix {
  int64_t count;
  int64_t stride;  // for a single matrix, as if more followed it
  bool stacked;    // else the argument is a plain matrix

  Matrix entry(int64_t index) const {
    return {advanced(data, type, index * stride), type, rows, cols, row_stride, col_stride};
  }
};

std::ostream& operator<<(std::ostream& stream, const NamedStack& stack);  // w13 is [128, 1536, 2048]

struct StackedScales : Scales {
  int64_t stride;

  Scales entry(int64_t index) const { return {data + index * stride, granularity, row_stride, group_stride}; }
};

// A tensor with data but no type counts as present: its caller meant to pass it.
inline bool is_present(const gemm8_tensor& tensor) { return tensor.type != GEMM8_ABSENT || tensor.data != nullptr; }

void expect_absent(const char* name, bool present, const char* reason);

bool flag_of(const char* name, int32_t value);

struct Shape {
  int64_t rows;
  int64_t cols;
};

Granularity granularity_of(const char* name, const gemm8_scales& scales);
// Of the scales that a call computes: the stated cell, else the one that suits the weight's scales.
Granularity dynamic_granularity(const char* name, const gemm8_scales& scales, bool block_scaled_weight);
Shape grid_of(Granularity granularity, const Matrix& matrix);

// Dynamic scales must keep to one row each, for the reason given.
void expect_scales_within_rows(const char* name, Granularity granularity, const char* reason,
                               gemm8_status status = GEMM8_BAD_VALUE);

// What a workspace query answers, so that `bytes` fit behind the first aligned address.
constexpr size_t with_alignment(size_t bytes) { return bytes == 0 ? 0 : bytes + kWorkspaceAlignment - 1; }

class Operands {
 public:
  explicit Operands(Purpose purpose) : purpose_(purpose) {}

  NamedMatrix matrix(const char* name, const gemm8_tensor& tensor, TypeSet types, Access access = Access::kRead);
  NamedMatrix matrix_like(const char* name, const gemm8_tensor& tensor, TypeSet types, const NamedMatrix& like,
                          Access access = Access::kRead);
  Vector vector(const char* name, const gemm8_tensor& tensor, TypeSet types, Access access = Access::kRead);
  Vector vector_for(const char* name, const gemm8_tensor& tensor, TypeSet types, const NamedMatrix& owner,
                    int64_t length, Access access = Access::kRead);
  Scales scales(const char* name, const gemm8_scales& scales, const NamedMatrix& owner, Access access = Access::kRead);

  // These read a tensor of rank 3, or without `stacked` a matrix as a stack of one.
  NamedStack stack(const char* name, const gemm8_tensor& tensor, TypeSet types, bool stacked,
                   Access access = Access::kRead);
  NamedStack stack_like(const char* name, const gemm8_tensor& tensor, TypeSet types, const NamedStack& like,
                        Access access);
  StackedScales stacked_scales(const char* name, const gemm8_scales& scales, const NamedStack& owner,
                               Access access = Access::kRead);

  // A float32 tensor of one element. The pointer also says that there is one, so it is not null even in a query.
  float* scalar(const char* name, const gemm8_tensor& tensor);

  // Sets the problem's bounds. Only a dynamic scale may have any.
  void limits(const gemm8_scale_limits& limits, Quantization& problem);

  // The aligned start of `bytes` in the caller's workspace.
  std::byte* workspace(const gemm8_queue& queue, size_t bytes);

  // That of the first tensor, and so of all.
  gemm8_device device() const { return device_; }

  // Whether the host may read what the tensors hold.
  bool are_readable() const { return purpose_ == Purpose::kRun && device_.kind == GEMM8_CPU; }

 private:
  struct Claim {
    const char* name;
    Access access;
    Footprint footprint;
  };

  void check(const char* name, const gemm8_tensor& tensor, TypeSet types, int rank);
  void check_device(const char* name, gemm8_device device);
  void claim(const char* name, const gemm8_tensor& tensor, Access access);
  void claim(const Claim& claim);

  Purpose purpose_;
  const char* first_name_ = nullptr;
  gemm8_device device_{};
  std::array<Claim, 20> claims_;  // not cleared: this is on every call's path
  size_t claim_count_ = 0;
};

}  // namespace gemm8::impl
