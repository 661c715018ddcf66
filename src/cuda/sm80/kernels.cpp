// The family's entries: a tile and a split of K each, for both formats and every granularity.
#include "cuda/sm80/kernels.hpp"

#include <cmath>

#include "core/error.hpp"
#include "cuda/ops/repack.hpp"
#include "cuda/sm80/cost.hpp"

namespace gemm8::impl::sm80 {
namespace {

constexpr int64_t kMostPartialBytes = 4 << 20;
constexpr int kSystemSharedBytes = 1024;  // of each block

int resident_blocks(const Tile& tile, const Hardware& hardware) {
  return hardware.multiprocessors *
         std::max(1, hardware.shared_bytes_per_multiprocessor / (tile.shared_bytes() + kSystemSharedBytes));
}

class TileKernel final : public gpu::AlignedKernel {
 public:
  TileKernel(size_t index, int splits)
      : AlignedKernel(concat("sm80.", kTiles[index].decodes() ? "decode." : "prefill.", kTiles[index].channels, "x",
                             kTiles[index].tokens, kTiles[index].unaligned ? ".unaligned" : "",
                             splits > 1 ? concat(".split", splits) : "")),
        index_(index),
        tile_(kTiles[index]),
        splits_(splits) {}

  bool is_fallback(const GemmProblem& /*gemm*/, const Hardware& hardware) const override {
    return hardware.capability == kHopper;
  }

 private:
  bool realigns_weight() const override { return tile_.unaligned; }

  const char* declines_aligned(const GemmProblem& gemm, const Hardware& hardware) const override {
    if (!tile_.serves(sums_of(gemm))) return "it takes only INT8 with tensor or row scales";
    if (tile_.unaligned && gemm.w.has_aligned_rows()) return "it is for contiguous weight rows that are not aligned";
    if (tile_.shared_bytes() > hardware.shared_bytes_per_block) return "the device has too little shared memory";
    if (gemm.batch_invariant && hardware.capability == kHopper) {
      return "its bits differ from wgmma's, which batch_invariant forbids";
    }
    if (splits_ == 1) return nullptr;
    if (gemm.batch_invariant) return "splitting K changes the bits, which batch_invariant forbids";
    if (ceil_div(gemm.k(), tile_.depth) < splits_) return "K is too short for this split";
    if (gemm.m() * round_up(gemm.n(), kQuad) > kMostPartialBytes / 4 / splits_) {
      return "the result is too large to split K";
    }
    return nullptr;
  }

  double estimate_aligned(const GemmProblem& gemm, const Hardware& hardware) const override {
    constexpr double kClocksPerUs = 1600;
    constexpr double kLatencyUs = 0.9;  // of memory under load
    const auto blocks =
        static_cast<double>(ceil_div(gemm.m(), tile_.tokens) * ceil_div(gemm.n(), tile_.channels) * splits_);
    const auto depth = static_cast<double>(ceil_div(ceil_div(gemm.k(), tile_.depth), splits_) * tile_.depth);

    const double area = tile_.channels * tile_.tokens;
    const double clocks = clocks_per_element(tile_, gemm, hardware.capability);
    double sharing = std::ceil(blocks / hardware.multiprocessors);
    if (hardware.capability >= kHopper && tile_.decodes()) {
      // Beside the kernel before, blocks take what room there is: the fullest multiprocessor sets the time.
      const int room = resident_blocks(tile_, hardware) / hardware.multiprocessors;
      sharing = std::max(sharing, std::min<double>(blocks, room));
    }
    const double work = sharing * (depth * clocks + area / 8 + 400) / kClocksPerUs;

    const auto weight_bytes = static_cast<double>(gemm.n() * gemm.k());
    const double in_flight =
        std::min<double>(blocks, resident_blocks(tile_, hardware)) * (tile_.stages - 1) * tile_.channels * tile_.depth;
    const double stream = weight_bytes / std::min(0.88 * hardware.memory_bytes_per_us, in_flight / kLatencyUs);

    const auto partials = static_cast<double>(partial_bytes(gemm));
    const double reduction = splits_ > 1 ? 1.5 + partials / hardware.memory_bytes_per_us : 0;
    return 1.5 + overlapped(work, stream) + reduction;
  }

  int64_t partial_bytes(const GemmProblem& gemm) const {
    return splits_ > 1 ? int64_t{sizeof(uint32_t)} * splits_ * gemm.m() * round_up(gemm.n(), kQuad) : 0;
  }

  size_t workspace_bytes_aligned(const GemmProblem& gemm, const Hardware& /*hardware*/) const override {
    return partial_bytes(gemm);
  }

  size_t workspace_bound_aligned(const GemmProblem& gemm) const override {
    return std::min(partial_bytes(gemm), kMostPartialBytes);
  }

  void launch_aligned(const GemmProblem& gemm, const Context& context) const override {
    Job job = make_job(gemm, tile_, splits_, context.hardware);
    job.partials = reinterpret_cast<uint32_t*>(context.workspace);
    switch (sums_of(gemm)) {
      case Sums::kExact: launch_tiles<Sums::kExact>(index_, job, context); break;
      case Sums::kInt8Cells: launch_tiles<Sums::kInt8Cells>(index_, job, context); break;
      case Sums::kFp8Cells: launch_tiles<Sums::kFp8Cells>(index_, job, context); break;
    }
    if (splits_ > 1) launch_reduction(job, context);
  }

  size_t index_;
  Tile tile_;
  int splits_;
};

}  // namespace

Job make_job(const GemmProblem& gemm, const Tile& tile, int splits, const Hardware& hardware) {
  Job job{};
  job.gemm = gemm;
  job.token_tiles = static_cast<int>(ceil_div(gemm.m(), tile.tokens));
  job.channel_tiles = static_cast<int>(ceil_div(gemm.n(), tile.channels));
  job.steps = static_cast<int>(ceil_div(gemm.k(), tile.depth));
  job.splits = splits;
  // Sooner, or with more than a ring of weights, the next GEMM's requests would hold up the end of this one.
  constexpr double kLeadUs = 1.6;
  constexpr int64_t kPrefetchBytes = 4 << 20;
  job.lead = static_cast<int>(
      std::lround(kLeadUs * hardware.memory_bytes_per_us / static_cast<double>(gemm.n() * splits * tile.depth)));
  if (tile.decodes() && job.token_tiles == 1 && !gemm.constant_weight) {
    job.early_blocks = std::min(job.channel_tiles, ceil_div(resident_blocks(tile, hardware), splits));
    const int64_t rows = int64_t{job.early_blocks} * splits * tile.channels;
    job.early_bytes = static_cast<int>(kPrefetchBytes / rows / tile.depth * tile.depth);
  }
  return job;
}

void add_kernels(KernelTable& table) {
  for (size_t index = 0; index < kTiles.size(); ++index) {
    const int most_splits = !kTiles[index].decodes() ? 1 : kTiles[index].channels < 64 ? kMostSplits / 2 : kMostSplits;
    for (int splits = 1; splits <= most_splits; splits *= 2)
      table.push_back(std::make_unique<TileKernel>(index, splits));
  }
}

}  // namespace gemm8::impl::sm80
