// A warp picks a token's experts from its logits, by the rules of `Router`.
#pragma once

#include "core/experts.hpp"
#include "cuda/device/convert.cuh"
#include "cuda/device/dependency.cuh"

namespace gemm8::impl::gpu {

struct Slot {
  int id;
  float weight;
};

// Lane l holds the keys of the experts l, l + 32 and so on: kHeld of them. Lane s gets the token's slot s. Unless it is
// `real`, it reads nothing.
template <int kHeld>
class TopKSearch {
 public:
  __device__ __forceinline__ TopKSearch(const Router& router, int64_t token, bool real)
      : TopKSearch(router, token, real,
                   {advanced(router.logits.data, router.logits.type, token * router.logits.row_stride),
                    router.logits.type, router.logits.col_stride}) {}

  // The token's logits may also lie elsewhere.
  __device__ __forceinline__ TopKSearch(const Router& router, int64_t token, bool real, const Vector& logits)
      : router_(router), token_(token), real_(real), logits_(logits) {}

  __device__ __forceinline__ Slot run() {
    const Vector& mask = router_.padding;
    const uint8_t padding =
        real_ && mask.type != Type::kAbsent ? static_cast<const uint8_t*>(mask.data)[token_ * mask.stride] : 0;
    read_keys();
    if (router_.top_groups < router_.groups) keep_top_groups();
    const auto top_k = static_cast<int>(router_.top_k);
    int id = 0;
    uint32_t key = 0;
#pragma unroll 1
    for (int slot = 0; slot < (real_ ? top_k : 1); ++slot) {
      const Best best = best_in(0, 32 * kHeld, -1);
#pragma unroll
      for (int i = 0; i < kHeld; ++i) keys_[i] = expert(i) == best.id ? kTaken : keys_[i];
      if (lane_ == slot) id = best.id, key = best.key;
    }
    const float logit = corrects() && real_ ? logits_.at(id) : value_of(key);
    float weight = lane_ < top_k ? score(logit) : 0;
    if (router_.renormalize) weight /= sum(weight) + kLeastScoreSum;
    if (padding != 0) return {-1, 0};
    return lane_ < top_k ? Slot{id, weight * router_.scaling_factor} : Slot{experts_ + lane_ - top_k, 1};
  }

 private:
  static constexpr uint32_t kTaken = 0;  // also of an expert that does not exist. Both are below every value's key.
  static constexpr uint32_t kOutsideTopGroups = 1;

  struct Best {
    uint32_t key;
    int id;
  };

  // Keys order as their values do, with both zeros alike, and NaN above all.
  __device__ __forceinline__ static uint32_t key_of(float value) {
    const uint32_t bits = __float_as_uint(__fadd_rn(value, 0));  // which also makes any NaN the positive one
    return bits ^ (static_cast<int>(bits) < 0 ? ~0U : 1U << 31);
  }
  __device__ __forceinline__ static float value_of(uint32_t key) {
    return __uint_as_float(key ^ (static_cast<int>(key) < 0 ? 1U << 31 : ~0U));
  }

  __device__ __forceinline__ static float sum(float value) {
#pragma unroll
    for (int step = 1; step < 32; step *= 2) value += __shfl_xor_sync(~0U, value, step);
    return value;
  }

  __device__ __forceinline__ int expert(int i) const { return 32 * i + lane_; }
  __device__ __forceinline__ bool corrects() const { return router_.correction_bias.type != Type::kAbsent; }
  __device__ __forceinline__ float score(float logit) const {
    return router_.scoring == Scoring::kSigmoid ? 1 / (1 + expf(-logit)) : expf(logit - highest_) / denominator_;
  }

  __device__ __forceinline__ void read(float (&values)[kHeld], const Vector& from) const {
    uint32_t bits[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i)
      bits[i] = real_ ? load_float_bits(from.data, from.type, min(expert(i), experts_ - 1) * from.stride) : 0;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) values[i] = from_float_bits(bits[i], from.type);
  }

