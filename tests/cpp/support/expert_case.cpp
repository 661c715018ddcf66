#include "support/expert_case.hpp"

#include <algorithm>
#include <array>
#include <sstream>

namespace gemm8::test {
namespace {

enum Stream : uint64_t { kX, kScaleX, kW13, kW2, kIds, kStreams };

std::string describe(const Formula& formula) {
  static constexpr std::array kFunctions{"", " gelu_tanh", " gelu", " relu2", " relu", " situ"};
  static constexpr std::array kGatings{"", " interleaved", " ungated"};
  std::ostringstream text;
  text << kFunctions.at(formula.function) << kGatings.at(formula.gating) << (formula.clamp_after ? " clamp_after" : "");
  for (const auto& [name, value] : {std::pair{"limit", formula.limit},
                                    {"alpha", formula.alpha},
                                    {"beta", formula.beta},
                                    {"softcap", formula.softcap},
                                    {"up_softcap", formula.up_softcap}}) {
    if (value != 0) text << " " << name << "=" << value;
  }
  return text.str();
}

std::string describe(const ExpertCase& layer) {
  static constexpr std::array kIdNames{"uniform", "skewed", "one", "shard", "garbage", "none"};
  static constexpr std::array kInputNames{"dynamic", "static", "codes"};
  std::ostringstream text;
  text << "T=" << layer.tokens;
  if (layer.top_k > 0) {
    text << " E=" << layer.experts << " k=" << layer.top_k << " ids=" << kIdNames.at(static_cast<size_t>(layer.ids))
         << "," << name_of(layer.id_type) << "," << name_of(layer.weight_type);
  }
  if (layer.first_expert != 0) text << " first_expert=" << layer.first_expert;
  if (layer.map != GEMM8_ABSENT) text << " map=" << name_of(layer.map);
  text << " H=" << layer.hidden << " I=" << layer.inner << " " << name_of(layer.x) << "->" << name_of(layer.type)
       << "->" << name_of(layer.out) << " " << kInputNames.at(static_cast<size_t>(layer.input)) << " "
       << layer.cell_x.name << "x" << layer.cell13.name << "," << layer.cell2.name << describe(layer.formula)
       << describe(layer.norm) << (layer.scale_hidden ? " scale_hidden" : "");
  if (layer.router.logits != Logits::kNone) text << describe(layer.router);
  if (layer.bias13 != GEMM8_ABSENT) text << " bias13=" << name_of(layer.bias13);
  if (layer.bias2 != GEMM8_ABSENT) text << " bias2=" << name_of(layer.bias2);
  text << describe_options(layer.options) << (layer.nan_tokens ? " nan-tokens" : "") << describe("x", layer.layout_x)
       << describe("scale_x", layer.layout_scale_x) << describe("routing", layer.layout_routing)
       << describe("out", layer.layout_out) << describe("w13", layer.layout13) << describe("w2", layer.layout2)
       << " seed=" << layer.seed;
  return text.str();
}

// The id of the first held expert. A map reverses the experts, and its other entries are -1 or too large.
int64_t first_id(const ExpertCase& layer) { return layer.map != GEMM8_ABSENT ? 2 : layer.first_expert; }

int64_t expert_for(const ExpertCase& layer, int64_t id) {
  const int64_t index = id - first_id(layer);
  if (index < 0 || index >= layer.experts) return -1;
  return layer.map != GEMM8_ABSENT ? layer.experts - 1 - index : index;
}

// Counted from the first held expert.
int64_t draw_id(const ExpertCase& layer, Random& random) {
  const int64_t last = std::max<int64_t>(layer.experts - 1, 0);
  switch (layer.ids) {
    case Ids::kSkewed: return random.size_up_to(last + 1) - 1;
    case Ids::kOne: return last;
    case Ids::kShard: return random.between(-layer.experts, layer.experts + last);
    case Ids::kNone: return random.one_in(2) ? -1 : layer.experts;
    default: return random.between(0, last);
  }
}

}  // namespace

std::vector<ExpertCase> in_each_scheme(const ExpertCase& layer) {
  std::vector<ExpertCase> layers(4, layer);
  layers[0].cell_x = kPerGroup, layers[0].cell13 = layers[0].cell2 = kPerBlock;
  layers[2].cell13 = layers[2].cell2 = kPerTensor;
  layers[3].type = GEMM8_INT8;
  return layers;
}

ExpertCase with_mxfp4(ExpertCase layer) {
  layer.type = kMxfp4, layer.cell_x = kPerGroup, layer.cell13 = layer.cell2 = kPerExponent;
  return layer;
}

ExpertRun::ExpertRun(DeviceTest& test, const ExpertCase& layer)
    : StackRun(test, describe(layer), layer.top_k > 0 ? gemm8_moe : gemm8_mlp,
               Tensor(layer.out, layer.tokens, layer.hidden, layer.layout_out)) {
  const gemm8_device device = DeviceTest::device();
  const bool routed = layer.top_k > 0;
  const int64_t experts = routed ? layer.experts : 1;
  const Formula& formula = operands_.formula = layer.formula;
  operands_.w13 =
      Weights(layer.type, layer.cell13, layer.bias13, experts, (formula.gating == GEMM8_UNGATED ? 1 : 2) * layer.inner,
              layer.hidden, false, layer.layout13, layer.seed * kStreams + kW13);
  operands_.w2 = Weights(layer.type, layer.cell2, layer.bias2, experts, layer.hidden, layer.inner, false, layer.layout2,
                         layer.seed * kStreams + kW2);
  operands_.w13.upload(device, routed, args.w13, args.scale13, args.bias13);
  operands_.w2.upload(device, routed, args.w2, args.scale2, args.bias2);
  args.activation = formula.function, args.gating = formula.gating;
  args.limit = formula.limit, args.alpha = formula.alpha, args.beta = formula.beta;
  args.clamp_after = formula.clamp_after ? 1 : 0;
  args.softcap = formula.softcap, args.up_softcap = formula.up_softcap;
  if (layer.scale_hidden) {
    scale_hidden_ = Tensor(GEMM8_FLOAT32, 1, 1);
    scale_hidden_.set(0, 0, layer.type == GEMM8_INT8 ? 0.02 : 0.006);
    operands_.scale_hidden = scale_hidden_.at(0, 0);
    args.scale_hidden = scale_hidden_.input_on(device);
  }
  args.options = layer.options;
  args.out = out_.result_on(device);
  const Expected x = make_input(layer);
  operands_.unjudged.resize(layer.tokens);
  operands_.slots.assign(layer.tokens, std::vector<Slot>(routed ? 0 : 1, {0, 1}));
  if (routed) layer.router.logits == Logits::kNone ? make_routing(layer) : make_router(layer, x);

  const bool truncates = DeviceTest::on_gpu() && layer.type != GEMM8_INT8;
  expected_ = ExpectedLayer(operands_, !truncates                                ? 0x1p-18
                                       : (layer.options & GEMM8_FAST_ACCUM) != 0 ? 0x1p-8
                                                                                 : 0x1p-10);
}

void ExpertRun::check_all_and_unfused() {
  gemm8_expert_args second = args;
  norm_.unfuse(second.x, second.scale_x, second.norm, operands_.x.codes.type(), operands_.scale_x.cell);
  const bool routed = args.w13.rank == 3;
  const std::vector<gemm8_candidate> others = candidates(second);
  for (const std::string& kernel : kernels()) {
    check(kernel);
    const bool takes_codes = std::ranges::any_of(
        others, [&](const gemm8_candidate& other) { return other.name == kernel && other.declined == nullptr; });
    second.kernel = takes_codes ? kernel.c_str() : nullptr;
    // An MLP's first GEMM may normalize by itself. A few other codes then round all the hidden values anew.
    const bool same_steps = takes_codes && (routed || !DeviceTest::on_gpu());
    check_against(kernel, second, routed ? gemm8_moe : gemm8_mlp, same_steps ? 0 : 0.12);
  }
  if (is_selected("default")) check({}, false);
}

double ExpertRun::unjudged() const {
  return static_cast<double>(std::ranges::count(operands_.unjudged, true)) / static_cast<double>(out_.rows());
}

Expected ExpertRun::make_input(const ExpertCase& layer) {
  const gemm8_device device = DeviceTest::device();
  x_ = Tensor(layer.x, layer.tokens, layer.hidden, layer.layout_x);
  x_.fill([&](int64_t row, int64_t col) {
    const int64_t token = layer.first_token + row;
    Random own(layer.seed * kStreams + kScaleX, token);
    if (layer.nan_tokens && own.one_in(5) && col == own.between(0, layer.hidden - 1)) return double{NAN};
    return Random(layer.seed * kStreams + kX, token, col).normal() *
           std::exp2(2 * Random(layer.seed * kStreams + kScaleX, token, 1 + col / 128).uniform() - 1);
  });
  Expected values = norm_.make(layer.norm, x_, layer.seed, layer.first_token, args.norm);
  Grid& grid = operands_.scale_x = Grid(layer.cell_x, layer.tokens, layer.hidden, layer.layout_scale_x);
  if (layer.input != Input::kDynamic) {
    const int64_t first = layer.cell_x.rows == 1 ? layer.first_token : 0;
    grid.values.fill(
        [&](int64_t row, int64_t col) { return (0.25 + Random(layer.seed, first + row, col).uniform()) / 16; });
  }
  const bool codes = layer.input == Input::kCodes;
  operands_.x = LooseCodes(values, grid, layer.input == Input::kDynamic, activations_for(layer.type),
                           codes ? layer.layout_x : Layout::kDense);
  args.x = (codes ? operands_.x.codes : x_).input_on(device);
  args.scale_x = grid.described(layer.input == Input::kDynamic ? gemm8_tensor{} : grid.values.input_on(device));
  return values;
}

void ExpertRun::make_shard(const ExpertCase& layer, int64_t ids) {
  args.first_expert = layer.first_expert;
  if (layer.map == GEMM8_ABSENT) return;
  map_ = Tensor(layer.map, 1, std::max(ids, layer.experts + 3), layer.layout_routing);
  for (int64_t id = 0; id < map_.cols(); ++id) map_.set_bits(0, id, id == 1 ? layer.experts : expert_for(layer, id));
  args.expert_map = as_vector(map_.input_on(DeviceTest::device()));
}

void ExpertRun::make_router(const ExpertCase& layer, const Expected& x) {
  RouterCase router = layer.router;
  if (router.experts == 0) router.experts = first_id(layer) + layer.experts - router.shared_experts;
  make_shard(layer, router.experts);
  const std::vector<Picks> picks =
      router_.make(router, layer.top_k, x, layer.seed * kStreams + kIds, layer.first_token, args.router);
  for (int64_t token = 0; token < layer.tokens; ++token) {
    operands_.unjudged[token] = !picks[token].certain;
    for (const auto& [id, weight] : picks[token].winners)
      operands_.slots[token].push_back({expert_for(layer, id), weight});
  }
}

void ExpertRun::make_routing(const ExpertCase& layer) {
  const gemm8_device device = DeviceTest::device();
  make_shard(layer, 0);
  ids_ = Tensor(layer.id_type, layer.tokens, layer.top_k, layer.layout_routing);
  weights_ = Tensor(layer.weight_type, layer.tokens, layer.top_k, layer.layout_routing);
  for (int64_t token = 0; token < layer.tokens; ++token) {
    for (int64_t slot = 0; slot < layer.top_k; ++slot) {
      Random random(layer.seed * kStreams + kIds, layer.first_token + token, slot);
      int64_t id = first_id(layer) + draw_id(layer, random);
      if (layer.ids == Ids::kGarbage && random.one_in(2)) {
        id = layer.id_type == GEMM8_INT32 ? random.pick<int64_t>({-1, INT32_MIN, INT32_MAX, id + 65536})
                                          : random.pick<int64_t>({-1, INT64_MIN / 2, INT64_MAX, id + (1LL << 32)});
      }
      const int64_t expert = expert_for(layer, id);
      ids_.set_bits(token, slot, id);
      weights_.set(token, slot, expert < 0 ? NAN : (random.one_in(8) ? -1 : 1) * (0.1 + random.uniform()));
      operands_.slots[token].push_back({expert, weights_.at(token, slot)});
    }
  }
  args.topk_ids = ids_.input_on(device);
  args.topk_weights = weights_.input_on(device);
}

}  // namespace gemm8::test
