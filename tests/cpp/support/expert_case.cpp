#include "support/expert_case.hpp"

#include <array>
#include <sstream>

namespace gemm8::test {
namespace {

enum Stream : uint64_t { kX, kScaleX, kW13, kW2, kIds, kStreams };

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
       << layer.cell_x.name << "x" << layer.cell13.name << "," << layer.cell2.name << (layer.gelu ? " gelu" : "");
  if (layer.bias13 != GEMM8_ABSENT) text << " bias13=" << name_of(layer.bias13);
  if (layer.bias2 != GEMM8_ABSENT) text << " bias2=" << name_of(layer.bias2);
  text << describe_options(layer.options) << (layer.nan_tokens ? " nan-tokens" : "") << describe("x", layer.layout_x)
       << describe("scale_x", layer.layout_scale_x) << describe("routing", layer.layout_routing)
       << describe("out", layer.layout_out) << describe("w13", layer.layout13) << describe("w2", layer.layout2)
       << " seed=" << layer.seed;
  return text.str();
}

Tensor lower_bounds(const Expected& expected, gemm8_type type, Layout layout) {
  Tensor tensor(type, expected.rows(), expected.cols(), layout);
  return tensor.fill([&](int64_t row, int64_t col) { return expected.at(row, col).low; });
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

ExpertRun::ExpertRun(DeviceTest& test, const ExpertCase& layer)
    : StackRun(test, describe(layer), layer.top_k > 0 ? gemm8_moe : gemm8_mlp,
               Tensor(layer.out, layer.tokens, layer.hidden, layer.layout_out)) {
  const gemm8_device device = DeviceTest::device();
  const bool routed = layer.top_k > 0;
  const int64_t experts = routed ? layer.experts : 1;
  operands_.w13 = Weights(layer.type, layer.cell13, layer.bias13, experts, 2 * layer.inner, layer.hidden, false,
                          layer.layout13, layer.seed * kStreams + kW13);
  operands_.w2 = Weights(layer.type, layer.cell2, layer.bias2, experts, layer.hidden, layer.inner, false, layer.layout2,
                         layer.seed * kStreams + kW2);
  operands_.w13.upload(device, routed, args.w13, args.scale13, args.bias13);
  operands_.w2.upload(device, routed, args.w2, args.scale2, args.bias2);
  operands_.gelu = layer.gelu;
  args.activation = layer.gelu ? GEMM8_GELU_TANH : GEMM8_SILU;
  args.options = layer.options;
  args.out = out_.result_on(device);
  make_input(layer);
  operands_.slots.assign(layer.tokens, std::vector<Slot>(routed ? 0 : 1, {0, 1}));
  if (routed) make_routing(layer);

  const bool truncates = DeviceTest::on_gpu() && layer.type == GEMM8_FLOAT8_E4M3;
  expected_ = ExpectedLayer(operands_, !truncates                                ? 0x1p-18
                                       : (layer.options & GEMM8_FAST_ACCUM) != 0 ? 0x1p-8
                                                                                 : 0x1p-10);
}

void ExpertRun::make_input(const ExpertCase& layer) {
  const gemm8_device device = DeviceTest::device();
  x_ = Tensor(layer.x, layer.tokens, layer.hidden, layer.layout_x);
  x_.fill([&](int64_t row, int64_t col) {
    const int64_t token = layer.first_token + row;
    Random own(layer.seed * kStreams + kScaleX, token);
    if (layer.nan_tokens && own.one_in(5) && col == own.between(0, layer.hidden - 1)) return double{NAN};
    return Random(layer.seed * kStreams + kX, token, col).normal() *
           std::exp2(2 * Random(layer.seed * kStreams + kScaleX, token, 1 + col / 128).uniform() - 1);
  });
  const Expected values(x_);
  Grid& grid = operands_.scale_x = Grid(layer.cell_x, layer.tokens, layer.hidden, layer.layout_scale_x);
  if (layer.input == Input::kDynamic) {
    grid.values = lower_bounds(expected_scales(values, grid, layer.type, {}), GEMM8_FLOAT32, Layout::kDense);
  } else {
    const int64_t first = layer.cell_x.rows == 1 ? layer.first_token : 0;
    grid.values.fill(
        [&](int64_t row, int64_t col) { return (0.25 + Random(layer.seed, first + row, col).uniform()) / 16; });
  }
  const bool codes = layer.input == Input::kCodes;
  operands_.x =
      lower_bounds(expected_codes(values, grid, layer.type), layer.type, codes ? layer.layout_x : Layout::kDense);
  args.x = (codes ? operands_.x : x_).input_on(device);
  args.scale_x = grid.described(layer.input == Input::kDynamic ? gemm8_tensor{} : grid.values.input_on(device));
}

void ExpertRun::make_routing(const ExpertCase& layer) {
  const gemm8_device device = DeviceTest::device();
  const auto held = [&](int64_t index) { return index >= 0 && index < layer.experts ? index : -1; };
  // A map reverses the experts, and its other entries are -1 or too large.
  const int64_t first_id = layer.map != GEMM8_ABSENT ? 2 : layer.first_expert;
  if (layer.map != GEMM8_ABSENT) {
    map_ = Tensor(layer.map, 1, layer.experts + 3, layer.layout_routing);
    for (int64_t id = 0; id < map_.cols(); ++id) map_.set_bits(0, id, id == 0 ? -1 : layer.experts + 1 - id);
    args.expert_map = as_vector(map_.input_on(device));
  }
  args.first_expert = layer.first_expert;

  ids_ = Tensor(layer.id_type, layer.tokens, layer.top_k, layer.layout_routing);
  weights_ = Tensor(layer.weight_type, layer.tokens, layer.top_k, layer.layout_routing);
  for (int64_t token = 0; token < layer.tokens; ++token) {
    for (int64_t slot = 0; slot < layer.top_k; ++slot) {
      Random random(layer.seed * kStreams + kIds, layer.first_token + token, slot);
      int64_t id = first_id + draw_id(layer, random);
      if (layer.ids == Ids::kGarbage && random.one_in(2)) {
        id = layer.id_type == GEMM8_INT32 ? random.pick<int64_t>({-1, INT32_MIN, INT32_MAX, id + 65536})
                                          : random.pick<int64_t>({-1, INT64_MIN / 2, INT64_MAX, id + (1LL << 32)});
      }
      int64_t expert = held(id - first_id);
      if (layer.map != GEMM8_ABSENT && expert >= 0) expert = layer.experts - 1 - expert;
      ids_.set_bits(token, slot, id);
      weights_.set(token, slot, expert < 0 ? NAN : (random.one_in(8) ? -1 : 1) * (0.1 + random.uniform()));
      operands_.slots[token].push_back({expert, weights_.at(token, slot)});
    }
  }
  args.topk_ids = ids_.input_on(device);
  args.topk_weights = weights_.input_on(device);
}

}  // namespace gemm8::test
