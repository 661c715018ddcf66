// The expert layer: quantize x, sort the slots by expert, take each expert's tokens through both products a batch at a
// time, and sum each token's slots. The batches bound the fp32 values between the products.
#include "core/experts.hpp"

#include <algorithm>
#include <array>
#include <numeric>

#include "core/workspace.hpp"
#include "cpu/common/dense.hpp"
#include "cpu/common/experts.hpp"
#include "cpu/common/threads.hpp"

namespace gemm8::impl::cpu {
namespace {

constexpr int64_t kBatchBytes = int64_t{8} << 20;
constexpr int64_t kMostBatchRows = 256;
constexpr int64_t kPiece = 1024;  // of a row, for one task
constexpr double kActivationsPerMicrosecond = 200;
constexpr double kSummandsPerMicrosecond = 4000;

template <class Work>
void for_each_piece(int64_t rows, int64_t cols, double microseconds, const Work& work) {
  const int64_t pieces = ceil_div(cols, kPiece);
  parallel_for(rows * pieces, microseconds, [&](int64_t task) {
    const int64_t col = task % pieces * kPiece;
    work(task / pieces, col, std::min(kPiece, cols - col));
  });
}

// The parts of the workspace. With a null `memory`, it only measures them.
class Buffers {
 public:
  Buffers(const ExpertLayer& layer, std::byte* memory) : parts_(memory) {
    const Type codes = layer.codes();
    const int64_t slots = layer.tokens() * layer.routing.slots();
    const int64_t row_bytes = layer.hidden() + layer.inner() + 4 * layer.w13.w.rows;
    // The hidden codes of all slots are never held at once, which leaves their room to wide experts' batches.
    const int64_t fitting = (kBatchBytes + slots * layer.inner()) / row_bytes;
    const int64_t batch =
        std::clamp<int64_t>(fitting < 32 ? fitting : fitting / 32 * 32, 1, std::min(kMostBatchRows, layer.tokens()));
    const Granularity by_token = layer.scale_x.block_scaled() ? Granularity::kGroup : Granularity::kRow;

    x = is_code(layer.x.type) ? layer.x : matrix(codes, layer.tokens(), layer.hidden());
    scale_x = layer.dynamic ? parts_.scales_by_token(x, by_token) : layer.scale_x;
    order = parts_.take<int32_t>(slots);
    row_of_slot = parts_.take<int32_t>(slots);
    ends = parts_.take<int32_t>(layer.routing.experts + 1);
    results = layer.is_mlp() ? layer.out : matrix(Type::kBFloat16, slots, layer.hidden());

    first.a = matrix(codes, batch, layer.hidden());
    first.scale_a = parts_.scales_by_token(first.a, by_token);
    first.out = matrix(Type::kFloat32, batch, layer.w13.w.rows);
    second.a = matrix(codes, batch, layer.inner());
    second.scale_a = layer.scale_hidden != nullptr ? Scales{layer.scale_hidden}
                                                   : parts_.scales_by_token(second.a, Granularity::kGroup);
    second.out = results;
    second.out.rows = batch;
    choose_expert(layer, 0);
    for (GemmProblem* gemm : {&first, &second}) {
      gemm->batch_invariant = layer.batch_invariant && (codes == Type::kFp8 || gemm->block_scaled());
    }
  }

  void choose_expert(const ExpertLayer& layer, int64_t expert) {
    layer.w13.select(expert, first);
    layer.w2.select(expert, second);
  }

  size_t bytes() const { return parts_.bytes(); }

  Matrix x;  // as codes
  Scales scale_x;
  int32_t* order;        // the slots whose expert is held, sorted by expert
  int32_t* row_of_slot;  // each slot's place in that order, or -1
  int32_t* ends;         // of each expert's slots in that order
  Matrix results;        // a row for each of them. A gated MLP has no sum to make, so these are its results.
  GemmProblem first;     // of a whole batch
  GemmProblem second;

 private:
  Matrix matrix(Type type, int64_t rows, int64_t cols) { return parts_.matrix(type, rows, cols, 1); }

  Parts parts_;
};

class Run {
 public:
  Run(const ExpertLayer& layer, const Dense& dense, const Spans& spans, const Context& context)
      : layer_(layer),
        dense_(dense),
        spans_(spans),
        buffers_(layer, context.workspace),
        dense_context_{context.hardware, nullptr, context.workspace + buffers_.bytes()} {}

  void run() {
    if (is_float(layer_.x.type)) quantize_rows(layer_.x, buffers_.x, buffers_.scale_x, layer_.dynamic);
    sort_slots();
    int64_t row = 0;
    for (int64_t expert = 0; expert < layer_.routing.experts; ++expert) {
      buffers_.choose_expert(layer_, expert);
      while (row < buffers_.ends[expert]) {
        const int64_t count = std::min(buffers_.first.m(), buffers_.ends[expert] - row);
        run_batch(row, count);
        row += count;
      }
    }
    if (!layer_.is_mlp()) sum_slots();
  }

 private:
  void quantize_rows(const Matrix& values, const Matrix& codes, const Scales& scales, bool dynamic) const {
    Quantization problem;
    problem.x = values;
    problem.codes = codes;
    problem.scales = scales;
    problem.dynamic = dynamic;
    quantize(problem, spans_);
  }

