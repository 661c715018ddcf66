#include "measurement.hpp"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <set>

namespace gemm8::cli {
namespace {

constexpr int64_t kMaxCallsInARow = 256;
constexpr int64_t kMaxColdBytes = int64_t{256} << 20;
constexpr int64_t kRoutings = 16;

// Keeps a call's operands on the device, and times it.
class Rig {
 public:
  Rig(const Device& device, int64_t iterations)
      : device_(device), rounds_((iterations - 1) / kMaxCallsInARow + 1), in_a_row_((iterations - 1) / rounds_ + 1) {}

  // Returns their bytes. Refused here, or the kernel's out-of-memory killer would end the process without a word.
  double expect_room(std::initializer_list<const gemm8_tensor*> tensors) const {
    double bytes = 0;
    double unpacked = 0;  // the host keeps MXFP4 weights in a checkpoint's form too
    for (const gemm8_tensor* tensor : tensors) {
      bytes += Array::bytes_of(*tensor);
      unpacked += tensor->type == GEMM8_UINT8 ? Array::bytes_of(*tensor) : 0;
    }
    const double needed = (device_.id().kind == GEMM8_CPU ? 2 * bytes : bytes) + unpacked;
    const double installed = static_cast<double>(sysconf(_SC_PHYS_PAGES)) * static_cast<double>(sysconf(_SC_PAGESIZE));
    if (needed <= installed) return bytes;
    const auto gigabytes = [](double count) { return std::to_string(std::llround(count / 1e9)) + " GB"; };
    throw Error(GEMM8_OUT_OF_MEMORY,
                "the operands need " + gigabytes(needed) + ", but this host has " + gigabytes(installed));
  }

  void* upload(const Array& array) {
    if (array.bytes().empty()) return nullptr;
    held_.push_back(device_.allocate(array.bytes().size()));
    device_.copy(held_.back().get(), array.bytes().data(), array.bytes().size());
    return held_.back().get();
  }

  // As in a model, each call's weights have left the cache since they were last used.
  std::vector<void*> upload_copies(const Array& weight, int64_t all_weights_bytes) {
    std::vector<void*> copies(
        std::min(std::min(2 * device_.cache_bytes(), kMaxColdBytes) / all_weights_bytes + 1, in_a_row_));
    for (void*& copy : copies) copy = upload(weight);
    return copies;
  }

  // `call` points `args` at the operands of one call in the row, and makes it. The last one's result is in `out`.
  template <class Args, class Call>
  Measurement time(Args& args, Array& out, const Call& call) {
    args.out.data = upload(out);
    args.queue.workspace = held_.emplace_back(device_.allocate(args.queue.workspace_bytes)).get();
    const auto calls = [&](void* stream) {
      args.queue.stream = stream;
      for (int64_t left = in_a_row_ - 1; left >= 0; --left) call(left);
    };
    const double us = device_.time(calls, rounds_) / static_cast<double>(in_a_row_);
    device_.copy(out.bytes().data(), args.out.data, out.bytes().size());
    return {candidates(args).front().name, {}, rounds_ * in_a_row_, us, 0};
  }

 private:
  const Device& device_;
  int64_t rounds_;
  int64_t in_a_row_;
  std::vector<Memory> held_;
};

// Dense, grouped or batched.
template <class Args>
Measurement measure_call(const Problem& problem, Args& args, Rig& rig, const std::string& dump) {
  const double bytes =
      rig.expect_room({&args.a, &args.w, &args.scale_a.values, &args.scale_w.values, &args.bias, &args.out});
  Operands host(args);
  args.a.data = rig.upload(host.a);
  args.scale_a.values.data = rig.upload(host.scale_a);
  args.scale_w.values.data = rig.upload(host.scale_w);
  args.bias.data = rig.upload(host.bias);
  if constexpr (std::is_same_v<Args, GroupedArgs>) args.offsets.data = rig.upload(host.offsets);
  const std::vector<void*> weights = rig.upload_copies(host.w, std::ssize(host.w.bytes()));
  Measurement result = rig.time(args, host.out, [&](int64_t call) {
    args.w.data = weights[call % weights.size()];
    if constexpr (std::is_same_v<Args, GroupedArgs>) {
      problem.batch > 0 ? batched_mm(args) : grouped_mm(args);
    } else {
      scaled_mm(args);
    }
  });
  if (!dump.empty()) host.save(dump);
  result.verdict = verify(host, args);
  result.bytes = bytes;
  return result;
}

Measurement measure_call(const Problem& problem, ExpertArgs& args, Rig& rig, const std::string& dump) {
  const double bytes =
      rig.expect_room({&args.x, &args.w13, &args.scale13.values, &args.bias13, &args.w2, &args.scale2.values,
                       &args.bias2, &args.topk_ids, &args.topk_weights, &args.out});
  LayerOperands host(args);
  args.x.data = rig.upload(host.x);
  args.scale_x.values.data = rig.upload(host.scale_x);
  args.scale13.values.data = rig.upload(host.scale13);
  args.scale2.values.data = rig.upload(host.scale2);
  args.bias13.data = rig.upload(host.bias13);
  args.bias2.data = rig.upload(host.bias2);
  args.topk_weights.data = rig.upload(host.topk_weights);
  // A few tokens' experts would stay in the cache if every call took the same ones.
  std::vector<void*> routings(kRoutings);
  for (int64_t routing = kRoutings - 1; routing >= 0; --routing) {
    host.route(routing);
    routings[routing] = rig.upload(host.topk_ids);
  }
  const int64_t weight_bytes = std::ssize(host.w13.bytes()) + std::ssize(host.w2.bytes());
  const std::vector<void*> w13 = rig.upload_copies(host.w13, weight_bytes);
  const std::vector<void*> w2 = rig.upload_copies(host.w2, weight_bytes);
  Measurement result = rig.time(args, host.out, [&](int64_t call) {
    args.w13.data = w13[call % w13.size()];
    args.w2.data = w2[call % w2.size()];
    args.topk_ids.data = routings[call % kRoutings];
    problem.experts > 0 ? moe(args) : mlp(args);
  });
  if (!dump.empty()) host.save(dump);
  result.verdict = verify(host, args);

  std::set<float> taken;
  for (int64_t slot = 0; slot < problem.m * problem.top_k && problem.experts > 0; ++slot) {
    taken.insert(host.topk_ids.at(slot / problem.top_k, slot % problem.top_k));
  }
  const int64_t idle = problem.experts - std::ssize(taken);
  result.bytes = bytes - static_cast<double>(idle * weight_bytes) / static_cast<double>(host.experts);
  return result;
}

}  // namespace

Measurement measure(const Problem& problem, const Device& device, int64_t iterations, const std::string& dump) {
  const std::optional<Plan> plan = problem.load_plan();
  return problem.with_args(device.id(), [&](auto args) {
    if (plan) args.plan = plan->get();
    args.queue.workspace_bytes = workspace_bytes(args);
    if (!dump.empty()) std::filesystem::create_directories(dump);
    Rig rig(device, iterations);
    return measure_call(problem, args, rig, dump);
  });
}

}  // namespace gemm8::cli
