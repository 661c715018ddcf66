// The GEMM of last resort: any shape, layout and scales, without tensor cores. A thread makes one result.
#include <algorithm>

#include "core/epilogue_terms.hpp"
#include "cuda/device/dependency.cuh"
#include "cuda/host/launch.hpp"
#include "cuda/ops/operators.hpp"

namespace gemm8::impl::gpu {
namespace {

constexpr int kSide = 16;

using Tile = float[kSide][kScaleBlock + 1];

__device__ void load_tile(Tile& tile, const Matrix& matrix, int64_t first_row, int64_t group) {
  for (int i = threadIdx.x; i < kSide * kScaleBlock; i += kSide * kSide) {
    const int64_t row = first_row + i / kScaleBlock;
    const int64_t col = group * kScaleBlock + i % kScaleBlock;
    tile[i / kScaleBlock][i % kScaleBlock] = row < matrix.rows && col < matrix.cols ? matrix.at(row, col) : 0.0F;
  }
}

__global__ void __launch_bounds__(kSide* kSide) general_kernel(const __grid_constant__ GemmProblem gemm) {
  __shared__ Tile a;
  __shared__ Tile w;
  let_next_kernel_start();
  wait_for_earlier_kernels();

  const int64_t across = ceil_div(gemm.n(), kSide);
  const int64_t first_token = blockIdx.x / across * kSide;
  const int64_t first_channel = blockIdx.x % across * kSide;
  const int64_t token = first_token + threadIdx.x / kSide;
  const int64_t channel = first_channel + threadIdx.x % kSide;
  const bool inside = token < gemm.m() && channel < gemm.n();

  float total = 0;
  int32_t exact_total = 0;
  for (int64_t group = 0; group * kScaleBlock < gemm.k(); ++group) {
    load_tile(a, gemm.a, first_token, group);
    load_tile(w, gemm.w, first_channel, group);
    __syncthreads();
    float sum = 0;  // exact for INT8: a cell's sum is at most 2^21
#pragma unroll 16
    for (int i = 0; i < kScaleBlock; ++i) sum = fmaf(a[threadIdx.x / kSide][i], w[threadIdx.x % kSide][i], sum);
    __syncthreads();
    if (gemm.block_scaled()) {
      if (inside) total = scaled_sum(sum, gemm.scale_a.at(token, group), gemm.scale_w.at(channel, group), total);
    } else if (gemm.w.type == Type::kInt8) {
      exact_total += static_cast<int32_t>(sum);
    } else {
      total += sum;
    }
  }
  if (!inside) return;
  const TokenTerms row = token_terms(gemm, token);
  const ChannelTerms col = channel_terms(gemm, channel);
  const bool exact = gemm.w.type == Type::kInt8 && !gemm.block_scaled();
  gemm.out.set(token, channel, exact ? epilogue(exact_total, row, col) : epilogue(total, row, col));
}

class GeneralKernel final : public Kernel {
 public:
  explicit GeneralKernel(const KernelTable& others) : Kernel("cuda.general") {
    for (const auto& other : others) others_.push_back(other.get());
  }

  const char* declines(const GemmProblem& gemm, const Hardware& hardware) const override {
    const auto accepts = [&](const Kernel* other) { return other->declines(gemm, hardware) == nullptr; };
    if (gemm.batch_invariant && std::any_of(others_.begin(), others_.end(), accepts)) {
      return "its bits differ from the tensor cores', which batch_invariant forbids";
    }
    return nullptr;
  }

  // Shared memory bounds it, at 16 multiply-adds a clock. The constant keeps it behind every tensor-core row.
  bool is_fallback(const GemmProblem& /*gemm*/, const Hardware& hardware) const override {
    return hardware.capability == 90;
  }

  double estimate(const GemmProblem& gemm, const Hardware& hardware) const override {
    const double tiles = ceil_div(count_tiles(gemm), hardware.multiprocessors);
    return 100 + tiles * static_cast<double>(ceil_div(gemm.k(), kScaleBlock)) * 4;
  }

  void launch(const GemmProblem& gemm, const Context& context) const override {
    gpu::launch(general_kernel, {dim3(count_tiles(gemm)), kSide * kSide}, context, gemm);
  }

 private:
  static int64_t count_tiles(const GemmProblem& gemm) { return ceil_div(gemm.m(), kSide) * ceil_div(gemm.n(), kSide); }

  std::vector<const Kernel*> others_;
};

}  // namespace

void add_general_kernel(KernelTable& table) { table.push_back(std::make_unique<GeneralKernel>(table)); }

}  // namespace gemm8::impl::gpu
