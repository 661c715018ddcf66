// cuBLASLt's two rows. Each first holds a GEMM to what the library documents, and only then asks the library.
#include "cuda/cublaslt/kernels.hpp"

#include <algorithm>

#include "cuda/ops/repack.hpp"

namespace gemm8::impl::cublaslt {
namespace {

constexpr int kAda = 89;
constexpr int kHopper = 90;

// What both rows need.
const char* declines_operands(const GemmProblem& gemm, const Hardware& hardware) {
  if (gemm.w.type == Type::kFp8 && hardware.capability < kAda) return "cuBLASLt's FP8 needs compute capability 8.9";
  if (gemm.batch_invariant) return "cuBLASLt's order of summation depends on M";
  if (gemm.block_scaled()) return "cuBLASLt takes tensor and row scales only";
  if (gemm.k() == 0 || gemm.k() % 16 != 0) return "cuBLASLt needs K to be a multiple of 16";
  if (!gemm.a.has_aligned_rows() || !gemm.w.has_aligned_rows()) {
    return "cuBLASLt needs contiguous rows of codes, aligned to 16 bytes";
  }
  return nullptr;
}

class LibraryKernel : public Kernel {
 public:
  LibraryKernel(std::string name, Ask ask) : Kernel(std::move(name)), ask_(ask) {}

  bool is_external() const final { return true; }
  double estimate(const GemmProblem& /*gemm*/, const Hardware& /*hardware*/) const final { return INFINITY; }

 protected:
  Verdict verdict(const GemmProblem& gemm, Form form) const { return ask_(gemm, form); }

 private:
  Ask ask_;
};

// The library applies the scales and the bias itself.
class ScaledKernel final : public LibraryKernel {
 public:
  explicit ScaledKernel(Ask ask) : LibraryKernel("cublaslt", ask) {}

  const char* declines(const GemmProblem& gemm, const Hardware& hardware) const override {
    if (gemm.w.type != Type::kFp8) return "cuBLASLt scales only FP8 products";
    if (const char* reason = declines_operands(gemm, hardware)) return reason;
    if (gemm.scale_a.granularity != gemm.scale_w.granularity) {
      return "cuBLASLt needs two tensor scales, or two row scales";
    }
    // A Hopper card that is forced into the library's tier stands in for the others, so it takes their path.
    if (gemm.scale_w.granularity == Granularity::kRow &&
        (hardware.capability != kHopper || hardware.tier == Tier::kLibrary)) {
      return "cuBLASLt has row scales only on Hopper";
    }
    if (gemm.n() % 16 != 0 || !gemm.out.has_aligned_rows() || !is_dense(gemm.scale_a, gemm.m()) ||
        !is_dense(gemm.scale_w, gemm.n())) {
      return "cuBLASLt needs N to be a multiple of 16, and contiguous results and scales aligned to 16 bytes";
    }
    const Vector& bias = gemm.bias;
    if (bias.type != Type::kAbsent &&
        (bias.type != gemm.out.type || bias.type == Type::kFloat32 || bias.stride != 1 || !is_aligned(bias.data, 16))) {
      return "cuBLASLt needs a contiguous, aligned bias of the output's 16-bit type";
    }
    return verdict(gemm, Form::kScaled).declined;
  }

  size_t workspace_bytes(const GemmProblem& gemm, const Hardware& /*hardware*/) const override {
    return verdict(gemm, Form::kScaled).workspace_bytes;
  }

  size_t workspace_bound(const GemmProblem& gemm, const Hardware& /*hardware*/) const override {
    return gemm.w.type == Type::kFp8 && !gemm.block_scaled() ? kMaxWorkspaceBytes : 0;
  }

  void launch(const GemmProblem& gemm, const Context& context) const override {
    multiply(gemm, Form::kScaled, context);
  }

 private:
  static bool is_dense(const Scales& scales, int64_t rows) {
    return is_aligned(scales.data, 16) &&
           (scales.granularity == Granularity::kTensor || rows == 1 || scales.row_stride == 1);
  }
};

// Cuts a GEMM's results into equal panels, whose 32-bit sums pass through the workspace one after another.
class Panels {
 public:
  static constexpr int64_t kMostBytes = 128 << 20;

  explicit Panels(const GemmProblem& gemm)
      : gemm_(gemm),
        tokens_(equal_part(gemm.m(), kMostTokens)),
        channels_(equal_part(gemm.n(), kMostBytes / 4 / tokens_ / kStep * kStep)) {}

