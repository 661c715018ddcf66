// The tuner's stand-in for a grouped product or an expert layer, as Trial is for a dense product: the caller's layout
// over random operands of its own, with even groups or uniform routing.
#pragma once

#include "core/experts.hpp"
#include "runtime/trial.hpp"

namespace gemm8::impl {

template <class Problem>
class StackTrial {
 public:
  StackTrial(const Problem& layout, size_t workspace_bytes, const Backend& backend, const Hardware& hardware,
             void* stream);

  // Runs the kernel once. Sums on the host would take longer than the race, so the first kernel's sample of results
  // need only be finite, and the others are compared with it.
  bool is_right(const KernelFor<Problem>& kernel) const;

  // These two are Trial's.
  void lengthen(int fewest, int most);
  std::function<double()> stopwatch(const KernelFor<Problem>& kernel) const;

 private:
  void fill();
  Problem call(int index) const;  // successive calls read other weights, as the layers of a model do

  // Each points an operand at `count` new ones, `stride` elements apart, and keeps their memory.
  void randomize(Matrix& matrix, int64_t count, int64_t stride, float mean, float deviation);
  void randomize(Scales& scales, const Matrix& owner, int64_t count, int64_t stride, float mean);
  void randomize(Vector& bias, int64_t length, int64_t count, int64_t stride);
  void randomize_weight(Matrix& w, int64_t count, int64_t stride);
  void* upload(const std::vector<int32_t>& integers);

  const Backend& backend_;
  const Hardware& hardware_;
  void* stream_;
  Problem problem_;
  std::vector<RandomMatrix> operands_;
  std::vector<Buffer> integers_;
  std::vector<int64_t> copy_pitches_;  // for each weight, the bytes from one copy to the next
  int copies_ = 1;
  int calls_ = 1;
  Buffer workspace_;
  mutable std::vector<float> expected_;
};

}  // namespace gemm8::impl
