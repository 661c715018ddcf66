#include "compose/tables.hpp"

#include "compose/steps.hpp"

namespace gemm8::impl {

ComposedTables::ComposedTables(const Backend& backend) {
  add_linear_kernels(linear, backend);
  add_expert_kernels(experts, backend);
  if (&backend != &cpu_backend()) add_mlp_kernels(experts, linear, backend);  // a CPU has no launches to save
}

// Never destroyed: another thread may still be in a call while the process exits.
const ComposedTables& composed_tables(const Backend& backend) {
  if (&backend == &cpu_backend()) {
    static const auto* const kCpu = new ComposedTables(backend);
    return *kCpu;
  }
  static const auto* const kCuda = new ComposedTables(backend);
  return *kCuda;
}

}  // namespace gemm8::impl
