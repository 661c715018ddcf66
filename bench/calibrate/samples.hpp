// The lines of a file of timings.
#pragma once

#include <iostream>

#include "core/kernel.hpp"

namespace calibrate {

inline constexpr std::array kKinds{"fp8", "fp8-fast", "fp8-block", "int8", "fp8-unaligned"};

struct Problem {
  std::string kind;
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;

  bool operator==(const Problem&) const = default;

  // As a served model would pose it, but for the pointers.
  gemm8::impl::Product product() const {
    using gemm8::impl::Granularity;
    using gemm8::impl::Type;
    const Type type = kind == "int8" ? Type::kInt8 : Type::kFp8;
    const bool blocks = kind == "fp8-block";
    return {.a = {nullptr, type, m, k, k, 1},
            .w = {nullptr, type, n, k, kind == "fp8-unaligned" ? k + 5 : k, 1},
            .out = {nullptr, Type::kBFloat16, m, n, n, 1},
            .scale_a = {nullptr, blocks ? Granularity::kGroup : Granularity::kRow, 1, blocks ? m : 0},
            .scale_w = {nullptr, blocks ? Granularity::kBlock : Granularity::kRow, blocks ? (k + 127) / 128 : 1,
                        blocks ? 1 : 0},
            .bias = {nullptr, blocks ? Type::kAbsent : Type::kBFloat16, 1},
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
  out << card.multiprocessors << ' ' << card.shared_bytes_per_block << ' ' << card.shared_bytes_per_multiprocessor
      << ' ' << card.cache_bytes << ' ' << card.memory_bytes_per_us;
  for (const int clusters : card.clusters) out << ' ' << clusters;
  out << ' ' << card.name << '\n';
}

inline gemm8::impl::Hardware read_card(std::istream& in) {
  gemm8::impl::Hardware card;
  in >> card.multiprocessors >> card.shared_bytes_per_block >> card.shared_bytes_per_multiprocessor >>
      card.cache_bytes >> card.memory_bytes_per_us;
  for (int& clusters : card.clusters) in >> clusters;
  std::getline(in >> std::ws, card.name);
  return card;
}

}  // namespace calibrate
