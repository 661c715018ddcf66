// cuBLASLt's two rows. Each first holds a product to what the library documents, and only then asks the library.
#include "cuda/cublaslt/kernels.hpp"

#include <algorithm>

#include "cuda/common/repack.hpp"

namespace gemm8::impl::cublaslt {
namespace {

constexpr int kAda = 89;
constexpr int kHopper = 90;

// What both rows need.
const char* declines_operands(const Product& product, const Hardware& hardware) {
  if (product.w.type == Type::kFp8 && hardware.capability < kAda) return "cuBLASLt's FP8 needs compute capability 8.9";
  if (product.batch_invariant) return "cuBLASLt's order of summation depends on M";
  if (product.block_scaled()) return "cuBLASLt takes tensor and row scales only";
  if (product.k() == 0 || product.k() % 16 != 0) return "cuBLASLt needs K to be a multiple of 16";
  if (!product.a.has_aligned_rows() || !product.w.has_aligned_rows()) {
    return "cuBLASLt needs contiguous rows of codes, aligned to 16 bytes";
  }
  return nullptr;
}

class LibraryKernel : public Kernel {
 public:
  LibraryKernel(std::string name, Ask ask) : Kernel(std::move(name)), ask_(ask) {}

  bool is_external() const final { return true; }
  double estimate(const Product& /*product*/, const Hardware& /*hardware*/) const final { return INFINITY; }

 protected:
  Verdict verdict(const Product& product, Form form) const { return ask_(product, form); }

 private:
  Ask ask_;
};

// The library applies the scales and the bias itself.
class ScaledKernel final : public LibraryKernel {
 public:
  explicit ScaledKernel(Ask ask) : LibraryKernel("cublaslt", ask) {}

  const char* declines(const Product& product, const Hardware& hardware) const override {
    if (product.w.type != Type::kFp8) return "cuBLASLt scales only FP8 products";
    if (const char* reason = declines_operands(product, hardware)) return reason;
    if (product.scale_a.granularity != product.scale_w.granularity) {
      return "cuBLASLt needs two tensor scales, or two row scales";
    }
    // A Hopper card that is forced into the library's tier stands in for the others, so it takes their path.
    if (product.scale_w.granularity == Granularity::kRow &&
        (hardware.capability != kHopper || hardware.tier == Tier::kLibrary)) {
      return "cuBLASLt has row scales only on Hopper";
    }
    if (product.n() % 16 != 0 || !product.out.has_aligned_rows() || !is_dense(product.scale_a, product.m()) ||
        !is_dense(product.scale_w, product.n())) {
      return "cuBLASLt needs N to be a multiple of 16, and contiguous results and scales aligned to 16 bytes";
    }
    const Vector& bias = product.bias;
    if (bias.type != Type::kAbsent && (bias.type != product.out.type || bias.type == Type::kFloat32 ||
                                       bias.stride != 1 || !is_aligned(bias.data, 16))) {
      return "cuBLASLt needs a contiguous, aligned bias of the output's 16-bit type";
    }
    return verdict(product, Form::kScaled).declined;
  }

  size_t workspace_bytes(const Product& product, const Hardware& /*hardware*/) const override {
    return verdict(product, Form::kScaled).workspace_bytes;
  }

  size_t workspace_bound(const Product& product, const Hardware& /*hardware*/) const override {
    return product.w.type == Type::kFp8 && !product.block_scaled() ? kMaxWorkspaceBytes : 0;
  }

  void launch(const Product& product, const Context& context) const override {
    multiply(product, Form::kScaled, context);
  }

 private:
  static bool is_dense(const Scales& scales, int64_t rows) {
    return is_aligned(scales.data, 16) &&
           (scales.granularity == Granularity::kTensor || rows == 1 || scales.row_stride == 1);
  }
};

// Cuts a product's results into equal panels, whose 32-bit sums pass through the workspace one after another.
class Panels {
 public:
  static constexpr int64_t kMostBytes = 128 << 20;

  explicit Panels(const Product& product)
      : product_(product),
        tokens_(equal_part(product.m(), kMostTokens)),
        channels_(equal_part(product.n(), kMostBytes / 4 / tokens_ / kStep * kStep)) {}

