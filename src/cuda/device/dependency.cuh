// Programmatic dependent launch. Every kernel may start while earlier ones still run, so:
//  - each thread calls wait_for_earlier_kernels before it reads an input or writes any global memory; only a weight
//    that the caller has promised to be constant, and its scales, may be read sooner, and whatever the kernel before
//    waited for, if that calls let_next_kernel_read after its wait;
//  - some thread of every grid calls it, so that a grid's end implies the end of all before it;
//  - no input is read through `const __restrict__` or __ldg: the compiler hoists such loads above the wait.
#pragma once

namespace gemm8::impl::gpu {

__device__ __forceinline__ void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next kernel may start once one thread of every block has called this, or the block has ended.
__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// The same, after this thread's wait. The next kernel may then read what this one waited for, before its own wait.
__device__ __forceinline__ void let_next_kernel_read() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.release.gpu;" ::: "memory");
#endif
  let_next_kernel_start();
}

// For a kernel that writes a GEMM's scales. After Hopper, cuBLASLt may read those before its own wait.
__device__ __forceinline__ void let_gemm_start() {
#if __CUDA_ARCH__ == 900
  let_next_kernel_start();
#endif
}

// Safe before the wait, whoever writes the address: the L2 cache is coherent.
__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

}  // namespace gemm8::impl::gpu
