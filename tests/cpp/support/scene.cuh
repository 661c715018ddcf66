// The operands of calls on a GPU, side by side in one allocation, so that a kernel can spoil and restore them at once.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <stdexcept>

#include "support/device_test.hpp"
#include "support/oracle.hpp"
#include "support/random.hpp"

namespace gemm8::test {

inline void require(cudaError_t result) {
  if (result != cudaSuccess) throw std::runtime_error(cudaGetErrorString(result));
}

class Scene {
 public:
  enum Region { kConstants, kInputs, kResults, kWorkspace, kRegions };
  using Call = std::function<gemm8_status(gemm8_queue)>;
  using Image = std::vector<uint8_t>;

  static constexpr gemm8_device kDevice{GEMM8_CUDA, 0};
  static constexpr size_t kRegionBytes = 2 << 20;

  Scene() {
    require(cudaMalloc(&memory_, kBytes + kRegionBytes));
    require(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
  }
  Scene(const Scene&) = delete;
  Scene& operator=(const Scene&) = delete;
  ~Scene() {
    cudaStreamDestroy(stream_);
    cudaFree(memory_);
  }

  cudaStream_t stream() const { return stream_; }
  gemm8_queue queue() const { return {stream_, start(kWorkspace), kRegionBytes}; }
  uint8_t* start(Region region) const { return memory_ + region * kRegionBytes; }
  uint8_t* spare() const { return start(kRegions); }

  // A matrix of small positive numbers; among the results, of poison.
  gemm8_tensor add(Region region, gemm8_type type, int64_t rows, int64_t cols) {
    const size_t place = region * kRegionBytes + used_[region];
    const size_t bytes = size_of(type);
    used_[region] += (rows * cols * bytes + 255) / 256 * 256;
    if (used_[region] > kRegionBytes) throw std::length_error("the scene is full");
    for (int64_t i = 0; region != kResults && i < rows * cols; ++i) {
      const auto value = random_.between(1, 15);
      const uint64_t bits = type == GEMM8_INT64 ? value : encode(type, static_cast<double>(value));
      std::memcpy(&image_[place + i * bytes], &bits, bytes);
    }
    return {memory_ + place, type, kDevice, 2, {rows, cols}, {cols, 1}};
  }

  gemm8_scales add_scales(Region region, Cell cell, int64_t rows, int64_t cols) {
    return {add(region, GEMM8_FLOAT32, cell.row_of(rows - 1) + 1, cell.col_of(cols - 1) + 1), cell.rows, cell.cols};
  }

  void upload() const { transfer(memory_, image_.data(), image_.size()); }

  // Queues the poisoning of the results and the workspace.
  void poison() const { require(cudaMemsetAsync(start(kResults), kPoison, 2 * kRegionBytes, stream_)); }

  Image download(Region region) const {
    Image image(used_[region]);
    transfer(image.data(), start(region), image.size());
    return image;
  }

  void transfer(void* to, const void* from, size_t bytes) const {
    require(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_));
    require(cudaStreamSynchronize(stream_));
  }

 private:
  static constexpr size_t kBytes = kRegions * kRegionBytes;

  uint8_t* memory_ = nullptr;
  cudaStream_t stream_ = nullptr;
  size_t used_[kRegions] = {};
  Image image_ = Image(kResults * kRegionBytes);
  Random random_{1};
};

// A product of codes, or with `x` a linear call.
struct SceneProduct {
  int64_t m;
  int64_t n;
  int64_t k;
  gemm8_type type = GEMM8_FLOAT8_E4M3;
  bool block_scaled = false;
  uint64_t options = 0;
  gemm8_type x = GEMM8_ABSENT;

  gemm8_product_args add_to(Scene& scene) const {
    const Scene::Region weights = (options & GEMM8_CONSTANT_WEIGHT) != 0 ? Scene::kConstants : Scene::kInputs;
    gemm8_product_args args{sizeof args};
    args.a = scene.add(Scene::kInputs, x != GEMM8_ABSENT ? x : type, m, k);
    args.w = scene.add(weights, type, n, k);
    args.scale_a = scene.add_scales(Scene::kInputs, block_scaled ? kPerGroup : kPerRow, m, k);
    if (x != GEMM8_ABSENT) args.scale_a.values = {};
    args.scale_w = scene.add_scales(weights, block_scaled ? kPerBlock : kPerRow, n, k);
    args.bias = as_vector(scene.add(Scene::kInputs, GEMM8_FLOAT32, 1, n));
    args.out = scene.add(Scene::kResults, GEMM8_BFLOAT16, m, n);
    args.options = options;
    return args;
  }
};

inline gemm8_status run_product(gemm8_product_args args, gemm8_queue queue, const char* kernel = nullptr) {
  args.queue = queue;
  args.kernel = kernel;
  return args.a.type == args.w.type ? gemm8_scaled_mm(&args) : gemm8_linear(&args);
}

}  // namespace gemm8::test
