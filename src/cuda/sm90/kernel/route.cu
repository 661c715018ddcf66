// An expert layer's add, norm, quantizer, router and top-k in one launch.
//
// The eight CTAs of a cluster each keep an eighth of the router weight's columns in shared memory, and own one or two
// tokens in each pass:
//
//   4 warps   multiply those columns of the cluster's tokens by the weight's, and send the sums to the tokens' owners
//   4 warps   each add one token's sums in the order of K, and pick its experts. Two take the even passes.
//   8 warps   normalize and quantize the CTA's own tokens, and send each CTA its columns of them. Without a norm, one
//             warp loads this CTA's columns instead.
//
// Columns and sums have two buffers. Once every owner has read a pass's sums, both of its buffers are free in all CTAs.
#include "cuda/device/mma_halves.cuh"
#include "cuda/device/top_k.cuh"
#include "cuda/ops/quantize/fragment.cuh"
#include "cuda/sm90/kernel/ptx.cuh"
#include "cuda/sm90/kernel/route.hpp"

namespace gemm8::impl::sm90::routing {
namespace {

// The place of a 16-byte vector among rows of 128 bytes, under TMA's swizzle. Eight rows' then meet different banks.
__device__ __forceinline__ uint32_t swizzled(unsigned row, unsigned vector) {
  return 128 * row + 16 * (vector ^ row % 8);
}

// What all roles know of their place.
struct Role {
  const Parameters& p;
  Header& header;
  uint32_t base;
  int warp;  // within its role
  int rank = static_cast<int>(blockIdx.x % kCtas);

