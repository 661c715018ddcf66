// Stacks of matrices for tests, and the running of a call on them with each of its kernels.
#pragma once

#include "gemm8/gemm8.hpp"
#include "support/device_test.hpp"
#include "support/layer_input.hpp"
#include "support/random.hpp"

namespace gemm8::test {

// A stack of `count` matrices with `rows` each, which start `pitch` rows apart in `matrix`.
gemm8_tensor as_stack(gemm8_tensor matrix, int64_t count, int64_t rows, int64_t pitch);

// Matrices of one shape, one below the other in a tensor of any layout, with `gap` rows of poison after each.
class Stack {
 public:
  Stack() = default;
  Stack(gemm8_type type, int64_t count, int64_t rows, int64_t cols, Layout layout, int64_t gap)
      : count_(count),
        rows_(rows),
        pitch_(rows + gap),
        all_(type, count > 0 ? count * pitch_ - gap : 0, cols, layout) {}

  gemm8_type type() const { return all_.type(); }
  int64_t count() const { return count_; }
  int64_t rows() const { return rows_; }
  int64_t cols() const { return all_.cols(); }
  bool repeats_one_row() const { return all_.repeats_one_row(); }
  double at(int64_t index, int64_t row, int64_t col) const { return all_.at(index * pitch_ + row, col); }
  uint64_t bits(int64_t index, int64_t row, int64_t col) const { return all_.bits(index * pitch_ + row, col); }
  void set_bits(int64_t index, int64_t row, int64_t col, uint64_t bits) {
    all_.set_bits(index * pitch_ + row, col, bits);
  }

  // Each element is one of a few thousand that `value` draws, which is much faster than encoding them all.
  void fill(uint64_t seed, const std::function<double(Random&)>& value);

  // Of rank 3; or, without `stacked`, the first matrix.
  gemm8_tensor input_on(gemm8_device device, bool stacked = true);
  gemm8_tensor result_on(gemm8_device device) { return as_stack(all_.result_on(device), count_, rows_, pitch_); }

  // All the matrices and their gaps, as they are on the device.
  const Tensor& downloaded() { return all_.download(), all_; }

 private:
  int64_t count_ = 0;
  int64_t rows_ = 0;
  int64_t pitch_ = 0;
  Tensor all_;
};

struct WeightLayout {
  Layout codes = Layout::kDense;
  Layout scales = Layout::kDense;
  Layout bias = Layout::kDense;
  int64_t gap = 0;
};
std::string describe(const char* name, const WeightLayout& layout);
std::string describe(const char* name, Layout layout);
std::string describe_options(uint64_t options);

// Random codes, with scales that keep a product's results about as large as its inputs. MXFP4's codes and
// scales are a checkpoint's bytes and exponents, which the oracle reads. The library gets what it packs from them.
struct Weights {
  Weights() = default;
  // With `whole`, FP8 and MXFP4 values have so few bits that even a short accumulator holds their sums.
  Weights(gemm8_type type, Cell cell, gemm8_type bias_type, int64_t count, int64_t rows, int64_t cols, bool whole,
          const WeightLayout& layout, uint64_t seed);

  bool is_mxfp4() const { return codes.type() == kMxfp4; }
  int64_t rows() const { return codes.rows(); }
  int64_t cols() const { return codes.cols() * (is_mxfp4() ? 2 : 1); }
  double code(int64_t index, int64_t row, int64_t col) const {
    return is_mxfp4() ? decode_e2m1(codes.bits(index, row, col / 2) >> col % 2 * 4) : codes.at(index, row, col);
  }
  double scale(int64_t index, int64_t row, int64_t col) const {
    const uint64_t bits = scales.bits(index, cell.row_of(row), cell.col_of(col));
    return is_mxfp4() ? decode_e8m0(bits) : decode(scales.type(), bits);
  }
  double bias_at(int64_t index, int64_t row) const { return bias.type() == GEMM8_ABSENT ? 0 : bias.at(index, 0, row); }
  void upload(gemm8_device device, bool stacked, gemm8_tensor& to_codes, gemm8_scales& to_scales,
              gemm8_tensor& to_bias);

  Cell cell = kPerTensor;
  Stack codes;
  Stack scales;
  Stack bias;  // one row each, or absent
  Stack packed;
  Stack packed_scales;

 private:
  void draw_codes(bool whole, uint64_t seed);
  void draw_mxfp4(bool whole, const WeightLayout& layout, uint64_t seed);
};

template <class Args>
class StackRun {
 public:
  StackRun(const StackRun&) = delete;
  StackRun& operator=(const StackRun&) = delete;
  virtual ~StackRun() = default;