  __device__ __forceinline__ void set_keys(const float (&values)[kHeld]) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) keys_[i] = expert(i) < experts_ ? key_of(values[i]) : kTaken;
  }

  __device__ __forceinline__ void read_keys() {
    float values[kHeld];
    read(values, logits_);
    set_keys(values);
    if (router_.scoring == Scoring::kSoftmax) {
      uint32_t highest = 0;
#pragma unroll
      for (const uint32_t key : keys_) highest = max(highest, key);
      highest_ = value_of(__reduce_max_sync(~0U, highest));
      if (corrects() || !router_.renormalize) {  // or else it cancels
        float part = 0;
#pragma unroll
        for (int i = 0; i < kHeld; ++i) part += expert(i) < experts_ ? expf(values[i] - highest_) : 0;
        denominator_ = sum(part);
      }
    }
    if (!corrects()) return;
    read(values, router_.correction_bias);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) values[i] += score(value_of(keys_[i]));
    set_keys(values);
  }

  // Among `count` experts from `first` on, but for one.
  __device__ __forceinline__ Best best_in(int first, unsigned count, int but) const {
    Best own{kTaken, INT32_MAX};
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const bool counts = count == 32 * kHeld || static_cast<unsigned>(expert(i) - first) < count;
      if (counts && expert(i) != but && keys_[i] > own.key) own = {keys_[i], expert(i)};
    }
    const uint32_t key = __reduce_max_sync(~0U, own.key);
    return {key, __reduce_min_sync(~0U, own.key == key ? own.id : INT32_MAX)};
  }

  __device__ __forceinline__ void keep_top_groups() {
    const auto groups = static_cast<int>(router_.groups);
    const unsigned size = experts_ / groups;
    uint32_t own = 0;  // the key of the group with this lane's number
#pragma unroll 2
    for (int group = 0; group < groups; ++group) {
      Best best = best_in(group * size, size, -1);
      if (corrects() && size > 1)
        best.key = key_of(value_of(best.key) + value_of(best_in(group * size, size, best.id).key));
      if (lane_ == group) own = best.key;
    }
    int above = 0;
    for (int group = 0; group < groups; ++group) {
      const uint32_t key = __shfl_sync(~0U, own, group);
      above += key > own || (key == own && group < lane_) ? 1 : 0;
    }
    const uint32_t kept = __ballot_sync(~0U, above < router_.top_groups);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (expert(i) < experts_ && (kept >> expert(i) / size & 1) == 0) keys_[i] = kOutsideTopGroups;
    }
  }

  const Router& router_;
  int64_t token_;
  bool real_;
  Vector logits_;
  int lane_ = static_cast<int>(threadIdx.x % 32);
  int experts_ = static_cast<int>(router_.logits.cols);
  float highest_ = 0;  // of the logits, under softmax
  float denominator_ = 1;
  uint32_t keys_[kHeld];
};

// Each lane writes its own slot.
__device__ __forceinline__ void write_slots(const TopK& problem, int64_t token, const Slot& chosen) {
  const int slot = static_cast<int>(threadIdx.x % 32);
  if (slot >= problem.ids.cols) return;
  static_cast<int32_t*>(problem.ids.data)[problem.ids.offset(token, slot)] = chosen.id;
  static_cast<float*>(problem.weights.data)[problem.weights.offset(token, slot)] = chosen.weight;
}

// A warp calls it before the wait.
__device__ __forceinline__ void prefetch_for_top_k(const Router& router, int64_t token) {
  const auto prefetch = [](const Vector& vector, int64_t index) {
    if (vector.type != Type::kAbsent) prefetch_to_l2(advanced(vector.data, vector.type, index * vector.stride));
  };
  prefetch(router.padding, token);
  prefetch(router.correction_bias, threadIdx.x % 32 * router.logits.cols / 32);
}

}  // namespace gemm8::impl::gpu
