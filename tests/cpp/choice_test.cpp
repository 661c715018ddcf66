// A name, then a plan, then the lowest estimate; and the cache that must never change the answer.
#include <gtest/gtest.h>

#include <list>

#include "core/error.hpp"
#include "runtime/fields.hpp"
#include "runtime/selection.hpp"
#include "support/fake_kernel.hpp"

namespace gemm8::test {
namespace {

using impl::GemmProblem;

class Choosing : public ::testing::Test {
 protected:
  // Each test's table keeps its address, as the cache demands.
  static impl::KernelTable& new_table() {
    static std::list<impl::KernelTable> tables;
    return tables.emplace_back();
  }

  std::pair<std::string, int32_t> choose(const GemmProblem& product, const char* name = nullptr) const {
    const impl::Choice choice = impl::select(product, table_, hardware_, name, &plan_);
    return {choice.kernel->name(), choice.origin};
  }

  void enter(const GemmProblem& product, const std::string& kernel) {
    plan_.merge({{impl::key_of(product, hardware_), {kernel}}});
  }

  static std::pair<std::string, int32_t> by(int32_t origin, const char* name) { return {name, origin}; }

  const impl::Hardware hardware_{"Test card"};
  impl::KernelTable& table_ = new_table();
  FakeKernel& slow_ = add_fake(table_, "slow", 9);
  FakeKernel& fast_ = add_fake(table_, "fast", 2);
  FakeKernel& external_ = add_fake(table_, "external", INFINITY);
  impl::Plan plan_;
  const GemmProblem product_ = plain_product(20, 64, 128);
};

TEST_F(Choosing, ANameBeatsAPlanWhichBeatsTheEstimate) {
  EXPECT_EQ(choose(product_), by(GEMM8_CHOSEN_BY_ESTIMATE, "fast"));
  EXPECT_EQ(external_.questions, 0);
  enter(product_, "external");
  EXPECT_EQ(choose(product_), by(GEMM8_CHOSEN_BY_PLAN, "external"));
  EXPECT_EQ(choose(product_, "slow"), by(GEMM8_CHOSEN_BY_NAME, "slow"));
  EXPECT_EQ(choose(product_, "fast"), by(GEMM8_CHOSEN_BY_NAME, "fast"));
  enter(product_, "slow");
  EXPECT_EQ(choose(product_), by(GEMM8_CHOSEN_BY_PLAN, "slow"));
}

TEST_F(Choosing, AnEntryServesItsBucketAlone) {
  enter(product_, "slow");
  for (int64_t m = 1; m < 40; ++m)
    EXPECT_EQ(choose(plain_product(m, 64, 128)).first, m > 16 && m <= 24 ? "slow" : "fast") << m;
  GemmProblem other = product_;
  other.fast_accum = true;
  EXPECT_EQ(choose(other).first, "fast");
  other = product_;
  other.out.row_stride = 65;
  EXPECT_EQ(choose(other).first, "fast");
}

TEST_F(Choosing, AnEntryStopsWhereItsKernelWouldLoseItsLead) {
  slow_.tile_tokens = 22;
  plan_.merge({{impl::key_of(product_, hardware_), {"slow", 20, 8, 10}}});
  EXPECT_EQ(choose(plain_product(17, 64, 128)), by(GEMM8_CHOSEN_BY_PLAN, "slow"));
  EXPECT_EQ(choose(plain_product(22, 64, 128)), by(GEMM8_CHOSEN_BY_PLAN, "slow"));
  EXPECT_EQ(choose(plain_product(23, 64, 128)), by(GEMM8_CHOSEN_BY_ESTIMATE, "fast"));
  plan_.merge({{impl::key_of(product_, hardware_), {"slow", 20, 4, 10}}});
  EXPECT_EQ(choose(plain_product(23, 64, 128)), by(GEMM8_CHOSEN_BY_PLAN, "slow"));
}

TEST_F(Choosing, AnEntryThatDoesNotFitIsAMiss) {
  plan_.merge({{impl::key_of(product_, {"Another card"}), {"slow"}}});
  EXPECT_EQ(choose(product_), by(GEMM8_CHOSEN_BY_ESTIMATE, "fast"));
  enter(product_, "retired");
  EXPECT_EQ(choose(product_), by(GEMM8_CHOSEN_BY_ESTIMATE, "fast"));
  slow_.accepts = [](const GemmProblem&) { return false; };
  enter(product_, "slow");
  EXPECT_EQ(choose(product_), by(GEMM8_CHOSEN_BY_ESTIMATE, "fast"));
  EXPECT_THROW(choose(product_, "slow"), impl::Error);
}

TEST_F(Choosing, ANewPlanAtAnOldAddressIsNotMistakenForIt) {
  std::optional<impl::Plan> plan;
  for (const std::string kernel : {"slow", "external", "fast"}) {
    plan.emplace().merge({{impl::key_of(product_, hardware_), {kernel}}});
    EXPECT_EQ(impl::select(product_, table_, hardware_, nullptr, &*plan).kernel->name(), kernel);
  }
}

TEST_F(Choosing, AModelsProblemsAreDecidedOnce) {
  alignas(16) std::array<char, 64> memory{};
  for (const size_t offset : {0, 16, 32}) {
    for (int64_t m = 1; m <= 100; ++m) {
      GemmProblem product = plain_product(m, 4096, 4096);
      product.w.data = &memory.at(offset);
      choose(product);
    }
  }
  EXPECT_EQ(fast_.questions, 100);
}

TEST_F(Choosing, EveryFieldOfAProblemIsInTheCachesKey) {
  alignas(16) static std::array<float, 2> memory{};
  GemmProblem product = product_;
  choose(product);
  int asked = 1;
  const auto change = [&]<class Field>(Field& field) {
    const Field before = field;
    if constexpr (std::is_pointer_v<Field>) {
      field = &memory[1];
    } else {
      field = static_cast<Field>(static_cast<int64_t>(field) ^ 1);
    }
    choose(product);
    EXPECT_EQ(fast_.questions, ++asked);
    field = before;
  };
  impl::for_each_field(change, product);
  EXPECT_EQ(asked, 1 + 3 * 6 + 2 * 4 + 3 * 3 + 4);
}

TEST_F(Choosing, AnEntryIsForOneTypeOfActivation) {
  enter(product_, "slow");
  GemmProblem mixed = product_;
  mixed.a.type = impl::Type::kInt8;
  EXPECT_EQ(choose(product_).first, "slow");
  EXPECT_EQ(choose(mixed).first, "fast");
}

TEST_F(Choosing, AFormerNameSelectsItsKernelInAPlanAlone) {
  FakeKernel& renamed = add_fake(table_, "sm90.cooperative.fp8.128x192.multicast", 5);
  for (const char* former : {"sm90.tile.fp8.128x192.pair", "sm90.tile.fp8.128x192.shifted.pair"}) {
    enter(product_, former);
    EXPECT_EQ(choose(product_), by(GEMM8_CHOSEN_BY_PLAN, renamed.name().c_str()));
    EXPECT_THROW(choose(product_, former), impl::Error);
  }
}

TEST_F(Choosing, AnswersStayRightWhenTheCacheOverflows) {
  fast_.accepts = [](const GemmProblem& product) { return product.m() % 3 == 0; };
  for (int64_t call = 0; call < 20000; ++call) {
    const int64_t m = 1 + call * 7 % 5000;
    ASSERT_EQ(choose(plain_product(m, 64, 128)).first, m % 3 == 0 ? "fast" : "slow");
  }
}

TEST_F(Choosing, AFallbackIsTheDefaultOnlyWhereNoOtherKernelAccepts) {
  const auto order = [&](const GemmProblem& product) {
    std::string names;
    for (const impl::Candidate& row : impl::rank(product, table_, hardware_)) names += row.kernel->name() + " ";
    return names;
  };
  fast_.fallback = true;
  slow_.accepts = [](const GemmProblem& product) { return product.m() == 20; };
  EXPECT_EQ(choose(product_).first, "slow");
  EXPECT_EQ(order(product_), "slow external fast ");
  EXPECT_EQ(choose(plain_product(21, 64, 128)).first, "fast");
  EXPECT_EQ(order(plain_product(21, 64, 128)), "fast external slow ");
}

TEST_F(Choosing, RowsAreRankedByEstimateWithRefusalsLast) {
  add_fake(table_, "unable", 1).accepts = [](const GemmProblem&) { return false; };
  std::string order;
  for (const impl::Candidate& row : impl::rank(product_, table_, hardware_)) order += row.kernel->name() + " ";
  EXPECT_EQ(order, "fast slow external unable ");
}

}  // namespace
}  // namespace gemm8::test