  // Those that accept the call and that GEMM8_TEST_KERNELS selects, the default first.
  std::vector<std::string> kernels() const {
    std::vector<std::string> names;
    for (const gemm8_candidate& candidate : candidates(args)) {
      if (candidate.declined == nullptr && is_selected(candidate.name)) names.emplace_back(candidate.name);
    }
    return names;
  }

  // What is wrong with a call, or nothing. An empty name leaves the choice to the library.
  std::string verdict(const std::string& kernel) {
    return with_call(kernel, [&](const Args& call) { return judge([&] { return refusal(operation_(&call)); }); });
  }

  // With `twice`, a second call must give the same bits.
  void check(const std::string& kernel, bool twice = true) {
    test_.check(kernel.empty() ? "default" : kernel, description_, [&]() -> std::string {
      if (std::string wrong = verdict(kernel); !wrong.empty() || !twice) return wrong;
      const std::vector<uint8_t> first = passed_;
      if (std::string wrong = verdict(kernel); !wrong.empty()) return wrong;
      return passed_ == first ? "" : "  a second call gave other bits\n";
    });
  }

  // A graph of two calls must give a direct call's bits at each replay. The calls may not write their own inputs.
  void check_replays(const std::string& kernel) {
    check(kernel, false);
    const std::vector<uint8_t> direct = passed_;
    test_.check(kernel, description_ + " in a graph", [&] {
      return with_call(kernel, [&](Args call) -> std::string {
        const auto replay = captured(DeviceTest::device(), [&](void* stream) {
          call.queue.stream = stream;
          for (int turn = 0; turn < 2; ++turn) gemm8::check(operation_(&call));
        });
        for (int turn = 0; turn < 2; ++turn) {
          if (std::string wrong = judge([&] { return replay(), std::string(); }); !wrong.empty()) return wrong;
          if (passed_ != direct) return "  a replay gave other bits\n";
        }
        return {};
      });
    });
  }

  void check_all() {
    for (const std::string& kernel : kernels()) check(kernel);
    if (is_selected("default")) check({}, false);
  }

  // Of the last kernel checked.
  const Tensor& result() const { return out_; }

  Sized<Args> args;

 protected:
  StackRun(DeviceTest& test, std::string description, gemm8_status (*operation)(const Args*), Tensor out)
      : test_(test), description_(std::move(description)), out_(std::move(out)), operation_(operation) {}

  virtual std::string mismatches() const = 0;

  // Compares the last result with that of the same layer from codes. A tolerance of zero asks for the same bits.
  void check_against(const std::string& kernel, Args unfused, gemm8_status (*operation)(const Args*),
                     double tolerance) {
    test_.check(kernel, description_ + " against the unfused operators", [&]() -> std::string {
      const Workspace workspace(DeviceTest::device(), workspace_bytes(unfused));
      unfused.queue = workspace.queue();
      Tensor apart = out_;
      apart.poison();
      gemm8::check(operation(&unfused));
      apart.download();
      if (apart.image() == out_.image()) return {};
      return tolerance == 0 ? differences(out_, apart) : far_rows(out_, apart, tolerance);
    });
  }

  DeviceTest& test_;
  std::string description_;
  Tensor out_;
  NormOperands norm_;
  std::string refusal_;  // if not empty, the call must be refused with these words

 private:
  // Hands `use` the arguments for a kernel, with a workspace.
  template <class Use>
  std::string with_call(const std::string& kernel, const Use& use) {
    Args call = args;
    call.kernel = kernel.empty() ? nullptr : kernel.c_str();
    const size_t bytes = workspace_bytes(call);
    if (bytes > workspace_bound(call)) return "  it asks for more workspace than the bound\n";
    const Workspace workspace(DeviceTest::device(), bytes);
    call.queue = workspace.queue();
    const std::string wrong = use(call);
    return workspace.guards_are_intact() ? wrong : "  bytes outside the workspace were written\n";
  }

  // `run` returns the library's refusal, or nothing.
  std::string judge(const std::function<std::string()>& run) {
    out_.poison();
    norm_.reset();
    std::string refused = run();
    if (refusal_.empty() ? !refused.empty() : refused.find(refusal_) == std::string::npos) {
      return refused.empty() ? "  it was not refused\n" : refused;
    }
    out_.download();
    std::string wrong = (out_.image() == passed_ ? "" : mismatches()) + norm_.mismatches();
    if (wrong.empty()) passed_ = out_.image();
    return wrong;
  }

  gemm8_status (*operation_)(const Args*);
  std::vector<uint8_t> passed_;  // the image of a right result: an equal one needs no second look
};

}  // namespace gemm8::test
