// The portable kernels around an expert layer's two GEMMs, and the workspace that joins them:
//
//   dispatch        quantizes x, and sorts the slots by expert. A sorted slot is a row of the buffers below.
//   first GEMM   codes[token_of_row[row]] . w13^T, gated and quantized into `hidden`
//   second GEMM  hidden . w2^T into `results`
//   combine         out[token] = the sum over its slots of weight x results[row_of_slot[slot]]
//
// The order of one expert's rows varies from call to call, so no GEMM's bits may depend on a row's place.
// Each of the first three calls let_next_kernel_read after its own wait for earlier kernels. So before their
// waits, the first GEMM may read the ids, and the second and `combine` what `dispatch` wrote.
#pragma once

#include "core/experts.hpp"
#include "core/kernel.hpp"
#include "cuda/device/hidden.hpp"
#include "cuda/device/tile_scheduler.hpp"

namespace gemm8::impl::gpu {

inline constexpr int kMostSorters = 32;  // blocks that share out the slots
inline constexpr int kManySlots = 16384;

struct ExpertBuffers {
  Matrix codes;  // [tokens, hidden], with aligned rows: x itself, if that is such a matrix of codes
  Scales code_scales;
  Matrix hidden;        // [rows, inner] codes, whose pitch is a multiple of 128
  HiddenOutput output;  // with the hidden values' scales, which are by group
  Matrix results;       // [rows, hidden] bfloat16, with aligned rows
  int* token_of_row;
  int* row_of_slot;  // or -1, where the stacks do not hold the slot's expert
  int* counts;       // with many slots: [kMostSorters, experts], for dispatch's own use
  BandTable table;
  bool shuffled;  // whether `codes` and `hidden` are in the order of shuffle.cuh
  size_t bytes;
};

// What both GEMMs ask of their activation.
struct TokenTiles {
  int rows;  // of a cluster's tile
  bool shuffled = false;
};

// For a query, `workspace` is null.
ExpertBuffers lay_out(const ExpertLayer& layer, TokenTiles tiles, std::byte* workspace = nullptr);

// The sequence above, around a family's two GEMMs.
class SortedExperts : public ExpertKernel {
 public:
  SortedExperts(std::string name, TokenTiles tiles) : KernelFor(std::move(name)), tiles_(tiles) {}

  const char* declines(const ExpertLayer& layer, const Hardware& hardware) const final;
  double estimate(const ExpertLayer& layer, const Hardware& hardware) const final;
  size_t workspace_bytes(const ExpertLayer& layer, const Hardware& hardware) const final;
  void launch(const ExpertLayer& layer, const Context& context) const final;

 protected:
  // They have no offsets: the table stands for those. The first one's `out` is `hidden`.
  struct Gemms {
    Gemms(const ExpertLayer& layer, TokenTiles tiles, std::byte* workspace = nullptr);

    const ExpertLayer& layer;
    ExpertBuffers buffers;
    GroupedGemm first;
    GroupedGemm second;
  };

  virtual const char* declines_gemms(const Gemms& gemms, const Hardware& hardware) const = 0;
  virtual double estimate_gemms(const Gemms& gemms, const Hardware& hardware) const = 0;
  virtual void launch_gemms(const Gemms& gemms, const Context& context) const = 0;

 private:
  TokenTiles tiles_;
};

void dispatch(const ExpertLayer& layer, const ExpertBuffers& buffers, const Context& context);
void combine(const ExpertLayer& layer, const ExpertBuffers& buffers, const Context& context);

// Copies aligned rows of codes into the order of shuffle.cuh. The pitch of `to` is its columns rounded up to 128.
void shuffle_codes(const Matrix& from, const Matrix& to, const Context& context);

// A table for a grouped GEMM's offsets, at the start of a workspace.
BandTable table_for(const GroupedGemm& gemm, int cluster_tokens, std::byte* workspace = nullptr);
size_t table_bytes(const BandTable& table);

// Whatever the offsets hold, every band lies within the GEMM's rows.
void fill_table(const GroupedGemm& gemm, const BandTable& table, const Context& context);

}  // namespace gemm8::impl::gpu
