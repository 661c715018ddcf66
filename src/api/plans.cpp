// The functions on plans.
#include "api/boundary.hpp"
#include "runtime/plan_file.hpp"
#include "runtime/plan_text.hpp"

using namespace gemm8::impl;

gemm8_status gemm8_plan_create(gemm8_plan** plan) {
  return guarded("plan_create", [&] {
    non_null("plan", plan);
    *plan = new gemm8_plan;
  });
}

void gemm8_plan_destroy(gemm8_plan* plan) { delete plan; }

gemm8_status gemm8_plan_load(gemm8_plan* plan, const char* path) {
  return guarded("plan_load", [&] { non_null("plan", plan)->merge(load_plan(non_null("path", path))); });
}

gemm8_status gemm8_plan_deserialize(gemm8_plan* plan, const char* text, size_t bytes) {
  return guarded("plan_deserialize", [&] {
    if (bytes > 0) non_null("text", text);
    non_null("plan", plan)->merge(parse_plan({text, bytes}, "text"));
  });
}

gemm8_status gemm8_plan_save(const gemm8_plan* plan, const char* path) {
  return guarded("plan_save", [&] { save_plan(non_null("plan", plan)->entries(), non_null("path", path)); });
}

gemm8_status gemm8_plan_serialize(const gemm8_plan* plan, const char** text, size_t* bytes) {
  return guarded("plan_serialize", [&] {
    non_null("text", text);
    non_null("bytes", bytes);
    thread_local std::string printed;
    printed = print_plan(non_null("plan", plan)->entries());
    *text = printed.c_str();
    *bytes = printed.size();
  });
}
