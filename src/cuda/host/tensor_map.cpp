#include "cuda/host/tensor_map.hpp"

#include <array>
#include <bit>

#include "cuda/host/driver.hpp"

namespace gemm8::impl::gpu {

namespace {

// The sides go from the innermost. Pitches count bytes.
CUtensorMap encoded(void* data, CUtensorMapDataType type, int sides, const std::array<int64_t, 4>& sizes,
                    const std::array<int64_t, 3>& pitches, const std::array<int, 4>& box, bool swizzles,
                    int fetch_bytes) {
  static const auto encode = gpu::driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  constexpr std::array<cuuint32_t, 4> kSteps{1, 1, 1, 1};
  CUtensorMap map;
  const CUresult result = encode(
      &map, type, sides, data, std::bit_cast<std::array<cuuint64_t, 4>>(sizes).data(),
      std::bit_cast<std::array<cuuint64_t, 3>>(pitches).data(), std::bit_cast<std::array<cuuint32_t, 4>>(box).data(),
      kSteps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzles ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
      fetch_bytes == 128 ? CU_TENSOR_MAP_L2_PROMOTION_L2_128B : CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) fail(GEMM8_DEVICE_ERROR, "cannot describe a tensor to the GPU: driver error ", result);
  return map;
}

}  // namespace

CUtensorMap map_of(const Stack& stack, int box_rows, int box_cols, int fetch_bytes) {
  const Matrix matrix = stack.first.stored();
  const int bytes = bytes_of(matrix.type);
  const int64_t count = stack.stride == 0 ? 1 : stack.count;
  const int64_t pitch = matrix.row_stride * bytes;
  const int64_t stride = stack.stride == 0 ? matrix.rows * pitch : stack.stride * bytes;
  if (stack.first.type == Type::kMxfp4) {  // a box's side has at most 256 elements
    using mxfp4::kPatchBytes;
    return encoded(matrix.data, CU_TENSOR_MAP_DATA_TYPE_UINT32, 4,
                   {kPatchBytes / 4, matrix.cols / kPatchBytes, matrix.rows, count}, {kPatchBytes, pitch, stride},
                   {kPatchBytes / 4, box_cols / mxfp4::kGroup, box_rows / mxfp4::kStripRows, 1}, false, fetch_bytes);
  }
  return encoded(matrix.data, bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16,
                 stack.count > 0 ? 3 : 2, {matrix.cols, matrix.rows, count}, {pitch, stride}, {box_cols, box_rows, 1},
                 box_cols * bytes == 128, fetch_bytes);
}

}  // namespace gemm8::impl::gpu
