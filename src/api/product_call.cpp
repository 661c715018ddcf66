#include "api/product_call.hpp"

#include "api/options.hpp"
#include "api/zero_points.hpp"
#include "core/names.hpp"
#include "runtime/plan_file.hpp"

namespace gemm8::impl {
namespace {

size_t aligned(size_t bytes) { return round_up(bytes, kWorkspaceAlignment); }

}  // namespace

ProductCall::ProductCall(const gemm8_product_args* args, TypeSet a_types, Purpose purpose)
    : args_(size_checked("args", args)), operands_(purpose), device_(read(a_types)) {
  if (!quantization_ || !has_results(*quantization_)) return;
  offset_ = scratch_offset_ + aligned(device_.backend.workspace_bytes(*quantization_, device_.hardware));
}

gemm8_device ProductCall::read(TypeSet a_types) {
  const NamedMatrix a = operands_.matrix("a", args_.a, a_types);
  const NamedMatrix w = operands_.matrix("w", args_.w, kCodes);
  if (is_code(a.type) && a.type != w.type) {
    fail(GEMM8_BAD_TYPE, "a has type ", name_of(a.type), ", but w has ", name_of(w.type), ": expected the same");
  }
  if (a.cols != w.cols) fail(GEMM8_BAD_VALUE, a, ", but ", w, ": expected [M, K] and [N, K] with the same K");
  if (w.type == Type::kInt8 && w.cols > kMaxInt8Depth) {
    fail(GEMM8_BAD_VALUE, w, ": with int8, expected K of at most ", kMaxInt8Depth, ", so that sums fit 32 bits");
  }
  gemm_.w = w;
  gemm_.scale_w = operands_.scales("scale_w", args_.scale_w, w);
  read_activation(a);
  if (is_present(args_.zero_points) || is_present(args_.weight_sums)) read_asymmetry(a, w);
  if (is_present(args_.bias)) gemm_.bias = operands_.vector_for("bias", args_.bias, kFloats, w, w.rows);
  const NamedMatrix out = operands_.matrix("out", args_.out, kFloats, Access::kWrite);
  if (out.rows != a.rows || out.cols != w.rows) {
    fail(GEMM8_BAD_VALUE, out, ", but ", a, " and ", w, ": expected [", a.rows, ", ", w.rows, "]");
  }
  gemm_.out = out;
  read_options();
  return operands_.device();
}

void ProductCall::read_activation(const NamedMatrix& a) {
  const gemm8_scales& scales = args_.scale_a;
  Quantization problem;
  problem.dynamic = is_float(a.type) && !is_present(scales.values);
  if (!problem.dynamic) problem.scales = operands_.scales("scale_a", scales, a);
  operands_.limits(args_.limits, problem);
  if (is_code(a.type)) {
    gemm_.a = a;
    gemm_.scale_a = problem.scales;
    return;
  }

  problem.x = a;
  problem.codes = {nullptr, gemm_.w.type, a.rows, a.cols, round_up(a.cols, 16), 1};
  scales_offset_ = scratch_offset_ = aligned(a.rows * problem.codes.row_stride);
  if (problem.dynamic) {
    const Granularity granularity = dynamic_granularity("scale_a", scales, gemm_.scale_w);
    // The scales of one group of K lie together and start on 16 bytes, which is how a tile of tokens loads them.
    const Shape grid = grid_of(granularity, a);
    const int64_t pitch = round_up(grid.rows, 4);
    problem.scales = {nullptr, granularity, grid.rows > 1 ? 1 : 0, grid.cols > 1 ? pitch : 0};
    scratch_offset_ += aligned(pitch * grid.cols * sizeof(float));
  }
  gemm_.a = problem.codes;
  gemm_.scale_a = problem.scales;
  quantization_ = problem;
}

void ProductCall::read_asymmetry(const NamedMatrix& a, const NamedMatrix& w) {
  const bool dynamic = quantization_ && quantization_->dynamic;
  const char* name = is_present(args_.zero_points) ? "zero_points" : "weight_sums";
  expect_asymmetric_form(name, w.type, gemm_.scale_w, false);
  expect_asymmetric_form(name, w.type, gemm_.scale_a, dynamic);
  gemm_.weight_sums = operands_.vector_for("weight_sums", args_.weight_sums, only(Type::kInt32), w, w.rows);
  if (dynamic) {
    expect_absent("zero_points", is_present(args_.zero_points), "the call computes the scales");
    gemm_.zero_points = {nullptr, Type::kInt32, 1};
    zero_points_offset_ = scratch_offset_;
    scratch_offset_ += aligned(a.rows * sizeof(int32_t));
  } else {
    gemm_.zero_points = read_zero_points(args_.zero_points, a, Access::kRead, operands_);
  }
  if (quantization_) quantization_->zero_points = gemm_.zero_points;
}

void ProductCall::read_options() {
  set_options(gemm_, args_.options, gemm_.w.type, gemm_.block_scaled(), operands_.device());
  const bool invariant = (args_.options & GEMM8_BATCH_INVARIANT) != 0;
  const Granularity granularity = gemm_.scale_a.granularity;
  if (invariant && quantization_ && quantization_->dynamic && granularity != Granularity::kRow &&
      granularity != Granularity::kGroup) {
    fail(GEMM8_BAD_VALUE, "scale_a is dynamic and by ", name_of(granularity),
         ", so rows depend on each other: with batch_invariant, expected row or group scales, or static ones");
  }
}

const Plan* ProductCall::plan() const { return args_.plan != nullptr ? args_.plan : startup_plan(); }

Choice ProductCall::choose() const {
  return select(gemm_, device_.backend.kernels(), device_.hardware, args_.kernel, plan());
}

size_t ProductCall::workspace_bound() const {
  const bool steered = args_.kernel != nullptr || plan() != nullptr;
  return workspace_bytes(impl::workspace_bound(gemm_, device_.backend.kernels(), device_.hardware, steered));
}

void ProductCall::run() {
  const Choice choice = choose();
  if (is_empty()) return;
  std::byte* workspace = operands_.workspace(args_.queue, offset_ + choice.workspace_bytes);
  if (quantization_) {
    if (choice.kernel->launch_quantizing(*quantization_, gemm_, {device_.hardware, args_.queue.stream, nullptr}))
      return;
    gemm_.a.data = quantization_->codes.data = workspace;
    gemm_.follows_quantizer = true;
    if (quantization_->dynamic) {
      gemm_.scale_a.data = quantization_->scales.data = reinterpret_cast<float*>(workspace + scales_offset_);
      if (gemm_.has_zero_points()) {
        gemm_.zero_points.data = quantization_->zero_points.data = workspace + zero_points_offset_;
      }
    }
    if (has_results(*quantization_)) {
      device_.backend.quantize(*quantization_, {device_.hardware, args_.queue.stream, workspace + scratch_offset_});
    }
  }
  choice.kernel->launch(gemm_, {device_.hardware, args_.queue.stream, workspace + offset_});
}

}  // namespace gemm8::impl
