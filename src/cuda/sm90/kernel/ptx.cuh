// Hopper's barrier, copy and cluster instructions. Shared memory is named by 32-bit addresses throughout.
#pragma once

#include <cuda.h>

#include "cuda/device/accesses.cuh"

namespace gemm8::impl::sm90 {

using namespace gpu::accesses;

// True in one lane of a converged warp, and always the same one.
__device__ __forceinline__ bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

// It wraps, and moves in steps of 32. Unlike the cycle counter, it does not follow the clock's throttling.
__device__ __forceinline__ uint32_t nanoseconds() {
  uint32_t time;
  asm volatile("mov.u32 %0, %%globaltimer_lo;" : "=r"(time));
  return time;
}

// Both are for a whole warpgroup.
template <int kRegisters>
__device__ __forceinline__ void release_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
__device__ __forceinline__ void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// ---- Clusters ----

// CTAs work together along x. The two of a pair lie along y, and each counts as a cluster of its own here.
// Volatile, so that each role reads it anew: a register that is kept across setmaxnreg may be spilled.
__device__ __forceinline__ int cluster_index() {
  int index;
  asm volatile("mov.u32 %0, %%clusterid.x;" : "=r"(index));
  return static_cast<int>(index * gridDim.y + blockIdx.y);
}

__device__ __forceinline__ int rank_in_cluster() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctaid.x;" : "=r"(rank));
  return rank;
}

// The same place in the shared memory of another CTA of the cluster.
__device__ __forceinline__ uint32_t in_cta(uint32_t address, int rank) {
  uint32_t mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

// Relaxed, because the releasing form waits for all of the thread's global writes as well.
__device__ __forceinline__ void cluster_arrive() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}
__device__ __forceinline__ void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

// Writes four sums to any CTA of the cluster, and counts their bytes on a barrier there.
template <class Sum>
__device__ __forceinline__ void send(uint32_t to, uint32_t barrier, const Sum* sums) {
  const auto bits = [&](int i) { return bit_cast<uint32_t>(sums[i]); };
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(to),
      "r"(barrier), "r"(bits(0)), "r"(bits(1)), "r"(bits(2)), "r"(bits(3))
      : "memory");
}

// ---- Barriers ----

