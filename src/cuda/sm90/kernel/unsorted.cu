// An expert layer's GEMMs for a few tokens, where launches cost as much as a third of the time. Slots are not
// sorted: a tile has one row, and tiles that happen to share an expert meet in L2.
//
//   first GEMM   a tile is a slot's 128 hidden values. Each CTA quantizes the token for itself. It walks K for the
//                   gate, and again for the up projection. The slot's routing weight goes into the hidden values'
//                   scale.
//   second GEMM  a tile is 128 results of a token. It walks K once for each slot, which makes the weighted sum.
//
// A cluster's CTAs share a tile's steps, and send their sums to the first. A CTA takes half of a multiprocessor, so
// the second GEMM fills its pipeline beside the first.
//
//   warps 0-7   consumers: bring the row into shared memory, and multiply 16 channels each
//   warp 8      loads the weight, and runs the epilogue
//   warp 9      in the first GEMM: lets the second start
//
// Once the weight is on its way, any other access to global memory takes microseconds. So the consumers make all of
// theirs at once, and the fence has a warp of its own.
#include "cuda/device/hidden.cuh"
#include "cuda/device/top_k.cuh"
#include "cuda/ops/quantize/fragment.cuh"
#include "cuda/sm90/kernel/pipeline.cuh"
#include "cuda/sm90/kernel/unsorted.hpp"
#include "cuda/sm90/kernel/widen.cuh"

namespace gemm8::impl::sm90 {
namespace {

constexpr int kConsumers = 256;
constexpr int kProducerWarp = kConsumers / 32;

template <Type kWeights, bool kGated>
class UnsortedCta {
 public:
  __device__ __forceinline__ explicit UnsortedCta(const UnsortedParameters& p) : p_(p) {
    const auto [col, row] = p.rows.split(cluster_index());
    channel_ = col * kScaleBlock;
    row_ = row;
    const Place slot = p.slots.split(row);
    token_ = kGated ? slot.row : row;
    slot_ = kGated ? slot.piece : min(lane(), p.slots.value() - 1);
  }

  __device__ __forceinline__ void run() {
    start();
    if constexpr (kGated) {
      held_ = 0b11;
      steps_ = share_of(rank_);
      asm volatile("" : "+r"(steps_.first), "+r"(steps_.count), "+r"(token_), "+r"(slot_));  // before the wait
    }
    route();
    if constexpr (kGated) {
      if (warp_ > kProducerWarp) return start_second();
      if (uniform(expert_) < 0) return;
    } else {
      held_ = __ballot_sync(~0U, expert_ >= 0 && lane() < p_.slots.value());
      steps_ = share_of(rank_);
    }
    if (warp_ < kProducerWarp) {
      consume();
    } else {
      produce();
      if (rank_ == 0) finish();
    }
  }

 private:
  using Header = UnsortedHeader;
  static constexpr bool kWidens = kWeights == Type::kMxfp4;
  static constexpr Type kFormat = codes_for(kWeights);
  static constexpr int kWeightBytes = stage_bytes_of(kWeights, kScaleBlock);
  static constexpr int kSides = kWidens ? 4 : 3;
  // The next kernel may start when this many stages are left to load.
  static constexpr int kLead = kGated ? 3 : kWidens ? 16 : 8;
  using Partial = std::conditional_t<kFormat == Type::kInt8, int32_t, float>;

  __device__ __forceinline__ static std::byte* memory() {
    extern __shared__ __align__(1024) std::byte shared_memory[];
    return shared_memory;
  }
  __device__ __forceinline__ Header& header() const {
    return *reinterpret_cast<Header*>(memory() + p_.stages * unsorted_stage_bytes(kWeights));
  }
  __device__ __forceinline__ uint32_t weight_scale(int stage, int channel) const {
    return shared_address(memory()) + p_.stages * kWeightBytes + 4 * (stage * kScaleBlock + channel);
  }
  __device__ __forceinline__ uint4* codes() const { return reinterpret_cast<uint4*>(&header() + 1); }
  __device__ __forceinline__ float* code_scales() const { return reinterpret_cast<float*>(codes() + 8 * p_.cells); }
  __device__ __forceinline__ uint32_t full(int stage) const { return shared_address(header().full + stage); }
  __device__ __forceinline__ uint32_t empty(int stage) const { return shared_address(header().empty + stage); }
  __device__ __forceinline__ uint32_t summed() const { return shared_address(&header().summed); }

