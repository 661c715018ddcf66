// The tuner's stand-in for a call: the caller's shapes, strides and alignment over random operands of its own, with
// even groups or uniform routing. The caller's own may hold anything during a warm-up, and must not be written.
#pragma once

#include <list>

#include "core/backend.hpp"

namespace gemm8::impl {

template <class Problem>
class Trial {
 public:
  // The context has no workspace yet.
  Trial(const Problem& layout, size_t workspace_bytes, const Backend& backend, const Context& context);

  // Runs the kernel once, and checks a sample of the output that includes its corners. A dense GEMM is compared with
  // sums made on the host. For other problems, the first kernel's results need only be finite, and are then the model.
  bool is_right(const KernelFor<Problem>& kernel) const;

  // From now on a timing makes at least `fewest` calls. It makes up to `most` if that many copies of the weights are
  // needed to push each other out of the cache.
  void lengthen(int fewest, int most);

  // Gives microseconds a call.
  std::function<double()> stopwatch(const KernelFor<Problem>& kernel) const;

 private:
  // Device memory that repeats a short random pattern, so that the host knows every element.
  struct Operand {
    Buffer memory;
    std::vector<std::byte> pattern;
    const void* origin;  // of the element [0, 0]
    int64_t lowest;      // the offset of the element with the lowest address
    int64_t pitch;       // bytes from one copy to the next
  };

  // `count` matrices, `stride` elements apart.
  struct Stack {
    int64_t count = 1;
    int64_t stride = 0;
  };

  struct Probe {
    void* address;
    double expected = 0;
    double tolerance = 0;
  };

  // Each points an operand that is present at new memory, and keeps that.
  void randomize(Matrix& matrix, float mean, float deviation, Stack stack = {}, int copies = 1);
  void randomize(Scales& scales, const Matrix& owner, float mean, Stack stack = {});
  void randomize(Vector& vector, int64_t length, float mean, Stack stack = {});
  void randomize(Norm& norm, const Matrix& x);
  void randomize(GemmProblem& gemm, bool with_activation, int64_t groups = 1, const GroupStrides& strides = {});
  void randomize_weight(Matrix& w, Stack stack);
  void* upload(const std::vector<int32_t>& integers);
  const Operand& operand_at(const void* origin) const;

  void fill();
  void foresee(Probe& probe, int64_t token, int64_t channel) const;

  const Backend& backend_;
  Buffer workspace_;
  Context context_;
  Problem problem_;
  std::list<Operand> operands_;
  std::vector<std::pair<Matrix*, Stack>> weights_;
  mutable std::vector<Probe> probes_;
  mutable bool has_model_ = false;
  int copies_ = 1;
  int calls_ = 1;
};

}  // namespace gemm8::impl
