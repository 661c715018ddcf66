#include <algorithm>

#include "core/experts.hpp"
#include "cpu/common/dense.hpp"
#include "cpu/common/experts.hpp"

namespace gemm8::impl::cpu {
namespace {

class EachGroup final : public GroupedKernel {
 public:
  explicit EachGroup(const KernelTable& dense) : GroupedKernel("cpu.grouped"), dense_(dense) {}

  const char* declines(const GroupedGemm& /*problem*/, const Hardware& /*hardware*/) const override { return nullptr; }

  double estimate(const GroupedGemm& problem, const Hardware& hardware) const override {
    GemmProblem even = problem.first;
    const int64_t groups = problem.batched() ? problem.groups : std::min(problem.groups, even.m());
    if (!problem.batched()) even.a.rows = even.out.rows = ceil_div(even.m(), groups);
    return static_cast<double>(groups) * dense_.estimate(even, hardware);
  }

  size_t workspace_bytes(const GroupedGemm& problem, const Hardware& hardware) const override {
    return dense_.workspace_bytes(problem.first, hardware);
  }

  void launch(const GroupedGemm& problem, const Context& context) const override {
    const int64_t rows = problem.first.m();
    int64_t end = 0;
    for (int64_t group = 0; group < problem.groups; ++group) {
      const int64_t first = problem.batched() ? 0 : end;
      end = problem.batched() ? rows : std::clamp<int64_t>(problem.offsets.int32_at(group), first, rows);
      dense_.run(problem.gemm_of(group), first, end, context);
    }
  }

 private:
  Dense dense_;
};

}  // namespace

std::unique_ptr<const GroupedKernel> grouped_kernel(const KernelTable& dense) {
  return std::make_unique<EachGroup>(dense);
}

}  // namespace gemm8::impl::cpu
