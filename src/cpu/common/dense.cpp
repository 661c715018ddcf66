#include "cpu/common/dense.hpp"

#include <algorithm>

#include "core/workspace.hpp"
#include "cpu/common/threads.hpp"
#include "numeric/mxfp4.hpp"

namespace gemm8::impl::cpu {
namespace {

// With block scales over `a`, the rows lie in one block or start one.
GemmProblem rows_of(GemmProblem gemm, int64_t first, int64_t count) {
  gemm.a.data = advanced(gemm.a.data, gemm.a.type, gemm.a.offset(first, 0));
  gemm.out.data = advanced(gemm.out.data, gemm.out.type, gemm.out.offset(first, 0));
  gemm.scale_a.data += (first >> gemm.scale_a.row_shift()) * gemm.scale_a.row_stride;
  gemm.a.rows = gemm.out.rows = count;
  return gemm;
}

constexpr int64_t kPanelRows = 256;
constexpr double kWidenedPerMicrosecond = 1500;

// The FP8 product by an MXFP4 weight's rows from `first` on, whose codes are yet to be written. A query has no memory,
// so the other operands stay at the first panel's.
GemmProblem panel_of(GemmProblem gemm, int64_t first, Parts& parts) {
  gemm.w = parts.matrix(Type::kFp8, std::min(kPanelRows, gemm.n() - first), gemm.k(), 16);
  gemm.out.cols = gemm.n();
  return gemm;
}

void widen(const Matrix& packed, int64_t first, const Matrix& codes) {
  parallel_for(codes.rows, static_cast<double>(codes.rows * codes.cols) / kWidenedPerMicrosecond, [&](int64_t row) {
    const auto* strip = static_cast<const uint8_t*>(packed.data) + packed.offset((first + row) / mxfp4::kStripRows, 0);
    for (int64_t col = 0; col < codes.cols; col += 16) {
      const auto piece = mxfp4::widen_piece(strip, static_cast<int>(row % mxfp4::kStripRows), col);
      std::memcpy(static_cast<uint8_t*>(codes.data) + codes.offset(row, col), &piece, sizeof piece);
    }
  });
}

}  // namespace

const Kernel& Dense::fastest(const GemmProblem& gemm, const Hardware& hardware) const {
  const auto time = [&](const auto& kernel) {
    return kernel->declines(gemm, hardware) == nullptr ? kernel->estimate(gemm, hardware) : INFINITY;
  };
  return **std::ranges::min_element(table_, {}, time);
}

double Dense::estimate(const GemmProblem& gemm, const Hardware& hardware) const {
  if (gemm.w.type != Type::kMxfp4) return fastest(gemm, hardware).estimate(gemm, hardware);
  Parts parts(nullptr);
  return static_cast<double>(gemm.n() * gemm.k()) / kWidenedPerMicrosecond / hardware.multiprocessors +
         static_cast<double>(ceil_div(gemm.n(), kPanelRows)) * estimate(panel_of(gemm, 0, parts), hardware);
}

size_t Dense::workspace_bytes(const GemmProblem& gemm, const Hardware& hardware) const {
  size_t bytes = 0;
  if (gemm.w.type == Type::kMxfp4) {
    for (const int64_t first : {int64_t{0}, (gemm.n() - 1) / kPanelRows * kPanelRows}) {
      Parts parts(nullptr);
      const GemmProblem panel = panel_of(gemm, first, parts);
      bytes = std::max(bytes, parts.bytes() + workspace_bytes(panel, hardware));
    }
    return bytes;
  }
  for (const auto& kernel : table_) bytes = std::max(bytes, kernel->workspace_bound(gemm, hardware));
  return bytes;
}

void Dense::run(const GemmProblem& gemm, int64_t first, int64_t end, const Context& context) const {
  if (gemm.w.type == Type::kMxfp4) return run_panels(gemm, first, end, context);
  while (first < end) {
    const bool inside_block = gemm.scale_a.granularity == Granularity::kBlock && first % kScaleBlock != 0;
    const GemmProblem part =
        rows_of(gemm, first, (inside_block ? std::min(end, round_up(first, kScaleBlock)) : end) - first);
    fastest(part, context.hardware).launch(part, context);
    first += part.m();
  }
}

void Dense::run_panels(const GemmProblem& gemm, int64_t first, int64_t end, const Context& context) const {
  for (int64_t row = 0; row < gemm.n() && first < end; row += kPanelRows) {
    Parts parts(context.workspace);
    GemmProblem panel = panel_of(gemm, row, parts);
    panel.scale_w.data += row * gemm.scale_w.row_stride;
    panel.bias.data = advanced(gemm.bias.data, gemm.bias.type, row * gemm.bias.stride);
    panel.out.data = advanced(gemm.out.data, gemm.out.type, gemm.out.offset(0, row));
    widen(gemm.w, row, panel.w);
    run(panel, first, end, context.after(parts.bytes()));
  }
}

}  // namespace gemm8::impl::cpu