  // A step is one block of K in one pass: the gate's or the up projection's, or that of a slot whose expert is held.
  __device__ __forceinline__ Share share_of(int rank) const {
    const unsigned steps = __popc(held_) * p_.k_blocks.value();
    const auto first = static_cast<int>(steps * rank / p_.split);
    return {first, static_cast<int>(steps * (rank + 1) / p_.split) - first};
  }
  __device__ __forceinline__ int slot_of(int pass) const {
    unsigned later = held_;
    for (int i = 0; i < pass; ++i) later &= later - 1;
    return __ffs(static_cast<int>(later)) - 1;
  }

  __device__ __forceinline__ void start() const {
    if (warp_ < kProducerWarp && elect_one()) {
#pragma unroll 1
      for (int stage = warp_; stage < p_.stages; stage += kConsumers / 32) {
        init_barrier(full(stage), 1 + 32);
        init_barrier(empty(stage), kConsumers / 32);
      }
      publish_barriers();
    }
    if (warp_ == kProducerWarp && elect_one()) {
      prefetch_map(p_.weight);
      init_barrier(summed(), 1 + kConsumers);
      publish_barriers();
    }
    __syncthreads();
    if (p_.split > 1) {
      cluster_arrive();
      cluster_wait();
    }
  }

  // In the first GEMM the producer finds the slot's expert, with a router by the token's top-k, and tells the others.
  // Meanwhile the consumers stage the token.
  __device__ __forceinline__ void route() {
    if constexpr (!kGated) {
      expert_ = p_.routing.expert_of(token_, slot_);
    } else if (warp_ != kProducerWarp) {
      gpu::wait_for_earlier_kernels();
      warp_ < kProducerWarp ? stage_token() : gpu::release_to_next_kernel();
      sync_named(2, unsorted_threads(true));
      expert_ = header().expert;
    } else if (!p_.router.is_present()) {
      gpu::wait_for_earlier_kernels();
      header().expert = expert_ = p_.routing.expert_of(token_, slot_);
      arrive_named(2, unsorted_threads(true));
    } else {
      gpu::Slot chosen{};
      gpu::prefetch_for_top_k(p_.router, token_);
      gpu::wait_and_run(true, [&](bool real) {
        chosen = p_.router.logits.cols <= 128
                     ? gpu::TopKSearch<4>(p_.router, token_, real).run()
                     : gpu::TopKSearch<kMostUnsortedExperts / 32>(p_.router, token_, real).run();
      });
      const int id = __shfl_sync(~0U, chosen.id, slot_);
      header().id = id;
      header().weight = routed_weight_ = __shfl_sync(~0U, chosen.weight, slot_);
      header().expert = expert_ = p_.routing.expert_for(id);
      arrive_named(2, unsorted_threads(true));
    }
  }

  // The second GEMM reads the routing before its wait. A slot's first CTA leaves a router's choice there.
  __device__ __forceinline__ void start_second() const {
    if (p_.router.is_present() && channel_ == 0 && rank_ == 0) {
      if (lane() == 0) {
        static_cast<int32_t*>(p_.routing.ids.data)[row_] = header().id;
        static_cast<float*>(p_.routing.weights.data)[row_] = header().weight;
      }
      __syncwarp();
      gpu::release_to_next_kernel();
    }
    if (uniform(expert_) >= 0) sync_named(3, 64);
    gpu::let_next_kernel_start();
  }

  // ---- The row ----