  // A counting sort, which reads each id once. Placing an expert's slots moves its start up to its end.
  void sort_slots() const {
    const Routing& routing = layer_.routing;
    const int64_t slots = layer_.tokens() * routing.slots();
    int32_t* const starts = buffers_.ends;
    std::fill_n(starts, routing.experts + 1, 0);
    for (int64_t slot = 0; slot < slots; ++slot) {
      const int expert = routing.expert_of(slot / routing.slots(), slot % routing.slots());
      buffers_.row_of_slot[slot] = expert;
      if (expert >= 0) ++starts[expert + 1];
    }
    std::partial_sum(starts, starts + routing.experts, starts);
    for (int32_t slot = 0; slot < slots; ++slot) {
      int32_t& row = buffers_.row_of_slot[slot];
      if (row < 0) continue;
      row = starts[row]++;
      buffers_.order[row] = slot;
    }
  }

  void gather(int64_t token, int64_t row) const {
    const Matrix& x = buffers_.x;
    const GemmProblem& first = buffers_.first;
    const uint8_t* from = static_cast<const uint8_t*>(x.data) + x.offset(token, 0);
    uint8_t* to = static_cast<uint8_t*>(first.a.data) + first.a.offset(row, 0);
    if (x.col_stride == 1) {
      std::copy_n(from, x.cols, to);
    } else {
      for (int64_t col = 0; col < x.cols; ++col) to[col] = from[col * x.col_stride];
    }
    for (int64_t group = 0; group < first.scale_a.row_stride; ++group) {
      first.scale_a.at(row, group) = buffers_.scale_x.at(token, group);
    }
  }

  void run_batch(int64_t first_row, int64_t count) const {
    for (int64_t row = 0; row < count; ++row) gather(buffers_.order[first_row + row] / layer_.routing.slots(), row);
    dense_.run(buffers_.first, 0, count, dense_context_);

    const Activation& activation = layer_.activation;
    Matrix hidden = buffers_.first.out;  // they replace the gates
    hidden.rows = count;
    hidden.cols = layer_.inner();
    hidden.col_stride = activation.gate_row(1);
    for_each_piece(count, hidden.cols, static_cast<double>(count * hidden.cols) / kActivationsPerMicrosecond,
                   [&](int64_t row, int64_t col, int64_t length) {
                     float* results = static_cast<float*>(hidden.data) + hidden.offset(row, 0);
                     with_formula(activation, [&](const auto& formula) {
                       for (int64_t i = col; i < col + length; ++i) {
                         float& gate = results[activation.gate_row(i)];
                         gate = formula(gate, activation.gated() ? results[activation.up_row(i, hidden.cols)] : 1);
                       }
                     });
                   });

    GemmProblem second = buffers_.second;
    second.a.rows = second.out.rows = count;
    second.out.data = advanced(second.out.data, second.out.type, second.out.offset(first_row, 0));
    quantize_rows(hidden, second.a, second.scale_a, layer_.scale_hidden == nullptr);
    dense_.run(second, 0, count, dense_context_);
  }

  void sum_slots() const {
    const Routing& routing = layer_.routing;
    const auto summands = static_cast<double>(layer_.tokens() * routing.slots() * layer_.hidden());
    for_each_piece(layer_.tokens(), layer_.hidden(), summands / kSummandsPerMicrosecond,
                   [&](int64_t token, int64_t col, int64_t length) {
                     std::array<float, kPiece> sums{};
                     std::array<float, kPiece> values;
                     for (int64_t slot = 0; slot < routing.slots(); ++slot) {
                       const int32_t row = buffers_.row_of_slot[token * routing.slots() + slot];
                       if (row < 0) continue;
                       const float weight = routing.weight_of(token, slot);
                       spans_.load(buffers_.results, row, col, length, values.data());
                       for (int64_t i = 0; i < length; ++i) sums[i] += weight * values[i];
                     }
                     spans_.store(sums.data(), layer_.out, token, col, length);
                   });
  }

  const ExpertLayer& layer_;
  const Dense& dense_;
  const Spans& spans_;
  Buffers buffers_;
  Context dense_context_;
};

class EachExpert final : public ExpertKernel {
 public:
  EachExpert(const KernelTable& dense, const Spans& spans)
      : ExpertKernel("cpu.experts"), dense_(dense), spans_(spans) {}

  const char* declines(const ExpertLayer& /*layer*/, const Hardware& /*hardware*/) const override { return nullptr; }

  double estimate(const ExpertLayer& layer, const Hardware& hardware) const override {
    const Buffers buffers(layer, nullptr);
    const int64_t slots = layer.tokens() * layer.routing.slots();
    const int64_t experts = std::min(slots, layer.routing.experts);
    double microseconds = 0;
    for (GemmProblem even : {buffers.first, buffers.second}) {
      even.a.rows = even.out.rows = ceil_div(slots, experts);
      microseconds += static_cast<double>(experts) * dense_.estimate(even, hardware);
    }
    return microseconds;
  }

  size_t workspace_bytes(const ExpertLayer& layer, const Hardware& hardware) const override {
    const Buffers buffers(layer, nullptr);
    return buffers.bytes() +
           std::max(dense_.workspace_bytes(buffers.first, hardware), dense_.workspace_bytes(buffers.second, hardware));
  }

  void launch(const ExpertLayer& layer, const Context& context) const override {
    Run(layer, dense_, spans_, context).run();
  }

 private:
  Dense dense_;
  const Spans& spans_;
};

}  // namespace

std::unique_ptr<const ExpertKernel> expert_kernel(const KernelTable& dense, const Spans& spans) {
  return std::make_unique<EachExpert>(dense, spans);
}

}  // namespace gemm8::impl::cpu
