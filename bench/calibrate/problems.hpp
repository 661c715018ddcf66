// A sample's problem as a served model would pose it, and the kernels that can run it.
#pragma once

#include <functional>

#include "compose/steps.hpp"
#include "samples.hpp"

namespace calibrate {

// Where a call's operands lie. For an estimate they lie nowhere.
struct Memory {
  std::byte* weight = nullptr;
  std::byte* codes = nullptr;  // of the activation
  std::byte* scales = nullptr;
  std::byte* floats = nullptr;
  std::byte* ids = nullptr;
  std::byte* results = nullptr;
  std::byte* hidden = nullptr;  // between a gate_up and a down
};

// An odd K leaves only the weight's rows unaligned.
inline GemmProblem gemm_of(const Problem& problem, const Memory& memory) {
  const auto& [role, kind, m, hidden, k, experts, slots] = problem;
  const int64_t n = role == Role::kGateUp || role == Role::kMoe ? 2 * hidden : hidden;
  const Type type = kind.starts_with("int8") ? Type::kInt8 : Type::kFp8;
  const bool blocks = kind == "fp8-block";
  const bool packed = kind == "mxfp4";
  Parts vectors(memory.scales);
  GemmProblem gemm;
  gemm.a = {memory.codes, type, m, k, round_up(k, 16), 1};
  gemm.w = {memory.weight, type, n, k, k, 1};
  if (packed) gemm.w = {memory.weight, Type::kMxfp4, n, k, k / mxfp4::kGroup * mxfp4::kPatchBytes, 1};
  gemm.out = {memory.results, Type::kBFloat16, m, n, n, 1};
  gemm.scale_w = {vectors.take<float>(1 << 16), Granularity::kRow, 1, 0};
  if (blocks) gemm.scale_w = {gemm.scale_w.data, Granularity::kBlock, ceil_div(k, kScaleBlock), 1};
  gemm.scale_a =
      vectors.scales(gemm.a, blocks || packed || kind.ends_with("+group") ? Granularity::kGroup : Granularity::kRow);
  if (kind == "fp8-static") gemm.scale_a = gemm.scale_w = {gemm.scale_w.data};
  if (!blocks && role == Role::kGemm) gemm.bias = {memory.floats, Type::kBFloat16, 1};
  if (kind == "int8-asymmetric") gemm.zero_points = gemm.weight_sums = {memory.floats, Type::kInt32, 1};
  gemm.fast_accum = kind == "fp8-fast";
  gemm.constant_weight = true;
  if (role != Role::kDown) return gemm;
  Parts between(memory.hidden);
  gemm.a = between.matrix(type, m, k, kScaleBlock);
  if (kind != "fp8-static") gemm.scale_a = between.scales(gemm.a, gemm.scale_a.granularity);
  gemm.follows = Follows::kActivation;
  return gemm;
}

// The GEMM after a gate_up step. An activating kernel leaves it group scales, unless they are static.
inline Problem down_after(const Problem& gate_up, bool activates) {
  const bool regroups = activates && gate_up.kind != "fp8-block" && gate_up.kind != "fp8-static";
  return {Role::kDown, gate_up.kind + (regroups ? "+group" : ""), gate_up.m, gate_up.k, gate_up.n};
}

// The kernels' estimates follow the model as it changes.
struct Tables {
  explicit Tables(const sm90::CostModel& model) {
    sm90::add_kernels(plain, model);
    sm90::add_quantizing_kernels(quantizing, model);
    sm90::add_activating_kernels(activating, model);
    sm90::add_kernels(grouped, model);
    sm90::add_kernels(experts, model);
  }

  KernelTable plain;
  LinearKernelTable quantizing;
  LinearKernelTable activating;
  GroupedKernelTable grouped;
  ExpertKernelTable experts;
};

// One way to run a problem, with any quantizers around the kernel.
struct Way {
  std::string name;
  std::function<double()> estimate;
  std::function<void(const Memory&, const Context&)> launch;

  bool activates() const { return name.ends_with(".mlp"); }
};

// A layer's step, as src/compose/ would launch it.
struct Step {
  Step(const Problem& problem, const Memory& memory, bool activates) : linear{gemm_of(problem, memory), {}, {}} {
    if (problem.role == Role::kGemm || problem.role == Role::kDown) return;
    GemmProblem& gemm = linear.gemm;
    Quantization& input = linear.input;
    Parts parts(memory.results);
    const auto floats = [&](int64_t cols) { return parts.matrix(Type::kBFloat16, problem.m, cols, 16); };
    input.x = {memory.floats, Type::kBFloat16, problem.m, problem.k, problem.k, 1};
    input.scales = gemm.scale_a;
    input.dynamic = gemm.scale_a.granularity != Granularity::kTensor;
    if (problem.role == Role::kQkv || problem.role == Role::kGateUp) {
      input.prologue = Prologue::kRmsNorm;
      input.norm = {{memory.floats, Type::kBFloat16, 1}, floats(problem.k), floats(problem.k), 1e-5F};
    }
    place_codes(input, gemm, parts);
    gemm.out = floats(gemm.n());
    if (problem.role != Role::kGateUp) return;

    gate.x = gemm.out;
    gate.x.cols = problem.n;
    gate.up = gate.x;
    gate.up.data = advanced(gate.x.data, gate.x.type, problem.n);
    const GemmProblem down = gemm_of(down_after(problem, activates), memory);
    gate.codes = down.a;
    gate.scales = down.scale_a;
    gate.dynamic = input.dynamic;
    gate.prologue = Prologue::kGate;
    if (!activates) return;
    gemm.out = gate.codes;
    linear.hidden = {{}, gate.scales, gate.dynamic};
    gate = {};
  }