  // Copies cells of 128 codes. place(i) gives the row and the block of K that cell i comes from.
  template <class Locate>
  __device__ __forceinline__ void copy_cells(int count, const Locate& place) const {
    for (int i = static_cast<int>(threadIdx.x); i < 8 * count; i += kConsumers) {
      const auto [row, k_block] = place(i / 8);
      const int col = k_block * kBlockK + 16 * (i % 8);
      const auto* from = reinterpret_cast<const uint4*>(static_cast<const uint8_t*>(p_.a.data) + p_.a.offset(row, col));
      const float* scale = &p_.scale_a.at(row, k_block);
      gpu::wait_for_earlier_kernels();
      copy_float(shared_address(code_scales() + i / 8), scale);
      const uint4 piece = col < p_.a.cols ? *from : uint4{};
      if (kWidens) gpu::store_shuffled(codes(), 16 * i, piece);
      if (!kWidens) codes()[i] = piece;
    }
    wait_for_copies();
  }

  template <Type kType>
  __device__ __forceinline__ void quantize_token() const {
    using Fragment = gpu::Fragment<kType>;
    constexpr int kFragments = kLongestUnsortedRow / gpu::kFragmentLength / kConsumers;
    gpu::Spot spots[kFragments];
    Fragment fragments[kFragments];
    uint32_t largest[kFragments];
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      spots[i] = Fragment::locate(p_.a, token_, i * kConsumers + static_cast<int>(threadIdx.x));
      fragments[i].load(p_.a, spots[i]);
    }
#pragma unroll
    for (int i = 0; i < kFragments; ++i) largest[i] = gpu::lanes_max(fragments[i].largest(), gpu::kGroupLanes);
    if (p_.dynamic && !p_.scale_a.block_scaled()) {
      header().largest[warp_] = gpu::lanes_max(max(largest[0], largest[1]), 32);
      sync_named(1, kConsumers);
      largest[0] = largest[1] = gpu::lanes_max(header().largest[lane() % 8], 32);
    }
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      const int cell = spots[i].col / kScaleBlock;
      if (cell >= p_.cells) break;
      const float scale = p_.dynamic ? dynamic_scale(__uint_as_float(largest[i]), kFormat, INFINITY, kDefaultMinScale)
                                     : p_.scale_a.at(token_, cell);
      code_scales()[cell] = scale;
      const gpu::Spot spot{0, spots[i].col, p_.cells * kScaleBlock};
      if (kWidens) fragments[i].encode_shuffled(gpu::Quotient(scale), {codes(), kFormat}, spot);
      if (!kWidens) fragments[i].encode(gpu::Quotient(scale), {codes(), kFormat}, spot);
    }
  }

  __device__ __forceinline__ void stage_token() const {
    if (p_.a.type == Type::kBFloat16) return quantize_token<Type::kBFloat16>();
    if (p_.a.type == Type::kFloat16) return quantize_token<Type::kFloat16>();
    copy_cells(p_.cells, [&](int cell) { return Place{token_, cell}; });
  }

  __device__ __forceinline__ void stage_hidden() const {
    copy_cells(steps_.count, [&](int cell) {
      const auto [pass, k_block] = p_.k_blocks.split(steps_.first + cell);
      return Place{token_ * p_.slots.value() + slot_of(pass), k_block};
    });
  }

  // ---- The mainloop ----

  // Whether a step's stage has the weight's scales. MXFP4's are the same for a whole pass.
  __device__ __forceinline__ bool has_scales(int k_block, int left) const {
    return !kWidens || k_block == 0 || left == steps_.count;
  }

