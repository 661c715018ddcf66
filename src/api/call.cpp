#include "api/call.hpp"

#include "compose/tables.hpp"
#include "core/workspace.hpp"
#include "runtime/tuner.hpp"

namespace gemm8::impl {
namespace {

const auto& table_for(const GemmProblem& /*gemm*/, const Backend& backend) { return backend.kernels(); }
const auto& table_for(const GroupedGemm& /*problem*/, const Backend& backend) { return backend.grouped_kernels(); }
const auto& table_for(const LinearProblem& /*problem*/, const Backend& backend) {
  return composed_tables(backend).linear;
}
const auto& table_for(const ExpertLayer& /*layer*/, const Backend& backend) { return composed_tables(backend).experts; }

bool is_empty(const GemmProblem& gemm) { return gemm.m() == 0 || gemm.n() == 0; }
bool is_empty(const LinearProblem& problem) { return is_empty(problem.gemm); }
bool is_empty(const GroupedGemm& problem) { return problem.groups == 0 || is_empty(problem.first); }
bool is_empty(const ExpertLayer& layer) {
  return layer.tokens() == 0 || layer.hidden() == 0 || layer.routing.experts == 0;
}

// What a problem without weights still writes: a norm's sum, and the zeros that a shard without experts adds.
class Remainder {
 public:
  Remainder(const GemmProblem& /*gemm*/, std::byte* workspace) : parts_(workspace) {}
  Remainder(const GroupedGemm& /*problem*/, std::byte* workspace) : parts_(workspace) {}
  Remainder(const LinearProblem& problem, std::byte* workspace) : parts_(workspace) {
    plan_sum(problem.input.x, problem.input.norm);
  }

  // A table without rows gives zeros, whatever the ids hold.
  Remainder(const ExpertLayer& layer, std::byte* workspace) : parts_(workspace) {
    if (layer.tokens() == 0 || layer.hidden() == 0) return;
    plan_sum(layer.x, layer.norm);
    zeros_.ids = {layer.router.is_present() ? parts_.take<int32_t>(1) : layer.routing.ids.data, Type::kInt32, 0};
    zeros_.table = zeros_.out = layer.out;
    zeros_.table.rows = 0;
  }

  size_t bytes() const { return parts_.bytes(); }

  void run(const Backend& backend, const Context& context) const {
    if (sum_.norm.adds()) backend.quantize(sum_, context.after(bytes()));
    if (zeros_.out.rows > 0) backend.look_up(zeros_, context);
  }

 private:
  void plan_sum(const Matrix& x, const Norm& norm) {
    if (!norm.adds() || x.rows == 0 || x.cols == 0) return;
    sum_.x = x;
    sum_.codes = parts_.matrix(Type::kInt8, x.rows, x.cols, 16);
    sum_.scales = parts_.scales(sum_.codes, Granularity::kRow);
    sum_.prologue = Prologue::kRmsNorm;
    sum_.norm = norm;
  }

  Parts parts_;
  Quantization sum_;
  Lookup zeros_;
};

}  // namespace

template <class Problem>
ChoiceFor<Problem> Call<Problem>::choose() const {
  return select(problem_, table_for(problem_, device_.backend), device_.hardware, kernel_, plan_);
}

template <class Problem>
size_t Call<Problem>::needed_bytes(size_t kernel_bytes) const {
  return is_empty(problem_) ? Remainder(problem_, nullptr).bytes() : kernel_bytes;
}

template <class Problem>
void Call<Problem>::run() {
  const auto choice = choose();
  const Context context{device_.hardware, queue_.stream,
                        operands_.workspace(queue_, needed_bytes(choice.workspace_bytes)), plan_};
  if (is_empty(problem_)) return Remainder(problem_, context.workspace).run(device_.backend, context);
  choice.kernel->launch(problem_, context);
}

template <class Problem>
void Call<Problem>::workspace(size_t* bytes) const {
  *non_null("bytes", bytes) = with_alignment(needed_bytes(choose().workspace_bytes));
}

template <class Problem>
void Call<Problem>::workspace_bound(size_t* bytes) const {
  const bool steered = kernel_ != nullptr || plan_ != nullptr;
  const size_t bound = impl::workspace_bound(problem_, table_for(problem_, device_.backend), device_.hardware, steered);
  *non_null("bytes", bytes) = with_alignment(needed_bytes(bound));
}

template <class Problem>
void Call<Problem>::candidates(gemm8_candidate_visitor visit, void* user) const {
  non_null("visit", visit);
  const auto choice = choose();
  auto ranked = rank(problem_, table_for(problem_, device_.backend), device_.hardware);
  std::ranges::stable_partition(ranked, [&](const auto& row) { return row.kernel == choice.kernel; });
  for (const auto& row : ranked) {
    const gemm8_candidate candidate{row.kernel->name().c_str(), row.declined, row.estimate,
                                    row.declined != nullptr ? 0 : with_alignment(needed_bytes(row.workspace_bytes)),
                                    row.kernel == choice.kernel ? choice.origin : GEMM8_NOT_CHOSEN};
    visit(&candidate, user);
  }
}

template <class Problem>
void Call<Problem>::tune(gemm8_plan* plan, gemm8_tuning* tuning) const {
  non_null("plan", plan);
  gemm8_tuning report = tuning != nullptr ? size_checked("tuning", tuning) : gemm8_tuning{};
  const double budget = report.budget_seconds;
  if (!(budget >= 0)) fail(GEMM8_BAD_VALUE, "budget_seconds is ", budget, ": expected a positive number");
  report = {report.size, budget, nullptr, 0, nullptr, 0, 0, 0};

  if (kernel_ != nullptr) {
    choose();  // there is nothing to tune, but a bad name is still refused
  } else if (!is_empty(problem_)) {
    if (const auto found = impl::tune(problem_, table_for(problem_, device_.backend), device_.backend, device_.hardware,
                                      queue_.stream, budget > 0 ? budget : kDefaultBudgetSeconds, *plan)) {
      report.kernel = found->kernel->name().c_str();
      report.kernel_us = found->kernel_us;
      report.default_kernel = found->default_kernel->name().c_str();
      report.default_us = found->default_us;
      report.timed = found->timed;
      report.rejected = found->rejected;
    }
  }
  if (tuning != nullptr) std::memcpy(tuning, &report, std::min(report.size, sizeof report));
}

template class Call<GemmProblem>;
template class Call<LinearProblem>;
template class Call<GroupedGemm>;
template class Call<ExpertLayer>;

}  // namespace gemm8::impl
