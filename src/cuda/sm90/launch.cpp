// Describes a product's operands to the TMA unit, and launches a kernel on them.
#include "cuda/common/launch.hpp"

#include <cudaTypedefs.h>

#include "cuda/sm90/parameters.hpp"

namespace gemm8::impl::sm90 {
namespace {

// Looked up, not linked, so that the library loads where there is no driver.
PFN_cuTensorMapEncodeTiled_v12000 find_encoder() {
  void* entry = nullptr;
  gpu::check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &entry, 12000, cudaEnableDefault),
             "cannot reach the CUDA driver");
  if (entry == nullptr) fail(GEMM8_NO_DEVICE, "the CUDA driver is too old: it lacks cuTensorMapEncodeTiled");
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(entry);
}

// Boxes of 128-byte rows are swizzled. Loads past an edge give zeros, and stores there are dropped.
void describe(CUtensorMap& map, const Matrix& matrix, int box_rows, int box_cols,
              CUtensorMapL2promotion fetch = CU_TENSOR_MAP_L2_PROMOTION_L2_256B) {
  static const auto encode = find_encoder();
  const int bytes = bytes_of(matrix.type);
  const std::array<cuuint64_t, 2> sizes{static_cast<cuuint64_t>(matrix.cols), static_cast<cuuint64_t>(matrix.rows)};
  const auto pitch = static_cast<cuuint64_t>(matrix.row_stride * bytes);
  const std::array<cuuint32_t, 2> box{static_cast<cuuint32_t>(box_cols), static_cast<cuuint32_t>(box_rows)};
  const std::array<cuuint32_t, 2> steps{1, 1};
  const auto attempt = [&] {
    return encode(&map, bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, matrix.data,
                  sizes.data(), &pitch, box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
                  box_cols * bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE, fetch,
                  CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult result = attempt();
  if (result == CUDA_ERROR_INVALID_CONTEXT) {  // this thread's first CUDA work: the runtime binds its context lazily
    int device = 0;
    gpu::check(cudaGetDevice(&device), "cannot find the current device");
    gpu::check(cudaSetDevice(device), "cannot use the current device");
    result = attempt();
  }
  if (result != CUDA_SUCCESS) fail(GEMM8_DEVICE_ERROR, "cannot describe a tensor to the GPU: driver error ", result);
}

}  // namespace

void launch(const Instance& instance, const Schedule& schedule, const Product& product, const Context& context) {
  const Shape& shape = instance.shape;
  const Matrix& out = product.out;
  Parameters parameters{};
  parameters.schedule = schedule;
  parameters.tiling = tiling_of(shape, schedule, product);
  parameters.layout = layout_of(shape, schedule);
  parameters.depth_shares = {static_cast<int>(ceil_div(product.k(), kStageDepth)), schedule.split};
  parameters.token_shares = {schedule.tokens, schedule.split};
  parameters.stores_by_tma = !shape.swapped() && schedule.split == 1 && suits_tma(out);
  parameters.stores_quads = out.has_aligned_rows(4 * bytes_of(out.type)) && out.cols % 4 == 0;
  // A weight that is read once should not push the activation and the results out of L2.
  parameters.weight_policy = product.m() <= schedule.tokens * schedule.pair ? kEvictFirst : kEvictNormal;
  parameters.product = product;

  describe(parameters.activation, product.a, schedule.tokens, kStageDepth);
  if (!shape.realigns) {
    // Where memory is the limit, fetching 256 bytes for each 128 costs 3%.
    describe(parameters.weight, product.w, schedule.channels / schedule.pair, kStageDepth,
             shape.swapped() ? CU_TENSOR_MAP_L2_PROMOTION_L2_128B : CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
  }
  if (parameters.stores_by_tma) {
    describe(parameters.slab, out, 16, 64);
    if (shape.width % 64 != 0) describe(parameters.last_slab, out, 16, shape.width % 64);
  }
  const gpu::Grid grid{dim3(schedule.clusters * schedule.cluster()), shape.threads(), parameters.layout.total,
                       schedule.cluster()};
  gpu::launch(instance.kernel, grid, context, parameters);
}

}  // namespace gemm8::impl::sm90
