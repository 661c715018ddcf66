#include "cuda/sm90/grouped.hpp"

#include "core/workspace.hpp"
#include "cuda/ops/experts/stages.hpp"
#include "cuda/sm90/kernels.hpp"

namespace gemm8::impl::sm90 {
namespace {

constexpr int kSmallGroupRows = 80;  // on average

int64_t most_units(const Variant& variant, const GroupedGemm& gemm, const GroupSizes& sizes) {
  const int tokens = variant.cluster_tokens();
  const int64_t rows = sizes.equal ? sizes.groups * ceil_div(sizes.tokens / sizes.groups, tokens)
                                   : gpu::BandTable::capacity_for(sizes.tokens, sizes.groups, tokens);
  return rows * variant.tile_cols(gemm.first);
}

class GroupedEntry final : public GroupedKernel {
 public:
  GroupedEntry(const Variant& variant, const CostModel& costs)
      : KernelFor(variant.name()), variant_(variant), costs_(costs) {}

  const char* declines(const GroupedGemm& gemm, const Hardware& hardware) const override {
    return declines_grouped(variant_, gemm, sizes_of(gemm), hardware);
  }

  double estimate(const GroupedGemm& gemm, const Hardware& hardware) const override {
    return grouped_microseconds(variant_, gemm.first, sizes_of(gemm), hardware, costs_);
  }

  size_t workspace_bytes(const GroupedGemm& gemm, const Hardware& /*hardware*/) const override {
    Parts parts(nullptr);
    activation_of(gemm.first, parts);
    return parts.bytes() + (gemm.batched() ? 0 : gpu::table_bytes(gpu::table_for(gemm, variant_.cluster_tokens())));
  }

  void launch(const GroupedGemm& given, const Context& context) const override {
    Parts parts(context.workspace);
    GroupedGemm gemm = given;
    gemm.first.a = activation_of(given.first, parts);
    if (variant_.config.widens()) gpu::shuffle_codes(given.first.a, gemm.first.a, context);
    const gpu::BandTable table =
        gemm.batched() ? gpu::BandTable{}
                       : gpu::table_for(gemm, variant_.cluster_tokens(), context.workspace + parts.bytes());
    GroupedParameters p{};
    describe(p, variant_, gemm, sizes_of(gemm), table, context.hardware);
    p.table_is_ready = gemm.batched() && gemm.first.constant_weight;
    if (!gemm.batched()) gpu::fill_table(gemm, table, context);
    sm90::launch(variant_, p, context);
  }

 private:
  Matrix activation_of(const GemmProblem& gemm, Parts& parts) const {
    return variant_.config.widens() ? parts.matrix(gemm.a.type, gemm.m(), gemm.k(), kBlockK) : gemm.a;
  }

  static GroupSizes sizes_of(const GroupedGemm& gemm) {
    return {gemm.first.m() * (gemm.batched() ? gemm.groups : 1), gemm.groups, gemm.batched()};
  }

  Variant variant_;
  const CostModel& costs_;
};

}  // namespace

const char* declines_grouped(const Variant& variant, const GroupedGemm& gemm, const GroupSizes& sizes,
                             const Hardware& hardware) {
  const Config& config = variant.config;
  const GemmProblem& first = gemm.first;
  if (const char* reason = variant.declines(first, hardware)) return reason;
  if (!stacks_for_tma(first.w, gemm.strides.w)) return "needs stacked weights with aligned rows";
  if (config.gathers() ? !first.a.has_aligned_rows() || gemm.strides.a % 16 != 0 || first.k() % 16 != 0 ||
                             first.a.row_stride > INT32_MAX
                       : !stacks_for_tma(first.a, gemm.strides.a)) {
    return "needs aligned rows of the activation";
  }
  if (config.widens() && !config.activates() && !takes_quads(gemm)) return "needs aligned quads of the result";
  // A first GEMM's two mainloops round differently, so under batch_invariant only the block-scaled one runs. Swap-AB
  // applies all scales with every stage, so it is like the others only where the weight's scales are by block.
  if (first.batch_invariant && !config.widens() &&
      (config.swapped() ? !first.scale_w.block_scaled() : config.activates() && config.direct())) {
    return "would give other bits than the other kernels";
  }
  const int64_t tiles = std::max(most_units(variant, gemm, sizes), sizes.groups * variant.tile_cols(first));
  return tiles > (1 << 24) ? "too many tiles" : nullptr;
}

void describe(GroupedParameters& p, const Variant& variant, const GroupedGemm& gemm, const GroupSizes& sizes,
              const gpu::BandTable& table, const Hardware& hardware) {
  const Config& config = variant.config;
  const auto k_blocks = static_cast<int>(ceil_div(gemm.first.k(), kBlockK));
  const auto units = static_cast<int>(most_units(variant, gemm, sizes));
  Schedule schedule{};
  schedule.tile = {config.tokens(), config.activates() ? kScaleBlock : config.channels(), variant.multicast,
                   variant.split};
  schedule.clusters = variant.split > 1 ? units : std::min(units, variant.resident_clusters(hardware));
  schedule.pair = pair_if(config.trades_registers() && schedule.clusters % 2 == 0, schedule, hardware);
  // Where most groups fit one tile, L2 should keep the results, and the other kernels' instructions.
  const bool is_tall = config.trades_registers();
  const bool small_groups = is_tall && sizes.tokens <= kSmallGroupRows * sizes.groups;
  schedule.reads_once = !is_tall || small_groups;
  fit_stages(schedule, config, kMaxStages,
             variant.is_half_size() ? half_multiprocessor_bytes(hardware) : hardware.shared_bytes_per_block);
  schedule.lead = config.claims_late() ? 0 : schedule.stages + 1;  // it cannot know sooner which tile is its last

  // Fetches of 256 bytes are up to 5% faster on an H100. Those of 128 are on an H200, for the short runs of a
  // split, and where results fill L2: it would evict the second half of an evict-first fetch before that is read.
  const bool short_fetches =
      hardware.memory_bytes_per_us > 4e6 || variant.split > 1 || (small_groups && !config.activates());
  describe(p, config, schedule, gemm, short_fetches ? 128 : 256);
  const int64_t batch_tile_rows = ceil_div(gemm.first.m(), variant.cluster_tokens());
  p.scheduler = {.shape = schedule.tile,
                 .k_blocks = {k_blocks, variant.split},
                 .cols = Divisor(variant.tile_cols(gemm.first)),
                 .table = table,
                 .batch_tokens = static_cast<int>(gemm.first.m()),
                 .batch_tile_rows = Divisor(batch_tile_rows),
                 .most_units = units};
  if (table.bands != nullptr && schedule.cluster() == 1)
    p.scheduler.counter = table.count + (config.activates() ? 1 : 2);
  p.strides = gemm.strides;
}

void add_kernels(GroupedKernelTable& table, const CostModel& costs) {
  for (const Variant& variant : variants([](const Config& c) { return c.grouped() && !c.activates(); })) {
    table.push_back(std::make_unique<GroupedEntry>(variant, costs));
  }
}

}  // namespace gemm8::impl::sm90
