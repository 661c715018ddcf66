#include "cuda/ops/repack.hpp"

#include <algorithm>

#include "cuda/ops/operators.hpp"

namespace gemm8::impl::gpu {
namespace {

constexpr int64_t kLine = 128;
constexpr int64_t kMostPanelBytes = 26 << 20;  // with padding and a subclass's needs, under 32 MB
// The numbers of tokens past which a copy is laid out differently.
constexpr int64_t kFewTokens = 64;
constexpr int64_t kSomeTokens = 1024;
constexpr int64_t kMostPaddedRows = 16384;

// Rows start on cache lines, unless there are so many that the padding would count.
Matrix packed_like(const Matrix& matrix, int64_t rows) {
  return {nullptr, matrix.type, rows, matrix.cols, round_up(matrix.cols, rows <= kMostPaddedRows ? kLine : 16), 1};
}

// Panels are equal, and never cut a block of scales unless they divide it.
int64_t panel_channels(const GemmProblem& gemm, const Hardware& hardware) {
  constexpr int64_t kFewestChannels = 1024;  // that keep a card busy
  const int64_t pitch = round_up(gemm.k(), kLine);
  int64_t most = kMostPanelBytes / pitch;
  // Few tokens are bound by memory, so their panel should stay in the cache. For more, that is worth a panel or two.
  const int64_t cached = hardware.cache_bytes * 2 / 5 / pitch;
  if (gemm.m() <= kFewTokens || (gemm.m() <= kSomeTokens && 2 * cached > most)) {
    most = std::min(most, std::max(kFewestChannels, cached));
  }
  if (most >= gemm.n()) return gemm.n();
  int64_t step = 2 * kScaleBlock;
  while (step > most && step > 1) step /= 2;
  if (step < kScaleBlock) return step;
  return round_up(ceil_div(gemm.n(), ceil_div(gemm.n(), most / step * step)), step);
}

template <class T>
T* advanced(T* data, int64_t bytes) {
  // On integers, since a query's pointers are null.
  return reinterpret_cast<T*>(reinterpret_cast<intptr_t>(data) + bytes);  // NOLINT(performance-no-int-to-ptr)
}

// How a GEMM is cut and copied. The workspace holds the activation, the panel, then what the subclass asks for.
class Repacking {
 public:
  Repacking(const GemmProblem& gemm, const Hardware& hardware, bool realigns_weight)
      : gemm_(gemm), channels_(gemm.n()) {
    if (!gemm.a.has_aligned_rows()) a_ = packed_like(gemm.a, gemm.m());
    if (!gemm.w.has_aligned_rows() && !(realigns_weight && gemm.w.col_stride == 1)) {
      channels_ = panel_channels(gemm, hardware);
      w_ = packed_like(gemm.w, channels_);
    }
  }

  bool copies_a() const { return a_.rows > 0; }
  bool copies_w() const { return w_.rows > 0; }
  int64_t panels() const { return ceil_div(gemm_.n(), channels_); }
  size_t bytes() const { return bytes_for(a_) + bytes_for(w_); }

  GemmProblem source(int64_t index) const {
    return slice_channels(gemm_, index * channels_, std::min(channels_, gemm_.n() - index * channels_));
  }

  GemmProblem packed(int64_t index, std::byte* workspace = nullptr) const {
    GemmProblem panel = source(index);
    if (copies_a()) {
      panel.a = a_;
      panel.a.data = workspace;
    }
    if (copies_w()) {
      panel.w = w_;
      panel.w.rows = panel.out.cols;
      panel.w.data = advanced(workspace, static_cast<int64_t>(bytes_for(a_)));
      panel.constant_weight = false;
    }
    return panel;
  }

 private:
  static size_t bytes_for(const Matrix& packed) {
    return round_up(packed.rows * packed.row_stride, kWorkspaceAlignment);
  }

