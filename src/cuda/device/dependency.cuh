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

// Calls work(true) after the wait. In a model, a short kernel's instructions have left the caches since its last
// launch, and fetching them can take longer than running them. So if it `rehearses`, it first calls work(false), which
// must take the same path, but touch no global memory.
template <class Work>
__device__ __forceinline__ void wait_and_run(bool rehearses, const Work& work) {
#pragma unroll 1
  for (int real = rehearses ? 0 : 1;; real = 1) {
    asm volatile("" : "+r"(real));  // so that there is only one copy of the work
    if (real != 0) wait_for_earlier_kernels();
    work(real != 0);
    if (real != 0) return;
  }
}

// The next kernel may start once one thread of every block has called this, or the block has ended.
__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Between a thread's wait and its let_next_kernel_start. The next kernel may then read what this one waited for, and
// what the thread has written, before its own wait. It also waits for the warp's loads, so it is cheapest in an idle
// warp.
__device__ __forceinline__ void release_to_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.release.gpu;" ::: "memory");
#endif
}

__device__ __forceinline__ void let_next_kernel_read() {
  release_to_next_kernel();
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
