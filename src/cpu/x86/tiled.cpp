// The product for many tokens, and for any layout. It works on three scales:
//   slab    as many tokens as the workspace holds, widened and transposed so that each lies in one lane
//   block   a task's tokens and channels, whose totals stay in the second-level cache
//   panel   a few channels over a part of K, widened into the first-level cache and used for all the block's tokens
#include <algorithm>

#include "core/backend.hpp"
#include "cpu/common/threads.hpp"
#include "cpu/x86/methods.hpp"
#include "cpu/x86/operands.hpp"

namespace gemm8::impl::cpu {
namespace {

constexpr int64_t kSlabBytes = int64_t{16} << 20;
constexpr int64_t kBlockTokens = 256;
constexpr int64_t kResidentBytes = int64_t{384} << 10;  // of packed tokens, that the second-level cache can keep
constexpr int64_t kMostLanes = 16;
constexpr int64_t kMostPanelChannels = 12;
constexpr int64_t kNarrowestBlock = 24;  // whole panels, and whole strips of 8 to transpose
constexpr int64_t kBlocksPerThread = 8;
constexpr double kPackedCodesPerMicrosecond = 8000;

// Where the packed tokens lie in the workspace.
struct Packing {
  Packing(const GemmProblem& gemm, const Routines& routines)
      : words_per_cell(int64_t{routines.words_per_cell + kPackedExtras} * routines.lanes),
        words_per_vector(std::max<int64_t>(cells_of(gemm), 1) * words_per_cell) {
    const int64_t most_vectors = std::max<int64_t>(kSlabBytes / (words_per_vector * int64_t{sizeof(Word)}), 1);
    const int64_t vectors = ceil_div(gemm.m(), routines.lanes);
    slab_vectors = std::min(vectors, round_up(ceil_div(vectors, ceil_div(vectors, most_vectors)), 2));
    most_slab_vectors = std::min(vectors, round_up(most_vectors, 2));
  }

  int64_t words_per_cell;
  int64_t words_per_vector;
  int64_t slab_vectors;
  int64_t most_slab_vectors;  // with this many tokens or fewer
};

// A panel that serves one job is not worth copying. Read raw, it trades parts with the tokens: they are offset, as a
// weight would be, and it is left as tokens would be.
bool reads_raw(const GemmProblem& gemm, const Routines& routines) {
  return routines.offset_weights && gemm.m() <= 2 * int64_t{routines.lanes};
}

// One cell of one vector of tokens. Lanes past the last token hold zeros.
void pack_cell(const GemmProblem& gemm, const Routines& routines, int64_t first_token, int64_t cell, Word* packed) {
  const int64_t lanes = routines.lanes;
  const int64_t depth = routines.words_per_cell;
  const int64_t tokens = std::min(lanes, gemm.m() - first_token);
  Word* const extras = packed + depth * lanes;
  alignas(kCacheLine) std::array<Word, kMostLanes * kScaleBlock> rows;
  std::fill(rows.begin() + tokens * depth, rows.begin() + lanes * depth, 0);
  std::fill_n(extras, kPackedExtras * lanes, 0);
  const bool raw = reads_raw(gemm, routines);
  for (int64_t lane = 0; lane < tokens; ++lane) {
    widen_row(routines, raw ? Operand::kWeights : Operand::kTokens, gemm.a, first_token + lane, cell, 1,
              &rows[lane * depth]);
    extras[kPackedScale * lanes + lane] = bit_cast<Word>(gemm.scale_a.at(first_token + lane, cell));
    if (routines.offset_weights && !raw) extras[kPackedStart * lanes + lane] = start_of_sum(&rows[lane * depth], 1);
  }
  transpose(rows.data(), depth, lanes, depth, packed, lanes);
}

struct Range {
  int64_t first;
  int64_t count;
};

class Block {
 public:
  Block(const GemmProblem& gemm, const Routines& routines, const Word* packed, Range tokens, Range channels)
      : gemm_(gemm),
        routines_(routines),
        packing_(gemm, routines),
        packed_(packed),
        tokens_(tokens),
        channels_(channels),
        vectors_(ceil_div(tokens.count, routines.lanes)),
        totals_per_channel_((vectors_ | 1) * routines.lanes),  // odd, so that channels share no set of the cache
        raw_(reads_raw(gemm, routines)),
        panel_channels_(raw_ ? kRawPanelChannels : routines.panel_channels),
        panel_cells_(kPanelDepth / routines.words_per_cell),
        panels_across_(ceil_div(channels.count, panel_channels_)),
        panels_deep_(ceil_div(cells_of(gemm), panel_cells_)) {}

