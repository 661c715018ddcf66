// The table's rows for unsorted.cu's kernels: one for each split of the first GEMM.
#include <cmath>

#include "cuda/host/tensor_map.hpp"
#include "cuda/ops/experts/stages.hpp"
#include "cuda/sm90/cost.hpp"
#include "cuda/sm90/grouped.hpp"
#include "cuda/sm90/kernel/unsorted.hpp"

namespace gemm8::impl::sm90 {
namespace {

constexpr int kMostRows = 256;   // slots of all tokens. More are better sorted.
constexpr int kMostCells = 128;  // of 128 hidden codes, in one CTA of the second GEMM

// Read off timings of drawn layers on an H100 and an H200.
constexpr double kLaunchesUs = 1.5;    // less what the sorted rows' estimates leave out too
constexpr double kMemoryShare = 0.96;  // of the card's peak bandwidth
constexpr double kRereadShare = 0.2;   // of an expert's time, for each further slot that names it
constexpr double kMegabyteUs = 15.4;   // the least time in which a multiprocessor streams one
constexpr double kTailUs = 8.5;        // for each megabyte of a CTA: the last ones end unevenly
constexpr double kBlockUs = 0.8;       // for each CTA that a multiprocessor starts and ends
constexpr double kLateBlocksUs = 3.7;  // for a second wave, by how much of its first half stays empty

class UnsortedEntry final : public ExpertKernel {
 public:
  UnsortedEntry(Type format, int split)
      : KernelFor(
            concat("sm90.unsorted.", format == Type::kFp8 ? "fp8" : "int8", split > 1 ? concat(".split", split) : "")),
        format_(format),
        split_(split) {}

  const char* declines(const ExpertLayer& layer, const Hardware& hardware) const override {
    if (hardware.capability != 90) return "needs compute capability 9.0";
    if (layer.w13.w.type != format_) return "is for the other 8-bit format";
    if (layer.batch_invariant) return "would give other bits than the other kernels";
    if (layer.routing.slots() > kMostUnsortedSlots || rows_of(layer) > kMostRows) return "is for few slots";
    if (!stacks_for_tma(layer.w13.w, layer.w13.w_stride) || !stacks_for_tma(layer.w2.w, layer.w2.w_stride)) {
      return "needs stacked weights with aligned rows";
    }
    if (layer.x.type == Type::kFloat32 || !layer.x.has_aligned_rows() || layer.hidden() % 16 != 0) {
      return "needs aligned rows of codes or 16-bit floats";
    }
    if (!layer.out.has_aligned_rows(4 * bytes_of(layer.out.type))) return "needs aligned rows of the result";
    if (layer.hidden() > kLongestUnsortedRow || second_steps(layer) > int64_t{kMaxCluster} * kMostCells)
      return "K is too long";
    if (split_ > ceil_div(layer.hidden(), kBlockK)) return "K is too short for its split";
    return hardware.clusters[kMaxCluster] == 0 ? "its cluster does not fit this device" : nullptr;
  }

  // The first GEMM has two thirds of the weights, and may be bound by its busiest multiprocessor.
  double estimate(const ExpertLayer& layer, const Hardware& hardware) const override {
    const auto slots = static_cast<double>(rows_of(layer));
    const auto experts = static_cast<double>(layer.routing.experts);
    const double missed = std::max(1 - static_cast<double>(layer.routing.slots()) / experts, 0.0);
    const double touched = experts * (1 - std::pow(missed, layer.tokens()));
    const double third = std::lerp(touched, slots, kRereadShare) * static_cast<double>(layer.hidden() * layer.inner()) /
                         (kMemoryShare * hardware.memory_bytes_per_us);
    const double load = slots * static_cast<double>(ceil_div(layer.inner(), kScaleBlock)) / hardware.clusters[split_];
    const double megabytes = 2e-6 * kScaleBlock * static_cast<double>(layer.hidden()) / split_;
    const double first = smooth_max(2 * third, kMegabyteUs * megabytes * std::ceil(load), 4);
    const double late = load > 2 ? kLateBlocksUs * std::max(1.5 - load / 2, 0.0) : 0;
    return kLaunchesUs + first + third + kTailUs * megabytes + kBlockUs * load + late;
  }

