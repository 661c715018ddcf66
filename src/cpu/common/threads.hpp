// The one place where the CPU back end starts threads.
#pragma once

#include <cstdint>

namespace gemm8::impl::cpu {

void run_tasks(int64_t count, double microseconds, void (*task)(const void*, int64_t), const void* closure);

// Calls task(0) .. task(count - 1), in any order and on any thread. A task must not throw. `microseconds` is a rough
// time for all of them on one thread: waking the others does not pay for little work.
template <class Task>
void parallel_for(int64_t count, double microseconds, const Task& task) {
  const auto call = [](const void* closure, int64_t index) { (*static_cast<const Task*>(closure))(index); };
  run_tasks(count, microseconds, call, &task);
}

}  // namespace gemm8::impl::cpu
