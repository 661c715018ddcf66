// The library's version, devices and threads.
#include <nlohmann/json.hpp>

#include "api/boundary.hpp"
#include "compose/tables.hpp"

using namespace gemm8::impl;

namespace {

using Json = nlohmann::ordered_json;

const char* name_of(Tier tier) { return std::array{"tuned", "portable", "library"}.at(static_cast<size_t>(tier)); }

// A missing driver is something to show, not a failure.
Json describe(const Backend& (*find_backend)()) {
  Json result{{"devices", Json::array()},
              {"kernels", Json::array()},
              {"grouped_kernels", Json::array()},
              {"expert_kernels", Json::array()},
              {"unavailable", nullptr}};
  try {
    const Backend& backend = find_backend();
    for (const auto& kernel : backend.kernels()) result["kernels"].push_back(kernel->name());
    for (const auto& kernel : backend.quantizing_kernels()) result["kernels"].push_back(kernel->name());
    for (const auto& kernel : backend.grouped_kernels()) result["grouped_kernels"].push_back(kernel->name());
    for (const auto& kernel : composed_tables(backend).experts) result["expert_kernels"].push_back(kernel->name());
    for (int index = 0; index < backend.device_count(); ++index) {
      const Hardware& hardware = backend.hardware(index);
      result["devices"].push_back({{"index", index},
                                   {"name", hardware.name},
                                   {"capability", hardware.capability},
                                   {"tier", name_of(hardware.tier)},
                                   {"multiprocessors", hardware.multiprocessors},
                                   {"cache_bytes", hardware.cache_bytes},
                                   {"memory_gb_per_s", hardware.memory_bytes_per_us / 1000}});
    }
  } catch (const Error& error) {
    result["unavailable"] = error.what();
  }
  return result;
}

}  // namespace

const char* gemm8_version(void) { return GEMM8_VERSION; }

gemm8_status gemm8_info(const char** json) {
  return guarded("info", [&] {
    non_null("json", json);
    const Json info{{"version", GEMM8_VERSION},
                    {"build",
                     {{"compiler", GEMM8_BUILD_COMPILER},
                      {"cuda", GEMM8_BUILD_CUDA},
                      {"cuda_architectures", GEMM8_BUILD_ARCHITECTURES}}},
                    {"threads", cpu_threads()},
                    {"cpu", describe(cpu_backend)},
                    {"cuda", describe(cuda_backend)}};
    thread_local std::string text;
    text = info.dump(2, ' ', false, Json::error_handler_t::replace);
    *json = text.c_str();
  });
}

gemm8_status gemm8_gpu_tier(int32_t index, const char** tier) {
  return guarded("gpu_tier", [&] {
    non_null("tier", tier);
    *tier = name_of(cuda_backend().hardware(index).tier);
  });
}

gemm8_status gemm8_set_threads(int32_t threads) {
  return guarded("set_threads", [&] {
    constexpr int kMaxThreads = 4096;  // OpenMP ends the process if it cannot start as many as it is asked for
    if (threads < 0 || threads > kMaxThreads) {
      fail(GEMM8_BAD_VALUE, "threads is ", threads, ": expected 1 to ", kMaxThreads, ", or 0 for OpenMP's setting");
    }
    set_cpu_threads(threads);
  });
}

int32_t gemm8_threads(void) { return cpu_threads(); }
