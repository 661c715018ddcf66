// Rows whose answers a test sets, for selection and the tuner.
#pragma once

#include <cmath>
#include <functional>

#include "core/kernel.hpp"

namespace gemm8::test {

struct FakeKernel : impl::Kernel {
  FakeKernel(std::string name, double estimated_us) : KernelFor(std::move(name)), estimated_us(estimated_us) {}

  const char* declines(const impl::GemmProblem& product, const impl::Hardware& /*hardware*/) const override {
    ++questions;
    return accepts(product) ? nullptr : "not today";
  }
  double estimate(const impl::GemmProblem& product, const impl::Hardware& /*hardware*/) const override {
    return product.m() > tile_tokens ? 2 * estimated_us : estimated_us;
  }
  bool is_external() const override { return std::isinf(estimated_us); }
  bool is_fallback(const impl::GemmProblem& /*gemm*/, const impl::Hardware& /*hardware*/) const override {
    return fallback;
  }
  void launch(const impl::GemmProblem& product, const impl::Context& context) const override { run(product, context); }

  double estimated_us;
  bool fallback = false;
  int64_t tile_tokens = INT64_MAX;  // one more doubles the estimate
  std::function<bool(const impl::GemmProblem&)> accepts = [](const impl::GemmProblem&) { return true; };
  std::function<void(const impl::GemmProblem&, const impl::Context&)> run;
  mutable int questions = 0;
};

inline FakeKernel& add_fake(impl::KernelTable& table, const std::string& name, double estimated_us) {
  auto kernel = std::make_unique<FakeKernel>(name, estimated_us);
  FakeKernel& added = *kernel;
  table.push_back(std::move(kernel));
  return added;
}

// FP8 to bf16 with row scales, row-major, with a query's null pointers.
inline impl::GemmProblem plain_product(int64_t m, int64_t n, int64_t k) {
  return {.a = {nullptr, impl::Type::kFp8, m, k, k, 1},
          .w = {nullptr, impl::Type::kFp8, n, k, k, 1},
          .out = {nullptr, impl::Type::kBFloat16, m, n, n, 1},
          .scale_a = {nullptr, impl::Granularity::kRow, 1, 0},
          .scale_w = {nullptr, impl::Granularity::kRow, 1, 0}};
}

}  // namespace gemm8::test
