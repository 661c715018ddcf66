// gemm8 info and gemm8 explain.
#include <cmath>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "commands.hpp"

namespace gemm8::cli {
namespace {

using Json = nlohmann::ordered_json;

std::string text(const Json& value) { return value.is_string() ? value.get<std::string>() : value.dump(); }

// The tables have hundreds of rows, so they are shown by family: the first two parts of a name.
std::string families(const std::vector<std::string>& names) {
  std::map<std::string, std::vector<std::string>> members;
  for (const std::string& name : names) members[name.substr(0, name.find('.', name.find('.') + 1))].push_back(name);
  std::string list;
  for (const auto& [family, rows] : members) {
    if (!list.empty()) list += ", ";
    list += rows.size() == 1 ? rows.front() : family + ".* (" + std::to_string(rows.size()) + ")";
  }
  return list;
}

const char* origin_of(const gemm8_candidate& candidate) {
  if (candidate.chosen == GEMM8_CHOSEN_BY_NAME) return "name";
  return candidate.chosen == GEMM8_CHOSEN_BY_PLAN ? "plan" : "estimate";
}

Json as_json(const std::vector<gemm8_candidate>& rows, const Device& device) {
  Json report{{"device", device.name()},
              {"kernel", rows.front().name},
              {"chosen_by", origin_of(rows.front())},
              {"candidates", Json::array()},
              {"declined", Json::object()}};
  for (const gemm8_candidate& row : rows) {
    if (row.declined != nullptr) {
      report["declined"][row.name] = row.declined;
    } else {
      report["candidates"].push_back(
          {{"name", row.name}, {"estimated_us", row.estimated_us}, {"workspace_bytes", row.workspace_bytes}});
    }
  }
  return report;
}

}  // namespace

int show_info(bool json) {
  if (json) {
    std::puts(info().c_str());
    return 0;
  }
  const Json facts = Json::parse(info());
  const Json& build = facts["build"];
  std::string built = text(build["compiler"]);
  if (!text(build["cuda"]).empty())
    built += ", CUDA " + text(build["cuda"]) + " for " + text(build["cuda_architectures"]);
  std::printf("gemm8    %s\nbuild    %s\n", text(facts["version"]).c_str(), built.c_str());
  for (const std::string kind : {"cpu", "cuda"}) {
    const Json& backend = facts[kind];
    std::puts("");
    for (const Json& device : backend["devices"]) {
      const int capability = device["capability"];
      if (kind == "cpu") {
        std::printf("cpu      %s, %s threads\n", text(device["name"]).c_str(), text(facts["threads"]).c_str());
      } else {
        std::printf("cuda:%-3d %s, compute capability %d.%d, %s multiprocessors, %.0f GB/s, %s kernels\n",
                    device["index"].get<int>(), text(device["name"]).c_str(), capability / 10, capability % 10,
                    text(device["multiprocessors"]).c_str(), device["memory_gb_per_s"].get<double>(),
                    text(device["tier"]).c_str());
      }
    }
    if (backend["unavailable"].is_string())
      std::printf("%-8s %s\n", kind.c_str(), text(backend["unavailable"]).c_str());
    std::vector<std::string> names;
    for (const char* table : {"kernels", "grouped_kernels", "expert_kernels"}) {
      names.insert(names.end(), backend[table].begin(), backend[table].end());
    }
    if (!names.empty()) std::printf("kernels  %s\n", families(names).c_str());
  }
  return 0;
}

int show_prefix() {
  const std::filesystem::path program = std::filesystem::read_symlink("/proc/self/exe");
  const std::filesystem::path prefix = std::filesystem::canonical(program.parent_path() / GEMM8_PROGRAM_TO_PREFIX);
  if (!std::filesystem::exists(prefix / GEMM8_PACKAGE_DIR / "gemm8Config.cmake")) {
    throw std::runtime_error(program.string() + " is not part of an installation: use pip install or cmake --install");
  }
  std::puts(prefix.c_str());
  return 0;
}

int explain(const Problem& problem, const Device& device, bool json) {
  const std::optional<Plan> plan = problem.load_plan();
  const std::vector<gemm8_candidate> rows = problem.with_args(device.id(), [&](auto args) {
    if (plan) args.plan = plan->get();
    return candidates(args);
  });
  if (json) {
    std::puts(as_json(rows, device).dump(2).c_str());
    return 0;
  }

  const bool missed = plan && rows.front().chosen == GEMM8_CHOSEN_BY_ESTIMATE;
  std::printf("problem  %s, %s\ndevice   %s\n", problem.shape().c_str(), problem.summary().c_str(),
              device.name().c_str());
  std::printf("kernel   %s, chosen by %s%s\n", rows.front().name, origin_of(rows.front()),
              missed ? ": no entry of the plan applies" : "");
  std::printf("\n%12s %12s  %s\n", "estimate us", "workspace", "candidate");
  std::map<std::string, std::vector<std::string>> declined;
  for (const gemm8_candidate& row : rows) {
    if (row.declined != nullptr) {
      declined[row.declined].emplace_back(row.name);
    } else if (std::isinf(row.estimated_us)) {
      std::printf("%12s %12zu  %s (only by name or plan)\n", "none", row.workspace_bytes, row.name);
    } else {
      std::printf("%12.2f %12zu  %s\n", row.estimated_us, row.workspace_bytes, row.name);
    }
  }
  if (!declined.empty()) std::puts("\ndeclined");
  for (const auto& [reason, names] : declined) std::printf("  %s\n    %s\n", reason.c_str(), families(names).c_str());
  return 0;
}

}  // namespace gemm8::cli
