// Stands in for what an engine launches between a layer's first two GEMMs: kernels that let no other start early, and
// that read a cache of keys and values.
#include <cstdint>

namespace calibrate {
namespace {

__global__ void read(const uint4* cache, int64_t count, uint4* never) {
  unsigned sum = 0;
#pragma unroll 8
  for (int64_t i = blockIdx.x * 256L + threadIdx.x; i < count; i += gridDim.x * 256L) sum |= __ldcg(cache + i).x;
  if (sum == 1) never->x = sum;
}

}  // namespace

void attend(void* cache, int64_t bytes, void* stream) {
  auto* const vectors = static_cast<uint4*>(cache);
  auto* const queue = static_cast<cudaStream_t>(stream);
  read<<<16, 256, 0, queue>>>(vectors, 4096, vectors);
  read<<<528, 256, 0, queue>>>(vectors, bytes / 16, vectors);
  read<<<16, 256, 0, queue>>>(vectors, 4096, vectors);
}

}  // namespace calibrate
