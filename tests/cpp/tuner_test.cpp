// The tuner's decisions, on a device whose clock the kernels set; then the real thing on each device.
#include "runtime/tuner.hpp"

#include <algorithm>

#include "compose/tables.hpp"
#include "core/error.hpp"
#include "runtime/selection.hpp"
#include "support/device_test.hpp"
#include "support/fake_kernel.hpp"
#include "support/small_product.hpp"

namespace gemm8::test {
namespace {

using impl::Context;
using impl::GemmProblem;

void multiply(const GemmProblem& product) {
  for (int64_t token = 0; token < product.m(); ++token) {
    for (int64_t channel = 0; channel < product.n(); ++channel) {
      float sum = 0;
      for (int64_t col = 0; col < product.k(); ++col) sum += product.a.at(token, col) * product.w.at(channel, col);
      product.out.set(token, channel, sum * product.scale_a.at(token) * product.scale_w.at(channel));
    }
  }
}

class Tuner : public ::testing::Test, public impl::Backend {
 public:
  int device_count() const override { return 1; }
  const impl::Hardware& hardware(int /*device*/) const override { return hardware_; }
  int exchange_device(int /*device*/) const override { return 0; }
  const impl::KernelTable& kernels() const override { return table_; }
  const impl::GroupedKernelTable& grouped_kernels() const override { return impl::cpu_backend().grouped_kernels(); }
  const impl::LinearKernelTable& quantizing_kernels() const override { return quantizing_; }
  const impl::LinearKernelTable& activating_kernels() const override {
    return impl::cpu_backend().activating_kernels();
  }
  const impl::ExpertKernelTable& expert_kernels() const override { return impl::cpu_backend().expert_kernels(); }
  size_t workspace_bytes(const impl::Quantization& /*problem*/, const impl::Hardware& /*hardware*/) const override {
    return 0;
  }
  void quantize(const impl::Quantization& problem, const Context& context) const override {
    impl::cpu_backend().quantize(problem, context);
  }
  void router_logits(const impl::RouterLogits& /*problem*/, const Context& /*context*/) const override {}
  void top_k(const impl::TopK& /*problem*/, const Context& /*context*/) const override {}
  void look_up(const impl::Lookup& /*problem*/, const Context& /*context*/) const override {}
  void pack(const impl::Packing& /*problem*/, const Context& /*context*/) const override {}
  bool is_capturing(void* /*stream*/) const override { return capturing_; }
  impl::Buffer allocate(size_t bytes) const override { return impl::cpu_backend().allocate(bytes); }
  void copy(void* to, const void* from, size_t bytes, void* /*stream*/) const override { std::memcpy(to, from, bytes); }

  std::function<double()> stopwatch(void* /*stream*/, std::function<void(void*)> work) const override {
    return [this, work] {
      clock_us_ = 0;
      work(nullptr);
      return clock_us_;
    };
  }

 protected:
  FakeKernel& add(const std::string& name, double estimated_us, double true_us) {
    FakeKernel& kernel = add_fake(table_, name, estimated_us);
    kernel.run = [this, true_us](const GemmProblem& product, const Context&) {
      multiply(product);
      weights_.insert(product.w.data);
      clock_us_ += true_us;
    };
    return kernel;
  }

  // The real clock, which the budget follows, is given time enough for any machine.
  std::optional<impl::Tuning> tune(double seconds = 1000) {
    return impl::tune(product_, table_, *this, hardware_, nullptr, seconds, plan_);
  }

  std::string entered() const {
    return plan_.find(impl::key_of(product_, hardware_)).value_or(impl::PlanEntry{}).kernel;
  }

