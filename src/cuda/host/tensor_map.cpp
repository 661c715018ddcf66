#include "cuda/host/tensor_map.hpp"

#include <array>

#include "cuda/host/driver.hpp"

namespace gemm8::impl::gpu {

CUtensorMap map_of(const Stack& stack, int box_rows, int box_cols, int fetch_bytes) {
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
             box_cols * bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
             fetch_bytes == 128 ? CU_TENSOR_MAP_L2_PROMOTION_L2_128B : CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) fail(GEMM8_DEVICE_ERROR, "cannot describe a tensor to the GPU: driver error ", result);
  return map;
}

}  // namespace gemm8::impl::gpu
