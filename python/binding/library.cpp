// Plans and settings. Python holds a plan as the address of a shared pointer.
#include <mutex>

#include "active_plan.hpp"
#include "call.hpp"

namespace gemm8::python {
namespace {

using SharedPlan = std::shared_ptr<gemm8_plan>;

std::mutex active_mutex;
ActivePlan active;

SharedPlan* read_plan(Call& call) { return static_cast<SharedPlan*>(call.next("plan").value->v_ptr); }

void plan_create(Call& call) {
  gemm8_plan* plan = nullptr;
  call.check(gemm8_plan_create(&plan));
  call.answer(reinterpret_cast<intptr_t>(new SharedPlan(plan, gemm8_plan_destroy)));
}

void plan_release(Call& call) { delete read_plan(call); }

void plan_load(Call& call) {
  gemm8_plan* plan = read_plan(call)->get();
  call.check(gemm8_plan_load(plan, std::string(call.bytes("path")).c_str()));
}

void plan_save(Call& call) {
  const gemm8_plan* plan = read_plan(call)->get();
  call.check(gemm8_plan_save(plan, std::string(call.bytes("path")).c_str()));
}

void plan_deserialize(Call& call) {
  gemm8_plan* plan = read_plan(call)->get();
  const std::string_view data = call.bytes("data");
  call.check(gemm8_plan_deserialize(plan, data.data(), data.size()));
}

void plan_serialize(Call& call) {
  const char* text = nullptr;
  size_t bytes = 0;
  call.check(gemm8_plan_serialize(read_plan(call)->get(), &text, &bytes));
  call.answer({text, bytes});
}

void use_plan(Call& call) {
  const ActivePlan chosen{*read_plan(call), call.flag("tuning")};
  const std::lock_guard lock(active_mutex);
  active = chosen;
}

void set_threads(Call& call) {
  const int64_t threads = call.integer("threads").value_or(0);
  if (threads != static_cast<int32_t>(threads)) call.refuse("ValueError", "threads is ", threads, ": expected 32 bits");
  call.check(gemm8_set_threads(static_cast<int32_t>(threads)));
}

void threads(Call& call) { call.answer(gemm8_threads()); }

void gpu_tier(Call& call) {
  const int64_t index = call.integer("index").value_or(0);
  if (index != static_cast<int32_t>(index)) call.refuse("ValueError", "index is ", index, ": expected 32 bits");
  const char* tier = nullptr;
  call.check(gemm8_gpu_tier(static_cast<int32_t>(index), &tier));
  call.answer(tier);
}

void version(Call& call) { call.answer(gemm8_version()); }

}  // namespace

ActivePlan active_plan() {
  const std::lock_guard lock(active_mutex);
  return active;
}

GEMM8_PYTHON_EXPORT(plan_create)
GEMM8_PYTHON_EXPORT(plan_release)
GEMM8_PYTHON_EXPORT(plan_load)
GEMM8_PYTHON_EXPORT(plan_save)
GEMM8_PYTHON_EXPORT(plan_deserialize)
GEMM8_PYTHON_EXPORT(plan_serialize)
GEMM8_PYTHON_EXPORT(use_plan)
GEMM8_PYTHON_EXPORT(set_threads)
GEMM8_PYTHON_EXPORT(threads)
GEMM8_PYTHON_EXPORT(gpu_tier)
GEMM8_PYTHON_EXPORT(version)

}  // namespace gemm8::python
