// A name, then a plan, then the lowest estimate; and the cache that must never change the answer.
#include <gtest/gtest.h>

#include <list>

#include "core/error.hpp"
#include "runtime/selection.hpp"
#include "support/fake_kernel.hpp"

namespace gemm8::test {
namespace {

using impl::Product;

class Choosing : public ::testing::Test {
 protected:
  // Each test's table keeps its address, as the cache demands.
  static impl::KernelTable& new_table() {
    static std::list<impl::KernelTable> tables;
    return tables.emplace_back();
  }

  std::pair<std::string, int32_t> choose(const Product& product, const char* name = nullptr) const {
    const impl::Choice choice = impl::select(product, table_, hardware_, name, &plan_);
    return {choice.kernel->name(), choice.origin};
  }

  void enter(const Product& product, const std::string& kernel) {
    plan_.merge({{impl::key_of(product, hardware_), {kernel}}});
  }

  static std::pair<std::string, int32_t> by(int32_t origin, const char* name) { return {name, origin}; }

  const impl::Hardware hardware_{"Test card"};
  impl::KernelTable& table_ = new_table();
  FakeKernel& slow_ = add_fake(table_, "slow", 9);
  FakeKernel& fast_ = add_fake(table_, "fast", 2);
  FakeKernel& external_ = add_fake(table_, "external", INFINITY);
  impl::Plan plan_;
  const Product product_ = plain_product(20, 64, 128);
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
  Product other = product_;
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
  slow_.accepts = [](const Product&) { return false; };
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
      Product product = plain_product(m, 4096, 4096);
      product.w.data = &memory.at(offset);
      choose(product);
    }
  }
  EXPECT_EQ(fast_.questions, 100);
}

TEST_F(Choosing, EveryPartOfAProblemIsInTheCachesKey) {
  alignas(16) static std::array<float, 2> memory{};
  Product base = product_;
  base.bias = {memory.data(), impl::Type::kFloat32, 1};
  const std::vector<void (*)(Product&)> changes{[](Product&) {},
                                                [](Product& p) { p.a.data = &memory[1]; },
                                                [](Product& p) { p.w.data = &memory[1]; },
                                                [](Product& p) { p.out.data = &memory[1]; },
                                                [](Product& p) { p.bias.data = &memory[1]; },
                                                [](Product& p) { p.scale_a.data = &memory[1]; },
                                                [](Product& p) { p.scale_w.data = &memory[1]; },
                                                [](Product& p) { p.a.type = p.w.type = impl::Type::kInt8; },
                                                [](Product& p) { p.out.type = impl::Type::kFloat16; },
                                                [](Product& p) { p.bias.type = impl::Type::kFloat16; },
                                                [](Product& p) { p.scale_a.granularity = impl::Granularity::kGroup; },
                                                [](Product& p) { p.scale_w.granularity = impl::Granularity::kGroup; },
                                                [](Product& p) { p.a.rows = ++p.out.rows; },
                                                [](Product& p) { p.w.rows = --p.out.cols; },
                                                [](Product& p) { p.a.cols = --p.w.cols; },
                                                [](Product& p) { p.fast_accum = true; },
                                                [](Product& p) { p.constant_weight = true; },
                                                [](Product& p) { p.batch_invariant = true; }};
  int asked = 0;
  for (const auto change : changes) {
    Product product = base;
    change(product);
    choose(product);
    ASSERT_EQ(fast_.questions, ++asked);
  }
  for (int64_t* stride :
       {&base.a.row_stride, &base.a.col_stride, &base.w.row_stride, &base.w.col_stride, &base.out.row_stride,
        &base.out.col_stride, &base.scale_a.row_stride, &base.scale_a.group_stride, &base.scale_w.row_stride,
        &base.scale_w.group_stride, &base.bias.stride}) {
    ++*stride;
    choose(base);
    ASSERT_EQ(fast_.questions, ++asked);
  }
}

TEST_F(Choosing, AnswersStayRightWhenTheCacheOverflows) {
  fast_.accepts = [](const Product& product) { return product.m() % 3 == 0; };
  for (int64_t call = 0; call < 20000; ++call) {
    const int64_t m = 1 + call * 7 % 5000;
    ASSERT_EQ(choose(plain_product(m, 64, 128)).first, m % 3 == 0 ? "fast" : "slow");
  }
}

TEST_F(Choosing, RowsAreRankedByEstimateWithRefusalsLast) {
  add_fake(table_, "unable", 1).accepts = [](const Product&) { return false; };
  std::string order;
  for (const impl::Candidate& row : impl::rank(product_, table_, hardware_)) order += row.kernel->name() + " ";
  EXPECT_EQ(order, "fast slow external unable ");
}

}  // namespace
}  // namespace gemm8::test