  void run() {
    std::fill_n(totals_.begin(), round_up(channels_.count, kNarrowestBlock) * totals_per_channel_, 0);
    for (int64_t step = 0; step < panels_across_ * panels_deep_; ++step) multiply(panel(step), panel(step + 1));
    const Epilogue epilogue(gemm_, channels_.first, channels_.count);
    for (int64_t token = 0; token < tokens_.count; token += 8) {
      alignas(kCacheLine) std::array<Word, 8 * kBlockChannels> rows;
      transpose(&totals_[token], totals_per_channel_, round_up(channels_.count, 8), 8, rows.data(), kBlockChannels);
      for (int64_t i = 0; i < std::min<int64_t>(8, tokens_.count - token); ++i) {
        epilogue.write(tokens_.first + token + i, &rows[i * kBlockChannels]);
      }
    }
  }

 private:
  struct Panel {
    Range channels;
    Range cells;
  };

  // While the tokens stay in cache, the weight is read along its rows, as memory likes. Else each part of K serves
  // all the block's channels before the next is fetched. The step after the last is the next block's first.
  Panel panel(int64_t step) const {
    const bool along_rows = vectors_ * packing_.words_per_vector * int64_t{sizeof(Word)} <= kResidentBytes ||
                            step == panels_across_ * panels_deep_;
    const int64_t channel =
        channels_.first + (along_rows ? step / panels_deep_ : step % panels_across_) * panel_channels_;
    const int64_t cell = (along_rows ? step % panels_deep_ : step / panels_across_) * panel_cells_;
    return {{channel, std::min(panel_channels_, gemm_.n() - channel)},
            {cell, std::min(panel_cells_, cells_of(gemm_) - cell)}};
  }

  // Past the last channel, that one is repeated.
  int64_t row_of(const Panel& panel, int64_t i) const {
    return panel.channels.first + std::min(i, panel.channels.count - 1);
  }

  // Finds the job its panel: the weight itself if that will do, else a copy.
  void fetch(const Panel& panel, TileJob& job) {
    const Matrix& w = gemm_.w;
    const auto [first_cell, cells] = panel.cells;
    if (raw_ && w.col_stride == 1 && panel.channels.count == panel_channels_ &&
        (first_cell + cells) * kScaleBlock <= w.cols) {
      job.panel = codes_at(w, panel.channels.first, first_cell * kScaleBlock);
      job.raw_stride = w.row_stride;
      return;
    }
    for (int64_t i = 0; i < panel_channels_; ++i) {
      widen_row(routines_, raw_ ? Operand::kTokens : Operand::kWeights, w, row_of(panel, i), first_cell, cells,
                &panel_words_[i * kPanelStride]);
    }
    job.panel = reinterpret_cast<const uint8_t*>(panel_words_.data());
    job.raw_stride = kPanelStride * sizeof(Word);
  }

  const float* fetch_scales(const Panel& panel) {
    for (int64_t i = 0; i < panel_channels_; ++i) {
      for (int64_t cell = 0; cell < panel.cells.count; ++cell) {
        panel_scales_[i * kMostPanelCells + cell] = gemm_.scale_w.at(row_of(panel, i), panel.cells.first + cell);
      }
    }
    return panel_scales_.data();
  }

  void multiply(const Panel& panel, const Panel& next) {
    TileJob job{};
    fetch(panel, job);
    job.panel_scales = gemm_.block_scaled() ? fetch_scales(panel) : nullptr;
    job.cells = static_cast<int>(panel.cells.count);
    job.words_per_vector = packing_.words_per_vector;
    job.totals_per_channel = totals_per_channel_;
    for (int64_t vector = 0; vector < vectors_; vector += 2) {
      job.vectors = static_cast<int>(std::min<int64_t>(2, vectors_ - vector));
      job.packed = packed_ + vector * packing_.words_per_vector + panel.cells.first * packing_.words_per_cell;
      job.totals = &totals_[(panel.channels.first - channels_.first) * totals_per_channel_ + vector * routines_.lanes];
      job.upcoming = share_of_upcoming(gemm_.w, next.channels.first, next.cells.first * kScaleBlock, panel_channels_,
                                       vector / 2, ceil_div(vectors_, 2));
      (raw_ ? routines_.tile_raw : routines_.tile)(job);
    }
  }

