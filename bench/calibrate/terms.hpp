// The cost model's constants, one by one.
#pragma once

#include <cstring>
#include <sstream>
#include <string_view>

#include "cuda/sm90/cost.hpp"
#include "samples.hpp"

namespace calibrate {

// A struct's members, in their order. The header that is written from these compiles only if they are right.
template <class Costs>
inline constexpr std::string_view kNames;
template <>
inline constexpr std::string_view kNames<sm90::Costs> =
    "launch_us first_stage_us multicast_us no_room_us packing_us step_us single_buffer_us multiply_us "
    "promoted_step_us block_scaled_step_us block_scaled_area_us block_scaled_scale_us realign_step_us realign_us "
    "power_share load_us cache_us cache_limit_us straddle_share refill_us tile_end_us next_tile_us store_us "
    "terms_us large_tile_us unaligned_us delegated_unaligned_us split_block_us uneven_split_us late_meeting_us "
    "exchange_us split_crowd_us bandwidth_factor stream_us reread_share result_share spill_share idle_share tail_share "
    "tall_share drift_share second_block_us coarseness_us overlap_exponent ";
template <>
inline constexpr std::string_view kNames<sm90::GroupedCosts> =
    "launch_us stage_us unicast_us columns_us tile_us bandwidth_factor token_share reread_share tail_share "
    "split_us split_cta_us overlap_exponent ";
template <>
inline constexpr std::string_view kNames<sm90::FusedCosts> =
    "persistent_us persistent_factor persistent_crowd_us gate_chain_factor "
    "gate_tile_us gate_us gate_tokens_us gate_split_us gate_factor gate_crowd_share quantize_us "
    "quantize_weight_us quantize_row_us quantize_step_us norm_us late_cta_share ";
template <>
inline constexpr std::string_view kNames<sm90::ExpertCosts> =
    "sorting_us launches_us bandwidth_factor reread_share stream_us tail_us cta_us second_wave_us ";

struct Term {
  std::string name;
  double* value;
  double neutral;  // which leaves the term out

  // Where a fit starts. It depends on the unit alone, so that a fit owes nothing to the one before.
  double start() const { return name.ends_with("_exponent") ? 2 : name.ends_with("_factor") ? 1 : 0.1; }
};

// One struct of a model, and the samples that it is fitted to.
struct Part {
  std::string type;
  std::string name;
  Subject subject;
  std::vector<Term> terms;
};

template <class Costs>
Part part_of(const char* type, std::string name, Subject subject, Costs& costs) {
  const auto neutral = std::bit_cast<std::array<double, sizeof(Costs) / sizeof(double)>>(Costs{});
  Part part{type, std::move(name), subject, {}};
  std::istringstream names{std::string(kNames<Costs>)};
  for (size_t i = 0; i < neutral.size(); ++i) {
    std::string member;
    if (!(names >> member)) throw std::logic_error(part.type + " has a constant that terms.hpp does not name");
    part.terms.push_back({member, reinterpret_cast<double*>(&costs) + i, neutral[i]});
  }
  return part;
}

// In the model's order.
inline std::vector<Part> parts_of(sm90::CostModel& model) {
  const std::array<std::string, sm90::kFamilies> families{"SwapAB", "Cooperative", "Pingpong"};
  const std::array<std::string, sm90::kGroupedKinds> kinds{"SwapAB16", "SwapAB32",   "Promoted", "Direct",
                                                           "Pingpong", "Mxfp4Short", "Mxfp4Tall"};
  const std::array<std::string, 2> places{"a norm", "an activation"};
  std::vector<Part> parts;
  parts.reserve(families.size() + places.size() + kinds.size() + 3);
  for (size_t i = 0; i < families.size(); ++i)
    parts.push_back(part_of("Costs", families[i], Subject::kGemm, model.alone[i]));
  for (size_t i = 0; i < places.size(); ++i) {
    parts.push_back(part_of("Costs", "SwapAB after " + places[i], Subject::kLayer, model.chained[i]));
  }
  for (size_t i = 0; i < kinds.size(); ++i) {
    parts.push_back(part_of("GroupedCosts", "Grouped " + kinds[i], Subject::kExperts, model.grouped[i]));
  }
  parts.push_back(part_of("FusedCosts", "Fused", Subject::kLayer, model.fused));
  parts.push_back(part_of("ExpertCosts", "Expert", Subject::kExperts, model.experts));
  parts.push_back(part_of("ExpertCosts", "MXFP4 expert", Subject::kExperts, model.mxfp4_experts));
  return parts;
}

}  // namespace calibrate
