// The family's rows for grouped GEMMs and expert layers: one for each tile. They accept any layout and scales.
#include <cmath>

#include "core/error.hpp"
#include "cuda/ops/experts/stages.hpp"
#include "cuda/sm80/cost.hpp"
#include "cuda/sm80/grouped.hpp"
#include "cuda/sm80/kernels.hpp"

namespace gemm8::impl::sm80 {
namespace {

template <class Problem>
class PortableEntry : public KernelFor<Problem> {
 public:
  // The table's first `faster` rows are another family's.
  PortableEntry(const char* kind, size_t index, const TableFor<Problem>& table, size_t faster)
      : KernelFor<Problem>(concat("sm80.", kind, ".", kScaleBlock, "x", GroupedTiles::kAll[index].tokens)),
        index_(index),
        tile_(GroupedTiles::kAll[index]) {
    for (size_t row = 0; row < faster; ++row) faster_.push_back(table[row].get());
  }

 protected:
  const char* unless_faster_rows_accept(const Problem& problem, const Hardware& hardware) const {
    const auto accepts = [&](const auto* row) { return row->declines(problem, hardware) == nullptr; };
    return std::ranges::any_of(faster_, accepts) ? "its bits differ from wgmma's, which batch_invariant forbids"
                                                 : nullptr;
  }

  // For `rows` in all, spread at random over the groups unless the GEMM is batched.
  double microseconds(const GroupedGemm& problem, int64_t rows, bool even, const Hardware& hardware) const {
    constexpr double kClocksPerUs = 1600;
    const GemmProblem& first = problem.first;
    const auto groups = static_cast<double>(problem.groups);
    const double touched = even ? groups : std::max(1.0, -groups * std::expm1(-static_cast<double>(rows) / groups));
    const double height = static_cast<double>(rows) / touched / tile_.tokens;
    const double blocks = touched * (even ? std::ceil(height) : std::max(1.0, height + 0.5)) *
                          static_cast<double>(ceil_div(first.n(), kScaleBlock));
    const double clocks = static_cast<double>(first.k()) * clocks_per_element(tile_, first, hardware.capability) + 2000;
    const double work = std::ceil(blocks / hardware.multiprocessors) * clocks / kClocksPerUs;
    const double stream = touched * static_cast<double>(first.n() * first.k()) / (0.88 * hardware.memory_bytes_per_us);
    const double time = 3 + overlapped(work, stream);
    return hardware.capability == kHopper ? 100 + 4 * time : time;  // there it stands back for wgmma
  }

  // A batched GEMM has no table.
  void multiply(GroupedJob job, const gpu::BandTable& table, const Context& context) const {
    const Matrix& out = job.gemm.first.out;
    const int64_t cols = ceil_div(out.cols, kScaleBlock);
    const int64_t batch_tile_rows = ceil_div(out.rows, tile_.tokens);
    const auto units =
        static_cast<int>(cols * (table.bands != nullptr ? table.capacity : job.gemm.groups * batch_tile_rows));
    job.scheduler = {.shape = {tile_.tokens, kScaleBlock, 1, 1},
                     .k_blocks = {},
                     .cols = Divisor(cols),
                     .table = table,
                     .batch_tokens = static_cast<int>(out.rows),
                     .batch_tile_rows = Divisor(batch_tile_rows),
                     .most_units = units};
    launch_grouped(index_, job, units, context);
  }

  int tokens() const { return tile_.tokens; }

 private:
  size_t index_;
  Tile tile_;
  std::vector<const KernelFor<Problem>*> faster_;
};

class GroupedEntry final : public PortableEntry<GroupedGemm> {
 public:
  using PortableEntry::PortableEntry;

  const char* declines(const GroupedGemm& problem, const Hardware& hardware) const override {
    return problem.first.batch_invariant ? unless_faster_rows_accept(problem, hardware) : nullptr;
  }

  double estimate(const GroupedGemm& problem, const Hardware& hardware) const override {
    return microseconds(problem, problem.first.m() * (problem.batched() ? problem.groups : 1), problem.batched(),
                        hardware);
  }

  size_t workspace_bytes(const GroupedGemm& problem, const Hardware& /*hardware*/) const override {
    return problem.batched() ? 0 : gpu::table_bytes(gpu::table_for(problem, tokens()));
  }

  void launch(const GroupedGemm& problem, const Context& context) const override {
    gpu::BandTable table;
    if (!problem.batched()) {
      table = gpu::table_for(problem, tokens(), context.workspace);
      gpu::fill_table(problem, table, context);
    }
    GroupedJob job{};
    job.gemm = problem;
    multiply(job, table, context);
  }
};

class ExpertEntry final : public PortableEntry<ExpertLayer> {
 public:
  using PortableEntry::PortableEntry;

  const char* declines(const ExpertLayer& layer, const Hardware& hardware) const override {
    return layer.batch_invariant ? unless_faster_rows_accept(layer, hardware) : nullptr;
  }

  double estimate(const ExpertLayer& layer, const Hardware& hardware) const override {
    const gpu::ExpertBuffers buffers = gpu::lay_out(layer, tokens());
    const int64_t rows = buffers.results.rows;
    const bool even = layer.routing.experts == 1;
    return microseconds(gpu::first_gemm(layer, buffers), rows, even, hardware) +
           microseconds(gpu::second_gemm(layer, buffers), rows, even, hardware) +
           static_cast<double>(2 * buffers.bytes) / hardware.memory_bytes_per_us;
  }

  size_t workspace_bytes(const ExpertLayer& layer, const Hardware& /*hardware*/) const override {
    return gpu::lay_out(layer, tokens()).bytes;
  }

  void launch(const ExpertLayer& layer, const Context& context) const override {
    const gpu::ExpertBuffers buffers = gpu::lay_out(layer, tokens(), context.workspace);
    gpu::dispatch(layer, buffers, context);
    multiply({gpu::first_gemm(layer, buffers), {}, buffers.token_of_row, layer.activation, buffers.hidden_scales},
             buffers.table, context);
    GroupedJob second{};
    second.gemm = gpu::second_gemm(layer, buffers);
    multiply(second, buffers.table, context);
    gpu::combine(layer, buffers, context);
  }
};

template <class Row, class Table>
void add_rows(const char* kind, Table& table) {
  const size_t faster = table.size();
  for (size_t index = 0; index < GroupedTiles::kAll.size(); ++index) {
    table.push_back(std::make_unique<Row>(kind, index, table, faster));
  }
}

}  // namespace

void add_kernels(GroupedKernelTable& table) { add_rows<GroupedEntry>("grouped", table); }
void add_kernels(ExpertKernelTable& table) { add_rows<ExpertEntry>("experts", table); }

}  // namespace gemm8::impl::sm80
