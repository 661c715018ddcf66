// The kernels that come before a grouped GEMM: they turn ids or offsets into a table of tiles.
//
// An expert layer's one launch has two kinds of block. The first few sort the slots by expert, and the rest quantize x,
// or shuffle its codes.
// Each sorting block counts all slots, so that none waits for another and the workspace needs no clearing. It then
// places its own share of them. Where many slots are all the work, a launch before it counts each share once.
#include <cub/block/block_scan.cuh>

#include "cuda/device/dependency.cuh"
#include "cuda/host/launch.hpp"
#include "cuda/ops/experts/stages.hpp"
#include "cuda/ops/operators.hpp"
#include "cuda/ops/quantize/fragment.cuh"

namespace gemm8::impl::gpu {
namespace {

constexpr int kThreads = 512;  // and so many experts are counted at a time
constexpr int kFragments = 2;  // that a thread quantizes
constexpr int kIdsAtOnce = 8;

// Gives the sum over the threads before this one and over all earlier calls, which `total` carries.
__device__ __forceinline__ uint64_t running_sum(uint64_t value, uint64_t& total) {
  using Scan = cub::BlockScan<uint64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  uint64_t sum;
  Scan(storage).ExclusiveSum(value, value, sum);
  value += total;
  total += sum;
  return value;
}

__device__ __forceinline__ void write_bands(const BandTable& table, const Band& group, int tile_rows) {
  for (int index = 0; index < tile_rows; ++index) {
    table.bands[group.first_tile_row + index] = band_in(group, index, table.cluster_tokens);
  }
}

__device__ __forceinline__ void write_count(const BandTable& table, int tile_rows) {
  if (threadIdx.x <= kTileCounters) table.count[threadIdx.x] = threadIdx.x == 0 ? tile_rows : 0;
}

struct Dispatch {
  Routing routing;
  Divisor slots_per_token{1};
  int slots;
  bool many_dense_ids;
  bool rehearses;
  int sorters;  // blocks
  int share;    // of the slots, for each
  int* counts;  // of each share and expert, if they have been counted
  int* token_of_row;
  int* row_of_slot;
  BandTable table;
  Quantization quantization;
  Divisor team_warps{1};  // that take one token
  int teams;              // in a block
  Divisor pieces{1};      // of 16 codes, in a shuffled row
};

// Calls visit(slot, expert) for the slots from `first` to `end`, with several loads in flight. Unless it is `real`, it
// reads nothing, and every id is -1.
template <int kAtOnce, class Load, class Map, class Visit>
__device__ __forceinline__ void for_each_slot(bool real, unsigned first, unsigned end, const Load& load, const Map& map,
                                              const Visit& visit) {
  for (unsigned slot = first + threadIdx.x; slot < end; slot += kAtOnce * kThreads) {
    int experts[kAtOnce];
    using Id = decltype(load(slot));
    Id ids[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) ids[i] = real ? load(min(slot + i * kThreads, end - 1)) : ~Id{};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) experts[i] = map(ids[i]);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (slot + i * kThreads < end) visit(static_cast<int>(slot + i * kThreads), experts[i]);
    }
  }
}

// The same for ids in any layout.
template <int kAtOnce = 1, class Visit>
__device__ __forceinline__ void for_each_slot(const Dispatch& p, bool real, int first, int end, const Visit& visit) {
  const auto load = [&](unsigned slot) {
    const Place place = p.slots_per_token.split(slot);
    return p.routing.id_of(place.row, place.piece);
  };
  for_each_slot<kAtOnce>(
      real, first, end, load, [&](int64_t id) { return p.routing.expert_for(id); }, visit);
}

// Every sorting block reads all ids, so the usual kinds have loops of a few instructions an id.
template <class Id, class Visit>
__device__ __forceinline__ void for_each_dense_slot(const Dispatch& p, bool real, const Visit& visit) {
  using Unsigned = std::make_unsigned_t<Id>;
  const Routing& routing = p.routing;
  const auto load = [&](unsigned slot) { return static_cast<const Unsigned*>(routing.ids.data)[slot]; };
  const auto held = [&](auto id) {
    id -= static_cast<unsigned>(routing.first_expert);
    return id < static_cast<unsigned>(routing.experts) ? static_cast<int>(id) : -1;
  };
  if (routing.expert_map.type == Type::kAbsent) return for_each_slot<kIdsAtOnce>(real, 0, p.slots, load, held, visit);
  const auto mapped = [&](Unsigned id) {
    const auto* map = static_cast<const unsigned*>(routing.expert_map.data);
    return held(id < static_cast<unsigned>(routing.mapped_ids) ? map[id] : ~0U);
  };
  for_each_slot<kIdsAtOnce>(real, 0, p.slots, load, mapped, visit);
}

