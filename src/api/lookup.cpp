// gemm8_embedding, gemm8_dequantize and gemm8_check_ids.
#include <algorithm>

#include "api/boundary.hpp"
#include "api/operands.hpp"

namespace gemm8::impl {
namespace {

void run(const Lookup& problem, const Operands& operands, const gemm8_queue& queue) {
  const Device device(operands.device());
  if (problem.out.rows == 0 || problem.out.cols == 0) return;
  const DeviceGuard guard(device);
  device.backend.look_up(problem, {device.hardware, queue.stream, nullptr});
}

// Fetches a run of ids at a time, gaps included, so that neither a long list nor a wide stride needs much memory.
template <class Id>
void check_ids(const Vector& ids, int64_t count, int64_t vocabulary, const Backend& backend, void* stream) {
  constexpr int64_t kFetched = int64_t{1} << 18;
  const int64_t run = ceil_div(kFetched, std::max<int64_t>(std::abs(ids.stride), 1));
  std::vector<Id> fetched;
  for (int64_t first = 0; first < count; first += run) {
    const int64_t last = std::min(first + run, count) - 1;
    const int64_t lowest = std::min(first * ids.stride, last * ids.stride);
    fetched.resize((last - first) * std::abs(ids.stride) + 1);
    backend.copy(fetched.data(), static_cast<const Id*>(ids.data) + lowest, fetched.size() * sizeof(Id), stream);
    for (int64_t position = first; position <= last; ++position) {
      const Id id = fetched[position * ids.stride - lowest];
      if (id < 0 || id >= vocabulary) {
        fail(GEMM8_BAD_VALUE, "ids has ", id, " at position ", position, ": expected 0 <= id < ", vocabulary);
      }
    }
  }
}

}  // namespace
}  // namespace gemm8::impl

using namespace gemm8::impl;

gemm8_status gemm8_dequantize(const gemm8_dequantize_args* args) {
  return guarded("dequantize", [&] {
    Operands operands(Purpose::kRun);
    const gemm8_dequantize_args call = size_checked("args", args);
    const NamedStack codes = operands.stack("codes", call.codes, kCodes, call.codes.rank == 3);
    const StackedScales scales = operands.stacked_scales("scales", call.scales, codes);
    const NamedStack out = operands.stack_like("out", call.out, kFloats, codes, Access::kWrite);
    for (int64_t index = 0; index < codes.count; ++index) {
      run({{}, 0, codes.entry(index), scales.entry(index), out.entry(index)}, operands, call.queue);
    }
  });
}

gemm8_status gemm8_embedding(const gemm8_embedding_args* args) {
  return guarded("embedding", [&] {
    Operands operands(Purpose::kRun);
    Lookup problem;
    const gemm8_embedding_args call = size_checked("args", args);
    const NamedMatrix table = operands.matrix("table", call.table, kFloats | kCodes);
    problem.table = table;
    problem.ids = operands.vector("ids", call.ids, kIds);
    problem.first_id = call.first_id;
    if (is_code(table.type)) {
      problem.scales = operands.scales("scales", call.scales, table);
    } else {
      expect_absent("scales", is_present(call.scales.values), "table holds floats");
    }
    const NamedMatrix out = operands.matrix("out", call.out, kFloats, Access::kWrite);
    const int64_t count = call.ids.sizes[0];
    if (out.rows != count || out.cols != table.cols) {
      fail(GEMM8_BAD_VALUE, out, ", but ids is [", count, "] and ", table, ": expected [", count, ", ", table.cols,
           "]");
    }
    problem.out = out;
    run(problem, operands, call.queue);
  });
}

gemm8_status gemm8_check_ids(const gemm8_tensor* ids, int64_t vocabulary, void* stream) {
  return guarded("check_ids", [&] {
    Operands operands(Purpose::kRun);
    const Vector list = operands.vector("ids", *non_null("ids", ids), kIds);
    if (vocabulary < 0) fail(GEMM8_BAD_VALUE, "vocabulary is ", vocabulary, ": expected a number of ids");
    const Device device(operands.device());
    const DeviceGuard guard(device);
    if (device.backend.is_capturing(stream)) {
      fail(GEMM8_BAD_VALUE, "stream is being captured into a graph: expected one that can be waited for");
    }
    const auto check = list.type == Type::kInt64 ? check_ids<int64_t> : check_ids<int32_t>;
    check(list, ids->sizes[0], vocabulary, device.backend, stream);
  });
}
