#include "api/overlap.hpp"

#include <algorithm>
#include <numeric>

#include "numeric/integer.hpp"

namespace gemm8::impl {
namespace {

using Side = Footprint::Side;

// The numbers that are a sum of one multiple of each step, from 0 to its `last`.
class Sums {
 public:
  explicit Sums(std::array<Side, 7> sides) {
    std::ranges::sort(sides, {}, &Side::step);
    for (const Side& side : sides) {
      if (side.step > 0 && side.last > 0) add(side);
    }
  }

  bool may_contain(int64_t target) { return search(count_, target); }

 private:
  struct Term {
    Side side;
    int64_t largest;  // of the sums of this term and the smaller ones
    int64_t divisor;  // of all of those sums
  };

  // A step that continues the one below it without a gap only lengthens it. That makes dense rows one term, and equal
  // pitches another.
  void add(const Side& side) {
    const Term& top = terms_[count_];
    const int64_t largest = top.largest + side.step * side.last;
    if (count_ > 0 && side.step % top.side.step == 0 && side.step / top.side.step <= top.side.last + 1) {
      terms_[count_] = {{top.side.step, top.side.last + side.step / top.side.step * side.last}, largest, top.divisor};
    } else {
      terms_[++count_] = {side, largest, std::gcd(top.divisor, side.step)};
    }
  }

  bool search(int level, int64_t target) {
    if (level == 0) return target == 0;
    const Term& term = terms_[level];
    if (target % term.divisor != 0) return false;
    const int64_t first = ceil_div(std::max<int64_t>(target - terms_[level - 1].largest, 0), term.side.step);
    const int64_t last = std::min(term.side.last, target / term.side.step);
    for (int64_t index = first; index <= last; ++index) {
      if (--patience_ < 0 || search(level - 1, target - index * term.side.step)) return true;
    }
    return false;
  }

  std::array<Term, 8> terms_{};  // the first is the empty sum
  int count_ = 0;
  int patience_ = 1 << 20;
};

bool sides_meet(Side rows, Side cols) {
  if ((rows.last > 0 && rows.step == 0) || (cols.last > 0 && cols.step == 0)) return true;
  if (rows.last == 0 || cols.last == 0 || rows.step > cols.step * cols.last) return false;
  // The two sides first meet at the least common multiple of their steps.
  const int64_t divisor = std::gcd(rows.step, cols.step);
  return cols.step / divisor <= rows.last && rows.step / divisor <= cols.last;
}

}  // namespace

bool overlaps_itself(const Footprint& footprint) {
  const auto [outer, rows, cols] = footprint.sides;
  if (cols.last == 0) return sides_meet(outer, rows);
  if (sides_meet(rows, cols)) return true;
  // One or more steps along the outer side, undone by steps either way along the others.
  const int64_t reach = rows.step * rows.last + cols.step * cols.last;
  if (outer.last == 0 || outer.step > reach) return false;
  Sums sums({Side{outer.step, outer.last - 1}, {rows.step, 2 * rows.last}, {cols.step, 2 * cols.last}});
  return sums.may_contain(reach - outer.step);
}

// They share a byte if steps up from the first byte of one, and down from the last byte of the other, can meet.
bool interleaved_overlap(const Footprint& left, const Footprint& right) {
  const Side within_elements{1, left.element_bytes + right.element_bytes - 2};
  Sums sums(
      {left.sides[0], left.sides[1], left.sides[2], right.sides[0], right.sides[1], right.sides[2], within_elements});
  return sums.may_contain(static_cast<int64_t>(right.end - 1 - left.begin));
}

}  // namespace gemm8::impl
