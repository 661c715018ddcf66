// A plan that a user made with a released gemm8 names its kernels. The lists in released/ are only ever added to.
#include <gtest/gtest.h>

#include <set>
#include <sstream>

#include "compose/tables.hpp"
#include "core/error.hpp"
#include "released.hpp"
#include "runtime/former_names.hpp"

namespace gemm8::test {
namespace {

void expect_kernels(const impl::Backend& backend, const std::string& prefix, int count) {
  std::set<std::string> table;
  for (const auto& kernel : backend.kernels()) table.insert(kernel->name());
  std::istringstream names(kReleasedKernelNames);
  for (std::string name; names >> name;) {
    if (!name.starts_with(prefix)) continue;
    --count;
    EXPECT_TRUE(table.contains(name) || table.contains(impl::current_name(name))) << name;
  }
  EXPECT_EQ(count, 0);
}

TEST(ReleasedNames, SelectCpuKernels) {
  expect_kernels(impl::cpu_backend(), "cpu.portable", 1);
#ifdef __x86_64__
  expect_kernels(impl::cpu_backend(), "cpu.avx", 12);
#endif
}

TEST(ReleasedNames, SelectCudaKernels) {
  const impl::Backend* backend = nullptr;
  try {
    backend = &impl::cuda_backend();
  } catch (const impl::Error& error) {
    GTEST_SKIP() << error.what();
  }
  expect_kernels(*backend, "sm90.", 424);
  expect_kernels(*backend, "sm80.", 32);
  expect_kernels(*backend, "cuda.", 1);

  std::set<std::pair<std::string, std::string>> tables;
  for (const auto& kernel : backend->kernels()) tables.emplace("dense", kernel->name());
  for (const auto& kernel : backend->grouped_kernels()) tables.emplace("grouped", kernel->name());
  for (const auto& kernel : impl::composed_tables(*backend).experts) tables.emplace("expert", kernel->name());
  std::istringstream lines(kKernelNamesOfRelease020);
  for (std::string table, name; lines >> table >> name;) {
    EXPECT_TRUE(tables.contains({table, name}) || tables.contains({table, impl::current_name(name)}))
        << table << " " << name;
  }
}

}  // namespace
}  // namespace gemm8::test
