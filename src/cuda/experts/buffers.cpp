// Lays out the workspace of an expert layer, and of a grouped product.
#include "cuda/common/workspace.hpp"
#include "cuda/experts/stages.hpp"

namespace gemm8::impl::gpu {
namespace {

BandTable take_table(Parts& parts, int64_t rows, int64_t groups, int cluster_tokens) {
  const int64_t capacity = BandTable::capacity_for(rows, groups, cluster_tokens);
  return {parts.take<Band>(capacity), parts.take<int>(1 + kTileCounters), static_cast<int>(capacity), cluster_tokens};
}

GroupedProduct product_of(const ExpertLayer& layer, const WeightStack& stack) {
  GroupedProduct product;
  product.first.w = stack.w;
  product.first.scale_w = stack.scales;
  product.first.bias = stack.bias;
  product.first.constant_weight = layer.constant_weight;
  product.first.batch_invariant = layer.batch_invariant;
  product.groups = layer.routing.experts;
  product.strides = {.w = stack.w_stride, .scale_w = stack.scale_stride, .bias = stack.bias_stride};
  return product;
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
    const int64_t groups = layer.scale_x.block_scaled() ? ceil_div(layer.hidden(), kCell) : 1;
    buffers.code_scales = {parts.take<float>(layer.tokens() * groups), layer.scale_x.granularity, groups,
                           groups > 1 ? 1 : 0};
  }
  buffers.hidden = parts.matrix(format, rows, layer.inner(), kCell);
  buffers.hidden_scales = {parts.take<float>(rows * ceil_div(layer.inner(), kCell)), Granularity::kGroup, 1, rows};
  buffers.results = parts.matrix(Type::kBFloat16, rows, layer.hidden(), 16);
  buffers.token_of_row = parts.take<int>(rows);
  buffers.row_of_slot = parts.take<int>(rows);
  buffers.table = take_table(parts, rows, layer.routing.experts, cluster_tokens);
  buffers.bytes = parts.bytes();
  return buffers;
}

GroupedProduct first_product(const ExpertLayer& layer, const ExpertBuffers& buffers) {
  GroupedProduct product = product_of(layer, layer.w13);
  product.first.a = buffers.codes;
  product.first.scale_a = buffers.code_scales;
  product.first.out = buffers.hidden;
  product.first.fast_accum = layer.fast_accum && !product.first.block_scaled();
  return product;
}

GroupedProduct second_product(const ExpertLayer& layer, const ExpertBuffers& buffers) {
  GroupedProduct product = product_of(layer, layer.w2);
  product.first.a = buffers.hidden;
  product.first.scale_a = buffers.hidden_scales;
  product.first.out = buffers.results;
  return product;
}

BandTable table_for(const GroupedProduct& product, int cluster_tokens, std::byte* workspace) {
  Parts parts(workspace);
  return take_table(parts, product.first.m(), product.groups, cluster_tokens);
}

size_t table_bytes(const BandTable& table) {
  return round_up(table.capacity * sizeof(Band), kWorkspaceAlignment) + kWorkspaceAlignment;
}

}  // namespace gemm8::impl::gpu
