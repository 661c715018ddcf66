#include <algorithm>
#include <array>

#include "cpu/common/spans.hpp"
#include "cpu/common/threads.hpp"

namespace gemm8::impl::cpu {
namespace {

constexpr int64_t kRun = 32 * int64_t{kScaleBlock};
constexpr double kElementsPerMicrosecond = 4000;

// A copy keeps every bit, those of a NaN too.
void copy_run(const Lookup& problem, int64_t source, int64_t row, int64_t col, int64_t count) {
  const Matrix& table = problem.table;
  const Matrix& out = problem.out;
  const int64_t bytes = bytes_of(out.type);
  const int64_t step = table.col_stride == 1 && out.col_stride == 1 ? count : 1;
  for (int64_t i = col; i < col + count; i += step) {
    std::memcpy(static_cast<char*>(out.data) + out.offset(row, i) * bytes,
                static_cast<const char*>(table.data) + table.offset(source, i) * bytes, step * bytes);
  }
}

void convert_part(const Lookup& problem, const Spans& spans, int64_t source, int64_t row, int64_t col, int64_t count) {
  alignas(kCacheLine) std::array<float, kPrefetchedPart> values;
  if (source < 0) {
    std::fill_n(values.begin(), count, 0.0F);
  } else {
    spans.load(problem.table, source, col, count, values.data());
    for (int64_t first = 0; is_code(problem.table.type) && first < count; first += kScaleBlock) {
      spans.scale(&values[first], problem.scales.at(source, (col + first) / kScaleBlock),
                  std::min<int64_t>(kScaleBlock, count - first));
    }
  }
  spans.store(values.data(), problem.out, row, col, count);
}

void look_up_run(const Lookup& problem, const Spans& spans, int64_t row, int64_t col) {
  const int64_t end = std::min(col + kRun, problem.out.cols);
  const int64_t source = problem.source_row(row);
  if (source >= 0 && problem.table.type == problem.out.type) return copy_run(problem, source, row, col, end - col);
  const int64_t next_source = row + 1 < problem.out.rows ? problem.source_row(row + 1) : -1;
  for (; col < end; col += kPrefetchedPart) {
    const int64_t count = std::min(kPrefetchedPart, end - col);
    prefetch_run(problem.table, next_source, col, count);
    convert_part(problem, spans, source, row, col, count);
  }
}

}  // namespace

void look_up(const Lookup& problem, const Spans& spans) {
  const Matrix& out = problem.out;
  const int64_t runs = ceil_div(out.cols, kRun);
  parallel_for(out.rows * runs, static_cast<double>(out.rows * out.cols) / kElementsPerMicrosecond,
               [&](int64_t task) { look_up_run(problem, spans, task / runs, task % runs * kRun); });
}

}  // namespace gemm8::impl::cpu
