// Plans on disk.
#pragma once

#include "runtime/plan.hpp"

namespace gemm8::impl {

PlanEntries load_plan(const std::string& path);

// Adds the entries to the file's. Writers take turns; a reader, or a crash, sees the old file or the new one.
void save_plan(PlanEntries entries, const std::string& path);

// The plan in the file that GEMM8_PLAN names, or null. A file that does not load costs one warning on stderr.
const gemm8_plan* startup_plan();

}  // namespace gemm8::impl
