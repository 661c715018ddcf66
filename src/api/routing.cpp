#include "api/routing.hpp"

#include <cfloat>

#include "core/error.hpp"

namespace gemm8::impl {
namespace {

bool has_router(const gemm8_router& router) {
  return is_present(router.logits) || is_present(router.weight) || is_present(router.bias) ||
         is_present(router.correction_bias) || is_present(router.padding) || router.scaling_factor != 0 ||
         (router.top_k | router.groups | router.top_groups | router.shared_experts | router.scoring |
          router.renormalize) != 0;
}

int64_t count_of(const char* name, int64_t value, int64_t fewest, int64_t most) {
  if (value < fewest || value > most) fail(GEMM8_BAD_VALUE, name, " is ", value, ": expected ", fewest, " to ", most);
  return value;
}

// Returns the matrix that tells the number of experts.
NamedMatrix read_logits(const gemm8_router& args, const NamedMatrix& x, Operands& operands, Router& router) {
  if (!is_present(args.weight)) {
    const NamedMatrix logits = operands.matrix("router.logits", args.logits, kFloats);
    if (logits.rows != x.rows) fail(GEMM8_BAD_VALUE, logits, ", but ", x, ": expected a row for each token");
    expect_absent("router.bias", is_present(args.bias), "the router has no weight");
    router.logits = logits;
    return logits;
  }
  expect_absent("router.logits", is_present(args.logits), "so is router.weight");
  if (is_code(x.type)) fail(GEMM8_BAD_TYPE, "router.weight is set, but x holds codes: expected floats, or logits");
  const NamedMatrix weight = operands.matrix("router.weight", args.weight, kFloats);
  if (weight.cols != x.cols) fail(GEMM8_BAD_VALUE, weight, ", but ", x, ": expected [experts, ", x.cols, "]");
  if (is_present(args.bias)) router.bias = operands.vector_for("router.bias", args.bias, kFloats, weight, weight.rows);
  router.weight = weight;
  return weight;
}

Router read_router(const gemm8_router& args, const NamedMatrix& x, Operands& operands) {
  Router router;
  const NamedMatrix source = read_logits(args, x, operands, router);
  const int64_t experts = router.experts();
  if (experts < 1 || experts > kMostRoutedExperts) {
    fail(GEMM8_BAD_VALUE, source, ": expected 1 to ", kMostRoutedExperts, " experts");
  }
  const bool corrected = is_present(args.correction_bias);
  if (corrected) {
    router.correction_bias =
        operands.vector_for("router.correction_bias", args.correction_bias, kFloats, source, experts);
  }
  if (is_present(args.padding)) {
    router.padding = operands.vector_for("router.padding", args.padding, only(Type::kInt8), x, x.rows);
  }
  if (args.groups != 0) router.groups = count_of("router.groups", args.groups, 1, kMostExpertGroups);
  if (experts % router.groups != 0 || (corrected && router.groups > 1 && router.groups == experts)) {
    fail(GEMM8_BAD_VALUE, "router.groups is ", router.groups, ", but ", source, ": expected groups of equal size",
         corrected ? ", and with a correction bias of at least two experts" : "");
  }
  if (args.top_groups != 0) router.top_groups = count_of("router.top_groups", args.top_groups, 1, router.groups);
  const int64_t eligible = experts / router.groups * router.top_groups;
  router.top_k = count_of("router.top_k", args.top_k, 1, std::min<int64_t>(eligible, kMostRoutedSlots));
  router.shared_experts = count_of("router.shared_experts", args.shared_experts, 0, kMostRoutedSlots - router.top_k);
  if (args.scoring != GEMM8_SOFTMAX && args.scoring != GEMM8_SIGMOID) {
    fail(GEMM8_UNSUPPORTED, "router.scoring is ", args.scoring, ": expected GEMM8_SOFTMAX or GEMM8_SIGMOID");
  }
  router.scoring = static_cast<Scoring>(args.scoring);
  router.renormalize = flag_of("router.renormalize", args.renormalize);
  if (!(args.scaling_factor >= 0 && args.scaling_factor <= FLT_MAX)) {
    fail(GEMM8_BAD_VALUE, "router.scaling_factor is ", args.scaling_factor, ": expected a positive, finite float32");
  }
  if (args.scaling_factor != 0) router.scaling_factor = static_cast<float>(args.scaling_factor);
  return router;
}

// An expert that no id can name would be left out without a word.
void check_stacks(const Router& router, const Routing& routing) {
  const bool mapped = routing.expert_map.type != Type::kAbsent;
  const int64_t experts = router.experts();
  if (router.shared_experts > 0) {
    expect_absent("router.shared_experts", mapped || routing.first_expert != 0,
                  "so is expert_map or first_expert, and every shard would add them");
    if (routing.experts == experts + router.shared_experts) return;
    fail(GEMM8_BAD_VALUE, "w13 holds ", routing.experts, " experts: expected the router's ", experts, " and ",
         router.shared_experts, " shared ones");
  }
  if (mapped && routing.mapped_ids < experts) {
    fail(GEMM8_BAD_VALUE, "expert_map is [", routing.mapped_ids, "]: expected the router's ", experts, " ids");
  }
  if (!mapped && routing.experts > std::max<int64_t>(experts - routing.first_expert, 0)) {
    fail(GEMM8_BAD_VALUE, "w13 holds ", routing.experts, " experts from id ", routing.first_expert,
         " on: expected none past the router's ", experts);
  }
}

}  // namespace

void read_routing(const gemm8_expert_args& args, const NamedMatrix& x, Operands& operands, ExpertLayer& layer) {
  Routing& routing = layer.routing;
  if (args.first_expert < 0) fail(GEMM8_BAD_VALUE, "first_expert is ", args.first_expert, ": expected 0 or more");
  routing.first_expert = args.first_expert;
  if (is_present(args.expert_map)) {
    expect_absent("first_expert", args.first_expert != 0, "so is expert_map");
    routing.expert_map = operands.vector("expert_map", args.expert_map, kIds);
    routing.mapped_ids = args.expert_map.sizes[0];
  }
  if (has_router(args.router)) {
    expect_absent("topk_ids", is_present(args.topk_ids), "so is router");
    expect_absent("topk_weights", is_present(args.topk_weights), "so is router");
    layer.router = read_router(args.router, x, operands);
    check_stacks(layer.router, routing);
    const int64_t slots = layer.router.top_k + layer.router.shared_experts;
    if (x.rows * slots > kMaxSide) fail(GEMM8_BAD_VALUE, x, ": expected at most ", kMaxSide / slots, " tokens");
    routing.ids = {nullptr, Type::kInt32, x.rows, slots, slots, 1};
    routing.weights = {nullptr, Type::kFloat32, x.rows, slots, slots, 1};
    return;
  }
  const NamedMatrix ids = operands.matrix("topk_ids", args.topk_ids, kIds);
  if (ids.rows != x.rows || ids.cols == 0) {
    fail(GEMM8_BAD_VALUE, ids, ", but ", x, ": expected [", x.rows, ", k] with k of at least 1");
  }
  if (ids.rows * ids.cols > kMaxSide) fail(GEMM8_BAD_VALUE, ids, ": expected at most ", kMaxSide, " ids");
  routing.ids = ids;
  routing.weights = operands.matrix_like("topk_weights", args.topk_weights, kFloats, ids);
}

void expect_no_routing(const gemm8_expert_args& args) {
  const char* reason = "a gated MLP has no routing";
  expect_absent("topk_ids", is_present(args.topk_ids), reason);
  expect_absent("topk_weights", is_present(args.topk_weights), reason);
  expect_absent("expert_map", is_present(args.expert_map), reason);
  expect_absent("first_expert", args.first_expert != 0, reason);
  expect_absent("router", has_router(args.router), reason);
}

}  // namespace gemm8::impl
