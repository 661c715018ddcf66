// Memory and a clock on the CPU or a GPU: what a caller of the library brings along.
#pragma once

#include <cstddef>
#include <functional>
#include <gemm8/gemm8.hpp>

namespace gemm8::cli {

using Memory = std::shared_ptr<std::byte>;

class Device {
 public:
  // "cpu", "cuda" or "cuda:N". An empty name means the first GPU if there is one, else the CPU.
  explicit Device(const std::string& name);

  gemm8_device id() const { return id_; }
  const std::string& name() const { return name_; }
  int64_t cache_bytes() const { return cache_bytes_; }

  Memory allocate(size_t bytes) const;

  // Either side may be on the host. It follows all earlier work, and is done on return.
  void copy(void* to, const void* from, size_t bytes) const;

  // The microseconds that `work` takes when it is repeated, after one run to warm up. It is handed a stream. On a GPU
  // it is replayed as a graph, so the host's cost of launching stays out.
  double time(const std::function<void(void*)>& work, int64_t repeats) const;

 private:
  gemm8_device id_{};
  std::string name_;
  int64_t cache_bytes_ = 0;
};

}  // namespace gemm8::cli
