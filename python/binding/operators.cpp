// Each operator reads the arguments that gemm8/_native.py lists for it. Python has allocated the results.
#include <algorithm>

#include "products.hpp"

namespace gemm8::python {
namespace {

constexpr Presence kOptional = Presence::kOptional;

gemm8_scale_limits read_limits(Call& call, const Array& x) {
  const Array limit(call, "amax_limit", kFloat32, kOptional);
  limit.expect_device_of(x);
  gemm8_scale_limits limits{};
  limits.amax_limit_tensor = limit.vector();
  limits.amax_limit = call.positive("amax_limit");
  limits.min_scale = call.positive("min_scale");
  return limits;
}

// Zero points have the shapes of tensor or row scales.
gemm8_tensor zero_points_over(Call& call, const Array& zero_point, const Array& matrix) {
  if (!zero_point) return {};
  const bool shared = std::ranges::count(zero_point.sizes(), 1) == std::ssize(zero_point.sizes());
  const int64_t rows = matrix.matrix().sizes[0];
  const Shape column{matrix.leading(), 1};
  if (!shared && !column.fits(zero_point.sizes()) && !Shape{{&rows, 1}, 1}.fits(zero_point.sizes()) &&
      !Shape{{}, rows}.fits(zero_point.sizes())) {
    call.refuse("ValueError", zero_point.name(), " has shape ", Shape{zero_point.sizes()}, ", but ", matrix.name(),
                " is ", Shape{matrix.sizes()}, ": expected one element or ", column);
  }
  zero_point.expect_device_of(matrix);
  return zero_point.vector();
}

// ---- Quantizers ----

void quantize_with(Call& call, const Array& x, gemm8_quantize_args& args) {
  const Array out(call, "out", call.flag("fp8") ? kFp8 : kInt8);
  const Array scale(call, "scale", kFloat32, kOptional);
  const Array out_scale(call, "out_scale", kFloat32, scale ? kOptional : Presence::kRequired);
  if (scale && out_scale) call.refuse("ValueError", "both scale and out_scale are given: expected one at most");
  const auto granularity = read_granularity(call, "granularity");
  out.expect_device_of(x);

  args.size = sizeof args;
  args.static_scales = scale ? 1 : 0;
  // "row" is the default, so beside a static scale it states nothing.
  const auto stated = !scale                             ? granularity.value_or(Granularity::kRow)
                      : granularity == Granularity::kRow ? std::nullopt
                                                         : granularity;
  const Array& scales = scale ? scale : out_scale;
  const bool stacked = args.producer == GEMM8_PRODUCER_NONE && scales.has_grid_for_each_of(x, stated);
  args.x = stacked ? x.tensor() : x.matrix();
  out.expect_shape({x.sizes()});
  args.codes = stacked ? out.tensor() : out.matrix();
  args.scales = stacked ? scales.over_stack(x, stated) : scales.over(x, stated);
  args.limits = read_limits(call, x);
  const Array zero_point(call, "zero_point", kInt32, kOptional);
  const Array out_zero_point(call, "out_zero_point", kInt32, kOptional);
  if (zero_point && !scale) call.refuse("ValueError", "zero_point is given without scale: expected both, or neither");
  if (out_zero_point && scale) {
    call.refuse("ValueError", "scale is given, so no zero point is computed: expected zero_point beside it");
  }
  args.zero_points = zero_points_over(call, scale ? zero_point : out_zero_point, x);
  args.queue = call.queue(x.device());
  size_t bytes = 0;
  call.check(gemm8_quantize_workspace(&args, &bytes));
  call.reserve(args.queue, x.device(), bytes);
  call.check(gemm8_quantize(&args));
}

void quantize(Call& call) {
  gemm8_quantize_args args{};
  quantize_with(call, Array(call, "x", kFloats), args);
}

void rms_norm_quantize(Call& call) {
  const Array x(call, "x", kFloats);
  const Array weight(call, "weight", kFloats);
  const Array residual(call, "residual", kFloats, kOptional);
  expect_one_device(x, {&weight, &residual});
  weight.expect_shape({{}, x.matrix().sizes[1]});
  residual.expect_shape({x.sizes()});

  gemm8_quantize_args args{};
  args.producer = GEMM8_PRODUCER_RMS_NORM;
  args.norm_weight = weight.vector();
  args.residual = residual.matrix();
  const auto epsilon = call.number("eps");
  if (!epsilon) call.refuse("TypeError", "eps is None: expected a number");
  args.epsilon = *epsilon;
  args.norm_offset = call.number("offset").value_or(0);
  quantize_with(call, x, args);
}

void silu_mul_quantize(Call& call) {
  const Array gate(call, "gate", kFloats);
  const Array up(call, "up", kFloats);
  up.expect_device_of(gate);
  up.expect_shape({gate.sizes()});

  gemm8_quantize_args args{};
  args.producer = GEMM8_PRODUCER_SILU_MUL;
  args.up = up.matrix();
  quantize_with(call, gate, args);
}

void dequantize(Call& call) {
  const Array codes(call, "codes", kCodes);
  const Array scale(call, "scale", kFloat32);
  const Array out(call, "out", kFloats);
  out.expect_device_of(codes);

  gemm8_dequantize_args args{};
  args.size = sizeof args;
  const auto granularity = read_granularity(call, "granularity");
  const bool stacked = scale.has_grid_for_each_of(codes, granularity);
  args.codes = stacked ? codes.tensor() : codes.matrix();
  out.expect_shape({codes.sizes()});
  args.scales = stacked ? scale.over_stack(codes, granularity) : scale.over(codes, granularity);
  args.out = stacked ? out.tensor() : out.matrix();
  args.queue = call.queue(codes.device());
  call.check(gemm8_dequantize(&args));
}

// ---- Products ----

gemm8_product_args read_product(Call& call, const Array& a, const char* scale_name, bool limited = false) {
  const Array w(call, "w", kCodes);
  const Array scale_a(call, scale_name, kFloat32, is_float(a) ? kOptional : Presence::kRequired);
  const Array scale_w(call, "scale_w", kFloat32);
  const Array bias(call, "bias", kFloats, kOptional);
  const Array out(call, "out", kFloats);
  expect_one_device(a, {&w, &bias, &out});

  gemm8_product_args args{};
  args.size = sizeof args;
  args.a = a.matrix();
  w.expect_rank(2, "[N, K]");
  args.w = w.matrix();
  if (args.a.sizes[1] != args.w.sizes[1]) {
    call.refuse("ValueError", "w has shape ", Shape{w.sizes()}, ", but ", a.name(), " is ", Shape{a.sizes()},
                ": expected [N, ", args.a.sizes[1], "]");
  }
  bias.expect_shape({{}, args.w.sizes[0]});
  args.bias = bias.vector();
  out.expect_shape({a.leading(), args.w.sizes[0]});
  args.out = out.matrix();

  const auto granularity_a = read_granularity(call, "granularity_a");
  args.scale_w = scale_w.over(w, read_granularity(call, "granularity_w"));
  const Granularity usual = args.scale_w.cell_cols == GEMM8_WHOLE ? Granularity::kRow : Granularity::kGroup;
  args.scale_a = scale_a ? scale_a.over(a, granularity_a) : cells(granularity_a.value_or(usual));

  read_options(call, args);
  if (limited) args.limits = read_limits(call, a);

  const Array zero_point(call, "zero_point", kInt32, kOptional);
  const Array weight_sums(call, "weight_sums", kInt32, zero_point ? Presence::kRequired : kOptional);
  if (weight_sums && scale_a && !zero_point) {
    call.refuse("ValueError", "weight_sums and ", scale_name, " are given: expected zero_point too");
  }
  args.zero_points = zero_points_over(call, zero_point, a);
  weight_sums.expect_device_of(a);
  weight_sums.expect_shape({{}, args.w.sizes[0]});
  args.weight_sums = weight_sums.vector();
  return args;
}

void scaled_mm(Call& call) {
  gemm8_product_args args = read_product(call, Array(call, "a", kCodes), "scale_a");
  run(call, args, gemm8_scaled_mm, gemm8_product_workspace, gemm8_tune);
}

void linear(Call& call) {
  gemm8_product_args args = read_product(call, Array(call, "x", kFloats), "scale_x", /*limited=*/true);
  run(call, args, gemm8_linear, gemm8_product_workspace, gemm8_tune);
}

void fused_linear(Call& call) {
  const Array x(call, "x", kFloats);
  gemm8_product_args args = read_product(call, x, "scale_x", /*limited=*/true);
  args.norm = read_norm(call, x);
  run(call, args, gemm8_linear, gemm8_product_workspace, gemm8_tune);
}

void candidates(Call& call) {
  const Array a(call, "a", kFloatsOrCodes);
  gemm8_product_args args = read_product(call, a, "scale_a");
  args.norm = read_norm(call, a);
  list_candidates(call, args, gemm8_product_candidates);
}

// ---- Embedding ----

void embedding(Call& call) {
  const Array ids(call, "ids", kIds);
  const Array table(call, "table", kFloatsOrCodes);
  const Array scale(call, "scale", kFloat32, is_float(table) ? kOptional : Presence::kRequired);
  const Array out(call, "out", kFloats);
  expect_one_device(table, {&ids, &out});
  table.expect_rank(2, "[V, D]");
  out.expect_shape({ids.sizes(), table.sizes().back()});

  gemm8_embedding_args args{};
  args.size = sizeof args;
  args.ids = ids.vector();
  args.table = table.matrix();
  args.scales = scale.over(table, read_granularity(call, "granularity"));
  args.out = out.matrix();
  args.first_id = call.integer("first_id").value_or(0);
  const auto vocabulary = call.integer("check_ids");
  args.queue = call.queue(table.device());
  if (vocabulary) call.check(gemm8_check_ids(&args.ids, *vocabulary, args.queue.stream));
  call.check(gemm8_embedding(&args));
}

}  // namespace

GEMM8_PYTHON_EXPORT(quantize)
GEMM8_PYTHON_EXPORT(rms_norm_quantize)
GEMM8_PYTHON_EXPORT(silu_mul_quantize)
GEMM8_PYTHON_EXPORT(dequantize)
GEMM8_PYTHON_EXPORT(scaled_mm)
GEMM8_PYTHON_EXPORT(linear)
GEMM8_PYTHON_EXPORT(fused_linear)
GEMM8_PYTHON_EXPORT(candidates)
GEMM8_PYTHON_EXPORT(embedding)

}  // namespace gemm8::python
