#include "cuda/common/repack.hpp"

#include <algorithm>

#include "cuda/common/operators.hpp"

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
int64_t panel_channels(const Product& product, const Hardware& hardware) {
  constexpr int64_t kFewestChannels = 1024;  // that keep a card busy
  const int64_t pitch = round_up(product.k(), kLine);
  int64_t most = kMostPanelBytes / pitch;
  // Few tokens are bound by memory, so their panel should stay in the cache. For more, that is worth a panel or two.
  const int64_t cached = hardware.cache_bytes * 2 / 5 / pitch;
  if (product.m() <= kFewTokens || (product.m() <= kSomeTokens && 2 * cached > most)) {
    most = std::min(most, std::max(kFewestChannels, cached));
  }
  if (most >= product.n()) return product.n();
  int64_t step = 2 * kCell;
  while (step > most && step > 1) step /= 2;
  if (step < kCell) return step;
  return round_up(ceil_div(product.n(), ceil_div(product.n(), most / step * step)), step);
}

template <class T>
T* advanced(T* data, int64_t bytes) {
  // On integers, since a query's pointers are null.
  return reinterpret_cast<T*>(reinterpret_cast<intptr_t>(data) + bytes);  // NOLINT(performance-no-int-to-ptr)
}

// How a product is cut and copied. The workspace holds the activation, the panel, then what the subclass asks for.
class Repacking {
 public:
  Repacking(const Product& product, const Hardware& hardware, bool realigns_weight)
      : product_(product), channels_(product.n()) {
    if (!product.a.has_aligned_rows()) a_ = packed_like(product.a, product.m());
    if (!product.w.has_aligned_rows() && !(realigns_weight && product.w.col_stride == 1)) {
      channels_ = panel_channels(product, hardware);
      w_ = packed_like(product.w, channels_);
    }
  }

  bool copies_a() const { return a_.rows > 0; }
  bool copies_w() const { return w_.rows > 0; }
  int64_t panels() const { return ceil_div(product_.n(), channels_); }
  size_t bytes() const { return bytes_for(a_) + bytes_for(w_); }

  Product source(int64_t index) const {
    return slice_channels(product_, index * channels_, std::min(channels_, product_.n() - index * channels_));
  }

  Product packed(int64_t index, std::byte* workspace = nullptr) const {
    Product panel = source(index);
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

  const Product& product_;
  int64_t channels_;
  Matrix a_;
  Matrix w_;
};

bool is_ready(const Product& product) { return product.a.has_aligned_rows() && product.w.has_aligned_rows(); }

}  // namespace

Product slice_channels(Product product, int64_t first, int64_t count) {
  const Scales& scales = product.scale_w;
  product.w.rows = product.out.cols = count;
  product.w.data = advanced(product.w.data, first * product.w.row_stride);
  product.out.data = advanced(product.out.data, first * product.out.col_stride * bytes_of(product.out.type));
  product.scale_w.data = advanced(scales.data, (first >> scales.row_shift()) * scales.row_stride * 4);
  if (product.bias.data != nullptr) {
    product.bias.data = advanced(product.bias.data, first * product.bias.stride * bytes_of(product.bias.type));
  }
  if (product.has_zero_points()) {
    product.weight_sums.data = advanced(product.weight_sums.data, first * product.weight_sums.stride * 4);
  }
  return product;
}

Product slice_tokens(Product product, int64_t first, int64_t count) {
  const Scales& scales = product.scale_a;
  product.a.rows = product.out.rows = count;
  product.a.data = advanced(product.a.data, first * product.a.row_stride);
  product.out.data = advanced(product.out.data, first * product.out.row_stride * bytes_of(product.out.type));
  product.scale_a.data = advanced(scales.data, (first >> scales.row_shift()) * scales.row_stride * 4);
  if (product.has_zero_points()) {
    product.zero_points.data = advanced(product.zero_points.data, first * product.zero_points.stride * 4);
  }
  return product;
}

const char* AlignedKernel::declines(const Product& product, const Hardware& hardware) const {
  if (product.k() == 0) return "K is zero";
  return declines_aligned(Repacking(product, hardware, realigns_weight()).packed(0), hardware);
}

double AlignedKernel::estimate(const Product& product, const Hardware& hardware) const {
  const Repacking repacking(product, hardware, realigns_weight());
  const auto copy_time = [&](const Matrix& matrix) {
    return 1.5 + 2.15 * static_cast<double>(matrix.rows * matrix.cols) / hardware.memory_bytes_per_us;
  };
  const auto panel_time = [&](const Product& panel) {
    return estimate_aligned(panel, hardware) + (repacking.copies_w() ? copy_time(panel.w) : 0);
  };
  const int64_t last = repacking.panels() - 1;
  return (repacking.copies_a() ? copy_time(product.a) : 0) + panel_time(repacking.packed(last)) +
         (last > 0 ? static_cast<double>(last) * panel_time(repacking.packed(0)) : 0);
}

size_t AlignedKernel::workspace_bytes(const Product& product, const Hardware& hardware) const {
  if (is_ready(product)) return workspace_bytes_aligned(product, hardware);
  const Repacking repacking(product, hardware, realigns_weight());
  return repacking.bytes() + std::max(workspace_bytes_aligned(repacking.packed(0), hardware),
                                      workspace_bytes_aligned(repacking.packed(repacking.panels() - 1), hardware));
}

size_t AlignedKernel::workspace_bound(const Product& product, const Hardware& hardware) const {
  if (product.k() == 0) return 0;
  size_t copies = 0;
  for (const int64_t tokens : {kFewTokens, kSomeTokens, kMostPaddedRows, product.m()}) {
    Product fewer = product;
    fewer.a.rows = fewer.out.rows = std::min(tokens, product.m());
    copies = std::max(copies, Repacking(fewer, hardware, realigns_weight()).bytes());
  }
  return copies + workspace_bound_aligned(product);
}

void AlignedKernel::launch(const Product& product, const Context& context) const {
  if (is_ready(product)) return launch_aligned(product, context);
  const Repacking repacking(product, context.hardware, realigns_weight());
  const Context rest{context.hardware, context.stream, context.workspace + repacking.bytes()};
  for (int64_t index = 0; index < repacking.panels(); ++index) {
    const Product panel = repacking.packed(index, context.workspace);
    if (repacking.copies_a() && index == 0) copy_codes(product.a, panel.a, context);
    if (repacking.copies_w()) copy_codes(repacking.source(index).w, panel.w, context);
    launch_aligned(panel, rest);
  }
}

}  // namespace gemm8::impl::gpu
