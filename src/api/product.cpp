// The products and their queries.
#include "api/product_call.hpp"
#include "api/queries.hpp"

using namespace gemm8::impl;

namespace {

// A query's refusal is its operator's.
const char* operator_of(const gemm8_product_args* args) {
  const bool readable = args != nullptr && args->size >= offsetof(gemm8_product_args, w);
  return readable && is_float(static_cast<Type>(args->a.type)) ? "linear" : "scaled_mm";
}

}  // namespace

gemm8_status gemm8_scaled_mm(const gemm8_product_args* args) {
  return guarded("scaled_mm", [&] { ProductCall(args, kCodes, Purpose::kRun).run(); });
}

gemm8_status gemm8_linear(const gemm8_product_args* args) {
  return guarded("linear", [&] { ProductCall(args, kFloats, Purpose::kRun).run(); });
}

gemm8_status gemm8_product_workspace(const gemm8_product_args* args, size_t* bytes) {
  return guarded(operator_of(args), [&] {
    const ProductCall call(args, kFloats | kCodes, Purpose::kQuery);
    *non_null("bytes", bytes) = call.workspace_bytes(call.choose().workspace_bytes);
  });
}

gemm8_status gemm8_product_workspace_bound(const gemm8_product_args* args, size_t* bytes) {
  return guarded(operator_of(args), [&] {
    *non_null("bytes", bytes) = ProductCall(args, kFloats | kCodes, Purpose::kQuery).workspace_bound();
  });
}

gemm8_status gemm8_product_candidates(const gemm8_product_args* args, gemm8_candidate_visitor visit, void* user) {
  return guarded(operator_of(args),
                 [&] { visit_candidates(ProductCall(args, kFloats | kCodes, Purpose::kQuery), visit, user); });
}
