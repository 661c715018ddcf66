// gemm8_quantize and its query.
#include <cfloat>

#include "api/boundary.hpp"
#include "api/operands.hpp"
#include "api/zero_points.hpp"
#include "core/names.hpp"

namespace gemm8::impl {
namespace {

void read_producer(const gemm8_quantize_args& args, const NamedMatrix& x, Operands& operands, Quantization& problem) {
  if (args.producer < GEMM8_PRODUCER_NONE || args.producer > GEMM8_PRODUCER_SILU_MUL) {
    fail(GEMM8_UNSUPPORTED, "producer is ", args.producer, ": expected GEMM8_PRODUCER_NONE, _RMS_NORM or _SILU_MUL");
  }
  problem.prologue = static_cast<Prologue>(args.producer);
  const Granularity granularity = problem.scales.granularity;
  if (problem.prologue != Prologue::kNone && problem.dynamic && granularity != Granularity::kRow &&
      granularity != Granularity::kGroup) {
    fail(GEMM8_UNSUPPORTED, "scales are dynamic and by ", name_of(granularity),
         ": with a producer, expected dynamic row or group scales, or static ones");
  }

  if (problem.prologue == Prologue::kSiluMul) {
    problem.up = operands.matrix_like("up", args.up, only(x.type), x);
  } else {
    expect_absent("up", is_present(args.up), "the producer is not SILU_MUL");
  }

  if (problem.prologue != Prologue::kRmsNorm) {
    const char* reason = "the producer is not RMS_NORM";
    expect_absent("norm_weight", is_present(args.norm_weight), reason);
    expect_absent("residual", is_present(args.residual), reason);
    expect_absent("epsilon", args.epsilon != 0, reason);
    return;
  }
  problem.norm_weight = operands.vector_for("norm_weight", args.norm_weight, only(x.type), x, x.cols);
  if (is_present(args.residual)) {
    problem.residual = operands.matrix_like("residual", args.residual, only(x.type), x, Access::kWrite);
  }
  if (!(args.epsilon >= 0 && args.epsilon <= FLT_MAX)) {
    fail(GEMM8_BAD_VALUE, "epsilon is ", args.epsilon, ": expected a finite float32 that is not negative");
  }
  problem.epsilon = static_cast<float>(args.epsilon);
}

Quantization read_problem(const gemm8_quantize_args& args, Operands& operands) {
  if (args.static_scales != 0 && args.static_scales != 1) {
    fail(GEMM8_BAD_VALUE, "static_scales is ", args.static_scales, ": expected 0 or 1");
  }
  Quantization problem;
  const NamedMatrix x = operands.matrix("x", args.x, kFloats);
  problem.x = x;
  problem.codes = operands.matrix_like("codes", args.codes, kCodes, x, Access::kWrite);
  problem.dynamic = args.static_scales == 0;
  const Access access = problem.dynamic ? Access::kWrite : Access::kRead;
  problem.scales = operands.scales("scales", args.scales, x, access);
  if (is_present(args.zero_points)) {
    expect_asymmetric_form("zero_points", problem.codes.type, problem.scales, problem.dynamic);
    problem.zero_points = read_zero_points(args.zero_points, x, access, operands);
  }
  operands.limits(args.limits, problem);
  read_producer(args, x, operands, problem);
  return problem;
}

}  // namespace
}  // namespace gemm8::impl

using namespace gemm8::impl;

gemm8_status gemm8_quantize(const gemm8_quantize_args* args) {
  return guarded("quantize", [&] {
    Operands operands(Purpose::kRun);
    const Quantization problem = read_problem(size_checked("args", args), operands);
    const Device device(operands.device());
    if (!has_results(problem)) return;
    std::byte* workspace = operands.workspace(args->queue, device.backend.workspace_bytes(problem, device.hardware));
    const DeviceGuard guard(device);
    device.backend.quantize(problem, {device.hardware, args->queue.stream, workspace});
  });
}

gemm8_status gemm8_quantize_workspace(const gemm8_quantize_args* args, size_t* bytes) {
  return guarded("quantize", [&] {
    Operands operands(Purpose::kQuery);
    const Quantization problem = read_problem(size_checked("args", args), operands);
    const Device device(operands.device());
    *non_null("bytes", bytes) =
        has_results(problem) ? with_alignment(device.backend.workspace_bytes(problem, device.hardware)) : 0;
  });
}
