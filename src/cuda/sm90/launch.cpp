// Describes a product's operands to the TMA unit.
#include "cuda/common/driver.hpp"
#include "cuda/sm90/parameters.hpp"

namespace gemm8::impl::sm90 {
namespace {

// A matrix, or so many of them at a distance. Zero matrices make a map of two sides.
struct Stack {
  const Matrix& first;
  int64_t count;
  int64_t stride;
};

// Boxes of 128-byte rows are swizzled. Loads past an edge give zeros, and stores there are dropped.
CUtensorMap map_of(const Stack& stack, int box_rows, int box_cols,
                   CUtensorMapL2promotion fetch = CU_TENSOR_MAP_L2_PROMOTION_L2_256B) {
  static const auto encode = gpu::driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  const Matrix& matrix = stack.first;
  const int bytes = bytes_of(matrix.type);
  const auto all = []<class T>(T /*type*/, auto... values) { return std::array{static_cast<T>(values)...}; };
  const bool shared = stack.stride == 0;
  const auto sizes = all(cuuint64_t{}, matrix.cols, matrix.rows, shared ? 1 : stack.count);
  const auto pitches =
      all(cuuint64_t{}, matrix.row_stride * bytes, (shared ? matrix.rows * matrix.row_stride : stack.stride) * bytes);
  const auto box = all(cuuint32_t{}, box_cols, box_rows, 1);
  const auto steps = all(cuuint32_t{}, 1, 1, 1);
  CUtensorMap map;
  const CUresult result =
      encode(&map, bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16, stack.count > 0 ? 3 : 2,
             matrix.data, sizes.data(), pitches.data(), box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
             box_cols * bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE, fetch,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) fail(GEMM8_DEVICE_ERROR, "cannot describe a tensor to the GPU: driver error ", result);
  return map;
}

}  // namespace

template <class Scheduler>
void describe(CommonParameters<Scheduler>& p, const Config& config, const Schedule& schedule,
              const GroupedProduct& product, int fetch_bytes) {
  const gpu::TileShape& tile = schedule.tile;
  const GroupStrides& strides = product.strides;
  const int64_t groups = config.grouped() ? product.groups : 0;
  const Matrix& out = product.first.out;
  const int quad_bytes = 4 * bytes_of(out.type);
  p.schedule = schedule;
  p.layout = layout_of(config, schedule);
  p.stores_by_tma = !config.swapped() && !config.has_one_tile(tile.split) && suits_tma(out) && strides.out % 8 == 0 &&
                    (strides.out == 0 || strides.out >= out.rows * out.row_stride);
  p.stores_quads = out.has_aligned_rows(quad_bytes) && out.cols % 4 == 0 && strides.out % 4 == 0;
  p.product = product.first;

  if (config.gathering_warps() == 0) {  // a group's last tile may need only one warpgroup's rows
    p.activation = map_of({product.first.a, groups, strides.a}, config.grouped() ? 64 : tile.tokens, kBlockK);
  }
  if (!config.realigns()) {
    p.weight = map_of({product.first.w, groups, strides.w}, tile.channels / tile.multicast, kBlockK,
                      fetch_bytes == 128 ? CU_TENSOR_MAP_L2_PROMOTION_L2_128B : CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
  }
  if (p.stores_by_tma) {
    p.subtile = map_of({out, groups, strides.out}, 16, 64);
    if (config.width % 64 != 0) p.last_subtile = map_of({out, groups, strides.out}, 16, config.width % 64);
  }
}

template void describe(DenseParameters&, const Config&, const Schedule&, const GroupedProduct&, int);
template void describe(CommonParameters<gpu::GroupedScheduler>&, const Config&, const Schedule&, const GroupedProduct&,
                       int);

}  // namespace gemm8::impl::sm90
