// The activation between the two GEMMs of an MLP or an expert, on every back end.
#pragma once

#include "numeric/formats.hpp"

namespace gemm8::impl {

enum class Function : int32_t { kSilu, kGeluTanh, kGelu, kRelu2, kRelu, kSitu };

// Where the first weight holds the gate's rows and the up projection's. An ungated one has only the former.
enum class Gating : int32_t { kHalves, kInterleaved, kNone };

// function(min(gate, limit)) x (clamp(up, -limit, limit) + beta). Without a gate, `up` is one, and there is neither a
// limit nor a beta.
struct Activation {
  Function function = Function::kSilu;
  Gating gating = Gating::kHalves;
  bool clamps_after = false;  // the limit bounds the function's value, in place of its argument
  float limit = INFINITY;
  float alpha = 1;  // SiLU is gate x sigmoid(alpha x gate)
  float beta = 0;
  // SiTU is cap(gate, softcap) x sigmoid(gate) x cap(up, up_softcap), where cap(x, c) = c tanh(x / c), and cap(x, 0) =
  // x. It takes no limit and no beta.
  float softcap = 0;
  float up_softcap = 0;

  GEMM8_HOST_DEVICE bool gated() const { return gating != Gating::kNone; }
  GEMM8_HOST_DEVICE bool is_sigmoid() const { return function <= Function::kGeluTanh; }
  GEMM8_HOST_DEVICE bool is_plain() const { return is_sigmoid() && limit == INFINITY && beta == 0; }

  // The first weight's rows for hidden value `index` of `inner`.
  GEMM8_HOST_DEVICE int64_t gate_row(int64_t index) const { return gating == Gating::kInterleaved ? 2 * index : index; }
  GEMM8_HOST_DEVICE int64_t up_row(int64_t index, int64_t inner) const {
    return gating == Gating::kInterleaved ? 2 * index + 1 : inner + index;
  }
};

// 1 / (1 + 2^x). A GPU's approximate instructions err by about 2^-22.
GEMM8_HOST_DEVICE float falling_sigmoid(float x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;\n"
      "add.f32 %0, %0, 1.0;\n"
      "rcp.approx.ftz.f32 %0, %0;"
      : "+f"(x));
  return x;
#else
  return 1 / (1 + exp2f(x));
#endif
}

// SiLU and GELU's tanh form are both x / (1 + 2^(x (linear + cubic x^2))).
class SigmoidUnit {
 public:
  GEMM8_HOST_DEVICE explicit SigmoidUnit(const Activation& activation) {
    constexpr float kLog2E = 1.44269504F;
    constexpr float kTanhFactor = 1.59576912F;  // 2 sqrt(2 / pi)
    const bool is_gelu = activation.function == Function::kGeluTanh;
    linear_ = -kLog2E * (is_gelu ? kTanhFactor : activation.alpha);
    cubic_ = is_gelu ? 0.044715F * linear_ : -0x1p-126F;  // zero would turn an infinite x into NaN
  }

  GEMM8_HOST_DEVICE float sigmoid(float x) const { return falling_sigmoid(x * fmaf(cubic_ * x, x, linear_)); }
  GEMM8_HOST_DEVICE float operator()(float x) const { return x * sigmoid(x); }

 private:
  float linear_;
  float cubic_;
};

// The polynomial is a minimax fit to the normal distribution's logit. The result is within 4e-6 of x (1 + erf(x / sqrt
// 2)) / 2.
GEMM8_HOST_DEVICE float gelu(float x) {
  const float square = x * x;
  float sum = -3.22902307e-6F;
  sum = fmaf(sum, square, 8.82387155e-5F);
  sum = fmaf(sum, square, 3.60271671e-4F);
  sum = fmaf(sum, square, -0.105226684F);
  return x * falling_sigmoid(x * fmaf(sum, square, -2.30204539F));
}

// c tanh(x / c). A GPU's instruction errs by 2^-11 of its result, a quarter of a rounding to bf16.
class Softcap {
 public:
  // No cap is one so high that it changes nothing.
  GEMM8_HOST_DEVICE explicit Softcap(float cap) : cap_(cap > 0 ? cap : 0x1p40F), inverse_(1 / cap_) {}

  GEMM8_HOST_DEVICE float operator()(float x) const {
    x *= inverse_;
#ifdef __CUDA_ARCH__
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return cap_ * x;
#else
    return cap_ * tanhf(x);
#endif
  }

 private:
  float cap_;
  float inverse_;
};

// Unlike fminf and fmaxf, these two keep a NaN.
GEMM8_HOST_DEVICE float at_most(float x, float bound) {
#ifdef __CUDA_ARCH__
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(bound));
  return x;
#else
  return x > bound ? bound : x;
#endif
}
GEMM8_HOST_DEVICE float at_least(float x, float bound) { return -at_most(-x, -bound); }

// Calls work(formula), where formula(gate, up) gives a hidden value. The choice of formula thus stays out of the loops.
template <class Work>
GEMM8_HOST_DEVICE void with_formula(const Activation& activation, const Work& work) {
  const SigmoidUnit unit(activation);
  if (activation.is_plain()) return work([&](float gate, float up) { return unit(gate) * up; });
  if (activation.function == Function::kSitu) {
    const Softcap cap(activation.softcap);
    const Softcap up_cap(activation.up_softcap);
    return work([&](float gate, float up) { return cap(gate) * unit.sigmoid(gate) * up_cap(up); });
  }
  const float before = activation.clamps_after ? INFINITY : activation.limit;
  const float after = activation.clamps_after ? activation.limit : INFINITY;
  const auto clamped = [&](const auto& function) {
    work([&](float gate, float up) {
      return at_most(function(at_most(gate, before)), after) *
             (at_least(at_most(up, activation.limit), -activation.limit) + activation.beta);
    });
  };
  if (activation.is_sigmoid()) return clamped(unit);
  if (activation.function == Function::kGelu) return clamped([](float x) { return gelu(x); });
  clamped([squared = activation.function == Function::kRelu2](float x) { return at_least(x, 0) * (squared ? x : 1); });
}

}  // namespace gemm8::impl
