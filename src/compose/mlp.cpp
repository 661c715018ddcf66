// An MLP on the dense kernels: a first step makes the hidden codes, and a GEMM ends it.
#include "compose/steps.hpp"
#include "compose/tables.hpp"
#include "runtime/selection.hpp"

namespace gemm8::impl {
namespace {

GemmProblem gemm_of(const ExpertLayer& layer, const Matrix& a, const Scales& scales, const WeightStack& weights,
                    const Matrix& out) {
  GemmProblem gemm;
  gemm.a = a;
  gemm.scale_a = scales;
  gemm.out = out;
  gemm.constant_weight = layer.constant_weight;
  weights.select(0, gemm);
  gemm.fast_accum = layer.fast_accum && !gemm.block_scaled();
  return gemm;
}

// An inner GEMM follows the call's plan, but for another library's kernel that the MLP's workspace has no room for.
template <class Problem>
void select_and_launch(const Problem& problem, const TableFor<Problem>& table, const Context& context) {
  const Hardware& hardware = context.hardware;
  ChoiceFor<Problem> choice = select(problem, table, hardware, nullptr, context.plan);
  if (choice.origin == GEMM8_CHOSEN_BY_PLAN && choice.kernel->is_external() &&
      choice.workspace_bytes > workspace_bound(problem, table, hardware, false)) {
    choice = select(problem, table, hardware, nullptr, nullptr);
  }
  choice.kernel->launch(problem, context);
}

// Another library's kernel has no estimate, but where it is the default it is taken to beat all of ours.
template <class Problem>
double estimate_of(const Problem& problem, const TableFor<Problem>& table, const Hardware& hardware) {
  const KernelFor<Problem>& kernel = *select(problem, table, hardware, nullptr, nullptr).kernel;
  return kernel.is_external() ? 0 : kernel.estimate(problem, hardware);
}

class Mlp : public ExpertKernel {
 public:
  Mlp(std::string name, const Backend& backend) : KernelFor(std::move(name)), backend_(backend) {}

  const char* declines(const ExpertLayer& layer, const Hardware& hardware) const final {
    if (!layer.is_mlp()) return "is for an MLP";
    if (layer.batch_invariant) return "would give other bits than the other kernels";
    return declines_first(steps_of(layer).first, hardware);
  }

  double estimate(const ExpertLayer& layer, const Hardware& hardware) const final {
    const Steps steps = steps_of(layer);
    return estimate_first(steps.first, hardware) + estimate_of(steps.second, backend_.kernels(), hardware);
  }

  size_t workspace_bytes(const ExpertLayer& layer, const Hardware& hardware) const final {
    const Steps steps = steps_of(layer);
    return steps.bytes + std::max(workspace_first(steps.first, hardware),
                                  impl::workspace_bound(steps.second, backend_.kernels(), hardware, false));
  }

  void launch(const ExpertLayer& layer, const Context& context) const final {
    const Steps steps = steps_of(layer, context.workspace);
    launch_first(steps.first, context.after(steps.bytes));
    select_and_launch(steps.second, backend_.kernels(), context.after(steps.bytes));
  }

 protected:
  // The first step. Its workspace must not fall as tokens are added.
  virtual bool is_one_gemm() const = 0;  // or else a quantizer ends it, which can find a whole row's scale
  virtual const char* declines_first(const LinearProblem& first, const Hardware& hardware) const = 0;
  virtual double estimate_first(const LinearProblem& first, const Hardware& hardware) const = 0;
  virtual size_t workspace_first(const LinearProblem& first, const Hardware& hardware) const = 0;
  virtual void launch_first(const LinearProblem& first, const Context& context) const = 0;

  const Backend& backend_;

 private:
  struct Steps {
    LinearProblem first;
    GemmProblem second;
    size_t bytes;  // before the kernels' own workspace
  };

  Steps steps_of(const ExpertLayer& layer, std::byte* workspace = nullptr) const {
    Parts parts(workspace);
    const Matrix codes = parts.matrix(layer.w13.w.type, layer.tokens(), layer.inner(), kScaleBlock);
    Hidden hidden{layer.activation, {layer.scale_hidden}, layer.scale_hidden == nullptr};
    const bool by_group = is_one_gemm() || layer.w2.scales.block_scaled();
    if (hidden.dynamic) hidden.scales = parts.scales(codes, by_group ? Granularity::kGroup : Granularity::kRow);
    Steps steps{{gemm_of(layer, layer.x, layer.scale_x, layer.w13, codes), {}, {}},
                gemm_of(layer, codes, hidden.scales, layer.w2, layer.out),
                parts.bytes()};
    if (is_float(layer.x.type)) steps.first = linear_of(steps.first.gemm, input_of(layer));
    steps.first.hidden = hidden;
    steps.second.follows = Follows::kActivation;
    return steps;
  }
};

// The first GEMM's epilogue activates and quantizes. A quantizer comes before it, unless it takes floats as well.
class Fused final : public Mlp {
 public:
  Fused(const LinearKernel& kernel, const Backend& backend) : Mlp(kernel.name(), backend), kernel_(kernel) {}