  __device__ __forceinline__ unsigned first_token(int pass) const {
    return (blockIdx.x / kCtas * kCtas + pass * gridDim.x) * p.teams;
  }
  __device__ __forceinline__ int64_t token(int pass, int team) const { return first_token(pass) + kCtas * team + rank; }
  __device__ __forceinline__ int first_col(int box) const { return (rank * p.boxes.value() + box) * kBoxCols; }
  __device__ __forceinline__ void wait_for_buffers(int pass) const {
    if (pass >= 2) wait_for_phase(shared_address(&header.is_free[pass % 2]), (pass / 2 - 1) % 2);
  }
  __device__ __forceinline__ bool has(int pass) const {
    return first_token(pass) < static_cast<unsigned>(p.logits.input.x.rows);
  }
};

template <Type kType>
__device__ __forceinline__ void normalize_tokens(const Role& role) {
  using Fragment = gpu::Fragment<kType>;
  const Parameters& p = role.p;
  const Quantization& input = p.logits.input;
  const Norm& norm = input.norm;
  const int threads = p.team_threads;
  __builtin_assume(threads > 32 && threads <= 32 * kNormWarps);
  const int team = (32 * role.warp >= threads) + (32 * role.warp >= 2 * threads);
  const int first_warp = team * threads / 32;
  const auto member = [&] { return 32 * (role.warp - first_warp) + fresh_lane(); };
  const auto meet = [&] { team == 0 ? sync_named(1, threads) : sync_named(2, threads); };
  const auto spot_in = [&](int pass) { return Fragment::locate(input.x, role.token(pass, team), member()); };
  if (team < p.teams) {
    if (blockIdx.x < 2) Fragment::prefetch(Matrix{norm.weight.data}, spot_in(0));
#pragma unroll 1
    for (int pass = 0; norm.adds() && role.has(pass); ++pass) Fragment::prefetch(norm.residual, spot_in(pass));
  }
  cluster_wait();
  if (team >= p.teams) return;

#pragma unroll 1
  for (int pass = 0; role.has(pass); ++pass) {
    const int buffer = pass % 2;
    const gpu::Spot spot = spot_in(pass);
    gpu::wait_for_earlier_kernels();
    Fragment values, residual, factors;
    values.load(input.x, spot);
    if (norm.adds()) residual.load(norm.residual, spot);
    factors.load(Matrix{norm.weight.data}, spot);
    if (norm.adds()) values.add(residual), values.store(norm.sum, spot);
    float squares[]{values.dot(values)};
    const float sum = gpu::row_sum(squares, member(), threads, role.header.squares[buffer] + first_warp, meet);
    values.normalize(gpu::inverse_rms(input, sum), factors, norm.offset);

    role.wait_for_buffers(pass);
    values.for_each_vector(spot, [&](unsigned col, const auto& vector) {
      const auto [rank, box] = p.boxes.split(col / kBoxCols);
      const uint32_t to =
          role.base + p.columns(buffer) + box * p.tokens_bytes() + swizzled(kCtas * team + role.rank, col / 8 % 8);
      send(in_cta(to, rank), in_cta(shared_address(&role.header.has_columns[buffer]), rank),
           bit_cast<std::array<uint32_t, 4>>(vector).data());
    });

    float scale;
    if (input.dynamic && !input.scales.block_scaled()) {
      uint32_t* maxima = role.header.maxima[buffer] + first_warp;
      maxima[role.warp - first_warp] = gpu::lanes_max(values.largest(), 32);
      meet();
      scale = input.scale_for(__uint_as_float(gpu::lanes_max(lane() < threads / 32 ? maxima[lane()] : 0, 32)));
      if (spot.col == 0 && spot.end > 0) input.scales.at(spot.row) = scale;
    } else {
      scale = values.cell_scale(input, spot);
    }
    values.encode(gpu::Quotient(scale), input.codes, spot);
  }
}

__device__ __forceinline__ void load_tokens(const Role& role) {
  const Parameters& p = role.p;
  if (elect_one()) prefetch_map(p.x);
  cluster_wait();
#pragma unroll 1
  for (int pass = 0; role.has(pass); ++pass) {
    gpu::wait_for_earlier_kernels();
    role.wait_for_buffers(pass);
#pragma unroll 1
    for (int box = 0; box < p.boxes.value(); ++box) {
      if (!elect_one()) continue;
      load_box<2>(role.base + p.columns(pass % 2) + box * p.tokens_bytes(), p.x,
                  {role.first_col(box), static_cast<int>(role.first_token(pass)), 0},
                  shared_address(&role.header.has_columns[pass % 2]), kEvictNormal);
    }
  }
}

// No promise covers the router's weight, so before the wait it only comes as far as L2.
__device__ __forceinline__ void load_weight(const Role& role) {
  const Parameters& p = role.p;
  const uint32_t has_weight = shared_address(&role.header.has_weight);
  const auto corner = [&](int box) { return Corner{role.first_col(box), 0, 0}; };
  arrive_expecting(has_weight, p.boxes.value() * p.box_bytes());
#pragma unroll 1
  for (int box = 0; box < p.boxes.value(); ++box) prefetch_box<2>(p.weight, corner(box));
  gpu::wait_for_earlier_kernels();
#pragma unroll 1
  for (int box = 0; box < p.boxes.value(); ++box) {
    load_box<2>(role.base + box * p.box_bytes(), p.weight, corner(box), has_weight, kEvictNormal);
  }
}

// Memory would idle until the first GEMM knows its tiles, so it fetches their likely first stages into L2.
__device__ __forceinline__ void prefetch_experts(const Parameters& p) {
  if (elect_one()) prefetch_map(p.w13);
  gpu::wait_for_earlier_kernels();
#pragma unroll 1
  for (auto index = static_cast<int>(blockIdx.x); index < p.prefetched_boxes; index += gridDim.x) {
    const auto [k_block, down] = p.first_wave.split(index);
    const auto [expert, box] = p.expert_boxes.split(down);
    if (elect_one()) prefetch_box<3>(p.w13, {k_block * kBlockK, box * kScaleBlock, expert});
  }
}

// An owner gets a token's sums in quads, of experts that lie eight apart.
template <Type kType>
__device__ __forceinline__ void multiply(const Role& role) {
  const Parameters& p = role.p;
  cluster_wait();
  if (role.warp == 0 && elect_one()) load_weight(role);
  __syncwarp();
  if (role.warp >= p.tiles) return;
  wait_for_phase(shared_address(&role.header.has_weight), 0);
#pragma unroll 1
  for (int pass = 0; role.has(pass); ++pass) {
    const int buffer = pass % 2;
    const uint32_t has_columns = shared_address(&role.header.has_columns[buffer]);
    if (role.warp == 0 && elect_one()) arrive_expecting(has_columns, p.boxes.value() * p.tokens_bytes());
    wait_for_phase(has_columns, pass / 2 % 2);
#pragma unroll 1
    for (int tile = role.warp; tile < p.tiles; tile += kMmaWarps) {
      uint32_t weight = role.base + swizzled(kTileExperts * tile + lane() % 16, lane() / 16);
      uint32_t columns = role.base + p.columns(buffer) +
                         swizzled((lane() % 8 + lane() / 16 * 8) & (kCtas * p.teams - 1), lane() / 8 % 2);
      float sums[kMostTeams][2][4]{};
#pragma unroll 1
      for (int box = 0; box < p.boxes.value(); ++box, weight += p.box_bytes(), columns += p.tokens_bytes()) {
#pragma unroll
        for (int step = 0; step < kBoxCols / 16; ++step) {
          const uint4 tokens = load_matrices(columns ^ 32 * step);
#pragma unroll
          for (int half = 0; half < 2; ++half) {
            const uint4 rows = load_matrices((weight ^ 32 * step) + 16 * half * kRowBytes);
            gpu::multiply_halves<kType>(sums[0][half], rows, {tokens.x, tokens.y});
            gpu::multiply_halves<kType>(sums[1][half], rows, {tokens.z, tokens.w});
          }
        }
      }
      const uint32_t to = role.base + p.sums(buffer) + tile * p.teams * kSumsBytes + 128 * role.rank + lane() / 4 * 16;
#pragma unroll
      for (int i = 0; i < 2 * kMostTeams; ++i) {
        const int owner = lane() % 4 * 2 + i % 2;
        const auto& [low, high] = sums[i / 2];
        const float quad[]{low[i % 2], low[2 + i % 2], high[i % 2], high[2 + i % 2]};
        if (i / 2 < p.teams)
          send(in_cta(to + i / 2 * kSumsBytes, owner), in_cta(shared_address(&role.header.has_sums[buffer]), owner),
               quad);
      }
    }
  }
}

template <int kHeld>
__device__ __forceinline__ void pick_experts(const Role& role) {
  const Parameters& p = role.p;
  const Matrix& all = p.logits.logits;
  const Vector& bias = p.logits.bias;
  const int team = role.warp % kMostTeams;
  const int buffer = role.warp / kMostTeams;
  const uint32_t has_sums = shared_address(&role.header.has_sums[buffer]);
  const bool has_ids = p.top_k.router.is_present();
  float* logits = role.header.logits[role.warp];
  if (bias.type != Type::kAbsent)
    gpu::prefetch_to_l2(advanced(bias.data, bias.type, lane() * all.cols / 32 * bias.stride));
  if (has_ids) gpu::prefetch_for_top_k(p.top_k.router, min(role.token(0, team), all.rows - 1));
  cluster_wait();
  if (role.warp == kPickingWarps - 1 && p.prefetched_boxes > 0) prefetch_experts(p);
  if (team >= p.teams || !role.has(buffer)) return;

#pragma unroll 1
  for (int pass = buffer - 2; pass < 0 || role.has(pass); pass += 2) {
    // The pass before the warp's first is a rehearsal, as in wait_and_run, so both must be one copy of the code.
    pass = uniform(pass);
    const bool real = pass >= 0;
    const int64_t token = role.token(pass, team);
    const bool exists = real && token < all.rows;
    if (real) {
      gpu::wait_for_earlier_kernels();
      if (team == 0 && elect_one()) arrive_expecting(has_sums, p.tiles * p.teams * kSumsBytes);
      wait_for_phase(has_sums, pass / 2 % 2);
    }
#pragma unroll
    for (int first = 0; first < kHeld; first += 4) {
      const int tile = min(first + lane() / 8, p.tiles - 1);
      const uint32_t from = role.base + p.sums(buffer) + (tile * p.teams + team) * kSumsBytes + lane() % 8 * 16;
      float sums[4]{};
#pragma unroll
      for (int rank = 0; rank < kCtas; ++rank) {
        const auto quad = bit_cast<std::array<float, 4>>(real ? load_shared(from + 128 * rank) : uint4{});
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[i] += quad[i];
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) logits[kTileExperts * (first + lane() / 8) + 8 * i + lane() % 8] = sums[i];
    }
    __syncwarp();
    if (real && role.has(pass + 2) && lane() < kCtas) {
      arrive_in_cluster(in_cta(shared_address(&role.header.is_free[buffer]), lane()));
    }
    __syncwarp();
    if (exists && (bias.type != Type::kAbsent || !has_ids)) {
#pragma unroll 1
      for (int first = 0; first < all.cols; first += 32) {
        const int expert = first + lane();
        if (expert >= all.cols) continue;
        if (bias.type != Type::kAbsent) logits[expert] += bias.at(expert);
        if (!has_ids) static_cast<float*>(all.data)[all.offset(token, expert)] = logits[expert];
      }
      __syncwarp();
    }
    if (!has_ids) continue;
    const gpu::Slot chosen = gpu::TopKSearch<kHeld>(p.top_k.router, token, exists, {logits, Type::kFloat32, 1}).run();
    if (exists) gpu::write_slots(p.top_k, token, chosen);
    __syncwarp();
  }
}

// With few experts, a CTA fits beside any swap-AB CTA of up to 64 tokens, and so starts before that GEMM ends.
template <Type kType, int kHeld>
__global__ void __maxnreg__(32 * kHeld <= kFewExperts ? 56 : 72) route_kernel(const __grid_constant__ Parameters p) {
  extern __shared__ __align__(1024) uint4 space[];
  __shared__ Header header;
  gpu::let_next_kernel_start();
  const int warp = uniform(static_cast<int>(threadIdx.x / 32));
  if (warp == 0 && elect_one()) {
    init_barrier(shared_address(&header.has_weight), 1);
    for (int buffer = 0; buffer < 2; ++buffer) {
      init_barrier(shared_address(&header.has_columns[buffer]), 1);
      init_barrier(shared_address(&header.has_sums[buffer]), 1);
      init_barrier(shared_address(&header.is_free[buffer]), kCtas * p.teams);
    }
    publish_barriers();
  }
  __syncwarp();
  cluster_arrive();
  const uint32_t base = shared_address(space);
  if (warp < kMmaWarps) return multiply<kType>({p, header, base, warp});
  if (warp < kMmaWarps + kPickingWarps) return pick_experts<kHeld>({p, header, base, warp - kMmaWarps});
  const Role role{p, header, base, warp - kMmaWarps - kPickingWarps};
  p.logits.input.norm.is_present() ? normalize_tokens<kType>(role) : load_tokens(role);
}

template <Type kType>
const void* kernel_of(int64_t experts) {
  return reinterpret_cast<const void*>(experts <= kFewExperts ? route_kernel<kType, kFewExperts / 32>
                                                              : route_kernel<kType, kMostExperts / 32>);
}

}  // namespace

const void* kernel_for(Type type, int64_t experts) {
  return type == Type::kBFloat16 ? kernel_of<Type::kBFloat16>(experts) : kernel_of<Type::kFloat16>(experts);
}

}  // namespace gemm8::impl::sm90::routing