// A block counts one share's slots, for kThreads experts.
__global__ void __launch_bounds__(kThreads) count_kernel(const __grid_constant__ Dispatch p) {
  __shared__ int counts[kThreads];
  let_next_kernel_start();
  const int first_slot = static_cast<int>(blockIdx.y) * p.share;
  const int64_t first = int64_t{blockIdx.x} * kThreads;
  counts[threadIdx.x] = 0;
  __syncthreads();
  wait_for_earlier_kernels();
  for_each_slot<4>(p, true, first_slot, first_slot + min(p.share, p.slots - first_slot), [&](int /*slot*/, int expert) {
    if (expert >= first && expert < first + kThreads) atomicAdd(&counts[expert - first], 1);
  });
  __syncthreads();
  if (first + threadIdx.x < p.routing.experts)
    p.counts[blockIdx.y * p.routing.experts + first + threadIdx.x] = counts[threadIdx.x];
}

// Gives an expert's slots before this block's share, and its others.
__device__ __forceinline__ int2 add_counts(const Dispatch& p, int expert) {
  int2 sums{};
#pragma unroll 16
  for (int share = 0; share < kMostSorters; ++share) {
    const int count =
        share < p.sorters && expert < p.routing.experts ? p.counts[share * p.routing.experts + expert] : 0;
    (share < blockIdx.x ? sums.x : sums.y) += count;
  }
  return sums;
}

__device__ __forceinline__ void sort_slots(const Dispatch& p, bool real) {
  __shared__ int counts[2][kThreads];  // of the slots before this block's share, and of the rest
  int(&next_row)[kThreads] = counts[0];
  const int first_slot = static_cast<int>(blockIdx.x) * p.share;
  const int end_slot = first_slot + min(p.share, p.slots - first_slot);
  uint64_t total = 0;  // tile rows in the high half, and rows in the low
  for (int first = 0;; first += kThreads) {
    const auto in_window = [&](int expert) { return static_cast<unsigned>(expert - first) < kThreads; };
    counts[0][threadIdx.x] = counts[1][threadIdx.x] = 0;
    __syncthreads();
    if (real && threadIdx.x == kThreads - 1) let_next_kernel_read();
    const auto count = [&](int slot, int expert) {
      if (in_window(expert)) atomicAdd(&counts[slot < first_slot ? 0 : 1][expert - first], 1);
    };
    if (p.counts != nullptr) {
      const int2 sums = add_counts(p, first + static_cast<int>(threadIdx.x));
      counts[0][threadIdx.x] = sums.x, counts[1][threadIdx.x] = sums.y;
    } else if (!p.many_dense_ids) {
      for_each_slot(p, real, 0, p.slots, count);
    } else {
      p.routing.ids.type == Type::kInt32 ? for_each_dense_slot<int32_t>(p, real, count)
                                         : for_each_dense_slot<int64_t>(p, real, count);
    }
    __syncthreads();

    const int rows = counts[0][threadIdx.x] + counts[1][threadIdx.x];
    const int tile_rows = ceil_div(rows, p.table.cluster_tokens);
    const uint64_t before = running_sum(static_cast<uint64_t>(tile_rows) << 32 | rows, total);
    const Band group{first + static_cast<int>(threadIdx.x), static_cast<int>(before), rows,
                     static_cast<int>(before >> 32)};
    next_row[threadIdx.x] += group.first_token;
    __syncthreads();

    for_each_slot(p, real, first_slot, end_slot, [&](int slot, int expert) {
      if (real && expert < 0) p.row_of_slot[slot] = -1;
      if (!real || !in_window(expert)) return;
      const int row = atomicAdd(&next_row[expert - first], 1);
      p.row_of_slot[slot] = row;
      p.token_of_row[row] = p.slots_per_token.split(slot).row;
    });
    if (real && blockIdx.x == 0) write_bands(p.table, group, tile_rows);
    if (first + kThreads >= p.routing.experts) break;
    __syncthreads();
  }
  if (real && blockIdx.x == 0) write_count(p.table, static_cast<int>(total >> 32));
  if (!real) __syncthreads();
}