  const GemmProblem& gemm_;
  int64_t channels_;
  Matrix a_;
  Matrix w_;
};

bool is_ready(const GemmProblem& gemm) { return gemm.a.has_aligned_rows() && gemm.w.has_aligned_rows(); }

}  // namespace

GemmProblem slice_channels(GemmProblem gemm, int64_t first, int64_t count) {
  const Scales& scales = gemm.scale_w;
  gemm.w.rows = gemm.out.cols = count;
  gemm.w.data = advanced(gemm.w.data, first * gemm.w.row_stride);
  gemm.out.data = advanced(gemm.out.data, first * gemm.out.col_stride * bytes_of(gemm.out.type));
  gemm.scale_w.data = advanced(scales.data, (first >> scales.row_shift()) * scales.row_stride * 4);
  if (gemm.bias.data != nullptr) {
    gemm.bias.data = advanced(gemm.bias.data, first * gemm.bias.stride * bytes_of(gemm.bias.type));
  }
  if (gemm.has_zero_points()) {
    gemm.weight_sums.data = advanced(gemm.weight_sums.data, first * gemm.weight_sums.stride * 4);
  }
  return gemm;
}

GemmProblem slice_tokens(GemmProblem gemm, int64_t first, int64_t count) {
  const Scales& scales = gemm.scale_a;
  gemm.a.rows = gemm.out.rows = count;
  gemm.a.data = advanced(gemm.a.data, first * gemm.a.row_stride);
  gemm.out.data = advanced(gemm.out.data, first * gemm.out.row_stride * bytes_of(gemm.out.type));
  gemm.scale_a.data = advanced(scales.data, (first >> scales.row_shift()) * scales.row_stride * 4);
  if (gemm.has_zero_points()) {
    gemm.zero_points.data = advanced(gemm.zero_points.data, first * gemm.zero_points.stride * 4);
  }
  return gemm;
}

const char* AlignedKernel::declines(const GemmProblem& gemm, const Hardware& hardware) const {
  if (gemm.k() == 0) return "K is zero";
  return declines_aligned(Repacking(gemm, hardware, realigns_weight()).packed(0), hardware);
}

double AlignedKernel::estimate(const GemmProblem& gemm, const Hardware& hardware) const {
  const Repacking repacking(gemm, hardware, realigns_weight());
  const auto copy_time = [&](const Matrix& matrix) {
    return 1.5 + 2.15 * static_cast<double>(matrix.rows * matrix.cols) / hardware.memory_bytes_per_us;
  };
  const auto panel_time = [&](const GemmProblem& panel) {
    return estimate_aligned(panel, hardware) + (repacking.copies_w() ? copy_time(panel.w) : 0);
  };
  const int64_t last = repacking.panels() - 1;
  return (repacking.copies_a() ? copy_time(gemm.a) : 0) + panel_time(repacking.packed(last)) +
         (last > 0 ? static_cast<double>(last) * panel_time(repacking.packed(0)) : 0);
}

size_t AlignedKernel::workspace_bytes(const GemmProblem& gemm, const Hardware& hardware) const {
  if (is_ready(gemm)) return workspace_bytes_aligned(gemm, hardware);
  const Repacking repacking(gemm, hardware, realigns_weight());
  return repacking.bytes() + std::max(workspace_bytes_aligned(repacking.packed(0), hardware),
                                      workspace_bytes_aligned(repacking.packed(repacking.panels() - 1), hardware));
}

size_t AlignedKernel::workspace_bound(const GemmProblem& gemm, const Hardware& hardware) const {
  if (gemm.k() == 0) return 0;
  size_t copies = 0;
  for (const int64_t tokens : {kFewTokens, kSomeTokens, kMostPaddedRows, gemm.m()}) {
    GemmProblem fewer = gemm;
    fewer.a.rows = fewer.out.rows = std::min(tokens, gemm.m());
    copies = std::max(copies, Repacking(fewer, hardware, realigns_weight()).bytes());
  }
  return copies + workspace_bound_aligned(gemm);
}

void AlignedKernel::launch(const GemmProblem& gemm, const Context& context) const {
  if (is_ready(gemm)) return launch_aligned(gemm, context);
  const Repacking repacking(gemm, context.hardware, realigns_weight());
  const Context rest{context.hardware, context.stream, context.workspace + repacking.bytes()};
  for (int64_t index = 0; index < repacking.panels(); ++index) {
    const GemmProblem panel = repacking.packed(index, context.workspace);
    if (repacking.copies_a() && index == 0) copy_codes(gemm.a, panel.a, context);
    if (repacking.copies_w()) copy_codes(repacking.source(index).w, panel.w, context);
    launch_aligned(panel, rest);
  }
}

}  // namespace gemm8::impl::gpu