  GemmProblem product_ = plain_product(3, 16, 64);
  impl::Hardware hardware_{.name = "Test card", .cache_bytes = int64_t{5} * 16 * 64};
  impl::KernelTable table_;
  impl::LinearKernelTable quantizing_;
  gemm8_plan plan_;
  std::set<const void*> weights_;
  bool capturing_ = false;
  mutable double clock_us_ = 0;
};

TEST_F(Tuner, EntersTheFastestOnceAndOnColdWeights) {
  add("usual", 10, 100);
  for (int rival = 0; rival < 8; ++rival) add("rival" + std::to_string(rival), 11 + rival, rival == 6 ? 70 : 90);
  add("hopeless", 1000, 1);
  const impl::Tuning tuning = tune().value_or(impl::Tuning{});
  ASSERT_EQ(entered(), "rival6");
  EXPECT_EQ(tuning.default_kernel->name(), "usual");
  EXPECT_EQ(tuning.kernel_us, 70);
  EXPECT_EQ(tuning.default_us, 100);
  EXPECT_EQ(tuning.timed, 9);
  EXPECT_GE(weights_.size(), 10);  // twice the cache
  EXPECT_FALSE(tune());
}

TEST_F(Tuner, TheDefaultWinsANearTie) {
  add("usual", 10, 100);
  add("rival", 11, 99);
  tune();
  EXPECT_EQ(entered(), "usual");
}

TEST_F(Tuner, OneLuckyTimeDoesNotWin) {
  add("usual", 10, 100);
  add("lucky", 11, 0).run = [this, calls = 0](const GemmProblem& product, const Context&) mutable {
    multiply(product);
    clock_us_ += ++calls < 25 ? 50 : 110;  // its heat, and a round of the final
  };
  tune();
  EXPECT_EQ(entered(), "usual");
}

TEST_F(Tuner, AKernelWithoutAnEstimateMayWin) {
  add("usual", 10, 100);
  add("external", INFINITY, 50);
  tune();
  EXPECT_EQ(entered(), "external");
}

TEST_F(Tuner, WrongAndFailingCandidatesAreLeftOut) {
  add("usual", 10, 100);
  add("idle", 11, 0).run = [](const GemmProblem&, const Context&) {};
  add("failing", 12, 0).run = [](const GemmProblem&, const Context&) { impl::fail(GEMM8_DEVICE_ERROR, "no"); };
  add("short", 13, 0).run = [](GemmProblem product, const Context&) {
    product.w.cols -= 16;
    multiply(product);
  };
  EXPECT_EQ(tune().value_or(impl::Tuning{}).rejected, 3);
  EXPECT_EQ(entered(), "usual");
}

// As Hopper sums under fast_accum: 32 terms at a time, they and the total are cut to 13 bits below the largest.
void multiply_and_truncate(const GemmProblem& product, int64_t depth) {
  for (int64_t token = 0; token < product.m(); ++token) {
    for (int64_t channel = 0; channel < product.n(); ++channel) {
      std::array<float, 33> terms{};
      for (int64_t col = 0; col < depth; col += 32) {
        for (int i = 0; i < 32; ++i) terms.at(i) = product.a.at(token, col + i) * product.w.at(channel, col + i);
        const float largest = std::abs(std::ranges::max(terms, {}, [](float term) { return std::abs(term); }));
        const float unit = std::ldexp(1.0F, std::ilogb(largest) - 13);
        float total = 0;
        for (const float term : terms) total += std::trunc(term / unit) * unit;
        terms.back() = total;
      }
      product.out.set(token, channel, terms.back() * product.scale_a.at(token) * product.scale_w.at(channel));
    }
  }
}

TEST_F(Tuner, FastAccumulationExcusesTruncationButNoLostTerms) {
  product_ = plain_product(3, 8, 16384);
  product_.fast_accum = true;
  for (const int lost : {0, 128}) {
    add(lost == 0 ? "right" : "short", 10 + lost / 128.0, 0).run = [this, lost](const GemmProblem& product,
                                                                                const Context&) {
      multiply_and_truncate(product, product.k() - lost);
      clock_us_ += 1000 - lost;
    };
  }
  EXPECT_EQ(tune().value_or(impl::Tuning{}).rejected, 1);
  EXPECT_EQ(entered(), "right");
}

TEST_F(Tuner, TheLibrarysTierTunesAgainstTheLibrary) {
  hardware_.tier = impl::Tier::kLibrary;
  add("ours", 10, 50);
  add("external", INFINITY, 100);
  const impl::Tuning tuning = tune().value_or(impl::Tuning{});
  ASSERT_EQ(entered(), "ours");
  EXPECT_EQ(tuning.default_kernel->name(), "external");
}

TEST_F(Tuner, AWrongDefaultIsAnError) {
  add("usual", 10, 0).run = [](const GemmProblem&, const Context&) {};
  EXPECT_THROW(tune(), impl::Error);
  EXPECT_EQ(entered(), "");
}

TEST_F(Tuner, ASpentBudgetLeavesTheDefault) {
  add("usual", 10, 100);
  add("rival", 11, 50);
  EXPECT_EQ(tune(1e-9).value_or(impl::Tuning{}).timed, 1);
  EXPECT_EQ(entered(), "usual");
}

TEST_F(Tuner, DoesNothingDuringCapture) {
  add("usual", 10, 100);
  capturing_ = true;
  EXPECT_FALSE(tune());
  EXPECT_TRUE(weights_.empty());
}

// It quantizes into memory of its own, and takes 60 us.
struct OneLaunch : impl::LinearKernel {
  explicit OneLaunch(double& clock_us) : KernelFor("one_launch"), clock_us(clock_us) {}

  const char* declines(const impl::LinearProblem& problem, const impl::Hardware& /*hardware*/) const override {
    return problem.gemm.m() <= 4 ? nullptr : "too many tokens";
  }
  double estimate(const impl::LinearProblem& /*problem*/, const impl::Hardware& /*hardware*/) const override {
    return 9;
  }
  void launch(const impl::LinearProblem& problem, const Context& context) const override {
    auto [gemm, input, hidden] = problem;
    std::vector<uint8_t> codes(gemm.m() * gemm.a.row_stride);
    std::vector<float> scales(gemm.m());
    gemm.a.data = input.codes.data = codes.data();
    gemm.scale_a.data = input.scales.data = scales.data();
    impl::cpu_backend().quantize(input, context);
    multiply(gemm);
    clock_us += 60;
  }

