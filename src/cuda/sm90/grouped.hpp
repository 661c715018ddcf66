// One of Hopper's grouped or gated kernels, as a part of a table's row.
#pragma once

#include "cuda/sm90/kernel/parameters.hpp"

namespace gemm8::impl::sm90 {

// `GEMM` is that of group 0. The tensor maps have a third side, for the groups.
struct GroupedParameters : CommonParameters<gpu::GroupedScheduler> {
  GroupStrides strides;
  // For a gated GEMM, whose `out` holds codes.
  const int* token_of_row;
  Scales out_scales;
  Activation activation_function;
  Routing routing;
  int early_boxes;  // of the weights, which are prefetched by the ids while the table is being written
};

// Each of these is compiled in a file of its own.
void add_grouped_swap_ab(std::vector<Instance>& list);
void add_gated(std::vector<Instance>& list);
void add_grouped(std::vector<Instance>& list);

// TMA wants each side's stride to span the sides before it.
inline bool stacks_for_tma(const Matrix& matrix, int64_t stride) {
  return matrix.has_aligned_rows() && stride % 16 == 0 && (stride == 0 || stride >= matrix.rows * matrix.row_stride);
}

// A cooperative tile stages one scale for the gate's channels, and one for the up projection's.
inline const char* declines_gated_tile(const GemmProblem& gemm) {
  const bool straddles = gemm.scale_w.block_scaled() && gemm.out.cols % kScaleBlock != 0;
  return straddles ? "needs the up projection to start at a block of scales" : nullptr;
}

// What the host can say of the groups' sizes.
struct GroupSizes {
  int64_t tokens;  // in all groups, at most
  int64_t groups;
  bool equal;  // or else they are taken to be as uniform routing would make them
};

class GroupedLaunch {
 public:
  GroupedLaunch(const Instance& instance, int split, int multicast)
      : kernel_(instance.kernel), variant_{instance.config, split, multicast} {}

  const Variant& variant() const { return variant_; }
  int cluster_tokens() const { return variant_.config.tokens() * variant_.multicast; }

  // Null, or the reason. These three read no pointer but for its alignment.
  const char* declines(const GroupedGemm& gemm, const GroupSizes& sizes, const Hardware& hardware) const;
  double microseconds(const GroupedGemm& gemm, const GroupSizes& sizes, const Hardware& hardware) const;

  // A table without bands stands for a batched GEMM. The caller adds what a gated GEMM needs.
  GroupedParameters parameters(const GroupedGemm& gemm, const GroupSizes& sizes, const gpu::BandTable& table,
                               const Hardware& hardware) const;

  void launch(const GroupedParameters& p, const Context& context) const {
    sm90::launch({variant_.config, kernel_}, p, context);
  }

 private:
  int resident_clusters(const Hardware& hardware) const;
  int64_t most_units(const GroupedGemm& gemm, const GroupSizes& sizes) const;
  int64_t tile_cols(const GroupedGemm& gemm) const;

  const void* kernel_;
  Variant variant_;
};

}  // namespace gemm8::impl::sm90
