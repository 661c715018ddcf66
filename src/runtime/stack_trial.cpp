#include "runtime/stack_trial.hpp"

#include <algorithm>
#include <numeric>
#include <random>

namespace gemm8::impl {
namespace {

constexpr float kCodeDeviation = 32;
constexpr int kRoutings = 32;
constexpr int kMostCopies = 16;
constexpr int kProbes = 64;

// The offsets of the lowest and highest elements of `count` matrices.
std::pair<int64_t, int64_t> extent_of(const Matrix& matrix, int64_t count, int64_t stride) {
  std::pair<int64_t, int64_t> extent;
  for (const int64_t reach :
       {matrix.offset(matrix.rows - 1, 0), matrix.offset(0, matrix.cols - 1), (count - 1) * stride}) {
    (reach < 0 ? extent.first : extent.second) += reach;
  }
  return extent;
}

// So that a product's results come out near its inputs.
float scale_for(const Matrix& w) { return 1 / (kCodeDeviation * std::sqrt(static_cast<float>(w.cols))); }

int copies_to_flush(int64_t bytes, const Hardware& hardware) {
  constexpr int64_t kMaxBytes = int64_t{256} << 20;
  return static_cast<int>(
      std::min<int64_t>(ceil_div(std::min(2 * hardware.cache_bytes, kMaxBytes), bytes), kMostCopies));
}

Matrix result_of(const GroupedGemm& problem, int probe) {
  return problem.gemm_of(probe * (problem.groups - 1) / (kProbes - 1)).out;
}

Matrix result_of(const ExpertLayer& layer, int /*probe*/) { return layer.out; }

// Of the sample's norm. Kernels for a layer round the hidden values to codes independently of each other.
template <class Problem>
constexpr double kTolerance = std::is_same_v<Problem, ExpertLayer> ? 0.125 : 0x1p-6;

}  // namespace

template <class Problem>
void StackTrial<Problem>::randomize(Matrix& matrix, int64_t count, int64_t stride, float mean, float deviation) {
  const auto [lowest, highest] = extent_of(matrix, count, stride);
  const Matrix span{advanced(matrix.data, matrix.type, lowest), matrix.type, 1, highest - lowest + 1, 0, 1};
  matrix.data =
      advanced(operands_.emplace_back(span, mean, deviation, 1, backend_, stream_).data(), matrix.type, -lowest);
}

template <class Problem>
void StackTrial<Problem>::randomize(Scales& scales, const Matrix& owner, int64_t count, int64_t stride, float mean) {
  Matrix values = layout_of(scales, owner);
  randomize(values, count, stride, mean, mean / 8);
  scales.data = static_cast<float*>(values.data);
}

template <class Problem>
void StackTrial<Problem>::randomize(Vector& bias, int64_t length, int64_t count, int64_t stride) {
  if (bias.type == Type::kAbsent) return;
  Matrix values{bias.data, bias.type, 1, length, 0, bias.stride};
  randomize(values, count, stride, 0, 0.5F);
  bias.data = values.data;
}

template <class Problem>
void StackTrial<Problem>::randomize_weight(Matrix& w, int64_t count, int64_t stride) {
  const auto [lowest, highest] = extent_of(w, count, stride);
  Matrix span{advanced(w.data, w.type, lowest), w.type, 1, highest - lowest + 1, 0, 1};
  copy_pitches_.push_back(round_up(span.cols, int64_t{kWorkspaceAlignment}));
  randomize(span, copies_, copy_pitches_.back(), 0, kCodeDeviation);
  w.data = advanced(span.data, w.type, -lowest);
}

template <class Problem>
void* StackTrial<Problem>::upload(const std::vector<int32_t>& integers) {
  const size_t bytes = integers.size() * sizeof(int32_t);
  void* data = integers_.emplace_back(backend_.allocate(bytes)).get();
  backend_.copy(data, integers.data(), bytes, stream_);
  return data;
}

template <>
void StackTrial<GroupedGemm>::fill() {
  GemmProblem& first = problem_.first;
  const GroupStrides& strides = problem_.strides;
  const int64_t groups = problem_.groups;
  copies_ = copies_to_flush(groups * first.n() * first.k(), hardware_);
  randomize(first.a, groups, strides.a, 0, kCodeDeviation + 1);
  randomize(first.scale_a, first.a, groups, strides.scale_a, 1 / kCodeDeviation);
  randomize_weight(first.w, groups, strides.w);
  randomize(first.scale_w, first.w, groups, strides.scale_w, scale_for(first.w));
  randomize(first.bias, first.n(), groups, strides.bias);
  randomize(first.out, groups, strides.out, 0, 1);
  if (problem_.batched()) return;
  std::vector<int32_t> ends(groups);
  for (int64_t group = 0; group < groups; ++group) ends[group] = static_cast<int32_t>((group + 1) * first.m() / groups);
  problem_.offsets = {upload(ends), Type::kInt32, 1};
}

template <>
GroupedGemm StackTrial<GroupedGemm>::call(int index) const {
  GroupedGemm problem = problem_;
  Matrix& w = problem.first.w;
  w.data = advanced(w.data, w.type, index % copies_ * copy_pitches_[0]);
  return problem;
}

template <>
void StackTrial<ExpertLayer>::fill() {
  ExpertLayer& layer = problem_;
  Routing& routing = layer.routing;
  copies_ = copies_to_flush(3 * routing.experts * layer.hidden() * layer.inner(), hardware_);
  randomize(layer.x, 1, 0, 0, is_code(layer.x.type) ? kCodeDeviation + 1 : 1);
  if (!layer.dynamic) randomize(layer.scale_x, layer.x, 1, 0, 1 / kCodeDeviation);
  for (WeightStack* stack : {&layer.w13, &layer.w2}) {
    randomize_weight(stack->w, routing.experts, stack->w_stride);
    randomize(stack->scales, stack->w, routing.experts, stack->scale_stride, scale_for(stack->w));
    randomize(stack->bias, stack->w.rows, routing.experts, stack->bias_stride);
  }
  randomize(layer.out, 1, 0, 0, 1);
  if (routing.ids.type == Type::kAbsent) return;

  // Only a map tells which share of the ids other shards hold. Without one, all are held here.
  const int64_t choices = std::max(routing.mapped_ids, routing.experts);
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
  randomize(routing.weights, 1, 0, 0.5F, 0.1F);
}

template <>
ExpertLayer StackTrial<ExpertLayer>::call(int index) const {
  ExpertLayer layer = problem_;
  layer.w13.w.data = advanced(layer.w13.w.data, layer.w13.w.type, index % copies_ * copy_pitches_[0]);
  layer.w2.w.data = advanced(layer.w2.w.data, layer.w2.w.type, index % copies_ * copy_pitches_[1]);
  Matrix& ids = layer.routing.ids;
  ids.data = advanced(ids.data, ids.type, index % kRoutings * ids.rows * ids.cols);
  return layer;
}

template <class Problem>
StackTrial<Problem>::StackTrial(const Problem& layout, size_t workspace_bytes, const Backend& backend,
                                const Hardware& hardware, void* stream)
    : backend_(backend),
      hardware_(hardware),
      stream_(stream),
      problem_(layout),
      workspace_(backend.allocate(workspace_bytes + 1)) {
  fill();
}

template <class Problem>
bool StackTrial<Problem>::is_right(const KernelFor<Problem>& kernel) const {
  // From the first row to the last, and scattered over the columns.
  std::vector<void*> probes;
  for (int probe = 0; probe < kProbes; ++probe) {
    const Matrix out = result_of(problem_, probe);
    const int64_t offset = out.offset(probe * (out.rows - 1) / (kProbes - 1), (probe * 7919 + out.cols - 1) % out.cols);
    probes.push_back(advanced(out.data, out.type, offset));
  }
  const Type type = result_of(problem_, 0).type;
  uint32_t element = ~0U;  // NaN in every type, in place of the last candidate's result
  for (void* probe : probes) backend_.copy(probe, &element, bytes_of(type), stream_);
  kernel.launch(problem_, {hardware_, stream_, workspace_.get()});

  std::vector<float> results;
  for (void* probe : probes) {
    backend_.copy(&element, probe, bytes_of(type), stream_);
    results.push_back(load_as_float(&element, type, 0));
  }
  if (expected_.empty()) expected_ = results;
  double error = 0;
  double size = 0;
  for (int probe = 0; probe < kProbes; ++probe) {
    error += std::pow(results[probe] - expected_[probe], 2);
    size += std::pow(expected_[probe], 2);
  }
  return std::sqrt(error) <= kTolerance<Problem> * std::sqrt(size);
}

template <class Problem>
void StackTrial<Problem>::lengthen(int fewest, int most) {
  calls_ = std::min(std::max(fewest, copies_), most);
}

template <class Problem>
std::function<double()> StackTrial<Problem>::stopwatch(const KernelFor<Problem>& kernel) const {
  const auto watch = backend_.stopwatch(stream_, [this, &kernel](void* stream) {
    for (int index = 0; index < calls_; ++index) kernel.launch(call(index), {hardware_, stream, workspace_.get()});
  });
  return [watch, calls = calls_] { return watch() / calls; };
}

template class StackTrial<GroupedGemm>;
template class StackTrial<ExpertLayer>;

}  // namespace gemm8::impl
