// The problems with a stack of weights: grouped and batched GEMMs, and expert layers. Like those of problems.hpp,
// they are validated, have at least one element to write, and are plain values.
#pragma once

#include "core/problems.hpp"

namespace gemm8::impl {

GEMM8_HOST_DEVICE void* advanced(void* data, Type type, int64_t elements) {
  return static_cast<char*>(data) + elements * bytes_of(type);
}

// A GEMM's operands repeated at fixed distances, in elements. Zero shares an operand among all groups.
struct GroupStrides {
  int64_t a = 0;  // `a`, `scale_a` and `out` have a stride only in a batched GEMM
  int64_t scale_a = 0;
  int64_t out = 0;
  int64_t w = 0;
  int64_t scale_w = 0;
  int64_t bias = 0;
};

// With offsets, group g multiplies rows offsets[g - 1] .. offsets[g] of `first.a` into the same rows of `first.out`.
// Without, it is batched: every group has first.m() rows of its own.
struct GroupedGemm {
  GemmProblem first;  // its weight, the weight's scales and the bias are those of group 0
  int64_t groups = 0;
  GroupStrides strides;
  Vector offsets;  // int32 ends, which may hold anything

  GEMM8_HOST_DEVICE bool batched() const { return offsets.type == Type::kAbsent; }

  // With offsets, it still has all the rows.
  GEMM8_HOST_DEVICE GemmProblem gemm_of(int64_t group) const {
    GemmProblem gemm = first;
    gemm.a.data = advanced(first.a.data, first.a.type, group * strides.a);
    gemm.w.data = advanced(first.w.data, first.w.type, group * strides.w);
    gemm.out.data = advanced(first.out.data, first.out.type, group * strides.out);
    gemm.bias.data = advanced(first.bias.data, first.bias.type, group * strides.bias);
    gemm.scale_a.data += group * strides.scale_a;
    gemm.scale_w.data += group * strides.scale_w;
    return gemm;
  }
};

// Matrices of one shape, with their scales and bias. The members describe the first; the strides count elements.
struct WeightStack {
  Matrix w;
  Scales scales;
  Vector bias;
  int64_t w_stride = 0;
  int64_t scale_stride = 0;
  int64_t bias_stride = 0;

  // Makes one of the matrices the GEMM's weight.
  GEMM8_HOST_DEVICE void select(int64_t index, GemmProblem& gemm) const {
    gemm.w = w;
    gemm.w.data = advanced(w.data, w.type, index * w_stride);
    gemm.scale_w = scales;
    gemm.scale_w.data += index * scale_stride;
    gemm.bias = {advanced(bias.data, bias.type, index * bias_stride), bias.type, bias.stride};
  }
};

enum class Scoring : int32_t { kSoftmax, kSigmoid };

inline constexpr int kMostRoutedExperts = 1024;
inline constexpr int kMostRoutedSlots = 32;  // top_k and the shared experts together
inline constexpr int kMostExpertGroups = 32;
inline constexpr float kLeastScoreSum = 1e-20F;  // is added to the sum, as DeepSeek does, so that zeros stay zeros

// Picks a token's experts. A key is the expert's logit, or with a correction bias its score plus that. A group's key is
// its highest, or with a correction bias the sum of its two highest. The top_k highest keys within the top_groups
// highest groups win, in falling order: ties go to the lowest id, and NaN is above everything. The winners' scores are
// the weights. They are divided by their sum if asked, and multiplied by scaling_factor. The shared experts follow,
// with the ids from experts() on, and the weight 1.
struct Router {
  Matrix logits;  // [tokens, experts] floats; or else
  Matrix weight;  // [experts, hidden] floats, and the logits are x . weight^T + bias in fp32, after any norm
  Vector bias;
  Vector correction_bias;
  Vector padding;  // optional, a byte (kInt8) for each token: where it is not zero, all of the token's ids are -1
  int64_t top_k = 0;
  int64_t groups = 1;  // it divides the experts
  int64_t top_groups = 1;
  int64_t shared_experts = 0;
  Scoring scoring = Scoring::kSoftmax;
  bool renormalize = false;
  float scaling_factor = 1;

