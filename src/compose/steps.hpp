// What the operators of several launches share.
#pragma once

#include "core/backend.hpp"
#include "core/workspace.hpp"

namespace gemm8::impl {

// A kernel of the back end's, with other launches before it. It keeps the kernel's name.
template <class Problem, class Inner = Problem>
class Around : public KernelFor<Problem> {
 public:
  Around(const KernelFor<Inner>& inner, const Backend& backend)
      : KernelFor<Problem>(inner.name()), inner_(inner), backend_(backend) {}

  bool is_external() const final { return inner_.is_external(); }

 protected:
  const KernelFor<Inner>& inner_;
  const Backend& backend_;
};

// A launch, and its bytes.
double quantizer_us(const Quantization& problem, const Hardware& hardware);

// Gives the quantizer's results their places in the workspace, and makes them the GEMM's activation.
void place_codes(Quantization& input, GemmProblem& gemm, Parts& parts);

// The quantizer of a layer's floats, with its norm. The results have no places yet.
Quantization input_of(const ExpertLayer& layer);

void add_linear_kernels(LinearKernelTable& table, const Backend& backend);
void add_expert_kernels(ExpertKernelTable& table, const Backend& backend);
// `linear` outlives the table.
void add_mlp_kernels(ExpertKernelTable& table, const LinearKernelTable& linear, const Backend& backend);

}  // namespace gemm8::impl