  // It also lets the next kernel start, shortly before its last loads.
  __device__ __forceinline__ void produce() const {
    const WeightStack& stack = p_.stack;
    PipelineState state;
    auto [pass, k_block] = p_.k_blocks.split(steps_.first);
    int left = steps_.count;
    const int lead = kGated ? min(kLead, left - 1) : kLead;
    if (left <= lead) gpu::let_next_kernel_start();
    for (; left > 0; ++pass, k_block = 0) {
      const int expert = __shfl_sync(~0U, expert_, kGated ? 0 : slot_of(pass));
      const int row = p_.hidden.weight_row(channel_, kGated ? pass * kScaleBlock : 0);
      const float* scales[kScaleBlock / 32];
#pragma unroll
      for (int i = 0; i < kScaleBlock / 32; ++i) {
        const int channel = min(row + 32 * i + lane(), static_cast<int>(stack.w.rows) - 1);
        scales[i] = &stack.scales.at(channel, k_block) + expert * stack.scale_stride;
      }
#pragma unroll 1
      for (; left > 0 && k_block < p_.k_blocks.value(); ++k_block, state.advance(p_.stages)) {
        const uint32_t to = shared_address(memory()) + state.stage * kWeightBytes;
        if (!kGated && steps_.count - left == p_.stages) prefetch(steps_.first + p_.stages, min(left, 2));
        wait_for_phase(empty(state.stage), state.parity ^ 1);
        if (elect_one()) {
          arrive_expecting(full(state.stage), kWeightBytes);
          load_box<kSides>(to, p_.weight, {k_block * kBlockK, row, stack.w_stride != 0 ? expert : 0}, full(state.stage),
                           kEvictFirst);
        }
        if (has_scales(k_block, left)) {
#pragma unroll
          for (int i = 0; i < kScaleBlock / 32; ++i) {
            copy_float_if((lane() & p_.scale_mask) == 0, weight_scale(state.stage, 32 * i + lane()), scales[i]);
            scales[i] += stack.scales.group_stride;
          }
        }
        arrive_when_copied(full(state.stage));
        if (--left == lead) kGated ? arrive_named(3, 64) : gpu::let_next_kernel_start();
      }
    }
    if (rank_ != 0) wait_for_copies();
  }

  // Into L2, while the first GEMM ends.
  __device__ __forceinline__ void prefetch(int first, int count) const {
#pragma unroll 1
    for (int step = first; step < first + count; ++step) {
      const auto [pass, k_block] = p_.k_blocks.split(step);
      const int expert = __shfl_sync(~0U, expert_, slot_of(pass));
      if (elect_one())
        prefetch_box<kSides>(p_.weight, {k_block * kBlockK, channel_, p_.stack.w_stride != 0 ? expert : 0});
    }
  }

  // Unswizzled, with 16 bytes from one core matrix to the next, wgmma's first column is a plain run of codes.
  static constexpr uint64_t kOverlapping = uint64_t{1} << 32 | 1 << 16;

