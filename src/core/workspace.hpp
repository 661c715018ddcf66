// Hands out the parts of a workspace, each aligned. It counts on integers, since a query's workspace is null.
#pragma once

#include <utility>

#include "core/kernel.hpp"

namespace gemm8::impl {

class Parts {
 public:
  explicit Parts(std::byte* workspace) : start_(reinterpret_cast<uintptr_t>(workspace)) {}

  template <class T>
  T* take(int64_t count) {
    const uintptr_t address = start_ + std::exchange(bytes_, bytes_ + round_up(count * sizeof(T), kWorkspaceAlignment));
    return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
  }

  Matrix matrix(Type type, int64_t rows, int64_t cols, int pitch_bytes) {
    const int64_t pitch = round_up(cols * bytes_of(type), pitch_bytes);
    return {take<std::byte>(rows * pitch), type, rows, cols, pitch / bytes_of(type), 1};
  }

  // A tile of tokens loads the scales of one group of K, so those lie together, and start on 16 bytes.
  Scales scales(const Matrix& codes, Granularity granularity) {
    const int64_t rows = granularity == Granularity::kTensor  ? 1
                         : granularity == Granularity::kBlock ? ceil_div(codes.rows, kScaleBlock)
                                                              : codes.rows;
    const int64_t groups = granularity >= Granularity::kGroup ? ceil_div(codes.cols, kScaleBlock) : 1;
    const int64_t pitch = round_up(rows, 4);
    return {take<float>(pitch * groups), granularity, rows > 1 ? 1 : 0, groups > 1 ? pitch : 0};
  }

  // A token's scales lie together, for a kernel that gathers its rows.
  Scales scales_by_token(const Matrix& codes, Granularity granularity) {
    const int64_t groups = granularity == Granularity::kGroup ? ceil_div(codes.cols, kScaleBlock) : 1;
    return {take<float>(codes.rows * groups), granularity, groups, groups > 1 ? 1 : 0};
  }

  size_t bytes() const { return bytes_; }

 private:
  uintptr_t start_;
  size_t bytes_ = 0;
};

}  // namespace gemm8::impl
