#include "support/elementwise_case.hpp"

#include <array>
#include <sstream>

#include "support/random.hpp"

namespace gemm8::test {
namespace {

constexpr double kEpsilon = 1e-3;

std::string describe(const QuantizeCase& problem) {
  static constexpr std::array kValueNames{"ordinary", "near-ties", "not-finite", "any-finite", "every-input"};
  static constexpr std::array kProducerNames{"", " rms_norm", " silu_mul"};
  std::ostringstream text;
  text << problem.rows << "x" << problem.cols << " " << name_of(problem.x) << "->" << name_of(problem.codes) << " "
       << problem.cell.name << (problem.static_scales ? " static" : "") << kProducerNames.at(problem.producer)
       << (problem.residual ? " residual" : "") << (problem.offset != 0 ? " offset" : "")
       << (std::isfinite(problem.limits.amax) ? " limited" : "") << (problem.limit_on_device ? " by a tensor" : "")
       << " x:" << name_of(problem.layout_x) << " codes:" << name_of(problem.layout_codes)
       << " scales:" << name_of(problem.layout_scales) << " others:" << name_of(problem.layout_others)
       << " values=" << kValueNames.at(static_cast<size_t>(problem.values)) << " seed=" << problem.seed;
  return text.str();
}

std::string describe(const LookupCase& problem) {
  std::ostringstream text;
  text << problem.rows << "x" << problem.cols << " " << name_of(problem.table) << "->" << name_of(problem.out) << " "
       << problem.cell.name << " ids=" << problem.tokens << "x" << name_of(problem.ids)
       << " first_id=" << problem.first_id << " table:" << name_of(problem.layout_table)
       << " out:" << name_of(problem.layout_out) << " others:" << name_of(problem.layout_others)
       << " seed=" << problem.seed;
  return text.str();
}

Tensor ordinary(gemm8_type type, int64_t rows, int64_t cols, Layout layout, uint64_t seed) {
  Tensor tensor(type, rows, cols, layout);
  return tensor.fill([&](int64_t row, int64_t col) { return Random(seed, row, col).normal(); });
}

// Some are powers of two, under which halfway cases stay exact.
void fill_scales(Grid& grid, uint64_t seed) {
  grid.values.fill([&](int64_t row, int64_t col) {
    Random random(~seed, row, col);
    return std::ldexp(random.one_in(4) ? 1 : 1 + random.uniform(), static_cast<int>(random.between(-8, -3)));
  });
}

double value_at(const QuantizeCase& problem, const Grid& scales, int64_t row, int64_t col) {
  Random random(problem.seed, row, col);
  const int bits = 8 * size_of(problem.x);
  switch (problem.values) {
    case Values::kNearTies: {
      const int64_t code = random.between(0, 125);
      const double halfway = (decode(problem.codes, code) + decode(problem.codes, code + 1)) / 2;
      const uint64_t tie = encode(problem.x, random.pick({-1, 1}) * halfway * scales.over(row, col));
      return decode(problem.x, tie + random.between(-1, 1));
    }
    case Values::kAnyFinite: {
      const auto largest = static_cast<int64_t>(encode(problem.x, INFINITY)) - 1;
      const int64_t top = std::array{largest, int64_t{0}, int64_t{3}, int64_t{1} << (bits - 6),
                                     Random(problem.seed, row).between(0, largest)}[std::min<int64_t>(row % 12, 4)];
      const int64_t magnitude = random.between(std::max<int64_t>(0, top - (int64_t{1} << (bits - 5))), top);
      return random.pick({-1, 1}) * decode(problem.x, col == row ? top : magnitude);
    }
    case Values::kEveryInput: return decode(problem.x, (row * problem.cols + col) % 65536 << (bits - 16));
    case Values::kNotFinite:
      if (random.one_in(2 * problem.cols)) return random.pick({NAN, INFINITY, -INFINITY});
      [[fallthrough]];
    default: return random.normal() * (0.1 + 2 * Random(~problem.seed, row, col / 128).uniform());
  }
}

std::string titled(const char* title, const std::string& wrong) { return wrong.empty() ? wrong : title + wrong; }

std::string run(const QuantizeCase& problem) {
  const gemm8_device device = DeviceTest::device();
  Grid scales(problem.cell, problem.rows, problem.cols, problem.layout_scales);
  if (problem.static_scales) fill_scales(scales, problem.seed);
  Tensor x(problem.x, problem.rows, problem.cols, problem.layout_x);
  x.fill([&](int64_t row, int64_t col) { return value_at(problem, scales, row, col); });
  Tensor codes(problem.codes, problem.rows, problem.cols, problem.layout_codes);

  gemm8_quantize_args args{sizeof args};
  args.x = x.input_on(device);
  args.codes = codes.result_on(device);
  args.scales = scales.described(scales.values.result_on(device));
  args.static_scales = problem.static_scales ? 1 : 0;
  args.producer = problem.producer;
  Tensor limit(GEMM8_FLOAT32, 1, 1);
  limit.set(0, 0, problem.limits.amax);
  if (std::isfinite(problem.limits.amax)) args.limits = {problem.limits.amax, problem.limits.min_scale};
  if (problem.limit_on_device) args.limits = {0, problem.limits.min_scale, as_vector(limit.input_on(device))};

  Tensor factors;
  Tensor residual;
  Tensor h = x;
  Expected values(x);
  if (problem.producer == GEMM8_PRODUCER_SILU_MUL) {
    factors = ordinary(problem.x, problem.rows, problem.cols, problem.layout_others, problem.seed + 1);
    args.up = factors.input_on(device);
    values = expected_silu_mul(x, factors);
  } else if (problem.producer == GEMM8_PRODUCER_RMS_NORM) {
    if (problem.residual) {
      residual = ordinary(problem.x, problem.rows, problem.cols, problem.layout_others, problem.seed + 2);
      args.residual = residual.result_on(device);
      h = Tensor(problem.x, problem.rows, problem.cols);
      h.fill([&](int64_t row, int64_t col) { return static_cast<float>(x.at(row, col) + residual.at(row, col)); });
    }
    factors = ordinary(problem.x, 1, problem.cols, problem.layout_others, problem.seed + 1);
    args.norm_weight = as_vector(factors.input_on(device));
    args.epsilon = kEpsilon;
    args.norm_offset = problem.offset;
    values = expected_rms_norm(h, factors, kEpsilon, problem.offset);
  }

  size_t bytes = 0;
  if (const gemm8_status status = gemm8_quantize_workspace(&args, &bytes); status != GEMM8_OK) return refusal(status);
  const Workspace workspace(device, bytes);
  args.queue = workspace.queue();
  if (const gemm8_status status = gemm8_quantize(&args); status != GEMM8_OK) return refusal(status);
  Expected wanted_scales(scales.values);
  for (Tensor* result : {&codes, &scales.values, &residual}) result->download();
  if (!workspace.guards_are_intact()) return "  bytes outside the workspace were written\n";

  std::string wrong = problem.residual ? titled(" residual:\n", Expected(h).mismatches(residual)) : "";
  if (!problem.static_scales) {
    wanted_scales = expected_scales(values, scales, problem.codes, problem.limits);
    scales.values.fill([&](int64_t row, int64_t col) {
      return std::isinf(scales.values.at(row, col)) ? NAN : scales.values.at(row, col);
    });
  }
  wrong += titled(" scales:\n", wanted_scales.mismatches(scales.values));
  return wrong + titled(" codes:\n", expected_codes(values, scales, problem.codes).mismatches(codes));
}

// The row of the table for each token, or -1. Ids just outside the table, and 2^32 past a row of it, must miss.
std::vector<int64_t> draw_ids(const LookupCase& problem, Tensor& ids) {
  std::vector<int64_t> rows;
  Random random(problem.seed);
  const int64_t far = problem.ids == GEMM8_INT64 ? int64_t{1} << 32 : problem.rows + 7;
  for (int64_t token = 0; token < problem.tokens; ++token) {
    const int64_t row = problem.rows == 0 || random.one_in(5)
                            ? random.pick<int64_t>({-1, 0, problem.rows - 1, problem.rows, far, -far})
                            : random.between(0, problem.rows - 1);
    ids.set_bits(0, token, problem.first_id + row);
    rows.push_back(row >= 0 && row < problem.rows ? row : -1);
  }
  return rows;
}

std::string run(const LookupCase& problem) {
  const gemm8_device device = DeviceTest::device();
  const bool has_codes = size_of(problem.table) == 1;
  const bool has_ids = problem.ids != GEMM8_ABSENT;
  Tensor table(problem.table, problem.rows, problem.cols, problem.layout_table);
  table.fill([&](int64_t row, int64_t col) {
    return decode(problem.table, Random(problem.seed, row, col).bits() >> (64 - 8 * size_of(problem.table)));
  });
  Grid scales(problem.cell, problem.rows, problem.cols, problem.layout_others);
  fill_scales(scales, problem.seed);
  const gemm8_scales on_device = has_codes ? scales.described(scales.values.input_on(device)) : gemm8_scales{};
  Tensor ids(problem.ids, 1, problem.tokens, problem.layout_others);
  const std::vector<int64_t> rows = draw_ids(problem, ids);
  Tensor out(problem.out, has_ids ? problem.tokens : problem.rows, problem.cols, problem.layout_out);

  const gemm8_embedding_args embedding{sizeof embedding,       {},        as_vector(ids.input_on(device)),
                                       table.input_on(device), on_device, out.result_on(device),
                                       problem.first_id};
  const gemm8_dequantize_args dequantize{sizeof dequantize, {}, embedding.table, on_device, embedding.out};
  const gemm8_status status = has_ids ? gemm8_embedding(&embedding) : gemm8_dequantize(&dequantize);
  if (status != GEMM8_OK) return refusal(status);
  out.download();

  Tensor wanted(problem.out, out.rows(), out.cols());
  wanted.fill([&](int64_t token, int64_t col) {
    const int64_t row = has_ids ? rows[token] : token;
    return row < 0 ? 0 : static_cast<float>(table.at(row, col)) * (has_codes ? scales.over(row, col) : 1);
  });
  return Expected(wanted).mismatches(out);
}

}  // namespace

void check_quantize(DeviceTest& test, const QuantizeCase& problem) {
  test.check("quantize", describe(problem), [&] { return run(problem); });
}

void check_lookup(DeviceTest& test, const LookupCase& problem) {
  test.check(problem.ids == GEMM8_ABSENT ? "dequantize" : "embedding", describe(problem), [&] { return run(problem); });
}

}  // namespace gemm8::test
