// The table's rows for Hopper: each compiled kernel, with each way of forming clusters that is worth having.
#include "cuda/sm90/kernels.hpp"

#include "core/error.hpp"
#include "cuda/common/repack.hpp"
#include "cuda/sm90/cost.hpp"
#include "cuda/sm90/parameters.hpp"

namespace gemm8::impl::sm90 {
namespace {

// As in sm90.decode.fp8.64x16.split4: the tile's rows by its columns, then the cluster.
std::string name_of(const Variant& variant) {
  const Shape& shape = variant.shape;
  const bool integer = shape.format == Type::kInt8;
  const char* sums = shape.sums == Sums::kGrouped ? "-block" : shape.sums == Sums::kDirect && !integer ? "-fast" : "";
  const char* family = shape.swapped() ? "decode." : shape.relays() ? "relay." : "tile.";
  return concat("sm90.", family, integer ? "int8" : "fp8", sums, ".", shape.height(), "x", shape.width,
                shape.realigns() ? ".unaligned"
                : shape.shifts() ? ".shifted"
                                 : "",
                variant.split > 1 ? concat(".split", variant.split) : "", variant.pair > 1 ? ".pair" : "");
}

// Eight rows must fit one of TMA's coordinates.
bool can_shift(const Matrix& out) {
  return bytes_of(out.type) == 2 && out.has_aligned_rows(2) && !suits_tma(out) && out.rows >= kSetTokens &&
         out.row_stride < (1 << 27);
}

class Row final : public gpu::AlignedKernel {
 public:
  Row(const Instance& instance, const Variant& variant)
      : AlignedKernel(name_of(variant)), instance_(instance), variant_(variant) {}

 private:
  bool realigns_weight() const override { return variant_.shape.realigns(); }

  const char* declines_aligned(const Product& product, const Hardware& hardware) const override {
    const Shape& shape = variant_.shape;
    if (hardware.capability != 90) return "needs compute capability 9.0";
    if (product.w.type != shape.format) return "is for the other 8-bit format";
    if (shape.realigns() && product.w.has_aligned_rows()) return "is for contiguous weight rows that are not aligned";
    if (shape.shifts() && !can_shift(product.out)) {
      return "is for 512 or more contiguous rows of 16-bit results that are not aligned";
    }
    if (product.block_scaled() != (shape.sums == Sums::kGrouped)) {
      return product.block_scaled() ? "takes tensor and row scales only" : "is for group and block scales";
    }
    if (shape.format == Type::kFp8 && shape.sums == Sums::kDirect && !product.fast_accum) return "needs fast_accum";
    const Granularity weight = product.scale_w.granularity;
    if (shape.scale_span() > 1 && product.block_scaled() &&
        (weight == Granularity::kRow || weight == Granularity::kGroup)) {
      return "needs block or tensor scales on the weight";
    }
    if (variant_.split > 1 && product.batch_invariant) return "a split of K would change the bits with the batch";
    if (variant_.split > ceil_div(product.k(), kStageDepth)) return "K is too short for its split";
    if (hardware.clusters[variant_.split * variant_.pair] == 0) {
      return "its cluster does not fit this device";
    }
    const int64_t tiles = ceil_div(product.m(), shape.tokens()) * ceil_div(product.n(), shape.channels());
    return tiles > (1 << 27) ? "too many tiles" : nullptr;
  }

  double estimate_aligned(const Product& product, const Hardware& hardware) const override {
    // A near tie goes to the tile without a split, whose time varies less from card to card.
    const double doubt = !variant_.shape.swapped() && variant_.split > 1 ? 1.02 : 1;
    return doubt * microseconds(variant_.shape, schedule_for(variant_, product, hardware), product, hardware,
                                fitted_costs(variant_.shape.family));
  }

  void launch_aligned(const Product& product, const Context& context) const override {
    sm90::launch(instance_, schedule_for(variant_, product, context.hardware), product, context);
  }

  Instance instance_;
  Variant variant_;
};

std::vector<Instance> all_instances() {
  std::vector<Instance> instances;
  for (const auto add : {add_fp8, add_fp8_fast, add_int8, add_grouped, add_unaligned, add_shifted}) add(instances);
  return instances;
}

// The more sums a tile has, the fewer blocks it pays to add them up across.
std::vector<Variant> variants_of(const Shape& shape) {
  const int most = shape.swapped() ? (shape.width <= 64 ? kMaxCluster : 2) : (shape.width <= 128 ? 4 : 2);
  std::vector<Variant> variants;
  for (const int split : {1, 2, 3, 4, 6, 8}) {
    if (split <= (shape.relays() || shape.shifts() ? 1 : most)) variants.push_back({shape, split, 1});
  }
  if (!shape.swapped() && !shape.realigns()) variants.push_back({shape, 1, 2});
  return variants;
}

}  // namespace

std::map<std::string, Variant> variants() {
  std::map<std::string, Variant> named;
  for (const Instance& instance : all_instances()) {
    for (const Variant& variant : variants_of(instance.shape)) named.emplace(name_of(variant), variant);
  }
  return named;
}

void add_kernels(KernelTable& table) {
  for (const Instance& instance : all_instances()) {
    for (const Variant& variant : variants_of(instance.shape)) {
      table.push_back(std::make_unique<Row>(instance, variant));
    }
  }
}

}  // namespace gemm8::impl::sm90
