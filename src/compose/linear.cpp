// `linear`: a quantizer and then a GEMM, or one launch that does both.
#include "compose/steps.hpp"
#include "compose/tables.hpp"

namespace gemm8::impl {
namespace {

class QuantizerAndGemm final : public Around<LinearProblem, GemmProblem> {
 public:
  using Around::Around;

  const char* declines(const LinearProblem& problem, const Hardware& hardware) const override {
    return inner_.declines(problem.gemm, hardware);
  }

  bool is_fallback(const LinearProblem& problem, const Hardware& hardware) const override {
    return inner_.is_fallback(problem.gemm, hardware);
  }

  double estimate(const LinearProblem& problem, const Hardware& hardware) const override {
    return quantizer_us(problem.input, hardware) + inner_.estimate(problem.gemm, hardware);
  }

  size_t workspace_bytes(const LinearProblem& problem, const Hardware& hardware) const override {
    return quantizer_bytes(problem, hardware) + inner_.workspace_bytes(problem.gemm, hardware);
  }

  size_t workspace_bound(const LinearProblem& problem, const Hardware& hardware) const override {
    return quantizer_bytes(problem, hardware) + inner_.workspace_bound(problem.gemm, hardware);
  }

  void launch(const LinearProblem& problem, const Context& context) const override {
    Quantization input = problem.input;
    GemmProblem gemm = problem.gemm;
    Parts parts(context.workspace);
    place_codes(input, gemm, parts);
    const bool has_results = input.x.cols > 0 || (input.dynamic && !input.scales.block_scaled());
    if (has_results) backend_.quantize(input, context.after(parts.bytes()));
    parts.take<std::byte>(static_cast<int64_t>(backend_.workspace_bytes(input, context.hardware)));
    inner_.launch(gemm, context.after(parts.bytes()));
  }

 private:
  size_t quantizer_bytes(LinearProblem problem, const Hardware& hardware) const {
    Parts parts(nullptr);
    place_codes(problem.input, problem.gemm, parts);
    return parts.bytes() + round_up(backend_.workspace_bytes(problem.input, hardware), kWorkspaceAlignment);
  }
};

class OneLaunch final : public Around<LinearProblem> {
 public:
  using Around::Around;

  const char* declines(const LinearProblem& problem, const Hardware& hardware) const override {
    return inner_.declines(problem, hardware);
  }
  double estimate(const LinearProblem& problem, const Hardware& hardware) const override {
    return inner_.estimate(problem, hardware);
  }
  void launch(const LinearProblem& problem, const Context& context) const override { inner_.launch(problem, context); }
};

}  // namespace

double quantizer_us(const Quantization& problem, const Hardware& hardware) {
  if (hardware.memory_bytes_per_us == 0) return 0;  // on a CPU it is the same for every kernel
  const int matrices = problem.norm.adds() ? 3 : problem.prologue == Prologue::kGate ? 2 : 1;
  const int64_t bytes = problem.x.rows * problem.x.cols * (matrices * bytes_of(problem.x.type) + 1);
  return 1.5 + static_cast<double>(bytes) / (0.9 * hardware.memory_bytes_per_us);
}

void place_codes(Quantization& input, GemmProblem& gemm, Parts& parts) {
  input.codes = parts.matrix(gemm.w.type, input.x.rows, input.x.cols, 16);
  if (input.dynamic) input.scales = parts.scales(input.codes, input.scales.granularity);
  if (input.dynamic && input.has_zero_points())
    input.zero_points = {parts.take<int32_t>(input.x.rows), Type::kInt32, 1};
  gemm.a = input.codes;
  gemm.scale_a = input.scales;
  gemm.zero_points = input.zero_points;
  gemm.follows = input.norm.is_present() ? Follows::kNorm : Follows::kQuantizer;
}

LinearProblem linear_of(const GemmProblem& gemm, const Quantization& input) {
  LinearProblem problem{gemm, input, {}};
  Parts parts(nullptr);
  place_codes(problem.input, problem.gemm, parts);
  return problem;
}

void add_linear_kernels(LinearKernelTable& table, const Backend& backend) {
  for (const auto& kernel : backend.kernels()) table.push_back(std::make_unique<QuantizerAndGemm>(*kernel, backend));
  for (const auto& kernel : backend.quantizing_kernels())
    table.push_back(std::make_unique<OneLaunch>(*kernel, backend));
}

}  // namespace gemm8::impl
