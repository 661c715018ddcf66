// What the examples share: a device with its memory, a quantized weight, and a check.
// A GPU's memory is managed here, so that the host can use it too.
#pragma once

#include <algorithm>
#include <cmath>
#include <gemm8/gemm8.hpp>
#include <numeric>
#include <random>

#ifdef WITH_CUDA
#include <cuda_runtime_api.h>
#endif

// Everything that it hands out lives as long as it does.
class Memory {
 public:
  Memory() {
#ifdef WITH_CUDA
    int gpus = 0;
    if (cudaGetDeviceCount(&gpus) == cudaSuccess && gpus > 0) device_ = gemm8::cuda();
#endif
  }

  gemm8_device device() const { return device_; }

  template <class Element>
  Element* allocate(size_t count) {
    const size_t bytes = std::max<size_t>(count * sizeof(Element), 1);
#ifdef WITH_CUDA
    if (device_.kind == GEMM8_CUDA) {
      void* data = nullptr;
      if (cudaMallocManaged(&data, bytes) != cudaSuccess) throw std::bad_alloc();
      return static_cast<Element*>(blocks_.emplace_back(data, cudaFree).get());
    }
#endif
    return static_cast<Element*>(
        blocks_.emplace_back(operator new(bytes), [](void* data) { operator delete(data); }).get());
  }

  float* random_floats(size_t count) {
    auto* values = allocate<float>(count);
    std::normal_distribution<float> normal;
    std::generate_n(values, count, [&] { return normal(random_); });
    return values;
  }

  // The default stream, and a workspace.
  gemm8_queue queue(size_t workspace_bytes) { return {nullptr, allocate<char>(workspace_bytes), workspace_bytes}; }

  // The host may touch the memory only while no work is queued.
  void wait() const {
#ifdef WITH_CUDA
    if (device_.kind == GEMM8_CUDA && cudaDeviceSynchronize() != cudaSuccess)
      throw std::runtime_error("the GPU failed");
#endif
  }

 private:
  gemm8_device device_ = gemm8::cpu();
  std::vector<std::shared_ptr<void>> blocks_;
  std::mt19937 random_{8};  // NOLINT(bugprone-random-generator-seed): every run prints the same
};

struct Quantized {
  gemm8_tensor codes;
  gemm8_scales scales;
};

// FP8 codes, with one scale for each row.
inline Quantized quantize_rows(const float* values, int64_t rows, int64_t cols, Memory& memory) {
  gemm8::QuantizeArgs args;
  args.x = gemm8::tensor(values, GEMM8_FLOAT32, memory.device(), {rows, cols});
  args.codes = gemm8::tensor(memory.allocate<char>(rows * cols), GEMM8_FLOAT8_E4M3, memory.device(), {rows, cols});
  args.scales = gemm8::scales(memory.allocate<float>(rows), gemm8::kRow, args.codes);
  args.queue = memory.queue(gemm8::workspace_bytes(args));
  gemm8::quantize(args);
  memory.wait();
  return {args.codes, args.scales};
}

// The norm of out - x . w^T, as a share of the norm of x . w^T.
inline double relative_error(const float* out, const float* x, const float* w, int64_t m, int64_t n, int64_t k) {
  double error = 0;
  double norm = 0;
  for (int64_t index = 0; index < m * n; ++index) {
    const float* row = x + index / n * k;
    const double dense = std::inner_product(row, row + k, w + index % n * k, 0.0);
    error += (out[index] - dense) * (out[index] - dense);
    norm += dense * dense;
  }
  return std::sqrt(error / norm);
}