  LinearProblem from_codes() const { return {linear.gemm, {}, linear.hidden}; }

  LinearProblem linear;
  Quantization gate;  // if one follows the GEMM
};

template <class Given, class Pose>
void add_ways(std::vector<Way>& ways, const TableFor<Given>& table, const Problem& problem, const Hardware& card,
              bool activates, bool after_quantizer, const Pose& pose) {
  const Step step(problem, {}, activates);
  const double more = (after_quantizer && step.linear.quantizes() ? quantizer_us(step.linear.input, card) : 0) +
                      (step.gate.prologue == Prologue::kGate ? quantizer_us(step.gate, card) : 0);
  const Given given = pose(step);
  for (const auto& entry : table) {
    const auto* kernel = entry.get();
    if (kernel->declines(given, card) != nullptr || kernel->workspace_bytes(given, card) > 0) continue;
    ways.push_back({kernel->name(), [=, &card] { return more + kernel->estimate(given, card); },
                    [=](const Memory& memory, const Context& context) {
                      const Step placed(problem, memory, activates);
                      if (after_quantizer && placed.linear.quantizes())
                        cuda_backend().quantize(placed.linear.input, context);
                      kernel->launch(pose(placed), context);
                      if (placed.gate.prologue == Prologue::kGate) cuda_backend().quantize(placed.gate, context);
                    }});
  }
}

inline GroupedGemm grouped_of(const Problem& problem, const Memory& memory) {
  return {gemm_of(problem, memory), problem.experts, {.w = problem.n * problem.k}, {memory.ids, Type::kInt32, 1}};
}

inline ExpertLayer experts_of(const Problem& problem, const Memory& memory) {
  const GemmProblem first = gemm_of(problem, memory);
  const GemmProblem second = gemm_of({Role::kDown, problem.kind, problem.m, problem.k, problem.n}, memory);
  ExpertLayer layer;
  layer.x = {memory.floats, Type::kBFloat16, problem.m, problem.k, problem.k, 1};
  layer.scale_x.granularity = first.scale_a.granularity;
  layer.dynamic = true;
  layer.w13 = {first.w, first.scale_w, {}, 3 * problem.n * problem.k};
  layer.w2 = {second.w, second.scale_w, {}, layer.w13.w_stride};
  if (memory.weight != nullptr) layer.w2.w.data = memory.weight + 2 * problem.n * problem.k;
  layer.routing.ids = {memory.ids, Type::kInt32, problem.m, problem.slots, problem.slots, 1};
  layer.routing.weights = {memory.scales, Type::kFloat32, problem.m, problem.slots, problem.slots, 1};
  layer.routing.experts = problem.experts;
  layer.out = second.out;
  layer.fast_accum = first.fast_accum;
  layer.constant_weight = true;
  return layer;
}

template <class Given>
void add_stacked_ways(std::vector<Way>& ways, const TableFor<Given>& table, const Problem& problem,
                      const Hardware& card, Given (*pose)(const Problem&, const Memory&)) {
  const Given given = pose(problem, {});
  for (const auto& entry : table) {
    const auto* kernel = entry.get();
    if (kernel->declines(given, card) != nullptr) continue;
    ways.push_back(
        {kernel->name(), [=, &card] { return kernel->estimate(given, card); },
         [=](const Memory& memory, const Context& context) { kernel->launch(pose(problem, memory), context); }});
  }
}

// The tables and the card outlive them.
inline std::vector<Way> ways_of(const Problem& problem, const Tables& tables, const Hardware& card) {
  std::vector<Way> ways;
  if (problem.role == Role::kGrouped) add_stacked_ways(ways, tables.grouped, problem, card, grouped_of);
  if (problem.role == Role::kMoe) add_stacked_ways(ways, tables.experts, problem, card, experts_of);
  if (problem.subject() == Subject::kExperts) return ways;
  add_ways(ways, tables.plain, problem, card, false, true, [](const Step& step) { return step.linear.gemm; });
  if (problem.role == Role::kGemm || problem.role == Role::kDown) return ways;
  const bool activates = problem.role == Role::kGateUp;
  const LinearKernelTable& fused = activates ? tables.activating : tables.quantizing;
  add_ways(ways, fused, problem, card, activates, false, [](const Step& step) { return step.linear; });
  add_ways(ways, fused, problem, card, activates, true, [](const Step& step) { return step.from_codes(); });
  return ways;
}

}  // namespace calibrate
