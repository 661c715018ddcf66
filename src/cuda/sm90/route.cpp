// Which of Hopper's kernels route an expert layer's tokens.
#include "cuda/sm90/kernel/route.hpp"

#include "cuda/host/tensor_map.hpp"
#include "cuda/ops/operators.hpp"
#include "cuda/ops/quantize/kernels.hpp"
#include "cuda/sm90/kernel/logits.hpp"
#include "cuda/sm90/kernels.hpp"
#include "cuda/sm90/launch.hpp"
#include "cuda/sm90/schedule.hpp"

namespace gemm8::impl::sm90 {
namespace {

using namespace routing;

// Separate launches are faster with fewer logits for each multiprocessor, and with more passes.
constexpr int kFewestLogits = 8;
constexpr int kMostPasses = 5;
constexpr int kFewestTiledLogits = 1500;  // for each multiprocessor, below which tiles leave most of them idle

constexpr int kPrefetchedKBlocks = 3;  // 13 MB, which memory delivers before the first GEMM starts

// With two slots for each expert, nearly all have a token. Each of the first GEMM's CTAs starts with two boxes' rows.
void plan_prefetch(routing::Parameters& p, const ExpertLayer& layer, const Hardware& card) {
  const WeightStack& stack = layer.w13;
  if (layer.tokens() * layer.routing.slots() < 2 * p.logits.weight.rows || !is_code(stack.w.type) ||
      !stacks_for_tma(stack.w, stack.w_stride)) {
    return;
  }
  p.w13 = gpu::map_of({stack.w, layer.routing.experts, stack.w_stride}, kScaleBlock, kBlockK, 128);
  p.expert_boxes = Divisor(ceil_div(stack.w.rows, kScaleBlock));
  p.first_wave = Divisor(std::min<int64_t>(2 * card.multiprocessors, p.expert_boxes.value() * layer.routing.experts));
  p.prefetched_boxes = kPrefetchedKBlocks * p.first_wave.value();
}

bool route_in_clusters(const RouterLogits& logits, const TopK& top_k, const ExpertLayer& layer,
                       const Context& context) {
  const Hardware& card = context.hardware;
  const Matrix& x = logits.input.x;
  const int64_t experts = logits.weight.rows;
  const int64_t cells = ceil_div(x.cols, kCtas * kScaleBlock);  // of a CTA
  const int64_t threads = cells * kCtas * gpu::kGroupLanes;
  const bool normalizes = logits.input.norm.is_present();
  if (card.clusters[kCtas] == 0 || (normalizes && !gpu::is_dense(logits.input)) || experts > kMostExperts ||
      threads > 32 * kNormWarps || x.rows * experts <= kFewestLogits * card.multiprocessors) {
    return false;
  }

  routing::Parameters p{};
  p.boxes = Divisor(cells * kScaleBlock / kBoxCols);
  p.team_threads = static_cast<int>(threads);
  p.teams = kMostTeams * threads <= 32 * kNormWarps && x.rows > kCtas * card.clusters[kCtas] ? kMostTeams : 1;
  p.tiles = static_cast<int>(ceil_div(experts, kTileExperts));
  const int bytes = static_cast<int>(sizeof(Header)) + p.dynamic_bytes();
  const int together = experts <= kFewExperts && bytes <= half_multiprocessor_bytes(card) ? 2 : 1;
  const int64_t batches = ceil_div(x.rows, kCtas * p.teams);
  const int64_t passes = ceil_div(batches, together * card.clusters[kCtas]);
  if (bytes > card.shared_bytes_per_block || passes > kMostPasses) return false;

  p.weight = gpu::map_of({logits.weight, 0, 0}, p.tiles * kTileExperts, kBoxCols);
  if (!normalizes) p.x = gpu::map_of({x, 0, 0}, kCtas * p.teams, kBoxCols);
  p.logits = logits;
  p.top_k = top_k;
  plan_prefetch(p, layer, card);
  gpu::launch_untyped(
      kernel_for(x.type, experts),
      {dim3(kCtas * ceil_div(batches, passes)), routing::threads(normalizes), p.dynamic_bytes(), dim3(kCtas), true},
      context, &p);
  return true;
}

bool route_in_tiles(const RouterLogits& logits, const TopK& top_k, const Context& context) {
  using P = LogitsParameters;
  const Quantization& input = logits.input;
  const Matrix& out = logits.logits;
  if (out.rows * out.cols < kFewestTiledLogits * context.hardware.multiprocessors) return false;
  if (input.norm.is_present()) gpu::quantize(input, context);
  const P p{gpu::map_of({input.norm.is_present() ? input.normalized : input.x, 0, 0}, P::kTokens, P::kCols),
            gpu::map_of({logits.weight, 0, 0}, P::kExperts, P::kCols),
            static_cast<int>(ceil_div(input.x.cols, P::kCols)), logits.bias, out};
  const dim3 tiles(ceil_div(out.rows, P::kTokens), ceil_div(out.cols, P::kExperts));
  gpu::launch_untyped(logits_kernel(input.x.type), {tiles, P::kThreads, P::kStages * P::kStageBytes}, context, &p);
  if (top_k.router.is_present()) gpu::top_k(top_k, context);
  return true;
}

}  // namespace

bool route(const RouterLogits& logits, const TopK& top_k, const ExpertLayer& layer, const Context& context) {
  if (context.hardware.capability != 90 || logits.batch_invariant || !logits.has_aligned_halves()) return false;
  return route_in_clusters(logits, top_k, layer, context) || route_in_tiles(logits, top_k, context);
}

}  // namespace gemm8::impl::sm90
