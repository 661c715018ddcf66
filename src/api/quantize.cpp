// gemm8_quantize and its query.
#include "api/boundary.hpp"
#include "api/norm.hpp"
#include "api/zero_points.hpp"

namespace gemm8::impl {
namespace {

void read_prologue(const gemm8_quantize_args& args, const NamedMatrix& x, Operands& operands, Quantization& problem) {
  if (args.producer < GEMM8_PRODUCER_NONE || args.producer > GEMM8_PRODUCER_SILU_MUL) {
    fail(GEMM8_UNSUPPORTED, "producer is ", args.producer, ": expected GEMM8_PRODUCER_NONE, _RMS_NORM or _SILU_MUL");
  }
  problem.prologue = static_cast<Prologue>(args.producer);
  if (problem.prologue != Prologue::kNone && problem.dynamic) {
    expect_scales_within_rows("scales are", problem.scales.granularity, ": with a producer, expected dynamic",
                              GEMM8_UNSUPPORTED);
  }

  if (problem.prologue == Prologue::kGate) {
    problem.up = operands.matrix_like("up", args.up, only(x.type), x);
  } else {
    expect_absent("up", is_present(args.up), "the producer is not SILU_MUL");
  }

  if (problem.prologue == Prologue::kRmsNorm) {
    if (!is_present(args.norm_weight)) operands.vector("norm_weight", args.norm_weight, only(x.type));  // refuses it
    problem.norm = read_norm({args.norm_weight, args.residual, args.residual, args.epsilon, args.norm_offset}, x,
                             operands, "norm_weight");
  } else {
    const char* reason = "the producer is not RMS_NORM";
    expect_absent("norm_weight", is_present(args.norm_weight), reason);
    expect_absent("residual", is_present(args.residual), reason);
    expect_absent("epsilon", args.epsilon != 0, reason);
    expect_absent("norm_offset", args.norm_offset != 0, reason);
  }
}

// A matrix counts as a stack of one.
class Quantizations {
 public:
  Quantizations(const gemm8_quantize_args& args, Operands& operands)
      : access_(flag_of("static_scales", args.static_scales) ? Access::kRead : Access::kWrite),
        x_(operands.stack("x", args.x, kFloats,
                          args.x.rank == 3 && args.producer == GEMM8_PRODUCER_NONE && !is_present(args.zero_points))),
        codes_(operands.stack_like("codes", args.codes, kCodes, x_, Access::kWrite)),
        scales_(operands.stacked_scales("scales", args.scales, x_, access_)) {
    problem_.dynamic = access_ == Access::kWrite;
    entry(0);
    if (is_present(args.zero_points)) {
      expect_asymmetric_form("zero_points", codes_.type, scales_, problem_.dynamic);
      problem_.zero_points = read_zero_points(args.zero_points, x_, access_, operands);
    }
    operands.limits(args.limits, problem_);
    read_prologue(args, x_, operands, problem_);
  }

  // Of the matrices that have something to write.
  int64_t count() const {
    const Shape written = problem_.dynamic ? grid_of(scales_.granularity, x_) : Shape{x_.rows, x_.cols};
    return written.rows > 0 && written.cols > 0 ? x_.count : 0;
  }

  const Quantization& entry(int64_t index) {
    problem_.x = x_.entry(index);
    problem_.codes = codes_.entry(index);
    problem_.scales = scales_.entry(index);
    return problem_;
  }

  // Alignments repeat after 16 matrices.
  size_t workspace_bytes(const Device& device) {
    size_t bytes = 0;
    for (int64_t index = 0; index < std::min<int64_t>(count(), 16); ++index) {
      bytes = std::max(bytes, device.backend.workspace_bytes(entry(index), device.hardware));
    }
    return bytes;
  }

 private:
  Access access_;  // to the scales
  NamedStack x_;
  NamedStack codes_;
  StackedScales scales_;
  Quantization problem_;
};

}  // namespace
}  // namespace gemm8::impl

using namespace gemm8::impl;

gemm8_status gemm8_quantize(const gemm8_quantize_args* args) {
  return guarded("quantize", [&] {
    Operands operands(Purpose::kRun);
    Quantizations stack(size_checked("args", args), operands);
    const Device device(operands.device());
    if (stack.count() == 0) return;
    const Context context{device.hardware, args->queue.stream,
                          operands.workspace(args->queue, stack.workspace_bytes(device))};
    const DeviceGuard guard(device);
    for (int64_t index = 0; index < stack.count(); ++index) device.backend.quantize(stack.entry(index), context);
  });
}

gemm8_status gemm8_quantize_workspace(const gemm8_quantize_args* args, size_t* bytes) {
  return guarded("quantize", [&] {
    Operands operands(Purpose::kQuery);
    Quantizations stack(size_checked("args", args), operands);
    *non_null("bytes", bytes) = with_alignment(stack.workspace_bytes(Device(operands.device())));
  });
}
