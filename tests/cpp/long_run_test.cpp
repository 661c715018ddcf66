// What a server asks of the host's side: many threads, a plan that changes under them, and no growth.
#include <malloc.h>

#include <atomic>
#include <deque>
#include <thread>

#include "support/device_test.hpp"
#include "support/small_product.hpp"

namespace gemm8::test {
namespace {

GEMM8_ON_EACH_DEVICE(LongRun);

TEST_P(LongRun, ThreadsShareAPlanWhileItIsTuned) {
  constexpr int kThreads = 4;
  std::deque<SmallProduct> products;
  for (int thread = 0; thread < kThreads; ++thread) products.emplace_back(device(), 1 + 8 * thread, 64, 256);
  Plan plan;
  std::atomic<int> tunings = 0;
  const auto serve = [&](int thread) {
    ProductArgs args = products[thread].args;
    args.plan = plan.get();
    ProductArgs mistaken = args;
    mistaken.a.rank = 10 + thread;
    for (int call = 0; call < 200; ++call) {
      if (call % 50 == 10 + thread && plan.tune(products[call / 50].args, 0.01).kernel != nullptr) ++tunings;
      const gemm8_status status = gemm8_scaled_mm(&mistaken);
      ASSERT_EQ(refusal(gemm8_scaled_mm(&args)), "");
      ASSERT_TRUE(refused(status, GEMM8_BAD_VALUE, "scaled_mm: a has rank " + std::to_string(10 + thread)));
    }
  };
  std::vector<std::jthread> threads(kThreads);
  for (int thread = 0; thread < kThreads; ++thread) threads[thread] = std::jthread(serve, thread);
  threads.clear();
  EXPECT_EQ(tunings, kThreads);
  for (SmallProduct& product : products) EXPECT_TRUE(product.is_right());
}

size_t heap_bytes() {
  const auto heap = mallinfo2();
  return heap.uordblks + heap.hblkhd;
}

TEST_P(LongRun, AMillionCallsDoNotGrowMemory) {
  if (heap_bytes() == 0) GTEST_SKIP() << "a sanitizer has replaced the heap";
  SmallProduct product(device(), 1, 1, 16);
  const Plan plan;
  product.args.plan = plan.get();
  ProductArgs query = SmallProduct(device(), 2, 16, 32).args;
  const auto serve = [&](int calls) {
    for (int call = 0; call < calls; ++call) {
      ASSERT_EQ(gemm8_scaled_mm(&product.args), GEMM8_OK);
      if (call % 100 != 0) continue;
      query.a.strides[0] += 16;  // a problem never seen before
      workspace_bytes(query);
      ASSERT_NE(gemm8_linear(&product.args), GEMM8_OK);
    }
    EXPECT_TRUE(product.is_right());
  };
  serve(20000);
  const size_t before = heap_bytes();
  serve(1000000);
  EXPECT_LT(heap_bytes(), before + (on_gpu() ? 512 << 10 : 4 << 10));  // the driver has queues of its own
}

// By then the thread's own objects are gone, the cache of choices among them.
TEST_P(LongRun, ACallMayComeFromADestructorAtAThreadsEnd) {
  SmallProduct product(device(), 4, 16, 32);
  gemm8_status status = GEMM8_INTERNAL_ERROR;
  std::jthread([&] {
    thread_local const std::shared_ptr<void> kFarewell(nullptr,
                                                       [&](void*) { status = gemm8_scaled_mm(&product.args); });
    workspace_bytes(product.args);
  }).join();
  EXPECT_EQ(status, GEMM8_OK);
  EXPECT_TRUE(product.is_right());
}

}  // namespace
}  // namespace gemm8::test
