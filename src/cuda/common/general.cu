// The product of last resort: any shape, layout and scales, without tensor cores. A thread makes one result.
#include <algorithm>

#include "core/epilogue_terms.hpp"
#include "cuda/common/dependency.cuh"
#include "cuda/common/launch.hpp"
#include "cuda/common/operators.hpp"

namespace gemm8::impl::gpu {
namespace {

constexpr int kSide = 16;

using Tile = float[kSide][kCell + 1];

__device__ void load_tile(Tile& tile, const Matrix& matrix, int64_t first_row, int64_t group) {
  for (int i = threadIdx.x; i < kSide * kCell; i += kSide * kSide) {
    const int64_t row = first_row + i / kCell;
    const int64_t col = group * kCell + i % kCell;
    tile[i / kCell][i % kCell] = row < matrix.rows && col < matrix.cols ? matrix.at(row, col) : 0.0F;
  }
}

__global__ void __launch_bounds__(kSide* kSide) general_kernel(const __grid_constant__ Product product) {
  __shared__ Tile a;
  __shared__ Tile w;
  let_next_kernel_start();
  wait_for_earlier_kernels();

  const int64_t across = ceil_div(product.n(), kSide);
  const int64_t first_token = blockIdx.x / across * kSide;
  const int64_t first_channel = blockIdx.x % across * kSide;
  const int64_t token = first_token + threadIdx.x / kSide;
  const int64_t channel = first_channel + threadIdx.x % kSide;
  const bool inside = token < product.m() && channel < product.n();

  float total = 0;
  int32_t exact_total = 0;
  for (int64_t group = 0; group * kCell < product.k(); ++group) {
    load_tile(a, product.a, first_token, group);
    load_tile(w, product.w, first_channel, group);
    __syncthreads();
    float sum = 0;  // exact for INT8: a cell's sum is at most 2^21
#pragma unroll 16
    for (int i = 0; i < kCell; ++i) sum = fmaf(a[threadIdx.x / kSide][i], w[threadIdx.x % kSide][i], sum);
    __syncthreads();
    if (product.block_scaled()) {
      if (inside) total = scaled_sum(sum, product.scale_a.at(token, group), product.scale_w.at(channel, group), total);
    } else if (product.w.type == Type::kInt8) {
      exact_total += static_cast<int32_t>(sum);
    } else {
      total += sum;
    }
  }
  if (!inside) return;
  const TokenTerms row = token_terms(product, token);
  const ChannelTerms col = channel_terms(product, channel);
  const bool exact = product.w.type == Type::kInt8 && !product.block_scaled();
  product.out.set(token, channel, exact ? epilogue(exact_total, row, col) : epilogue(total, row, col));
}

class GeneralKernel final : public Kernel {
 public:
  explicit GeneralKernel(const KernelTable& others) : Kernel("cuda.general") {
    for (const auto& other : others) others_.push_back(other.get());
  }

  const char* declines(const Product& product, const Hardware& hardware) const override {
    const auto accepts = [&](const Kernel* other) { return other->declines(product, hardware) == nullptr; };
    if (product.batch_invariant && std::any_of(others_.begin(), others_.end(), accepts)) {
      return "its bits differ from the tensor cores', which batch_invariant forbids";
    }
    return nullptr;
  }

  // Shared memory bounds it, at 16 multiply-adds a clock. The constant keeps it behind every tensor-core row.
  double estimate(const Product& product, const Hardware& hardware) const override {
    const double tiles = ceil_div(count_tiles(product), hardware.multiprocessors);
    return 100 + tiles * static_cast<double>(ceil_div(product.k(), kCell)) * 4;
  }

  void launch(const Product& product, const Context& context) const override {
    gpu::launch(general_kernel, {dim3(count_tiles(product)), kSide * kSide}, context, product);
  }

 private:
  static int64_t count_tiles(const Product& product) {
    return ceil_div(product.m(), kSide) * ceil_div(product.n(), kSide);
  }

  std::vector<const Kernel*> others_;
};

}  // namespace

void add_general_kernel(KernelTable& table) { table.push_back(std::make_unique<GeneralKernel>(table)); }

}  // namespace gemm8::impl::gpu
