#include "cpu/common/dense.hpp"

#include <algorithm>

#include "core/experts.hpp"

namespace gemm8::impl::cpu {
namespace {

// With block scales over `a`, the rows lie in one block or start one.
Product rows_of(Product product, int64_t first, int64_t count) {
  product.a.data = advanced(product.a.data, product.a.type, product.a.offset(first, 0));
  product.out.data = advanced(product.out.data, product.out.type, product.out.offset(first, 0));
  product.scale_a.data += (first >> product.scale_a.row_shift()) * product.scale_a.row_stride;
  product.a.rows = product.out.rows = count;
  return product;
}

}  // namespace

const Kernel& Dense::fastest(const Product& product, const Hardware& hardware) const {
  const auto time = [&](const auto& kernel) {
    return kernel->declines(product, hardware) == nullptr ? kernel->estimate(product, hardware) : INFINITY;
  };
  return **std::ranges::min_element(table_, {}, time);
}

size_t Dense::workspace_bytes(const Product& product, const Hardware& hardware) const {
  size_t bytes = 0;
  for (const auto& kernel : table_) bytes = std::max(bytes, kernel->workspace_bound(product, hardware));
  return bytes;
}

void Dense::run(const Product& product, int64_t first, int64_t end, const Context& context) const {
  while (first < end) {
    const bool inside_block = product.scale_a.granularity == Granularity::kBlock && first % kCell != 0;
    const Product part = rows_of(product, first, (inside_block ? std::min(end, round_up(first, kCell)) : end) - first);
    fastest(part, context.hardware).launch(part, context);
    first += part.m();
  }
}

}  // namespace gemm8::impl::cpu
