#include <utility>

#include "support/elementwise_case.hpp"
#include "support/random.hpp"

namespace gemm8::test {
namespace {

// Round each width at which a kernel may change how it holds a row.
constexpr int64_t kWidths[] = {1,    2,     7,     8,     16,    100,   127,   128,  129,  256,
                               520,  1023,  1024,  2056,  4096,  4104,  5120,  7168, 8192, 8200,
                               8209, 14336, 16384, 16392, 28672, 32776, 65536, 70001};

// Calls `visit` with each pair of types, each granularity, and both dynamic and static scales.
void for_each_kind(QuantizeCase problem, const std::function<void(QuantizeCase)>& visit) {
  for (const gemm8_type x : kFloatTypes) {
    for (const gemm8_type codes : kCodeTypes) {
      for (const Cell cell : kCells) {
        for (const bool static_scales : {false, true}) {
          problem.x = x, problem.codes = codes, problem.cell = cell, problem.static_scales = static_scales;
          ++problem.seed;
          visit(problem);
        }
      }
    }
  }
}

void check_each_kind(DeviceTest& test, const QuantizeCase& base) {
  for_each_kind(base, [&](const QuantizeCase& problem) { check_quantize(test, problem); });
}

void check_each_producer(DeviceTest& test, QuantizeCase problem) {
  if (!problem.static_scales && problem.cell.rows != 1) return;
  problem.producer = GEMM8_PRODUCER_SILU_MUL;
  check_quantize(test, problem);
  problem.producer = GEMM8_PRODUCER_RMS_NORM;
  check_quantize(test, problem);
  problem.residual = true;
  check_quantize(test, problem);
  problem.offset = 1;
  check_quantize(test, problem);
}

// A GPU takes every dynamic kind at every width, since the width chooses the kernel. Else a share will do.
bool is_sampled(const QuantizeCase& problem, int share) {
  return (DeviceTest::on_gpu() && !problem.static_scales) || Random(problem.seed, problem.cols).one_in(share);
}

GEMM8_ON_EACH_DEVICE(Quantize);

TEST_P(Quantize, EveryWidth) {
  for (const int64_t cols : kWidths) {
    for_each_kind({.rows = cols < 300 ? 131 : 3, .cols = cols}, [&](const QuantizeCase& problem) {
      if (is_sampled(problem, 4)) check_quantize(*this, problem);
    });
  }
}

TEST_P(Quantize, Empty) {
  check_each_kind(*this, {.rows = 0, .cols = 16});
  check_each_kind(*this, {.rows = 3, .cols = 0});
}

TEST_P(Quantize, ManyRows) {
  using Shape = std::pair<int64_t, int64_t>;
  for (const auto& [rows, cols] : {Shape{70000, 8}, on_gpu() ? Shape{1200, 2056} : Shape{260, 1160}}) {
    for_each_kind({.rows = rows, .cols = cols}, [&](const QuantizeCase& problem) {
      const gemm8_type x = problem.codes == GEMM8_INT8 ? GEMM8_FLOAT32 : GEMM8_BFLOAT16;
      if (problem.x == x && is_sampled(problem, 3)) check_quantize(*this, problem);
    });
  }
}

TEST_P(Quantize, EverySixteenBitInput) {
  check_each_kind(*this, {.rows = 512, .cols = 128, .values = Values::kEveryInput});
}

TEST_P(Quantize, DividesWithCorrectRounding) {
  for_each_kind({.rows = 130, .cols = 400, .values = Values::kNearTies}, [&](const QuantizeCase& problem) {
    if (problem.static_scales) check_quantize(*this, problem);
  });
}

TEST_P(Quantize, NanAndInfinityStayInTheirCells) {
  check_each_kind(*this, {.rows = 20, .cols = 648, .values = Values::kNotFinite});
  for_each_kind({.rows = 20, .cols = 301, .values = Values::kNotFinite}, [&](QuantizeCase problem) {
    if (!problem.static_scales) problem.limits.amax = 1;
    check_quantize(*this, problem);
  });
}

TEST_P(Quantize, AnyMagnitude) { check_each_kind(*this, {.rows = 140, .cols = 136, .values = Values::kAnyFinite}); }

TEST_P(Quantize, Limits) {
  for_each_kind({.rows = 20, .cols = 264, .limits = {3.0F, 0.004F}}, [&](QuantizeCase problem) {
    problem.limit_on_device = std::exchange(problem.static_scales, false);
    check_quantize(*this, problem);
  });
}

TEST_P(Quantize, EveryLayout) {
  for_each_kind({.rows = 9, .cols = 272}, [&](const QuantizeCase& plain) {
    for (const Layout layout : kResultLayouts) {
      std::vector<QuantizeCase> problems(3, plain);
      problems[0].layout_x = layout == Layout::kDense ? Layout::kOneRow : layout;
      problems[1].layout_codes = problems[1].layout_scales = layout;
      problems[2].layout_x = problems[2].layout_codes = layout;
      problems[2].cols = 267;
      for (const QuantizeCase& problem : problems) check_quantize(*this, problem);
    }
  });
}

TEST_P(Quantize, OffsetsPastTwoToThe31) {
  for (const Cell cell : kCells) {
    check_quantize(
        *this,
        {.rows = 3, .cols = 272, .cell = cell, .layout_x = Layout::kFarApart, .layout_codes = Layout::kFarApart});
  }
}

GEMM8_ON_EACH_DEVICE(Producer);

TEST_P(Producer, EveryWidth) {
  for (const int64_t cols : kWidths) {
    for_each_kind({.rows = cols < 300 ? 35 : 2, .cols = cols}, [&](const QuantizeCase& problem) {
      if (is_sampled(problem, 12)) check_each_producer(*this, problem);
    });
  }
}

TEST_P(Producer, ManyRows) {
  for (const Cell cell : {kPerRow, kPerGroup}) {
    check_each_producer(*this, {.rows = on_gpu() ? 3000 : 300, .cols = 520, .cell = cell});
  }
}

TEST_P(Producer, EveryLayout) {
  for_each_kind({.rows = 5, .cols = 272}, [&](QuantizeCase problem) {
    Random random(problem.seed);
    for (int turn = 0; turn < 3; ++turn) {
      problem.layout_others = random.pick(kResultLayouts);
      check_each_producer(*this, problem);
      problem.layout_x = problem.layout_codes = problem.layout_scales = random.pick(kResultLayouts);
    }
  });
}

}  // namespace
}  // namespace gemm8::test
