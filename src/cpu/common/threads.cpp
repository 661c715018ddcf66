#include "cpu/common/threads.hpp"

#include <omp.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>

#include "core/backend.hpp"

namespace gemm8::impl {
namespace {

constexpr double kLeastParallelMicroseconds = 10;
constexpr int64_t kTurnsPerThread = 16;

std::atomic<int> requested_threads{0};

// A forked child inherits OpenMP's pool without its threads, and would wait for them for ever. The pool is the forking
// thread's own, and another library may have filled it.
thread_local bool forked = false;
[[maybe_unused]] const int kWatchesForks = pthread_atfork(nullptr, nullptr, [] { forked = true; });

}  // namespace

void set_cpu_threads(int threads) { requested_threads = threads; }

int cpu_threads() {
  const int requested = forked ? 1 : requested_threads.load();
  return requested > 0 ? requested : omp_get_max_threads();
}

void cpu::run_tasks(int64_t count, double microseconds, void (*task)(const void*, int64_t), const void* closure) {
  // All or one: OpenMP ends and restarts the threads of its pool whenever the size of the team changes.
  const int threads = count > 1 && microseconds >= kLeastParallelMicroseconds ? cpu_threads() : 1;
  if (threads == 1) {
    for (int64_t index = 0; index < count; ++index) task(closure, index);
    return;
  }
  // Dynamic, so that a slow or busy core does not hold up the rest.
  const int64_t turn = std::max<int64_t>(1, count / (threads * kTurnsPerThread));
#pragma omp parallel for num_threads(threads) schedule(dynamic, turn)
  for (int64_t index = 0; index < count; ++index) task(closure, index);
}

}  // namespace gemm8::impl
