// The product for few tokens. The tokens are widened once. The weight is read once, where it lies, and widened in
// registers.
#include <algorithm>

#include "cpu/common/threads.hpp"
#include "cpu/x86/methods.hpp"
#include "cpu/x86/operands.hpp"

namespace gemm8::impl::cpu {
namespace {

constexpr int64_t kMostTokens = 32;
constexpr int64_t kTaskChannels = 32;
// A single pass is bound by memory, and is about 5% faster prefetching this far ahead than a whole row.
constexpr int64_t kPrefetchCodes = 1024;
static_assert(kTaskChannels <= kBlockChannels && kTaskChannels % StreamJob::kChannels == 0);

// The padding keeps the tokens in different sets of the cache. Its last word is where the token's sums start.
int64_t words_per_token(const GemmProblem& gemm, const Routines& routines) {
  return cells_of(gemm) * routines.words_per_cell + kCacheLine / 4;
}

void multiply_channels(const GemmProblem& gemm, const Routines& routines, const Word* words, int64_t first_channel) {
  const int64_t channels = std::min(kTaskChannels, gemm.n() - first_channel);
  std::array<Word, kMostTokens * kTaskChannels> totals{};
  std::array<uint8_t, int64_t{StreamJob::kChannels} * kScaleBlock> last_cells;
  StreamJob job{};
  job.whole_cells = gemm.k() / kScaleBlock;
  job.cells = cells_of(gemm);
  job.last_cells = last_cells.data();
  job.words_per_token = words_per_token(gemm, routines);
  job.token_scale_step = gemm.scale_a.group_stride;
  job.channel_scale_step = gemm.scale_w.group_stride;
  job.totals_per_token = kTaskChannels;
  job.turn = gemm.m() <= StreamJob::kTokens ? std::max<int64_t>(0, job.whole_cells * kScaleBlock - kPrefetchCodes) : 0;

  for (int64_t channel = 0; channel < channels && gemm.k() > 0; channel += StreamJob::kChannels) {
    for (int64_t i = 0; i < StreamJob::kChannels; ++i) {
      const int64_t row = std::min(first_channel + channel + i, gemm.n() - 1);
      job.rows[i] = codes_at(gemm.w, row, 0);
      job.channel_scales[i] = &gemm.scale_w.at(row);
      if (job.cells > job.whole_cells) gather_cell(gemm.w, row, job.whole_cells, &last_cells[i * kScaleBlock]);
    }
    if (job.turn > 0) {
      job.further = share_of_upcoming(gemm.w, first_channel + channel, kPrefetchCodes, StreamJob::kChannels, 0, 1);
    }
    for (int64_t token = 0; token < gemm.m(); token += StreamJob::kTokens) {
      job.tokens = static_cast<int>(std::min<int64_t>(StreamJob::kTokens, gemm.m() - token));
      job.words = words + token * job.words_per_token;
      job.totals = &totals[token * kTaskChannels + channel];
      for (int i = 0; i < job.tokens && gemm.block_scaled(); ++i) job.token_scales[i] = &gemm.scale_a.at(token + i);
      job.upcoming = share_of_upcoming(gemm.w, first_channel + channel + StreamJob::kChannels, 0, StreamJob::kChannels,
                                       token / StreamJob::kTokens, ceil_div(gemm.m(), StreamJob::kTokens));
      routines.stream(job);
    }
  }
  const Epilogue epilogue(gemm, first_channel, channels);
  for (int64_t token = 0; token < gemm.m(); ++token) {
    Word* const row = &totals[token * kTaskChannels];
    if (routines.offset_weights && !gemm.block_scaled()) {
      const Word start = words[(token + 1) * job.words_per_token - 1];
      for (int64_t i = 0; i < kTaskChannels; ++i) row[i] += start;
    }
    epilogue.write(token, row);
  }
}

const char* declines(const GemmProblem& gemm, const Routines& /*routines*/) {
  if (gemm.m() > kMostTokens) return "needs at most 32 tokens";
  return gemm.w.col_stride != 1 ? "needs contiguous rows in w" : nullptr;
}

double cycles(const GemmProblem& gemm, const Routines& routines, Costs costs) {
  const auto vectors = static_cast<double>(gemm.m() * routines.words_per_cell) / routines.lanes;
  const auto passes = static_cast<double>(ceil_div(gemm.m(), StreamJob::kTokens));
  const double scaling = gemm.block_scaled() ? 2.5 * static_cast<double>(gemm.m()) : 0;
  const double cell = vectors * costs.streamed + passes * costs.widen + scaling;
  const auto adding_lanes = static_cast<double>(gemm.m() * 8);
  return static_cast<double>(gemm.n()) * (static_cast<double>(cells_of(gemm)) * cell + adding_lanes);
}

// With more tokens than it takes, this is the bound for fewer.
size_t workspace_bytes(const GemmProblem& gemm, const Routines& routines) {
  return std::min<int64_t>(gemm.m(), kMostTokens) * words_per_token(gemm, routines) * sizeof(Word);
}

void run(const GemmProblem& gemm, const Routines& routines, double microseconds, Word* words) {
  const int64_t stride = words_per_token(gemm, routines);
  for (int64_t token = 0; token < gemm.m(); ++token) {
    Word* const row = words + token * stride;
    widen_row(routines, Operand::kTokens, gemm.a, token, 0, cells_of(gemm), row);
    if (routines.offset_weights) row[stride - 1] = start_of_sum(row, cells_of(gemm));
  }
  parallel_for(ceil_div(gemm.n(), kTaskChannels), microseconds,
               [&](int64_t task) { multiply_channels(gemm, routines, words, task * kTaskChannels); });
}

}  // namespace

const Method kStream{"stream", false, declines, cycles, workspace_bytes, workspace_bytes, run};

}  // namespace gemm8::impl::cpu
