// Hands out the parts of a workspace, each aligned. It counts on integers, since a query's workspace is null.
#pragma once

#include <utility>

#include "core/kernel.hpp"

namespace gemm8::impl::gpu {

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

  size_t bytes() const { return bytes_; }

 private:
  uintptr_t start_;
  size_t bytes_ = 0;
};

}  // namespace gemm8::impl::gpu
