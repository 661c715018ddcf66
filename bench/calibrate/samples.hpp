// A file of samples: a line for the card, then one for each problem, with its timed kernels and their microseconds.
//
//   card 132 232448 ... NVIDIA H100 80GB HBM3
//   fp8 16 2304 5120 sm90.swap_ab.fp8.64x16.split3 6.21 sm90.swap_ab.fp8.64x16.split2 6.84 ...
//   moe fp8-block 16 768 2048 64 8 sm90.swap_ab.fp8-block.128x16 99.1 ...
#pragma once

#include <algorithm>
#include <iostream>

#include "core/kernel.hpp"
#include "cuda/sm90/kernels.hpp"

namespace calibrate {

using namespace gemm8::impl;  // NOLINT(google-build-using-namespace)

// Each subject is fitted by itself, in this order.
enum class Subject { kGemm, kLayer, kExperts };
inline constexpr std::array<std::string_view, 3> kSubjects{"gemm", "layer", "experts"};

// The four after the first are a decoder layer's steps. A plain GEMM's line does not name its role.
enum class Role { kGemm, kQkv, kOutput, kGateUp, kDown, kLinear, kGrouped, kMoe };
inline constexpr std::array<std::string_view, 8> kRoles{"gemm", "qkv",    "output",  "gate_up",
                                                        "down", "linear", "grouped", "moe"};

// For a gate_up and a moe, n counts hidden values.
struct Problem {
  Role role = Role::kGemm;
  // It is fp8, fp8-fast, fp8-static, fp8-block, int8, int8-asymmetric or mxfp4, with "+group" for such activations.
  std::string kind;
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  int64_t experts = 0;
  int64_t slots = 0;

  Subject subject() const {
    return role == Role::kGemm ? Subject::kGemm : role < Role::kGrouped ? Subject::kLayer : Subject::kExperts;
  }
};

inline std::ostream& operator<<(std::ostream& out, const Problem& problem) {
  if (problem.role != Role::kGemm) out << kRoles.at(static_cast<size_t>(problem.role)) << ' ';
  out << problem.kind << ' ' << problem.m << ' ' << problem.n << ' ' << problem.k;
  return problem.subject() == Subject::kExperts ? out << ' ' << problem.experts << ' ' << problem.slots : out;
}

inline std::istream& operator>>(std::istream& in, Problem& problem) {
  in >> problem.kind;
  const auto* role = std::ranges::find(kRoles, problem.kind);
  problem.role = role != kRoles.end() ? static_cast<Role>(role - kRoles.begin()) : Role::kGemm;
  if (role != kRoles.end()) in >> problem.kind;
  in >> problem.m >> problem.n >> problem.k;
  return problem.subject() == Subject::kExperts ? in >> problem.experts >> problem.slots : in;
}

inline void write_card(std::ostream& out, const Hardware& card) {
  out << "card " << card.multiprocessors << ' ' << card.shared_bytes_per_block << ' '
      << card.shared_bytes_per_multiprocessor << ' ' << card.cache_bytes << ' ' << card.memory_bytes_per_us;
  for (const int clusters : card.clusters) out << ' ' << clusters;
  out << ' ' << card.name << '\n';
}

inline Hardware read_card(std::istream& in) {
  Hardware card{.capability = 90};
  std::string word;
  in >> word >> card.multiprocessors >> card.shared_bytes_per_block >> card.shared_bytes_per_multiprocessor >>
      card.cache_bytes >> card.memory_bytes_per_us;
  for (int& clusters : card.clusters) in >> clusters;
  std::getline(in >> std::ws, card.name);
  return card;
}

}  // namespace calibrate
