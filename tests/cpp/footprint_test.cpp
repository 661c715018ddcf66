// The API's test for shared memory, against a list of every byte.
#include <gtest/gtest.h>

#include <algorithm>
#include <set>

#include "api/overlap.hpp"
#include "support/random.hpp"

namespace gemm8::test {
namespace {

using impl::Footprint;

Footprint footprint_of(uintptr_t begin, int64_t element_bytes, Footprint::Side rows, Footprint::Side cols,
                       Footprint::Side third = {}) {
  const int64_t reach = rows.step * rows.last + cols.step * cols.last + third.step * third.last;
  return {begin, begin + reach + element_bytes, element_bytes, {rows, cols, third}};
}

Footprint random_footprint(Random& random) {
  const int64_t bytes = random.pick({1, 2, 4, 8});
  const auto side = [&] { return Footprint::Side{bytes * (random.size_up_to(24) - 1), random.between(0, 5)}; };
  return footprint_of(bytes * random.between(0, 64 / bytes), bytes, side(), side(),
                      random.one_in(3) ? side() : Footprint::Side{});
}

std::multiset<int64_t> bytes_of(const Footprint& footprint) {
  const auto [rows, cols, third] = footprint.sides;
  std::multiset<int64_t> bytes;
  for (int64_t row = 0; row <= rows.last; ++row) {
    for (int64_t col = 0; col <= cols.last; ++col) {
      for (int64_t index = 0; index <= third.last; ++index) {
        const int64_t element =
            static_cast<int64_t>(footprint.begin) + row * rows.step + col * cols.step + index * third.step;
        for (int64_t byte = 0; byte < footprint.element_bytes; ++byte) bytes.insert(element + byte);
      }
    }
  }
  return bytes;
}

TEST(Footprint, OverlapIsExact) {
  int interleaved_but_apart = 0;
  for (uint64_t seed = 0; seed < 20000; ++seed) {
    Random random(seed);
    const Footprint left = random_footprint(random);
    const Footprint right = random_footprint(random);
    const std::multiset<int64_t> bytes = bytes_of(left);
    const bool shared = std::ranges::any_of(bytes_of(right), [&](int64_t byte) { return bytes.contains(byte); });
    ASSERT_EQ(impl::overlap(left, right), shared) << "seed " << seed;
    ASSERT_EQ(impl::overlaps_itself(left), std::ranges::adjacent_find(bytes) != bytes.end()) << "seed " << seed;
    if (!shared && left.begin < right.end && right.begin < left.end) ++interleaved_but_apart;
  }
  EXPECT_GT(interleaved_but_apart, 1000);
}

TEST(Footprint, WindowsOfAHugeBufferAreToldApart) {
  const Footprint::Side rows{16384, 1 << 30};
  const Footprint left = footprint_of(4096, 2, rows, {2, 4095});
  EXPECT_FALSE(impl::overlap(left, footprint_of(4096 + 8192, 1, rows, {1, 8191})));
  EXPECT_TRUE(impl::overlap(left, footprint_of(4096 + 8191, 1, rows, {1, 8191})));
  EXPECT_TRUE(impl::overlap(left, footprint_of(4096 + 8193, 1, rows, {1, 8191})));  // its row ends in the next one
}

}  // namespace
}  // namespace gemm8::test
