// Lays out the workspace of an expert layer, and of a grouped GEMM.
#include "core/workspace.hpp"
#include "cuda/ops/experts/stages.hpp"

namespace gemm8::impl::gpu {
namespace {

BandTable take_table(Parts& parts, int64_t rows, int64_t groups, int cluster_tokens) {
  const int64_t capacity = BandTable::capacity_for(rows, groups, cluster_tokens);
  return {parts.take<Band>(capacity), parts.take<int>(1 + kTileCounters), static_cast<int>(capacity), cluster_tokens};
}

GroupedGemm gemm_of(const ExpertLayer& layer, const WeightStack& stack) {
  GroupedGemm gemm;
  gemm.first.w = stack.w;
  gemm.first.scale_w = stack.scales;
  gemm.first.bias = stack.bias;
  gemm.first.constant_weight = layer.constant_weight;
  gemm.first.batch_invariant = layer.batch_invariant;
  gemm.groups = layer.routing.experts;
  gemm.strides = {.w = stack.w_stride, .scale_w = stack.scale_stride, .bias = stack.bias_stride};
  return gemm;
}

}  // namespace

ExpertBuffers lay_out(const ExpertLayer& layer, int cluster_tokens, std::byte* workspace) {
  const Type format = layer.w13.w.type;
  const int64_t rows = layer.tokens() * layer.routing.slots();
  Parts parts(workspace);
  ExpertBuffers buffers{};
  const bool ready = is_code(layer.x.type) && layer.x.has_aligned_rows();
  buffers.codes = ready ? layer.x : parts.matrix(format, layer.tokens(), layer.hidden(), 16);
  buffers.code_scales = layer.scale_x;
  if (layer.dynamic) {  // a token's scales lie together, since its row is gathered
    const int64_t groups = layer.scale_x.block_scaled() ? ceil_div(layer.hidden(), kScaleBlock) : 1;
    buffers.code_scales = {parts.take<float>(layer.tokens() * groups), layer.scale_x.granularity, groups,
                           groups > 1 ? 1 : 0};
  }
  buffers.hidden = parts.matrix(format, rows, layer.inner(), kScaleBlock);
  buffers.hidden_scales = {parts.take<float>(rows * ceil_div(layer.inner(), kScaleBlock)), Granularity::kGroup, 1,
                           rows};
  buffers.results = parts.matrix(Type::kBFloat16, rows, layer.hidden(), 16);
  buffers.token_of_row = parts.take<int>(rows);
  buffers.row_of_slot = parts.take<int>(rows);
  buffers.table = take_table(parts, rows, layer.routing.experts, cluster_tokens);
  buffers.bytes = parts.bytes();
  return buffers;
}

GroupedGemm first_gemm(const ExpertLayer& layer, const ExpertBuffers& buffers) {
  GroupedGemm gemm = gemm_of(layer, layer.w13);
  gemm.first.a = buffers.codes;
  gemm.first.scale_a = buffers.code_scales;
  gemm.first.out = buffers.hidden;
  gemm.first.fast_accum = layer.fast_accum && !gemm.first.block_scaled();
  return gemm;
}

GroupedGemm second_gemm(const ExpertLayer& layer, const ExpertBuffers& buffers) {
  GroupedGemm gemm = gemm_of(layer, layer.w2);
  gemm.first.a = buffers.hidden;
  gemm.first.scale_a = buffers.hidden_scales;
  gemm.first.out = buffers.results;
  return gemm;
}

BandTable table_for(const GroupedGemm& gemm, int cluster_tokens, std::byte* workspace) {
  Parts parts(workspace);
  return take_table(parts, gemm.first.m(), gemm.groups, cluster_tokens);
}

size_t table_bytes(const BandTable& table) {
  return round_up(table.capacity * sizeof(Band), kWorkspaceAlignment) + kWorkspaceAlignment;
}

}  // namespace gemm8::impl::gpu
