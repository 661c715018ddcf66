// The tuner's stand-in for a product: the caller's shapes, strides and alignment over random operands of its own.
// The caller's own may hold anything during a warm-up, and must not be written.
#pragma once

#include "core/backend.hpp"

namespace gemm8::impl {

Matrix layout_of(const Scales& scales, const Matrix& owner);

// Device memory in a matrix's layout. It repeats a short random pattern, so the host knows every element.
class RandomMatrix {
 public:
  RandomMatrix(const Matrix& layout, float mean, float deviation, int copies, const Backend& backend, void* stream);

  // From a matrix's lowest address to its highest.
  static int64_t span_bytes(const Matrix& layout);

  void* data(int copy = 0) const { return static_cast<std::byte*>(matrix_.data) + copy * pitch_; }
  double at(int64_t row, int64_t col) const;

 private:
  Matrix matrix_;
  int64_t lowest_;  // the offset of the element with the lowest address
  int64_t pitch_;   // bytes from one copy to the next
  std::vector<std::byte> pattern_;
  Buffer memory_;
};

class Trial {
 public:
  Trial(const GemmProblem& layout, size_t workspace_bytes, const Backend& backend, const Hardware& hardware,
        void* stream);

  // Runs the kernel once, and compares a sample of the output, its corners included, with sums made on the host.
  bool is_right(const Kernel& kernel) const;

  // From now on a timing makes at least `fewest` calls. It makes up to `most` if that many copies of the weight are
  // needed to push each other out of the cache.
  void lengthen(int fewest, int most);

  // Gives microseconds a call.
  std::function<double()> stopwatch(const Kernel& kernel) const;

 private:
  struct Probe {
    int64_t offset;  // in the output, in bytes
    double expected;
    double tolerance;
  };

  Probe probe(int64_t token, int64_t channel) const;

  const Backend& backend_;
  const Hardware& hardware_;
  void* stream_;
  GemmProblem gemm_;
  RandomMatrix a_, w_, scale_a_, scale_w_, bias_, out_;
  Buffer workspace_;
  std::vector<Probe> probes_;
  int copies_ = 1;
  int calls_ = 1;
};

}  // namespace gemm8::impl