 private:
  bool is_one_gemm() const override { return true; }

  bool needs_quantizer(const LinearProblem& first, const Hardware& hardware) const {
    return first.quantizes() && kernel_.declines(first, hardware) != nullptr;
  }

  static LinearProblem from_codes(const LinearProblem& first) { return {first.gemm, {}, first.hidden}; }

  const char* declines_first(const LinearProblem& first, const Hardware& hardware) const override {
    return kernel_.declines(needs_quantizer(first, hardware) ? from_codes(first) : first, hardware);
  }

  double estimate_first(const LinearProblem& first, const Hardware& hardware) const override {
    if (!needs_quantizer(first, hardware)) return kernel_.estimate(first, hardware);
    return quantizer_us(first.input, hardware) + kernel_.estimate(from_codes(first), hardware);
  }

  size_t workspace_first(const LinearProblem& first, const Hardware& /*hardware*/) const override {
    Parts parts(nullptr);
    LinearProblem placed = first;
    if (first.quantizes()) place_codes(placed.input, placed.gemm, parts);
    return parts.bytes();
  }

  void launch_first(const LinearProblem& first, const Context& context) const override {
    if (!needs_quantizer(first, context.hardware)) return kernel_.launch(first, context);
    Parts parts(context.workspace);
    LinearProblem placed = first;
    place_codes(placed.input, placed.gemm, parts);
    backend_.quantize(placed.input, context);
    kernel_.launch(from_codes(placed), context);
  }

  const LinearKernel& kernel_;
};

// The first GEMM writes 16 bits, and a quantizer activates them. It runs on every card.
class Unfused final : public Mlp {
 public:
  Unfused(const LinearKernelTable& linear, const Backend& backend)
      : Mlp("cuda.mlp.unfused", backend), linear_(linear) {}

 private:
  struct Steps {
    LinearProblem plain;
    Quantization gate;
    size_t bytes;
  };

  static Steps steps_of(const LinearProblem& first, std::byte* workspace = nullptr) {
    Parts parts(workspace);
    Steps steps{{first.gemm, first.input, {}}, {}, 0};
    const Matrix& results = steps.plain.gemm.out = parts.matrix(Type::kBFloat16, first.gemm.m(), first.gemm.n(), 16);
    Quantization& gate = steps.gate;
    gate.x = results;
    gate.x.cols = first.gemm.out.cols;
    gate.up = gate.x;
    gate.up.data = advanced(results.data, results.type, gate.x.cols);
    gate.codes = first.gemm.out;
    gate.scales = first.hidden.scales;
    gate.dynamic = first.hidden.dynamic;
    gate.prologue = Prologue::kGate;
    gate.activation = first.hidden.activation;
    steps.bytes = parts.bytes();
    return steps;
  }

  // Calls work(problem, table) for `linear` or `scaled_mm`, as x holds floats or codes.
  template <class Work>
  auto with_table(const LinearProblem& plain, const Work& work) const {
    return plain.quantizes() ? work(plain, linear_) : work(plain.gemm, backend_.kernels());
  }

  bool is_one_gemm() const override { return false; }

  const char* declines_first(const LinearProblem& first, const Hardware& /*hardware*/) const override {
    const Activation& activation = first.hidden.activation;
    return activation.is_plain() && activation.gating == Gating::kHalves ? nullptr
                                                                         : "takes plain SwiGLU and GeGLU only";
  }

  double estimate_first(const LinearProblem& first, const Hardware& hardware) const override {
    const Steps steps = steps_of(first);
    return quantizer_us(steps.gate, hardware) +
           with_table(steps.plain, [&](const auto&... call) { return estimate_of(call..., hardware); });
  }

  size_t workspace_first(const LinearProblem& first, const Hardware& hardware) const override {
    const Steps steps = steps_of(first);
    return steps.bytes + with_table(steps.plain, [&](const auto&... call) {
             return impl::workspace_bound(call..., hardware, false);
           });
  }

  void launch_first(const LinearProblem& first, const Context& context) const override {
    const Steps steps = steps_of(first, context.workspace);
    with_table(steps.plain, [&](const auto&... call) { select_and_launch(call..., context.after(steps.bytes)); });
    backend_.quantize(steps.gate, context);
  }

  const LinearKernelTable& linear_;
};

}  // namespace

void add_mlp_kernels(ExpertKernelTable& table, const LinearKernelTable& linear, const Backend& backend) {
  for (const auto& kernel : backend.activating_kernels()) table.push_back(std::make_unique<Fused>(*kernel, backend));
  table.push_back(std::make_unique<Unfused>(linear, backend));
}

}  // namespace gemm8::impl