  __device__ __forceinline__ static void multiply(Partial (&sums)[8], uint32_t weight, uint32_t codes) {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int i = 0; i < 4; ++i) wgmma(sums, descriptor(weight + 2 * i), kOverlapping | (codes + 2 * i), i > 0);
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  }

  __device__ __forceinline__ static uint32_t over_16(const void* place) {
    return uniform(shared_address(place) % (1U << 18) / 16);
  }

  // The first GEMM's has been staged already.
  __device__ __forceinline__ void wait_for_row() const {
    if (!kGated) stage_hidden();
    fence_before_tma();
    sync_named(1, kConsumers);
  }

  __device__ __forceinline__ void release(PipelineState& state) const {
    __syncwarp();
    if (lane() == 0) arrive(empty(state.stage));
    state.advance(p_.stages);
  }

  __device__ __forceinline__ void consume() const requires(!kWidens) {
    const uint32_t weight = over_16(memory() + warp_ / 4 * 64 * kBlockK);
    const uint32_t first_codes = over_16(codes());
    const int channel = 16 * warp_ + lane() / 4;
    PipelineState state;
    wait_for_row();
    auto [pass, cell] = kGated ? p_.k_blocks.split(steps_.first) : Place{0, 0};
    int left = steps_.count;
    do {
      float totals[2]{};
#pragma unroll 1
      for (; left > 0 && (!kGated || cell < p_.cells); --left, ++cell) {
        Partial sums[8];
        wait_for_phase(full(state.stage), state.parity);
        multiply(sums, weight + state.stage * (kWeightBytes / 16), first_codes + cell * (kBlockK / 16));
        const uint32_t scales = weight_scale(state.stage, channel & ~p_.scale_mask);
        const float scale = load_float(shared_address(code_scales() + cell));
        const float products[2]{scale * load_float(scales), scale * load_float(scales + 4 * 8)};
        wait_for_wgmma<0>();
        fence_operands(sums);
        release(state);
        for (int i = 0; i < 2; ++i) totals[i] = fmaf(static_cast<float>(sums[2 * i]), products[i], totals[i]);
      }
      send(totals, pass++, channel, 8);
      cell = 0;
    } while (kGated && left > 0);
    if (rank_ == 0) arrive(summed());
  }

  // It widens several steps before it waits for their products, and the second GEMM does so while the first ends. Steps
  // past a pass's last multiply stale rows, and are dropped.
  __device__ __forceinline__ void consume() const requires kWidens {
    constexpr int kTogether = 3;
    const PackedRows::Source source(shared_address(memory()) + warp_ / 2 * kStripBytes, warp_ % 2);
    const int channel = warp_ / 2 * mxfp4::kStripRows + lane() / 4 * 4 + warp_ % 2 * 2;
    const uint32_t first_codes = over_16(codes());
    PipelineState state;
    auto [pass, k_block] = p_.k_blocks.split(uniform(steps_.first));
    int left = uniform(steps_.count);
    float2 row_scales{};
    WidenedRows rows[kTogether]{};
    if (kGated) wait_for_row();
    do {
      float totals[2]{};
      int cell = kGated ? k_block : 0;
#pragma unroll 1
      for (int count = kGated ? min(left, p_.cells - cell) : left; count > 0; count -= kTogether, cell += kTogether) {
        float2 scales[kTogether]{};
        float sums[kTogether][4];
        const auto start = [&](int i) {
          rows[i].multiply(sums[i], kOverlapping | (first_codes + (cell + i) * (kBlockK / 16)));
        };
#pragma unroll
        for (int i = 0; i < kTogether; ++i) {
          if (i < count) {
            PackedRows packed;
            wait_for_phase(full(state.stage), state.parity);
            packed.load(source, state.stage * kWeightBytes);
            if (has_scales(k_block, left--)) row_scales = load_floats(weight_scale(state.stage, channel));
            if (++k_block == p_.k_blocks.value()) k_block = 0;
            scales[i] = row_scales;
            rows[i].widen(packed);
            release(state);
          }
          if (kGated) start(i);
        }
        if (!kGated && cell == 0) wait_for_row();
#pragma unroll
        for (int i = 0; i < kTogether; ++i) {
          if (!kGated) start(i);
          const float of_codes = load_float(shared_address(code_scales() + cell + i));
          scales[i] = {scales[i].x * of_codes, scales[i].y * of_codes};
        }
        wait_for_wgmma<0>();
#pragma unroll
        for (int i = 0; i < kTogether; ++i) {
          fence_operands(sums[i]);
          if (i >= count) continue;
          totals[0] = fmaf(sums[i][0], scales[i].x, totals[0]);
          totals[1] = fmaf(sums[i][2], scales[i].y, totals[1]);
        }
      }
      send(totals, kGated ? pass++ : 0, channel, 1);
    } while (kGated && left > 0);
    if (rank_ == 0) arrive(summed());
  }

  // A thread's two channels lie `apart` from each other.
  __device__ __forceinline__ void send(const float (&totals)[2], int pass, int channel, int apart) const {
    for (int i = 0; i < 2 && lane() % 4 == 0; ++i) send(totals[i], &header().sums[rank_ + pass][channel + apart * i]);
  }

  // To the same place in the cluster's first CTA.
  __device__ __forceinline__ void send(float sum, float* to) const {
    if (rank_ == 0) {
      *to = sum;
      return;
    }
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];" ::"r"(
                     in_cta(shared_address(to), 0)),
                 "f"(sum), "r"(in_cta(summed(), 0))
                 : "memory");
  }

  // ---- The epilogue. A lane takes four channels. ----

  __device__ __forceinline__ void add_bias(float (&results)[4], int expert, int first_row, float weight) const {
    const WeightStack& stack = p_.stack;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int64_t row = min(first_row + i, static_cast<int>(stack.w.rows) - 1);
      const int64_t index = expert * stack.bias_stride + row * stack.bias.stride;
      const float bias =
          gpu::from_float_bits(gpu::load_float_bits(stack.bias.data, stack.bias.type, index), stack.bias.type);
      results[i] = fmaf(weight, bias, results[i]);
    }
  }

  __device__ __forceinline__ void finish() const {
    constexpr int kPasses = kGated ? 2 : 1;
    const bool biased = p_.stack.bias.data != nullptr;
    const float weight = kGated && p_.router.is_present() ? routed_weight_
                         : kGated || biased               ? p_.routing.weight_of(token_, slot_)
                                                          : 0;
    using Writer = gpu::HiddenWriter<kFormat>;
    const Writer writer(p_.hidden, p_.out, channel_);
    float quads[1][kPasses][4]{};
    auto& results = quads[0];
#pragma unroll 1
    for (int slot = 0; biased && slot < (kGated ? 1 : p_.slots.value()); ++slot) {
      const int expert = __shfl_sync(~0U, expert_, slot);
      const float factor = kGated ? 1 : __shfl_sync(~0U, weight, slot);
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        if (expert >= 0)
          add_bias(results[pass], expert, p_.hidden.weight_row(channel_, Writer::index_of(p_.hidden, pass)), factor);
      }
    }

    // The gate's sums come first. With an odd split, the middle CTA has some of both passes.
    const int gates = kGated ? (p_.split + 1) / 2 : p_.split;
    const int first_up = p_.split / 2 + 1;
    const int senders = p_.split - 1 + (kGated && p_.split > 1 ? p_.split % 2 : 0);
    if (elect_one()) arrive_expecting(summed(), senders * kScaleBlock * 4);
    if (!kGated) gpu::wait_for_earlier_kernels();
    wait_for_phase(summed(), 0);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int index = Writer::index_of(p_.hidden, pass);
