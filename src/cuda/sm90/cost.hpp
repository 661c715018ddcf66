// Turns a row's few choices into a whole schedule, and estimates how long that takes.
#pragma once

#include <map>

#include "core/kernel.hpp"
#include "cuda/sm90/schedule.hpp"

namespace gemm8::impl::sm90 {

// What a row of the table fixes.
struct Variant {
  Shape shape;
  int split;
  int pair;
};

// By name, for each row of the table.
std::map<std::string, Variant> variants();

Schedule schedule_for(const Variant& variant, const Product& product, const Hardware& hardware);

double microseconds(const Shape& shape, const Schedule& schedule, const Product& product, const Hardware& hardware);

}  // namespace gemm8::impl::sm90
