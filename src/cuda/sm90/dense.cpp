// Hopper's entries for dense GEMMs: plain ones, and those that quantize or activate in the same launch.
#include <bit>

#include "cuda/ops/quantize/kernels.hpp"
#include "cuda/ops/repack.hpp"
#include "cuda/sm90/cost.hpp"
#include "cuda/sm90/kernels.hpp"
#include "cuda/sm90/launch.hpp"

namespace gemm8::impl::sm90 {
namespace {

// For a GEMM with aligned rows.
const char* declines_dense(const Variant& variant, const GemmProblem& gemm, const Hardware& hardware) {
  const Config& config = variant.config;
  if (const char* reason = variant.declines(gemm, hardware)) return reason;
  if (config.realigns() && gemm.w.has_aligned_rows()) return "is for contiguous weight rows that are not aligned";
  // Scales by channel are applied last here, and with every stage under swap-AB, which rounds differently.
  if (!config.swapped() && config.block_scaled() && gemm.scale_w.granularity == Granularity::kRow &&
      gemm.batch_invariant) {
    return "would give other bits than the other kernels";
  }
  const int64_t rows = ceil_div(gemm.m(), config.tokens());
  const int64_t cols = ceil_div(gemm.n(), config.channels());
  return rows * cols > (1 << 27) || (config.swapped() && std::max(rows, cols) > 65535) ? "too many tiles" : nullptr;
}

class PlainEntry final : public gpu::AlignedKernel {
 public:
  PlainEntry(const Variant& variant, const CostModel& costs)
      : AlignedKernel(variant.name()), variant_(variant), costs_(costs) {}

 private:
  bool realigns_weight() const override { return variant_.config.realigns(); }

  const char* declines_aligned(const GemmProblem& gemm, const Hardware& hardware) const override {
    return declines_dense(variant_, gemm, hardware);
  }

  double estimate_aligned(const GemmProblem& gemm, const Hardware& hardware) const override {
    return microseconds(variant_.config, schedule_for(variant_, gemm, hardware), gemm, hardware, costs_);
  }

  void launch_aligned(const GemmProblem& gemm, const Context& context) const override {
    DenseParameters p{};
    describe(p, variant_.config, schedule_for(variant_, gemm, context.hardware), gemm);
    sm90::launch(variant_, p, context);
  }

  Variant variant_;
  const CostModel& costs_;
};

class FusedEntry final : public LinearKernel {
 public:
  FusedEntry(const Variant& variant, const CostModel& costs)
      : KernelFor(variant.name()), variant_(variant), costs_(costs) {}

  const char* declines(const LinearProblem& problem, const Hardware& hardware) const override {
    const Config& config = variant_.config;
    const GemmProblem& gemm = problem.gemm;
    if (const char* reason = declines_dense(variant_, gemm, hardware)) return reason;
    if (!gemm.a.has_aligned_rows() || !gemm.w.has_aligned_rows()) return "needs aligned rows";
    if (problem.quantizes() != config.quantizes()) return problem.quantizes() ? "takes codes" : "takes floats";
    if (const char* reason = config.activates() ? declines_halves(config, gemm, problem.hidden.activation) : nullptr) {
      return reason;
    }
    return config.quantizes() ? declines_input(problem, hardware) : nullptr;
  }

  double estimate(const LinearProblem& problem, const Hardware& hardware) const override {
    return fused_microseconds(variant_.config, schedule_of(problem, hardware), problem, hardware, costs_);
  }

  void launch(const LinearProblem& problem, const Context& context) const override {
    const Hidden& hidden = problem.hidden;
    FusedParameters p{};
    describe(p, variant_.config, schedule_of(problem, context.hardware), problem.gemm);
    if (variant_.config.activates()) {
      p.hidden = gpu::hidden_output(hidden.activation, hidden.scales, hidden.dynamic ? nullptr : hidden.scales.data,
                                    problem.gemm.out.cols);
      p.scale_mask = scale_mask_for(problem.gemm.scale_w, p.hidden.second_half);
    }
    if (variant_.config.quantizes()) {
      p.quantization = problem.input;
      p.team_shift = std::countr_zero<unsigned>(team_for(p.schedule.tile.tokens));
    }
    sm90::launch(variant_, p, context);
  }

 private:
  static int team_for(int64_t tokens) { return kQuantizingThreads / static_cast<int>(std::bit_ceil<uint64_t>(tokens)); }

  // CTAs that share a token each quantize it, so a tile takes as few tokens as leave every CTA a multiprocessor.
  int64_t quantized_tokens(const GemmProblem& gemm, const Hardware& hardware) const {
    const int64_t token_tiles =
        hardware.clusters[variant_.split] / ceil_div(tiled_channels(gemm), variant_.config.channels());
    return ceil_div(gemm.m(), std::max<int64_t>(token_tiles, 1));
  }

  const char* declines_input(const LinearProblem& problem, const Hardware& hardware) const {
    const Quantization& input = problem.input;
    const GemmProblem& gemm = problem.gemm;
    const bool norm = input.norm.is_present();
    if (bytes_of(input.x.type) != 2 || !gpu::is_dense(input)) return "needs aligned rows of 16-bit floats";
    if (gemm.has_zero_points()) return "takes no zero points";
    const Granularity granularity = input.scales.granularity;
    if (gemm.block_scaled() ? !input.dynamic || granularity != Granularity::kGroup
                            : input.dynamic && granularity != Granularity::kRow) {
      return "needs dynamic scales by group, or else static ones or dynamic ones by row";
    }
    if (norm && input.norm.in_place) return "would overwrite the residual while other CTAs read it";
    const int64_t tokens = quantized_tokens(gemm, hardware);
    if (tokens > variant_.config.tokens() ||
        gemm.k() > int64_t{16} * held_fragments(variant_.config, norm) * team_for(tokens)) {
      return "is for a few short rows";
    }
    return nullptr;
  }

  Schedule schedule_of(const LinearProblem& problem, const Hardware& hardware) const {
    if (!variant_.config.quantizes()) return schedule_for(variant_, problem.gemm, hardware);
    return schedule_for(variant_, problem.gemm, hardware, static_cast<int>(quantized_tokens(problem.gemm, hardware)));
  }

  Variant variant_;
  const CostModel& costs_;
};

template <class Entry, class Table>
void add(Table& table, const CostModel& costs, bool (*wanted)(const Config& config)) {
  for (const Variant& variant : variants(wanted)) table.push_back(std::make_unique<Entry>(variant, costs));
}

}  // namespace

void add_kernels(KernelTable& table, const CostModel& costs) {
  add<PlainEntry>(table, costs, [](const Config& c) { return !c.grouped() && !c.quantizes() && !c.activates(); });
}

void add_quantizing_kernels(LinearKernelTable& table, const CostModel& costs) {
  add<FusedEntry>(table, costs, [](const Config& c) { return c.quantizes() && !c.activates(); });
}

void add_activating_kernels(LinearKernelTable& table, const CostModel& costs) {
  add<FusedEntry>(table, costs, [](const Config& c) { return !c.grouped() && c.activates(); });
}

}  // namespace gemm8::impl::sm90
