// An expert layer's sequence of launches and its workspace, and a grouped GEMM's workspace.
#include "core/workspace.hpp"
#include "cuda/ops/experts/stages.hpp"

namespace gemm8::impl::gpu {
namespace {

BandTable take_table(Parts& parts, int64_t rows, int64_t groups, int cluster_tokens) {
  const int64_t capacity = BandTable::capacity_for(rows, groups, cluster_tokens);
  return {parts.take<Band>(capacity), parts.take<int>(1 + kTileCounters), static_cast<int>(capacity), cluster_tokens};
}

GroupedGemm gemm_of(const ExpertLayer& layer, const Matrix& a, const Scales& scales, const WeightStack& stack,
                    const Matrix& out) {
  GroupedGemm gemm;
  gemm.first.a = a;
  gemm.first.scale_a = scales;
  gemm.first.out = out;
  stack.select(0, gemm.first);
  gemm.first.fast_accum = layer.fast_accum && !gemm.first.block_scaled();
  gemm.first.constant_weight = layer.constant_weight;
  gemm.first.batch_invariant = layer.batch_invariant;
  gemm.groups = layer.routing.experts;
  gemm.strides = {.w = stack.w_stride, .scale_w = stack.scale_stride, .bias = stack.bias_stride};
  return gemm;
}

}  // namespace

ExpertBuffers lay_out(const ExpertLayer& layer, TokenTiles tiles, std::byte* workspace) {
  const Type format = layer.codes();
  const int64_t rows = layer.tokens() * layer.routing.slots();
  Parts parts(workspace);
  ExpertBuffers buffers{};
  const bool ready = is_code(layer.x.type) && layer.x.has_aligned_rows() && !tiles.shuffled;
  buffers.codes =
      ready ? layer.x : parts.matrix(format, layer.tokens(), layer.hidden(), tiles.shuffled ? kScaleBlock : 16);
  buffers.shuffled = tiles.shuffled;
  buffers.code_scales = layer.scale_x;
  if (layer.dynamic) buffers.code_scales = parts.scales_by_token(buffers.codes, layer.scale_x.granularity);
  buffers.hidden = parts.matrix(format, rows, layer.inner(), kScaleBlock);
  buffers.output = hidden_output(layer.activation, parts.scales(buffers.hidden, Granularity::kGroup),
                                 layer.scale_hidden, layer.inner());
  buffers.results = parts.matrix(Type::kBFloat16, rows, layer.hidden(), 16);
  buffers.token_of_row = parts.take<int>(rows);
  buffers.row_of_slot = parts.take<int>(rows);
  buffers.counts = parts.take<int>(rows > kManySlots ? kMostSorters * layer.routing.experts : 0);
  buffers.table = take_table(parts, rows, layer.routing.experts, tiles.rows);
  buffers.bytes = parts.bytes();
  return buffers;
}

SortedExperts::Gemms::Gemms(const ExpertLayer& layer, TokenTiles tiles, std::byte* workspace)
    : layer(layer),
      buffers(lay_out(layer, tiles, workspace)),
      first(gemm_of(layer, buffers.codes, buffers.code_scales, layer.w13, buffers.hidden)),
      second(gemm_of(layer, buffers.hidden, buffers.output.scales, layer.w2, buffers.results)) {}

const char* SortedExperts::declines(const ExpertLayer& layer, const Hardware& hardware) const {
  return declines_gemms({layer, tiles_}, hardware);
}

double SortedExperts::estimate(const ExpertLayer& layer, const Hardware& hardware) const {
  const auto moved = static_cast<double>(layer.hidden() * layer.tokens() * (5 + 2 * layer.routing.slots()));
  return moved / hardware.memory_bytes_per_us + estimate_gemms({layer, tiles_}, hardware);
}

size_t SortedExperts::workspace_bytes(const ExpertLayer& layer, const Hardware& /*hardware*/) const {
  return lay_out(layer, tiles_).bytes;
}

void SortedExperts::launch(const ExpertLayer& layer, const Context& context) const {
  const Gemms gemms(layer, tiles_, context.workspace);
  dispatch(layer, gemms.buffers, context);
  launch_gemms(gemms, context);
  combine(layer, gemms.buffers, context);
}

BandTable table_for(const GroupedGemm& gemm, int cluster_tokens, std::byte* workspace) {
  Parts parts(workspace);
  return take_table(parts, gemm.first.m(), gemm.groups, cluster_tokens);
}

size_t table_bytes(const BandTable& table) {
  return round_up(table.capacity * sizeof(Band), kWorkspaceAlignment) + kWorkspaceAlignment;
}

}  // namespace gemm8::impl::gpu
