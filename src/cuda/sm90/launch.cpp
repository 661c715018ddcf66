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

struct Side {
  int64_t size;
  int64_t stride;  // in elements
  int box;
};

// The first side is contiguous. Boxes of 128-byte rows are swizzled. Loads past an edge give zeros, and stores there
// are dropped.
void describe(CUtensorMap& map, void* data, int bytes, std::initializer_list<Side> sides,
              CUtensorMapL2promotion fetch = CU_TENSOR_MAP_L2_PROMOTION_L2_256B) {
  static const auto encode = find_encoder();
  constexpr std::array<cuuint32_t, 4> kSteps{1, 1, 1, 1};
  std::array<cuuint64_t, 4> sizes{};
  std::array<cuuint64_t, 4> pitches{};
  std::array<cuuint32_t, 4> box{};
  cuuint32_t rank = 0;
  for (const Side& side : sides) {
    sizes.at(rank) = side.size;
    pitches.at(rank) = side.stride * bytes;
    box.at(rank++) = side.box;
  }
  const auto attempt = [&] {
    return encode(&map, bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16, rank, data,
                  sizes.data(), &pitches[1], box.data(), kSteps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
                  box[0] * bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE, fetch,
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

void describe(CUtensorMap& map, const Matrix& matrix, int box_rows, int box_cols,
              CUtensorMapL2promotion fetch = CU_TENSOR_MAP_L2_PROMOTION_L2_256B) {
  describe(map, matrix.data, bytes_of(matrix.type),
           {{matrix.cols, 1, box_cols}, {matrix.rows, matrix.row_stride, box_rows}}, fetch);
}

// The activation's sides are K, a band's tokens, the two bands, and the token that a tile starts at.
void describe_shifting(Parameters& p) {
  const Matrix& a = p.product.a;
  const Matrix& out = p.product.out;
  describe(p.spread_activation, a.data, 1,
           {{a.cols, 1, kStageDepth},
            {64, 8 * a.row_stride, 64},
            {2, 4 * a.row_stride, 2},
            {p.shifting.last_set + 4, a.row_stride, 1}});
  describe(p.slab, static_cast<uint16_t*>(out.data) - p.shifting.skew, 2,
           {{p.shifting.lead_in(7) + out.cols, 1, 64}, {ceil_div(out.rows, 8), 8 * out.row_stride, 16}});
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
  parameters.stores_by_tma = !shape.reduces(schedule.split) && !shape.shifts() && suits_tma(out);
  parameters.stores_quads = out.has_aligned_rows(4 * bytes_of(out.type)) && out.cols % 4 == 0;
  // A weight that is read once should not push the activation and the results out of L2.
  parameters.weight_policy = product.m() <= schedule.tokens * schedule.pair ? kEvictFirst : kEvictNormal;
  parameters.product = product;

  describe(parameters.activation, product.a, schedule.tokens, kStageDepth);
  if (!shape.realigns()) {
    // Where memory is the limit, fetching 256 bytes for each 128 costs 3%.
    describe(parameters.weight, product.w, (schedule.channels + shape.spare_channels()) / schedule.pair, kStageDepth,
             shape.swapped() ? CU_TENSOR_MAP_L2_PROMOTION_L2_128B : CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
  }
  if (parameters.stores_by_tma) {
    describe(parameters.slab, out, 16, 64);
    if (shape.width % 64 != 0) describe(parameters.last_slab, out, 16, shape.width % 64);
  }
  if (shape.shifts()) {
    parameters.shifting = shifting_of(shape, schedule, product);
    describe_shifting(parameters);
  }
  const gpu::Grid grid{dim3(schedule.clusters * schedule.cluster()), shape.threads(), parameters.layout.total,
                       schedule.cluster()};
  gpu::launch(instance.kernel, grid, context, parameters);
}

}  // namespace gemm8::impl::sm90