#pragma unroll
      for (int i = 0; i < kMaxCluster / kPasses; ++i) {
        const auto sums = bit_cast<std::array<float, 4>>(
            load_shared(shared_address(&header().sums[index / kScaleBlock * first_up + i][index % kScaleBlock])));
#pragma unroll
        for (int j = 0; j < 4; ++j) results[pass][j] += i < gates ? sums[j] : 0;
      }
    }
    const int channel = channel_ + 4 * lane();
    if constexpr (kGated) {
      writer.write(quads, row_, 0, p_.out.rows, weight);
    } else if (channel < p_.out.cols) {
      store_quad(advanced(p_.out.data, p_.out.type, token_ * p_.out.row_stride + channel), p_.out.type,
                 {results[0][0], results[0][1], results[0][2], results[0][3]});
    }
  }

  const UnsortedParameters& p_;
  int warp_ = uniform(static_cast<int>(threadIdx.x / 32));
  int rank_ = rank_in_cluster();
  int channel_;
  int row_;
  int token_;
  int slot_;    // in the second GEMM, each lane has its own
  int expert_;  // of that slot
  float routed_weight_ = 0;
  unsigned held_;  // a bit for each pass
  Share steps_;
};

template <Type kFormat, bool kGated>
__global__ void __launch_bounds__(unsorted_threads(kGated), 2) unsorted(const __grid_constant__ UnsortedParameters p) {
  UnsortedCta<kFormat, kGated>(p).run();
}

template <Type kFormat>
const void* kernel_of(bool gated) {
  return reinterpret_cast<const void*>(gated ? unsorted<kFormat, true> : unsorted<kFormat, false>);
}

}  // namespace

const void* unsorted_kernel(Type format, bool gated) {
  if (format == Type::kMxfp4) return kernel_of<Type::kMxfp4>(gated);
  return format == Type::kFp8 ? kernel_of<Type::kFp8>(gated) : kernel_of<Type::kInt8>(gated);
}

}  // namespace gemm8::impl::sm90
