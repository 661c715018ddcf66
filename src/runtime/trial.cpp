#include "runtime/trial.hpp"

#include <algorithm>
#include <numeric>
#include <random>

namespace gemm8::impl {
namespace {

constexpr int64_t kPeriod = 16381;  // a prime, so that rows differ
constexpr float kCodeDeviation = 32;
constexpr int kRoutings = 32;
constexpr int kProbes = 32;

// The offsets of the lowest and highest elements of `count` matrices, or of packed ones' bytes.
std::pair<int64_t, int64_t> extent_of(const Matrix& given, int64_t count, int64_t stride) {
  const Matrix matrix = given.stored();
  std::pair<int64_t, int64_t> extent;
  for (const int64_t reach :
       {matrix.offset(matrix.rows - 1, 0), matrix.offset(0, matrix.cols - 1), (count - 1) * stride}) {
    (reach < 0 ? extent.first : extent.second) += reach;
  }
  return extent;
}

// So that a GEMM's results come out near its inputs.
float scale_for(const Matrix& w) { return 1 / (kCodeDeviation * std::sqrt(static_cast<float>(w.cols))); }

auto weights_of(GemmProblem& gemm) { return std::array{&gemm.w}; }
auto weights_of(LinearProblem& problem) { return weights_of(problem.gemm); }
auto weights_of(GroupedGemm& problem) { return weights_of(problem.first); }
auto weights_of(ExpertLayer& layer) { return std::array{&layer.w13.w, &layer.w2.w}; }

Matrix result_of(const GemmProblem& gemm, int /*probe*/) { return gemm.out; }
Matrix result_of(const LinearProblem& problem, int /*probe*/) { return problem.gemm.out; }
Matrix result_of(const ExpertLayer& layer, int /*probe*/) { return layer.out; }
Matrix result_of(const GroupedGemm& problem, int probe) {
  return problem.gemm_of(probe * (problem.groups - 1) / (kProbes - 1)).out;
}

}  // namespace

template <class Problem>
void Trial<Problem>::randomize(Matrix& matrix, float mean, float deviation, Stack stack, int copies) {
  if (matrix.type == Type::kAbsent) return;
  const int element_bytes = bytes_of(matrix.type);
  const auto [lowest, highest] = extent_of(matrix, stack.count, stack.stride);
  const int64_t bytes = (highest - lowest + 1) * element_bytes;
  const int64_t pitch = round_up(bytes + 16, int64_t{kWorkspaceAlignment});
  std::vector<std::byte> pattern(std::min(kPeriod * element_bytes, bytes));
  std::mt19937 random(bit_cast<uint32_t>(mean) ^ bit_cast<uint32_t>(deviation));  // the same for a weight's copies
  std::normal_distribution<float> normal(mean, deviation);
  for (int64_t index = 0; index < std::ssize(pattern) / element_bytes; ++index) {
    // Any bytes do for packed weights.
    store_from_float(pattern.data(), codes_for(matrix.type), index, normal(random));
  }

  const auto repeat = [&](std::byte* data, int64_t filled, int64_t total) {
    for (; filled < total; filled *= 2) {
      backend_.copy(data + filled, data, std::min(filled, total - filled), context_.stream);
    }
  };
  Buffer memory = backend_.allocate(pitch * copies);
  std::byte* first = memory.get() + (reinterpret_cast<uintptr_t>(matrix.data) + lowest * element_bytes) % 16;
  backend_.copy(first, pattern.data(), pattern.size(), context_.stream);
  repeat(first, std::ssize(pattern), bytes);
  repeat(memory.get(), pitch, pitch * copies);
  matrix.data = first - lowest * element_bytes;
  operands_.push_back({std::move(memory), std::move(pattern), matrix.data, lowest, pitch});
}

// A zero stride makes all cells along a side the same element, so one layout serves every granularity.
template <class Problem>
void Trial<Problem>::randomize(Scales& scales, const Matrix& owner, float mean, Stack stack) {
  const int64_t rows = ((owner.rows - 1) >> scales.row_shift()) + 1;
  Matrix values{scales.data,       Type::kFloat32,     rows, ceil_div(owner.cols, kScaleBlock),
                scales.row_stride, scales.group_stride};
  randomize(values, mean, mean / 8, stack);
  scales.data = static_cast<float*>(values.data);
}

template <class Problem>
void Trial<Problem>::randomize(Vector& vector, int64_t length, float mean, Stack stack) {
  Matrix values{vector.data, vector.type, 1, length, 0, vector.stride};
  randomize(values, mean, 0.25F, stack);
  vector.data = values.data;
}

// The sum gets memory of its own, so that every call has the same input.
template <class Problem>
void Trial<Problem>::randomize(Norm& norm, const Matrix& x) {
  randomize(norm.weight, x.cols, 1 - norm.offset);
  randomize(norm.residual, 0, 2);
  randomize(norm.sum, 0, 1);
  norm.in_place = false;
}

// The distributions differ a little, because they seed the patterns.
template <class Problem>
void Trial<Problem>::randomize(GemmProblem& gemm, bool with_activation, int64_t groups, const GroupStrides& strides) {
  if (with_activation) {
    randomize(gemm.a, 0, kCodeDeviation + 1, {groups, strides.a});
    randomize(gemm.scale_a, gemm.a, 1 / kCodeDeviation, {groups, strides.scale_a});
  }
  randomize_weight(gemm.w, {groups, strides.w});
  randomize(gemm.scale_w, gemm.w, scale_for(gemm.w), {groups, strides.scale_w});
  randomize(gemm.bias, gemm.n(), 0, {groups, strides.bias});
  randomize(gemm.out, 0, 1, {groups, strides.out});
  gemm.zero_points = gemm.weight_sums = {};  // a plan's entry serves a GEMM with them and without
}

template <class Problem>
void Trial<Problem>::randomize_weight(Matrix& w, Stack stack) {
  randomize(w, 0, kCodeDeviation, stack);
  weights_.emplace_back(&w, stack);
}

template <class Problem>
void* Trial<Problem>::upload(const std::vector<int32_t>& integers) {
  const size_t bytes = integers.size() * sizeof(int32_t);
  void* data = operands_.emplace_back(Operand{backend_.allocate(bytes), {}, nullptr, 0, 0}).memory.get();
  backend_.copy(data, integers.data(), bytes, context_.stream);
  return data;
}

template <class Problem>
auto Trial<Problem>::operand_at(const void* origin) const -> const Operand& {
  return *std::ranges::find(operands_, origin, &Operand::origin);
}

template <>
void Trial<GemmProblem>::fill() {
  randomize(problem_, true);
}

template <>
void Trial<LinearProblem>::fill() {
  Quantization& input = problem_.input;
  randomize(problem_.gemm, false);
  randomize(input.x, 0, 1);
  randomize(input.norm, input.x);
  if (!input.dynamic) randomize(input.scales, input.x, 1 / kCodeDeviation);
  problem_.gemm.scale_a = input.scales;
  input.zero_points = {};
  input.amax_limit_pointer = nullptr;
}

template <>
void Trial<GroupedGemm>::fill() {
  const int64_t groups = problem_.groups;
  randomize(problem_.first, true, groups, problem_.strides);
  if (problem_.batched()) return;
  std::vector<int32_t> ends(groups);
  for (int64_t group = 0; group < groups; ++group) {
    ends[group] = static_cast<int32_t>((group + 1) * problem_.first.m() / groups);
  }
  problem_.offsets = {upload(ends), Type::kInt32, 1};
}

template <>
void Trial<ExpertLayer>::fill() {
  ExpertLayer& layer = problem_;
  Routing& routing = layer.routing;
  randomize(layer.x, 0, is_code(layer.x.type) ? kCodeDeviation + 1 : 1);
  randomize(layer.norm, layer.x);
  if (!layer.dynamic) randomize(layer.scale_x, layer.x, 1 / kCodeDeviation);
  for (WeightStack* stack : {&layer.w13, &layer.w2}) {
    randomize_weight(stack->w, {routing.experts, stack->w_stride});
    randomize(stack->scales, stack->w, scale_for(stack->w), {routing.experts, stack->scale_stride});
    randomize(stack->bias, stack->w.rows, 0, {routing.experts, stack->bias_stride});
  }
  if (layer.scale_hidden != nullptr) layer.scale_hidden = static_cast<float*>(upload({bit_cast<int32_t>(0.0625F)}));
  randomize(layer.out, 0, 1);
  if (layer.is_mlp()) return;

  // Only a map or a router tells which share of the ids other shards hold. Ids stand in for a router, since they can
  // change from call to call.
  const int64_t choices = std::max({routing.mapped_ids, routing.experts, std::exchange(layer.router, {}).experts()});
  if (routing.expert_map.type != Type::kAbsent) {
    std::vector<int32_t> map(choices, -1);
    std::iota(map.begin(), map.begin() + routing.experts, 0);
    routing.expert_map = {upload(map), Type::kInt32, 1};
    routing.mapped_ids = choices;
  }
  std::mt19937 random(choices);
  std::vector<int32_t> ids(kRoutings * layer.tokens() * routing.slots());
  for (int32_t& id : ids) id = static_cast<int32_t>(random() % choices);
  ids[0] = 0;  // so that the results that are checked are not all zero
  routing.ids = {upload(ids), Type::kInt32, layer.tokens(), routing.slots(), routing.slots(), 1};
  routing.first_expert = 0;
  randomize(routing.weights, 0.5F, 0.1F);
}

template <class Problem>
void Trial<Problem>::foresee(Probe& /*probe*/, int64_t /*token*/, int64_t /*channel*/) const {}

template <>
void Trial<GemmProblem>::foresee(Probe& probe, int64_t token, int64_t channel) const {
  const GemmProblem& gemm = problem_;
  const auto reader = [&](const void* origin, Type type) {
    return [&operand = operand_at(origin), type](int64_t offset) -> double {
      return load_as_float(operand.pattern.data(), type, (offset - operand.lowest) % kPeriod);
    };
  };
  const auto scale_of = [&](const Scales& scales, int64_t row, int64_t col) {
    return reader(scales.data, Type::kFloat32)(&scales.at(row, col / kScaleBlock) - scales.data);
  };
  const auto a = reader(gemm.a.data, gemm.a.type);
  const auto w = reader(gemm.w.data, gemm.w.type);
  double sum = 0;
  double magnitude = 0;
  double squares = 0;
  double lowest = 0;
  double highest = 0;
  for (int64_t first = 0; first < gemm.k(); first += kScaleBlock) {
    const double scale = scale_of(gemm.scale_a, token, first) * scale_of(gemm.scale_w, channel, first);
    for (int64_t col = first; col < std::min(first + kScaleBlock, gemm.k()); ++col) {
      const double term = a(gemm.a.offset(token, col)) * w(gemm.w.offset(channel, col)) * scale;
      sum += term;
      magnitude += std::abs(term);
      squares += term * term;
      lowest = std::min(lowest, sum);
      highest = std::max(highest, sum);
    }
  }
  const Vector& biases = gemm.bias;
  const double bias = biases.type != Type::kAbsent ? reader(biases.data, biases.type)(channel * biases.stride) : 0;
  sum += bias;
  // Hopper cuts each FP8 term to 13 bits below the running sum. The terms' signs are random, so the cuts add up as a
  // random walk does. This allows some twenty times their usual total, and still notices 128 lost terms of 16384.
  const auto run = static_cast<double>(gemm.fast_accum ? std::max<int64_t>(gemm.k(), kScaleBlock) : kScaleBlock);
  const double of_cuts =
      gemm.w.type == Type::kFp8 ? 0x1.8p-13 * std::sqrt(run) * (highest - lowest + std::sqrt(squares)) : 0;
  const double of_result = gemm.out.type == Type::kFloat32 ? 0 : 0x1p-7;
  probe.expected = sum;
  probe.tolerance = 0x1p-18 * (magnitude + std::abs(bias)) + of_cuts + of_result * std::abs(sum) + 0x1p-24;
}

template <class Problem>
Trial<Problem>::Trial(const Problem& layout, size_t workspace_bytes, const Backend& backend, const Context& context)
    : backend_(backend),
      workspace_(backend.allocate(workspace_bytes + 1)),
      context_{context.hardware, context.stream, workspace_.get(), context.plan},
      problem_(layout) {
  fill();
  // The corners come first. The rest goes from the first row to the last, and is scattered over the columns.
  for (int index = 0; index < kProbes; ++index) {
    const Matrix out = result_of(problem_, index);
    const int64_t row = index < 4 ? index / 2 * (out.rows - 1) : index * (out.rows - 1) / (kProbes - 1);
    const int64_t col = index < 4 ? index % 2 * (out.cols - 1) : index * 7919 % out.cols;
    foresee(probes_.emplace_back(Probe{advanced(out.data, out.type, out.offset(row, col))}), row, col);
  }
}

template <class Problem>
bool Trial<Problem>::is_right(const KernelFor<Problem>& kernel) const {
  constexpr bool kForeseen = std::is_same_v<Problem, GemmProblem>;
  const Type type = result_of(problem_, 0).type;
  uint32_t element = ~0U;  // NaN in every type, in place of the last candidate's result
  for (const Probe& probe : probes_) backend_.copy(probe.address, &element, bytes_of(type), context_.stream);
  kernel.launch(problem_, context_);

  double error = 0;
  double size = 0;
  for (Probe& probe : probes_) {
    backend_.copy(&element, probe.address, bytes_of(type), context_.stream);
    const double result = load_as_float(&element, type, 0);
    if (kForeseen && !(std::abs(result - probe.expected) <= probe.tolerance)) return false;
    if (!kForeseen && !has_model_) probe.expected = result;
    error += std::pow(result - probe.expected, 2);
    size += std::pow(probe.expected, 2);
  }
  has_model_ = true;
  // Kernels for a layer round the hidden values to codes independently of each other.
  return kForeseen || std::sqrt(error) <= (std::is_same_v<Problem, ExpertLayer> ? 0.125 : 0x1p-6) * std::sqrt(size);
}

template <class Problem>
void Trial<Problem>::lengthen(int fewest, int most) {
  constexpr int64_t kMaxBytes = int64_t{256} << 20;
  int64_t bytes = 0;
  for (const auto& [w, stack] : weights_) {
    const auto [lowest, highest] = extent_of(*w, stack.count, stack.stride);
    bytes += highest - lowest + 1;
  }
  const int64_t to_flush = std::min(2 * context_.hardware.cache_bytes, kMaxBytes);
  copies_ = static_cast<int>(std::clamp<int64_t>(ceil_div(to_flush, bytes), 1, most));
  calls_ = round_up(std::min(fewest, most), copies_);
  if (copies_ == 1) return;
  for (const auto& [w, stack] : weights_) {
    operands_.remove_if([origin = w->data](const Operand& operand) { return operand.origin == origin; });
    randomize(*w, 0, kCodeDeviation, stack, copies_);
  }
}

template <class Problem>
std::function<double()> Trial<Problem>::stopwatch(const KernelFor<Problem>& kernel) const {
  const auto watch = backend_.stopwatch(context_.stream, [this, &kernel](void* stream) {
    for (int call = 0; call < calls_; ++call) {
      Problem problem = problem_;  // successive calls read other weights, as the layers of a model do
      for (Matrix* w : weights_of(problem)) {
        w->data = advanced(w->data, w->type, call % copies_ * operand_at(w->data).pitch);
      }
      if constexpr (std::is_same_v<Problem, ExpertLayer>) {
        Matrix& ids = problem.routing.ids;
        ids.data = advanced(ids.data, ids.type, call % kRoutings * ids.rows * ids.cols);
      }
      kernel.launch(problem, {context_.hardware, stream, context_.workspace, context_.plan});
    }
  });
  return [watch, calls = calls_] { return watch() / calls; };
}

template class Trial<GemmProblem>;
template class Trial<LinearProblem>;
template class Trial<GroupedGemm>;
template class Trial<ExpertLayer>;

}  // namespace gemm8::impl
