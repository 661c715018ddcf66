// The family's entries for grouped GEMMs and expert layers: one for each tile. They accept any layout and scales.
#include <cmath>

#include "core/error.hpp"
#include "cuda/ops/experts/stages.hpp"
#include "cuda/sm80/cost.hpp"
#include "cuda/sm80/grouped.hpp"
#include "cuda/sm80/kernels.hpp"

namespace gemm8::impl::sm80 {
namespace {

template <class Base, class Problem>
class PortableEntry : public Base {
 public:
  // The table's first `faster` entries are another family's.
  template <class... More>
  PortableEntry(const char* kind, size_t index, const TableFor<Problem>& table, size_t faster, More... more)
      : Base(concat("sm80.", kind, ".", kScaleBlock, "x", GroupedTiles::kAll[index].tokens), more...),
        index_(index),
        tile_(GroupedTiles::kAll[index]) {
    for (size_t i = 0; i < faster; ++i) faster_.push_back(table[i].get());
  }

  bool is_fallback(const Problem& /*problem*/, const Hardware& hardware) const final {
    return hardware.capability == kHopper;
  }

 protected:
  const char* unless_faster_kernels_accept(const Problem& problem, const Hardware& hardware) const {
    const auto accepts = [&](const auto* kernel) { return kernel->declines(problem, hardware) == nullptr; };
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
    return 3 + overlapped(work, stream);
  }

  // A batched GEMM has no table.
  void multiply(GroupedJob job, const gpu::BandTable& table, const Context& context) const {
    const Matrix& out = job.gemm.first.out;
    const int64_t cols = ceil_div(job.gated() ? gpu::hidden_channels(job.gemm.first.w) : out.cols, kScaleBlock);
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

class GroupedEntry final : public PortableEntry<GroupedKernel, GroupedGemm> {
 public:
  using PortableEntry::PortableEntry;

  const char* declines(const GroupedGemm& problem, const Hardware& hardware) const override {
    return problem.first.batch_invariant ? unless_faster_kernels_accept(problem, hardware) : nullptr;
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

class ExpertEntry final : public PortableEntry<gpu::SortedExperts, ExpertLayer> {
 public:
  using PortableEntry::PortableEntry;

 private:
  const char* declines_gemms(const Gemms& gemms, const Hardware& hardware) const override {
    return gemms.layer.batch_invariant ? unless_faster_kernels_accept(gemms.layer, hardware) : nullptr;
  }

  double estimate_gemms(const Gemms& gemms, const Hardware& hardware) const override {
    const int64_t rows = gemms.buffers.results.rows;
    const bool even = gemms.first.groups == 1;
    return microseconds(gemms.first, rows, even, hardware) + microseconds(gemms.second, rows, even, hardware) +
           static_cast<double>(gemms.buffers.bytes) / hardware.memory_bytes_per_us;
  }

  void launch_gemms(const Gemms& gemms, const Context& context) const override {
    const gpu::ExpertBuffers& buffers = gemms.buffers;
    multiply({gemms.first, {}, buffers.token_of_row, buffers.output}, buffers.table, context);
    multiply({gemms.second, {}, nullptr, {}}, buffers.table, context);
  }
};

}  // namespace

void add_kernels(GroupedKernelTable& table) {
  for (size_t index = 0, faster = table.size(); index < GroupedTiles::kAll.size(); ++index) {
    table.push_back(std::make_unique<GroupedEntry>("grouped", index, table, faster));
  }
}

void add_kernels(ExpertKernelTable& table) {
  for (size_t index = 0, faster = table.size(); index < GroupedTiles::kAll.size(); ++index) {
    table.push_back(std::make_unique<ExpertEntry>("experts", index, table, faster,
                                                  gpu::TokenTiles{GroupedTiles::kAll[index].tokens}));
  }
}

}  // namespace gemm8::impl::sm80