  double& clock_us;
};

TEST_F(Tuner, LinearAndScaledMmShareAnEntryOnlyWhereThatSpoilsNeither) {
  add("usual", 10, 100);
  add("rival", 11, 70);
  quantizing_.push_back(std::make_unique<OneLaunch>(clock_us_));
  const impl::ComposedTables tables(*this);
  const auto linear = [](int64_t m) {
    impl::Quantization input{.x = {nullptr, impl::Type::kBFloat16, m, 64, 64, 1}};
    input.scales.granularity = impl::Granularity::kRow;
    return impl::linear_of(plain_product(m, 16, 64), input);
  };
  const auto chosen = [&](int64_t m) {
    const auto choice = impl::select(linear(m), tables.linear, hardware_, nullptr, &plan_);
    return choice.kernel->name() + (choice.origin == GEMM8_CHOSEN_BY_PLAN ? " by plan" : "");
  };
  const auto tune_linear = [&](int64_t m) {
    return impl::tune(linear(m), tables.linear, *this, hardware_, nullptr, 1000, plan_).has_value();
  };

  tune();
  EXPECT_EQ(chosen(3), "one_launch");
  EXPECT_TRUE(tune_linear(3));
  EXPECT_EQ(chosen(3), "one_launch by plan");
  EXPECT_EQ(entered(), "rival");

  product_ = plain_product(8, 16, 64);
  tune();
  EXPECT_EQ(chosen(8), "rival by plan");

  // The entries of earlier releases were made for both.
  plan_.merge({{impl::key_of(plain_product(2, 16, 64), hardware_), {"rival", 2}}});
  EXPECT_EQ(chosen(2), "rival by plan");
  EXPECT_FALSE(tune_linear(2));
}

GEMM8_ON_EACH_DEVICE(Tuning);

TEST_P(Tuning, LeavesTheCallsTensorsAloneAndDecidesItsKernel) {
  SmallProduct product(device(), 20, 256, 512, GEMM8_FLOAT8_E4M3);
  Plan plan;
  const gemm8_tuning tuning = plan.tune(product.args, 0.05);
  ASSERT_NE(tuning.kernel, nullptr);
  EXPECT_STREQ(tuning.default_kernel, candidates(product.args).front().name);
  EXPECT_LE(tuning.kernel_us, tuning.default_us);
  EXPECT_EQ(tuning.rejected, 0);
  EXPECT_TRUE(product.is_untouched());
  EXPECT_EQ(plan.tune(product.args).kernel, nullptr);

  const Plan shipped = Plan::deserialize(plan.serialize());
  product.args.plan = shipped.get();
  EXPECT_STREQ(candidates(product.args).front().name, tuning.kernel);
  EXPECT_EQ(candidates(product.args).front().chosen, GEMM8_CHOSEN_BY_PLAN);
  scaled_mm(product.args);
  EXPECT_TRUE(product.is_right());
}

TEST_P(Tuning, FollowsAnyLayout) {
  int round = 0;
  for (const Layout layout : kResultLayouts) {
    const gemm8_type type = kCodeTypes[++round % 2];
    Tensor x(GEMM8_FLOAT16, 5, 300, layout);
    Tensor w(type, 130, 300, layout);
    Tensor scale_w(GEMM8_FLOAT32, 2, 3, layout);
    Tensor bias(GEMM8_BFLOAT16, 1, 130, layout);
    Tensor out(kFloatTypes[round % 3], 5, 130, layout);
    ProductArgs args;
    args.a = x.input_on(device());
    args.w = w.input_on(device());
    args.scale_w = {scale_w.input_on(device()), 128, 128};
    args.bias = as_vector(bias.input_on(device()));
    args.out = out.result_on(device());
    const gemm8_tuning tuning = Plan().tune(args, 0.02);
    EXPECT_GE(tuning.timed, 1) << name_of(layout);
    EXPECT_EQ(tuning.rejected, 0) << name_of(layout);
  }
}

TEST_P(Tuning, HasNothingToDoForAnEmptyOrNamedProduct) {
  SmallProduct product(device(), 4, 16, 32);
  Plan plan;
  product.args.kernel = candidates(product.args).front().name;
  EXPECT_EQ(plan.tune(product.args).kernel, nullptr);
  EXPECT_EQ(plan.tune(SmallProduct(device(), 0, 16, 32).args).kernel, nullptr);
  EXPECT_THROW(plan.tune(product.args, NAN), Error);
  EXPECT_EQ(plan.serialize(), Plan().serialize());
}

}  // namespace
}  // namespace gemm8::test