  GEMM8_HOST_DEVICE bool is_present() const { return top_k > 0; }
  GEMM8_HOST_DEVICE int64_t experts() const { return logits.type != Type::kAbsent ? logits.cols : weight.rows; }
};

// logits = x . weight^T + bias. If the input has a norm, that and its quantizer run first, and `input.normalized` is
// scratch space. If not, only its x counts.
struct RouterLogits {
  Quantization input;
  Matrix weight;
  Vector bias;
  Matrix logits;  // float32, with aligned rows
  bool batch_invariant = false;

  // Whether x and the weight have one 16-bit type, and aligned rows of whole 16-byte vectors.
  bool has_aligned_halves() const {
    const Matrix& x = input.x;
    return bytes_of(x.type) == 2 && weight.type == x.type && x.cols % 8 == 0 && weight.has_aligned_rows() &&
           x.has_aligned_rows();
  }
};

struct TopK {
  Router router;   // with logits
  Matrix ids;      // [tokens, top_k + shared_experts] int32
  Matrix weights;  // the same, float32
};

// Which experts each token takes. Without ids, as in a gated MLP, every token has one slot: expert 0, with weight 1.
struct Routing {
  Matrix ids;      // [tokens, slots] int32 or int64, which may hold anything
  Matrix weights;  // [tokens, slots] floats
  int64_t experts = 1;
  int64_t first_expert = 0;
  Vector expert_map;  // optional, in place of first_expert: int32 or int64, from an id to an expert
  int64_t mapped_ids = 0;

  GEMM8_HOST_DEVICE int64_t slots() const { return ids.type == Type::kAbsent ? 1 : ids.cols; }

  GEMM8_HOST_DEVICE int64_t id_of(int64_t token, int64_t slot) const {
    return ids.type == Type::kAbsent ? 0 : load_integer(ids.data, ids.type, ids.offset(token, slot));
  }

  // The index into the stacks, or -1 if they do not hold the expert.
  GEMM8_HOST_DEVICE int expert_of(int64_t token, int64_t slot) const { return expert_for(id_of(token, slot)); }
  GEMM8_HOST_DEVICE int expert_for(int64_t id) const {
    if (expert_map.type != Type::kAbsent) {
      id = id >= 0 && id < mapped_ids ? load_integer(expert_map.data, expert_map.type, id * expert_map.stride) : -1;
    }
    const uint64_t index = static_cast<uint64_t>(id) - static_cast<uint64_t>(first_expert);
    return id >= first_expert && index < static_cast<uint64_t>(experts) ? static_cast<int>(index) : -1;
  }

  GEMM8_HOST_DEVICE float weight_of(int64_t token, int64_t slot) const {
    return ids.type == Type::kAbsent ? 1.0F : weights.at(token, slot);
  }

 private:
  GEMM8_HOST_DEVICE static int64_t load_integer(const void* data, Type type, int64_t index) {
    return type == Type::kInt64 ? static_cast<const int64_t*>(data)[index] : static_cast<const int32_t*>(data)[index];
  }
};

// out = the sum over a token's slots of weight x activation(x . gate^T, x . up^T) . w2^T.
// There is at least one expert, slot and inner column, and tokens() x routing.slots() is at most kMaxSide.
struct ExpertLayer {
  // [tokens, hidden]: codes with their scales, or floats. For floats, scales with data are static; those without only
  // state the granularity of the dynamic ones, which is row or group.
  Matrix x;
  Scales scale_x;
  bool dynamic = false;
  Norm norm;        // optional, for floats
  WeightStack w13;  // [2 x inner, hidden], in the activation's order; or ungated [inner, hidden]
  WeightStack w2;   // [hidden, inner], of the same type
  Routing routing;  // with a router, its ids and weights have their types and sizes, and no memory yet
  Router router;    // optional
  Activation activation;
  float* scale_hidden = nullptr;  // optional, for an MLP: one static scale for the hidden values
  Matrix out;
  bool fast_accum = false;  // set only for FP8 with tensor or row scales, and never beside batch_invariant
  bool constant_weight = false;
  bool batch_invariant = false;

  GEMM8_HOST_DEVICE int64_t tokens() const { return x.rows; }
  GEMM8_HOST_DEVICE int64_t hidden() const { return x.cols; }
  GEMM8_HOST_DEVICE int64_t inner() const { return w2.w.cols; }
  GEMM8_HOST_DEVICE Type codes() const { return codes_for(w13.w.type); }
  GEMM8_HOST_DEVICE bool is_mlp() const { return routing.ids.type == Type::kAbsent; }
};

}  // namespace gemm8::impl