  const GemmProblem& gemm_;
  const Routines& routines_;
  Packing packing_;
  const Word* packed_;
  Range tokens_;
  Range channels_;
  int64_t vectors_;
  int64_t totals_per_channel_;
  bool raw_;
  int64_t panel_channels_;
  int64_t panel_cells_;
  int64_t panels_across_;
  int64_t panels_deep_;
  alignas(kCacheLine) std::array<Word, kMostPanelChannels * kPanelStride> panel_words_;
  alignas(kCacheLine) std::array<Word, kBlockChannels*(kBlockTokens + kMostLanes)> totals_;
  std::array<float, kMostPanelChannels * kMostPanelCells> panel_scales_;
};

void multiply_slab(const GemmProblem& gemm, const Routines& routines, Range slab, double microseconds, Word* packed) {
  const Packing packing(gemm, routines);
  const int64_t cells = cells_of(gemm);
  parallel_for(ceil_div(slab.count, routines.lanes) * cells,
               static_cast<double>(slab.count * gemm.k()) / kPackedCodesPerMicrosecond, [&](int64_t task) {
                 pack_cell(gemm, routines, slab.first + task / cells * routines.lanes, task % cells,
                           packed + task * packing.words_per_cell);
               });

  const int64_t height = round_up(ceil_div(slab.count, ceil_div(slab.count, kBlockTokens)), 2 * routines.lanes);
  const int64_t blocks_down = ceil_div(slab.count, height);
  // Narrow blocks keep many threads busy on a small product.
  int64_t width = kBlockChannels;
  while (width > kNarrowestBlock && blocks_down * ceil_div(gemm.n(), width) < kBlocksPerThread * cpu_threads())
    width /= 2;
  const int64_t blocks_across = ceil_div(gemm.n(), width);
  parallel_for(blocks_down * blocks_across, microseconds, [&](int64_t task) {
    const int64_t token = task / blocks_across * height;
    const int64_t channel = task % blocks_across * width;
    Block(gemm, routines, packed + token / routines.lanes * packing.words_per_vector,
          {slab.first + token, std::min(height, slab.count - token)}, {channel, std::min(width, gemm.n() - channel)})
        .run();
  });
}

const char* declines(const GemmProblem& /*gemm*/, const Routines& /*routines*/) { return nullptr; }

double cycles(const GemmProblem& gemm, const Routines& routines, Costs costs) {
  // A vector without a partner waits for loads.
  const int64_t whole_vectors = ceil_div(gemm.m(), routines.lanes);
  const double vectors = static_cast<double>(whole_vectors) + (whole_vectors % 2 == 1 ? 0.25 : 0);
  const auto passes = static_cast<double>(ceil_div(gemm.m(), kBlockTokens));
  const double multiplying = vectors * (routines.words_per_cell * costs.multiply + (gemm.block_scaled() ? 1.5 : 0));
  const double summing = gemm.block_scaled() ? 8 : 0;  // a raw cell's codes, across the lanes
  const double storing = static_cast<double>(routines.words_per_cell) / routines.lanes;
  const double preparing = costs.widen + (reads_raw(gemm, routines) ? summing : storing);
  return static_cast<double>(gemm.n() * cells_of(gemm)) * (multiplying + passes * preparing) +
         static_cast<double>(gemm.m() * gemm.n());
}

size_t workspace_bytes(const GemmProblem& gemm, const Routines& routines) {
  const Packing packing(gemm, routines);
  return packing.slab_vectors * packing.words_per_vector * sizeof(Word);
}

size_t workspace_bound(const GemmProblem& gemm, const Routines& routines) {
  const Packing packing(gemm, routines);
  return packing.most_slab_vectors * packing.words_per_vector * sizeof(Word);
}

void run(const GemmProblem& gemm, const Routines& routines, double microseconds, Word* packed) {
  const int64_t slab_tokens = Packing(gemm, routines).slab_vectors * routines.lanes;
  for (int64_t token = 0; token < gemm.m(); token += slab_tokens) {
    multiply_slab(gemm, routines, {token, std::min(slab_tokens, gemm.m() - token)}, microseconds, packed);
  }
}

}  // namespace

const Method kTiled{"tiled", true, declines, cycles, workspace_bytes, workspace_bound, run};

}  // namespace gemm8::impl::cpu