__device__ __forceinline__ void init_barrier(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

__device__ __forceinline__ void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

__device__ __forceinline__ void arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// With `.release.cluster` this would cost a device-wide fence.
__device__ __forceinline__ void arrive_in_cluster(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

__device__ __forceinline__ void arrive_expecting(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

__device__ __forceinline__ bool has_completed(uint32_t barrier, uint32_t parity) {
  uint32_t completed;
  asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
               : "=r"(completed)
               : "r"(barrier), "r"(parity)
               : "memory");
  return completed != 0;
}

// A broken protocol traps after seconds in place of hanging the GPU. Earlier kernels may run for any time, so a wait
// that has grown long first waits for those, which is not counted. The trap is inside the asm, because __trap() in a
// mainloop makes the compiler spill.
__device__ __forceinline__ void wait_for_phase(uint32_t barrier, uint32_t parity) {
  asm volatile(
      "{ .reg .pred p; .reg .u32 tries;\n"
      "  mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
      "  @p bra done;\n"
      "  mov.u32 tries, 0;\n"
      "again:\n"
      "  mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
      "  @p bra done;\n"
      "  add.u32 tries, tries, 1;\n"
      "  setp.eq.u32 p, tries, 0x10000;\n"
      "  @p griddepcontrol.wait;\n"
      "  setp.lt.u32 p, tries, 0x4000000;\n"
      "  @p bra again;\n"
      "  trap;\n"
      "done: }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

__device__ __forceinline__ void sync_named(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

__device__ __forceinline__ void arrive_named(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// ---- TMA ----

__device__ __forceinline__ void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Where a box starts. A map of two sides has no groups. One of four is of packed MXFP4, and counts in patches.
struct Corner {
  int col;
  int row;
  int group;

  __device__ __forceinline__ Corner below(int64_t rows) const { return {col, row + static_cast<int>(rows), group}; }
  __device__ __forceinline__ Corner in_patches() const { return {col >> 5, row >> 5, group}; }
};

// A multicast writes the same place, and signals the same barrier, in both CTAs of the cluster.
template <int kSides, bool kMulticast = false>
__device__ __forceinline__ void load_box(uint32_t to, const CUtensorMap& map, Corner at, uint32_t barrier,
                                         uint64_t policy) {
#define GEMM8_LOAD_BOX(sides, corner, multicast, mask)                                                            \
  asm volatile("cp.async.bulk.tensor." sides ".shared::cluster.global.mbarrier::complete_tx::bytes" multicast     \
               ".L2::cache_hint [%0], [%1, " corner "], [%5], " mask "%7;" ::"r"(to),                             \
               "l"(&map), "r"(at.col), "r"(at.row), "r"(at.group), "r"(barrier), "h"(uint16_t{0b11}), "l"(policy) \
               : "memory")
  if constexpr (kSides == 2 && !kMulticast) GEMM8_LOAD_BOX("2d", "{%2, %3}", "", "");
  if constexpr (kSides == 3 && !kMulticast) GEMM8_LOAD_BOX("3d", "{%2, %3, %4}", "", "");
  if constexpr (kSides == 2 && kMulticast) GEMM8_LOAD_BOX("2d", "{%2, %3}", ".multicast::cluster", "%6, ");
  if constexpr (kSides == 3 && kMulticast) GEMM8_LOAD_BOX("3d", "{%2, %3, %4}", ".multicast::cluster", "%6, ");
  if constexpr (kSides == 4) {
    at = at.in_patches();
    GEMM8_LOAD_BOX("4d", "{0, %2, %3, %4}", "", "");
  }
#undef GEMM8_LOAD_BOX
}

template <int kSides>
__device__ __forceinline__ void prefetch_box(const CUtensorMap& map, Corner at) {
  if constexpr (kSides == 2) {
    asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map), "r"(at.col), "r"(at.row));
  } else if constexpr (kSides == 4) {
    at = at.in_patches();
    asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {0, %1, %2, %3}];" ::"l"(&map), "r"(at.col),
                 "r"(at.row), "r"(at.group));
  } else {
    asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map), "r"(at.col), "r"(at.row),
                 "r"(at.group));
  }
}

template <int kSides>
__device__ __forceinline__ void store_box(const CUtensorMap& map, Corner at, uint32_t from) {
  if constexpr (kSides == 2) {
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(&map), "r"(at.col),
                 "r"(at.row), "r"(from)
                 : "memory");
  } else {
    asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&map),
                 "r"(at.col), "r"(at.row), "r"(at.group), "r"(from)
                 : "memory");
  }
}

__device__ __forceinline__ void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until this thread's stores have read their shared memory, but for the last kPending groups.
template <int kPending>
__device__ __forceinline__ void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// Each thread that wrote shared memory owes this before TMA reads it.
__device__ __forceinline__ void fence_before_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// ---- Small copies ----

__device__ __forceinline__ void arrive_when_copied(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// What this lane's counterpart among lanes 4 x `quad` to 4 x `quad` + 3 holds.
__device__ __forceinline__ uint32_t from_quad(uint32_t value, int quad) {
  asm volatile("shfl.sync.idx.b32 %0, %0, %1, 0x031f, 0xffffffff;" : "+r"(value) : "r"(4 * quad));
  return value;
}

// Of an 8x8 matrix of 16-bit elements, each of whose rows lies in four lanes.
__device__ __forceinline__ uint32_t transposed(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// Four 8x8 matrices of 16-bit elements. Each lane gives the address of one row.
__device__ __forceinline__ void store_matrices(uint32_t row, const uint32_t* packed) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(packed[0]),
               "r"(packed[1]), "r"(packed[2]), "r"(packed[3])
               : "memory");
}

}  // namespace gemm8::impl::sm90