  size_t workspace_bytes(const ExpertLayer& layer, const Hardware& /*hardware*/) const override {
    return gpu::lay_out(layer, 1).bytes;
  }

  void launch(const ExpertLayer& layer, const Context& context) const override {
    const gpu::ExpertBuffers buffers = gpu::lay_out(layer, 1, context.workspace);
    UnsortedParameters first = parameters(layer, layer.w13, split_);
    first.cells = first.k_blocks.value();
    first.rows = Divisor(rows_of(layer));
    first.a = layer.x;
    first.scale_a = layer.scale_x;
    first.scale_mask = scale_mask_for(layer.w13.scales, layer.inner());
    first.out = buffers.hidden;
    first.out_scales = buffers.hidden_scales;

    UnsortedParameters second = parameters(layer, layer.w2, second_split(layer, context.hardware));
    second.cells = static_cast<int>(ceil_div(second_steps(layer), second.split));
    second.rows = Divisor(layer.tokens());
    second.a = buffers.hidden;
    second.scale_a = buffers.hidden_scales;
    second.scale_mask = scale_mask_for(layer.w2.scales, kScaleBlock);
    second.out = layer.out;
    start(first, true, context);
    start(second, false, context);
  }

 private:
  static int64_t rows_of(const ExpertLayer& layer) { return layer.tokens() * layer.routing.slots(); }
  static int64_t second_steps(const ExpertLayer& layer) {
    return layer.routing.slots() * ceil_div(layer.inner(), kBlockK);
  }

  // The least that occupies most multiprocessors.
  static int second_split(const ExpertLayer& layer, const Hardware& hardware) {
    const int64_t tiles = layer.tokens() * ceil_div(layer.hidden(), kScaleBlock);
    const int64_t wanted = std::min(ceil_div(int64_t{hardware.multiprocessors} * 4 / 5, tiles), second_steps(layer));
    return static_cast<int>(std::clamp<int64_t>(wanted, ceil_div(second_steps(layer), kMostCells), kMaxCluster));
  }

  static UnsortedParameters parameters(const ExpertLayer& layer, const WeightStack& stack, int split) {
    UnsortedParameters p{};
    p.weight = gpu::map_of({stack.w, layer.routing.experts, stack.w_stride}, kScaleBlock, kBlockK, 128);
    p.split = split;
    p.k_blocks = Divisor(ceil_div(stack.w.cols, kBlockK));
    p.slots = Divisor(layer.routing.slots());
    p.routing = layer.routing;
    p.dynamic = layer.dynamic;
    p.activation = layer.activation;
    p.stack = stack;
    return p;
  }

  void start(UnsortedParameters& p, bool gated, const Context& context) const {
    constexpr int kOtherColumnsBytes = 1024;  // which wgmma reads after the last codes
    const int rest = static_cast<int>(sizeof(UnsortedHeader)) + p.cells * (kScaleBlock + 4) + kOtherColumnsBytes;
    p.stages = std::min(kUnsortedStages, (half_multiprocessor_bytes(context.hardware) - rest) / kUnsortedStageBytes);
    const int64_t ctas = p.rows.value() * ceil_div(p.out.cols, kScaleBlock) * p.split;
    gpu::launch_untyped(unsorted_kernel(format_, gated),
                        {dim3(ctas), kUnsortedThreads, p.stages * kUnsortedStageBytes + rest, dim3(p.split)}, context,
                        &p);
  }

  Type format_;
  int split_;
};

}  // namespace

void add_unsorted_rows(ExpertKernelTable& table) {
  for (const Type format : {Type::kFp8, Type::kInt8}) {
    for (const int split : {1, 2, 3, 4, 5, 6, 8}) table.push_back(std::make_unique<UnsortedEntry>(format, split));
  }
}

}  // namespace gemm8::impl::sm90
