// The table's entries for unsorted.cu's kernels: one for each split of the first GEMM.

#include "cuda/host/tensor_map.hpp"
#include "cuda/ops/experts/stages.hpp"

#include "cuda/sm90/grouped.hpp"
#include "cuda/sm90/kernel/unsorted.hpp"

namespace gemm8::impl::sm90 {
namespace {

constexpr int kMostRows = 256;   // slots of all tokens. More are better sorted.
constexpr int kMostCells = 128;  // of 128 hidden codes, in one CTA of the second GEMM

class UnsortedEntry final : public ExpertKernel {
 public:
  UnsortedEntry(Type format, int split, const CostModel& costs)
      : KernelFor(concat("sm90.unsorted.", format_name(format), split > 1 ? concat(".split", split) : "")),
        format_(format),
        split_(split),
        costs_(costs) {}

  const char* declines(const ExpertLayer& layer, const Hardware& hardware) const override {
    if (hardware.capability != 90) return "needs compute capability 9.0";
    if (layer.w13.w.type != format_) return "is for another format of weights";
    if (layer.batch_invariant) return "would give other bits than the other kernels";
    if (layer.routing.slots() > kMostUnsortedSlots || rows_of(layer) > kMostRows) return "is for few slots";
    if (layer.router.logits.cols > kMostUnsortedExperts) return "the router has too many experts";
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

  double estimate(const ExpertLayer& layer, const Hardware& hardware) const override {
    return unsorted_microseconds(layer, split_, hardware, costs_);
  }

  bool takes_logits() const override { return true; }

  size_t workspace_bytes(const ExpertLayer& layer, const Hardware& /*hardware*/) const override {
    return gpu::lay_out(layer, {1}).bytes;
  }

  void launch(const ExpertLayer& given, const Context& context) const override {
    ExpertLayer layer = given;
    const gpu::ExpertBuffers buffers = gpu::lay_out(layer, {1}, context.workspace);
    if (layer.router.is_present()) {  // the space for sorting is free
      const int64_t slots = layer.routing.slots();
      layer.routing.ids = {buffers.token_of_row, Type::kInt32, layer.tokens(), slots, slots, 1};
      layer.routing.weights = {buffers.row_of_slot, Type::kFloat32, layer.tokens(), slots, slots, 1};
    }
    UnsortedParameters first = parameters(layer, layer.w13, split_);
    first.cells = first.k_blocks.value();
    first.rows = Divisor(rows_of(layer));
    first.a = layer.x;
    first.scale_a = layer.scale_x;
    first.hidden = buffers.output;
    first.scale_mask = scale_mask(layer.w13, first.hidden.second_half);
    first.out = buffers.hidden;

    UnsortedParameters second = parameters(layer, layer.w2, second_split(layer, context.hardware));
    second.cells = static_cast<int>(ceil_div(second_steps(layer), second.split));
    second.rows = Divisor(layer.tokens());
    second.a = buffers.hidden;
    second.scale_a = buffers.output.scales;
    second.scale_mask = scale_mask(layer.w2, kScaleBlock);
    second.out = layer.out;
    start(first, true, context);
    start(second, false, context);
  }

 private:
  static int64_t rows_of(const ExpertLayer& layer) { return layer.tokens() * layer.routing.slots(); }
  static int64_t second_steps(const ExpertLayer& layer) {
    return layer.routing.slots() * ceil_div(layer.inner(), kBlockK);
  }

  static int scale_mask(const WeightStack& stack, int64_t granule) {
    return stack.w.type == Type::kMxfp4 ? 0 : scale_mask_for(stack.scales, granule);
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
    p.router = layer.router;
    p.stack = stack;
    return p;
  }

  void start(UnsortedParameters& p, bool gated, const Context& context) const {
    constexpr int kOtherColumnsBytes = 1024;  // which wgmma reads after the last codes
    const int rest = static_cast<int>(sizeof(UnsortedHeader)) + p.cells * (kScaleBlock + 4) + kOtherColumnsBytes;
    const int stage_bytes = unsorted_stage_bytes(format_);
    p.stages = std::min(kUnsortedStages, (half_multiprocessor_bytes(context.hardware) - rest) / stage_bytes);
    const int64_t ctas =
        p.rows.value() * ceil_div(gated ? gpu::hidden_channels(p.stack.w) : p.out.cols, kScaleBlock) * p.split;
    gpu::launch_untyped(unsorted_kernel(format_, gated),
                        {dim3(ctas), unsorted_threads(gated), p.stages * stage_bytes + rest, dim3(p.split)}, context,
                        &p);
  }

  Type format_;
  int split_;
  const CostModel& costs_;
};

}  // namespace

void add_unsorted_kernels(ExpertKernelTable& table, const CostModel& costs) {
  for (const Type format : {Type::kFp8, Type::kInt8, Type::kMxfp4}) {
    for (const int split : {1, 2, 3, 4, 5, 6, 8})
      table.push_back(std::make_unique<UnsortedEntry>(format, split, costs));
  }
}

}  // namespace gemm8::impl::sm90