  size_t bytes() const { return round_up(tokens_ * channels_ * 4, kWorkspaceAlignment); }

  template <class Visit>
  void for_each(const Visit& visit) const {
    for (int64_t token = 0; token < gemm_.m(); token += tokens_) {
      for (int64_t channel = 0; channel < gemm_.n(); channel += channels_) visit(panel(token, channel));
    }
  }

  // Only the last panel along each side may be shorter, so these have every shape.
  std::array<GemmProblem, 4> corners() const {
    const int64_t token = (gemm_.m() - 1) / tokens_ * tokens_;
    const int64_t channel = (gemm_.n() - 1) / channels_ * channels_;
    return {panel(0, 0), panel(token, 0), panel(0, channel), panel(token, channel)};
  }

 private:
  static constexpr int64_t kMostTokens = 4096;
  static constexpr int64_t kStep = 256;  // whole tiles

  static int64_t equal_part(int64_t length, int64_t most) {
    return length <= most ? length : round_up(ceil_div(length, ceil_div(length, most)), kStep);
  }

  GemmProblem panel(int64_t token, int64_t channel) const {
    const GemmProblem rows = gpu::slice_tokens(gemm_, token, std::min(tokens_, gemm_.m() - token));
    return gpu::slice_channels(rows, channel, std::min(channels_, gemm_.n() - channel));
  }

  const GemmProblem& gemm_;
  int64_t tokens_;
  int64_t channels_;
};

// The library's plain GEMM, and then our epilogue: any tensor or row scales, bias, zero points and result.
class PlainKernel final : public LibraryKernel {
 public:
  explicit PlainKernel(Ask ask) : LibraryKernel("cublaslt.epilogue", ask) {}

  const char* declines(const GemmProblem& gemm, const Hardware& hardware) const override {
    if (hardware.tier == Tier::kTuned) return "it is for cards that have no tuned kernels";
    if (const char* reason = declines_operands(gemm, hardware)) return reason;
    if (gemm.n() % 4 != 0) return "cuBLASLt needs N to be a multiple of 4";
    for (const GemmProblem& panel : Panels(gemm).corners()) {
      if (const char* reason = verdict(plain(panel), Form::kPlain).declined) return reason;
    }
    return nullptr;
  }

  size_t workspace_bytes(const GemmProblem& gemm, const Hardware& /*hardware*/) const override {
    const Panels panels(gemm);
    size_t bytes = 0;
    for (const GemmProblem& panel : panels.corners()) {
      bytes = std::max(bytes, verdict(plain(panel), Form::kPlain).workspace_bytes);
    }
    return panels.bytes() + bytes;
  }

  size_t workspace_bound(const GemmProblem& gemm, const Hardware& hardware) const override {
    if (hardware.tier == Tier::kTuned || gemm.block_scaled()) return 0;
    const int64_t sums = std::min(gemm.m() * gemm.n(), Panels::kMostBytes / 4);
    return round_up(4 * sums, kWorkspaceAlignment) + kMaxWorkspaceBytes;
  }

  void launch(const GemmProblem& gemm, const Context& context) const override {
    const Panels panels(gemm);
    const Context rest{context.hardware, context.stream, context.workspace + panels.bytes()};
    panels.for_each([&](const GemmProblem& panel) {
      const GemmProblem sums = plain(panel, context.workspace);
      multiply(sums, Form::kPlain, rest);
      launch_epilogue(panel, sums.out, context);
    });
  }

 private:
  static GemmProblem plain(const GemmProblem& panel, void* sums = nullptr) {
    const Type type = panel.w.type == Type::kInt8 ? Type::kInt32 : Type::kFloat32;
    GemmProblem gemm;
    gemm.a = panel.a;
    gemm.w = panel.w;
    gemm.out = {sums, type, panel.m(), panel.n(), panel.n(), 1};
    gemm.fast_accum = panel.fast_accum;
    return gemm;
  }
};

}  // namespace

// Where both accept, the first is the default.
void add_kernels(KernelTable& table, Ask stand_in) {
  table.push_back(std::make_unique<ScaledKernel>(stand_in != nullptr ? stand_in : ask));
  table.push_back(std::make_unique<PlainKernel>(stand_in != nullptr ? stand_in : ask));
}

}  // namespace gemm8::impl::cublaslt