// A team of whole warps holds a token in its registers.
template <Type kType, bool kShuffles>
__device__ __forceinline__ void quantize_tokens(const Dispatch& p) {
  const Quantization& problem = p.quantization;
  const auto [team, warp] = p.team_warps.split(threadIdx.x / 32);
  const int lane = static_cast<int>(threadIdx.x % 32);
  const int64_t token = team < p.teams ? int64_t{blockIdx.x - p.sorters} * p.teams + team : problem.x.rows;
  Spot spots[kFragments];
  Fragment<kType> fragments[kFragments];
#pragma unroll
  for (int i = 0; i < kFragments; ++i) {
    spots[i] = Fragment<kType>::locate(problem.x, token, 32 * (i * p.team_warps.value() + warp) + lane);
  }
  wait_for_earlier_kernels();
  let_next_kernel_start();
#pragma unroll
  for (int i = 0; i < kFragments; ++i) fragments[i].load(problem.x, spots[i]);
  const auto encode = [&](int i, const Quotient& quotient) {
    if constexpr (kShuffles) return fragments[i].encode_shuffled(quotient, problem.codes, spots[i]);
    fragments[i].encode(quotient, problem.codes, spots[i]);
  };

  if (!needs_whole_rows(problem)) {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) encode(i, Quotient(fragments[i].cell_scale(problem, spots[i])));
    return;
  }
  const uint32_t of_warp = across_warps(lanes_max(max(fragments[0].largest(), fragments[1].largest()), 32));
  const float scale =
      problem.scale_for(__uint_as_float(lanes_max(p.team_warps.split(lane).row == team ? of_warp : 0, 32)));
  if (warp == 0 && lane == 0 && token < problem.x.rows) problem.scales.at(token) = scale;
  const Quotient quotient(scale);
#pragma unroll
  for (int i = 0; i < kFragments; ++i) encode(i, quotient);
}

// From the codes in `quantization.x`, which may be the result's own memory.
__device__ __forceinline__ void shuffle_tokens(const Dispatch& p) {
  const Matrix& from = p.quantization.x;
  const Matrix& to = p.quantization.codes;
  const auto [token, piece] = p.pieces.split(int64_t{blockIdx.x - p.sorters} * kThreads + threadIdx.x);
  wait_for_earlier_kernels();
  let_next_kernel_start();
  uint4 codes{};
  if (token < from.rows && 16 * piece < from.cols) {
    codes = static_cast<const uint4*>(advanced(from.data, from.type, token * from.row_stride))[piece];
  }
  __syncwarp();
  if (token < from.rows) store_shuffled(advanced(to.data, to.type, token * to.row_stride), 16 * piece, codes);
}

template <Type kType, bool kShuffles>
__global__ void __launch_bounds__(kThreads, kType == Type::kFloat32 ? 2 : 3)
    dispatch_kernel(const __grid_constant__ Dispatch p) {
  if (blockIdx.x < p.sorters) return wait_and_run(p.rehearses, [&](bool real) { sort_slots(p, real); });
  if constexpr (kType == Type::kFp8) {
    shuffle_tokens(p);
  } else {
    quantize_tokens<kType, kShuffles>(p);
  }
}

struct Offsets {
  Vector ends;
  int groups;
  int rows;
  BandTable table;
};

// An offset that falls counts as the highest before it, so groups never overlap.
__global__ void __launch_bounds__(kThreads) offsets_kernel(const __grid_constant__ Offsets p) {
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  let_next_kernel_start();
  wait_for_earlier_kernels();
  uint64_t total = 0;
  int highest = 0;
  for (int first = 0; first < p.groups; first += kThreads) {
    const int group = first + static_cast<int>(threadIdx.x);
    const int end = min(max(p.ends.int32_at(min(group, p.groups - 1)), highest), p.rows);
    int begin;
    Scan(storage).ExclusiveScan(
        end, begin, int{highest}, [](int a, int b) { return max(a, b); }, highest);
    const int rows = max(end - begin, 0);
    const int tile_rows = ceil_div(rows, p.table.cluster_tokens);
    write_bands(p.table, {group, begin, rows, static_cast<int>(running_sum(tile_rows, total))}, tile_rows);
    __syncthreads();
  }
  write_count(p.table, static_cast<int>(total));
}