  size_t bytes() const { return round_up(tokens_ * channels_ * 4, kWorkspaceAlignment); }

  template <class Visit>
  void for_each(const Visit& visit) const {
    for (int64_t token = 0; token < product_.m(); token += tokens_) {
      for (int64_t channel = 0; channel < product_.n(); channel += channels_) visit(panel(token, channel));
    }
  }

  // Only the last panel along each side may be shorter, so these have every shape.
  std::array<Product, 4> corners() const {
    const int64_t token = (product_.m() - 1) / tokens_ * tokens_;
    const int64_t channel = (product_.n() - 1) / channels_ * channels_;
    return {panel(0, 0), panel(token, 0), panel(0, channel), panel(token, channel)};
  }

 private:
  static constexpr int64_t kMostTokens = 4096;
  static constexpr int64_t kStep = 256;  // whole tiles

  static int64_t equal_part(int64_t length, int64_t most) {
    return length <= most ? length : round_up(ceil_div(length, ceil_div(length, most)), kStep);
  }

  Product panel(int64_t token, int64_t channel) const {
    const Product rows = gpu::slice_tokens(product_, token, std::min(tokens_, product_.m() - token));
    return gpu::slice_channels(rows, channel, std::min(channels_, product_.n() - channel));
  }

  const Product& product_;
  int64_t tokens_;
  int64_t channels_;
};

// The library's plain product, and then our epilogue: any tensor or row scales, bias, zero points and result.
class PlainKernel final : public LibraryKernel {
 public:
  explicit PlainKernel(Ask ask) : LibraryKernel("cublaslt.epilogue", ask) {}

  const char* declines(const Product& product, const Hardware& hardware) const override {
    if (hardware.tier == Tier::kTuned) return "it is for cards that have no tuned kernels";
    if (const char* reason = declines_operands(product, hardware)) return reason;
    if (product.n() % 4 != 0) return "cuBLASLt needs N to be a multiple of 4";
    for (const Product& panel : Panels(product).corners()) {
      if (const char* reason = verdict(plain(panel), Form::kPlain).declined) return reason;
    }
    return nullptr;
  }

  size_t workspace_bytes(const Product& product, const Hardware& /*hardware*/) const override {
    const Panels panels(product);
    size_t bytes = 0;
    for (const Product& panel : panels.corners()) {
      bytes = std::max(bytes, verdict(plain(panel), Form::kPlain).workspace_bytes);
    }
    return panels.bytes() + bytes;
  }

  size_t workspace_bound(const Product& product, const Hardware& hardware) const override {
    if (hardware.tier == Tier::kTuned || product.block_scaled()) return 0;
    const int64_t sums = std::min(product.m() * product.n(), Panels::kMostBytes / 4);
    return round_up(4 * sums, kWorkspaceAlignment) + kMaxWorkspaceBytes;
  }

  void launch(const Product& product, const Context& context) const override {
    const Panels panels(product);
    const Context rest{context.hardware, context.stream, context.workspace + panels.bytes()};
    panels.for_each([&](const Product& panel) {
      const Product sums = plain(panel, context.workspace);
      multiply(sums, Form::kPlain, rest);
      launch_epilogue(panel, sums.out, context);
    });
  }

 private:
  static Product plain(const Product& panel, void* sums = nullptr) {
    const Type type = panel.w.type == Type::kInt8 ? Type::kInt32 : Type::kFloat32;
    Product product;
    product.a = panel.a;
    product.w = panel.w;
    product.out = {sums, type, panel.m(), panel.n(), panel.n(), 1};
    product.fast_accum = panel.fast_accum;
    return product;
  }
};

}  // namespace

// Where both accept, the first is the default.
void add_kernels(KernelTable& table, Ask stand_in) {
  table.push_back(std::make_unique<ScaledKernel>(stand_in != nullptr ? stand_in : ask));
  table.push_back(std::make_unique<PlainKernel>(stand_in != nullptr ? stand_in : ask));
}

}  // namespace gemm8::impl::cublaslt
