// A file of samples: a line for the card, then one for each problem, with its timed kernels and their microseconds.
//
//   card 132 232448 ... NVIDIA H100 80GB HBM3
//   fp8 16 2304 5120 sm90.swap_ab.fp8.64x16.split3 6.21 sm90.swap_ab.fp8.64x16.split2 6.84 ...
#pragma once

#include <iostream>

#include "core/kernel.hpp"
#include "numeric/integer.hpp"

namespace calibrate {

inline constexpr std::array kKinds{"fp8", "fp8-fast", "fp8-block", "int8"};

struct Problem {
  std::string kind;
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;

  // As a served model would pose it, but for the pointers. An odd K leaves only the weight's rows unaligned.
  gemm8::impl::GemmProblem gemm() const {
    using gemm8::impl::Granularity;
    using gemm8::impl::Type;
    const Type type = kind.starts_with("int8") ? Type::kInt8 : Type::kFp8;
    const bool blocks = kind == "fp8-block";
    const gemm8::impl::Vector sums{nullptr, kind == "int8-asymmetric" ? Type::kInt32 : Type::kAbsent, 1};
    return {.a = {nullptr, type, m, k, gemm8::impl::round_up(k, 16), 1},
            .w = {nullptr, type, n, k, k, 1},
            .out = {nullptr, Type::kBFloat16, m, n, n, 1},
            .scale_a = {nullptr, blocks ? Granularity::kGroup : Granularity::kRow, 1, blocks ? m : 0},
            .scale_w = {nullptr, blocks ? Granularity::kBlock : Granularity::kRow, blocks ? (k + 127) / 128 : 1,
                        blocks ? 1 : 0},
            .bias = {nullptr, blocks ? Type::kAbsent : Type::kBFloat16, 1},
            .zero_points = sums,
            .weight_sums = sums,
            .fast_accum = kind == "fp8-fast",
            .constant_weight = true};
  }
};

inline std::ostream& operator<<(std::ostream& out, const Problem& problem) {
  return out << problem.kind << ' ' << problem.m << ' ' << problem.n << ' ' << problem.k;
}

inline std::istream& operator>>(std::istream& in, Problem& problem) {
  return in >> problem.kind >> problem.m >> problem.n >> problem.k;
}

inline void write_card(std::ostream& out, const gemm8::impl::Hardware& card) {
  out << "card " << card.multiprocessors << ' ' << card.shared_bytes_per_block << ' '
      << card.shared_bytes_per_multiprocessor << ' ' << card.cache_bytes << ' ' << card.memory_bytes_per_us;
  for (const int clusters : card.clusters) out << ' ' << clusters;
  out << ' ' << card.name << '\n';
}

inline gemm8::impl::Hardware read_card(std::istream& in) {
  gemm8::impl::Hardware card{.capability = 90};
  std::string word;
  in >> word >> card.multiprocessors >> card.shared_bytes_per_block >> card.shared_bytes_per_multiprocessor >>
      card.cache_bytes >> card.memory_bytes_per_us;
  for (int& clusters : card.clusters) in >> clusters;
  std::getline(in >> std::ws, card.name);
  return card;
}

}  // namespace calibrate