// Whether the ids are contiguous, and 32 bits serve for all that turns them into experts.
bool has_dense_ids(const Routing& routing) {
  const Matrix& ids = routing.ids;
  const Vector& map = routing.expert_map;
  return ids.type != Type::kAbsent && ids.col_stride == 1 && (ids.rows == 1 || ids.row_stride == ids.cols) &&
         routing.first_expert >= 0 && routing.first_expert <= INT32_MAX - routing.experts &&
         (map.type == Type::kAbsent || (map.type == Type::kInt32 && map.stride == 1));
}

void sort_and_shuffle(Dispatch& p, const Matrix& from, const Matrix& to, const Context& context) {
  p.quantization.x = from;
  p.quantization.codes = to;
  p.pieces = Divisor(to.row_stride / 16);
  const dim3 blocks(p.sorters + ceil_div(from.rows * p.pieces.value(), kThreads));
  launch(dispatch_kernel<Type::kFp8, true>, {.blocks = blocks, .threads = kThreads, .among_gemms = is_small(from)},
         context, p);
}

}  // namespace

void shuffle_codes(const Matrix& from, const Matrix& to, const Context& context) {
  Dispatch p{};
  sort_and_shuffle(p, from, to, context);
}

void dispatch(const ExpertLayer& layer, const ExpertBuffers& buffers, const Context& context) {
  Dispatch p{};
  p.routing = layer.routing;
  p.slots_per_token = Divisor(std::max<int64_t>(layer.routing.slots(), 1));
  p.slots = static_cast<int>(buffers.results.rows);
  p.many_dense_ids = p.slots > kThreads && has_dense_ids(layer.routing);
  p.share = static_cast<int>(std::max<int64_t>(ceil_div(int64_t{p.slots}, kMostSorters * kThreads), 1)) * kThreads;
  p.sorters = static_cast<int>(std::max<int64_t>(ceil_div(int64_t{p.slots}, p.share), 1));
  p.rehearses = p.sorters <= 4;
  p.token_of_row = buffers.token_of_row;
  p.row_of_slot = buffers.row_of_slot;
  p.table = buffers.table;
  p.quantization.x = layer.x;
  p.quantization.codes = buffers.codes;
  p.quantization.scales = buffers.code_scales;
  p.quantization.dynamic = layer.dynamic;

  const int64_t team_warps = ceil_div(layer.hidden(), 32 * kFragments * kFragmentLength);
  int64_t quantizers = 0;
  const Matrix* codes = &buffers.codes;
  if (is_code(layer.x.type) && layer.x.has_aligned_rows()) {
    codes = &layer.x;
  } else if (is_code(layer.x.type)) {
    copy_codes(layer.x, buffers.codes, context);
  } else if (!is_dense(p.quantization) || team_warps > kThreads / 32) {
    quantize(p.quantization, context);
  } else {  // a few tokens are spread over the multiprocessors
    const int64_t wanted = ceil_div(layer.tokens(), context.hardware.multiprocessors);
    p.team_warps = Divisor(team_warps);
    p.teams = static_cast<int>(std::min(kThreads / 32 / team_warps, wanted));
    quantizers = ceil_div(layer.tokens(), p.teams);
  }
  if (quantizers == 0 && p.slots > kManySlots) {
    p.counts = buffers.counts;
    launch(count_kernel, {dim3(ceil_div(layer.routing.experts, kThreads), p.sorters), kThreads}, context, p);
  }
  if (buffers.shuffled && quantizers == 0) return sort_and_shuffle(p, *codes, buffers.codes, context);
  const auto kernel = with_float_type(layer.x.type, [&](auto type) {
    return buffers.shuffled ? dispatch_kernel<type(), true> : dispatch_kernel<type(), false>;
  });
  launch(kernel, {.blocks = dim3(p.sorters + quantizers), .threads = kThreads, .among_gemms = is_small(layer.x)},
         context, p);
}

void fill_table(const GroupedGemm& gemm, const BandTable& table, const Context& context) {
  launch(offsets_kernel, {.blocks = 1, .threads = kThreads, .among_gemms = true}, context,
         Offsets{gemm.offsets, static_cast<int>(gemm.groups), static_cast<int>(gemm.first.m()), table});
}

}  // namespace gemm8::impl::gpu
