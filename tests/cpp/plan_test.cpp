// Plans as text and as files.
#include "runtime/plan.hpp"

#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <csignal>
#include <filesystem>
#include <fstream>

#include "core/backend.hpp"
#include "released.hpp"
#include "support/fake_kernel.hpp"
#include "support/small_product.hpp"

namespace gemm8::test {
namespace {

namespace fs = std::filesystem;

std::string replaced(std::string text, const std::string& from, const std::string& to) {
  for (size_t at = text.find(from); at != std::string::npos; at = text.find(from, at + to.size()))
    text.replace(at, from.size(), to);
  return text;
}

// Two entries that no other number's plan has.
Plan plan_number(int number) { return Plan::deserialize(replaced(kPlanFormat1, "Test card", std::to_string(number))); }

// plan_format_1.json is never edited: every release must open it, and find the same problems in it.
TEST(PlanText, Format1StillMeansTheSame) {
  const Plan plan = Plan::deserialize(kPlanFormat1);
  const auto kernel_for = [&](const impl::GemmProblem& product) {
    return plan.get()->find(impl::key_of(product, {"Test card"})).value_or(impl::PlanEntry{}).kernel;
  };
  EXPECT_EQ(kernel_for(plain_product(17, 4096, 14336)), "first");
  impl::GemmProblem product = plain_product(257, 50257, 768);
  product.a.type = product.w.type = impl::Type::kInt8;
  product.out.type = impl::Type::kFloat16;
  product.scale_a.granularity = impl::Granularity::kGroup;
  product.scale_w.granularity = impl::Granularity::kBlock;
  product.batch_invariant = product.constant_weight = true;
  EXPECT_EQ(kernel_for(product), "second");
  EXPECT_EQ(plan.serialize(), kPlanFormat1);

  std::set<int64_t> buckets;
  for (int64_t m = 1; m <= 512; ++m) buckets.insert(impl::bucket_of(m));
  EXPECT_EQ(buckets, (std::set<int64_t>{1,  2,   4,   8,   16,  24,  32,  40,  48,  56,  64, 80,
                                        96, 112, 128, 160, 192, 224, 256, 320, 384, 448, 512}));
}

// Release 0.2.0 tuned these calls, under GEMM8_CPU_ISA=portable. Its entry for the dense GEMM comes from `linear`.
TEST(PlanText, APlanWithExpertsStillSelectsItsKernels) {
  EXPECT_EQ(Plan::deserialize(kPlanOfRelease020).serialize(), kPlanOfRelease020);
  Plan plan = Plan::deserialize(replaced(kPlanOfRelease020, "AMD EPYC", impl::cpu_backend().hardware(0).name));
  const auto expect_entry = [&](auto args, const char* kernel) {
    args.plan = plan.get();
    EXPECT_STREQ(candidates(args)[0].name, kernel);
    EXPECT_EQ(candidates(args)[0].chosen, GEMM8_CHOSEN_BY_PLAN) << kernel;
    EXPECT_EQ(plan.tune(args).kernel, nullptr) << kernel;
  };
  const auto floats = [](std::initializer_list<int64_t> sizes) {
    return tensor(nullptr, GEMM8_BFLOAT16, cpu(), sizes);
  };
  const auto codes = [](std::initializer_list<int64_t> sizes) {
    const gemm8_tensor matrix = tensor(nullptr, GEMM8_FLOAT8_E4M3, cpu(), sizes);
    return std::pair(matrix, scales(nullptr, kRow, matrix));
  };

  ProductArgs dense;
  dense.a = floats({20, 64}), dense.out = floats({20, 32});
  std::tie(dense.w, dense.scale_w) = codes({32, 64});
  expect_entry(dense, "cpu.portable");
  std::tie(dense.a, dense.scale_a) = codes({20, 64});
  expect_entry(dense, "cpu.portable");

  GroupedArgs stack;
  std::tie(stack.a, stack.scale_a) = codes({3, 20, 64});
  std::tie(stack.w, stack.scale_w) = codes({3, 32, 64});
  stack.out = floats({3, 20, 32});
  expect_entry(stack, "cpu.grouped");
  stack.a = dense.a, stack.scale_a = dense.scale_a, stack.out = dense.out;
  stack.offsets = tensor(nullptr, GEMM8_INT32, cpu(), {3});
  expect_entry(stack, "cpu.grouped");

  ExpertArgs layer;
  layer.x = layer.out = floats({20, 64});
  layer.w13 = dense.w, layer.scale13 = dense.scale_w;
  std::tie(layer.w2, layer.scale2) = codes({64, 16});
  expect_entry(layer, "cpu.experts");
  layer.w13 = stack.w, layer.scale13 = stack.scale_w;
  std::tie(layer.w2, layer.scale2) = codes({3, 64, 16});
  layer.topk_ids = tensor(nullptr, GEMM8_INT32, cpu(), {20, 2}), layer.topk_weights = floats({20, 2});
  expect_entry(layer, "cpu.experts");
}

TEST(PlanText, SurvivesEditors) {
  for (const std::string& text :
       {"\xEF\xBB\xBF" + replaced(kPlanFormat1, "\n", "\r\n"), replaced(kPlanFormat1, "\n", ""),
        replaced(kPlanFormat1, "4096", "4096.0"),
        replaced(kPlanFormat1, R"("batch_invariant","constant_weight")", R"("constant_weight", "batch_invariant")"),
        replaced(kPlanFormat1, "\"n\"", R"("note": "\"[[[[[[[[[[[[[[[[[[[[\\", "n")")}) {
    EXPECT_EQ(Plan::deserialize(text).serialize(), kPlanFormat1) << text;
  }
}

TEST(PlanText, KeepsTheEntriesOfALaterRelease) {
  const std::string later = replaced(replaced(kPlanFormat1, "int8", "nvfp4"), "constant_weight", "sparse");
  EXPECT_EQ(Plan::deserialize(later).serialize(), later);
}

TEST(PlanText, DamageIsNamedAndChangesNothing) {
  const std::string whole = kPlanFormat1;
  const std::vector<std::pair<std::string, std::string>> damages{
      {"", ": parse error at line 1, column 1"},
      {whole.substr(0, 300), ": parse error at line 5, column"},
      {whole + "}", ": parse error at line 8"},
      {whole + '\0' + "rest", ": line 8 has a zero byte"},
      {"\xFF\xFE" + whole, ": line 1 starts with the byte-order mark of UTF-16"},
      {std::string(1 << 20, '['), ": line 1 is nested too deeply"},
      {std::string(17 << 20, ' '), " is too large: expected a plan of at most 16 MiB"},
      {"[1, 2]", " is JSON, but no plan"},
      {R"({"gemm8_plan": 2})", " has format 2, but gemm8"},
      {R"({"gemm8_plan": 1})", " lacks \"entries\""},
      {R"({"gemm8_plan": 1, "entries": [7]})", ": entries[0] is 7: expected an object"},
      {replaced(whole, "768", "-768"), ": entries[1] has \"k\": -768: expected a whole number"},
      {replaced(whole, "768", "7.5"), ": entries[1] has \"k\": 7.5"},
      {replaced(whole, "768", "18446744073709551615"), ": entries[1] has \"k\": 18446744073709551615"},
      {replaced(whole, "768", "1e999"), ": number overflow"},
      {replaced(whole, "\"second\"", "3"), ": entries[1] has \"kernel\": 3: expected a string"},
      {replaced(whole, "[]", "[null]"), ": entries[0] has \"options\": [null]"}};
  const Plan plan;
  for (const auto& [text, message] : damages) {
    EXPECT_TRUE(refused(gemm8_plan_deserialize(plan.get(), text.data(), text.size()), GEMM8_BAD_PLAN,
                        "plan_deserialize: text" + message));
  }
  for (size_t bytes = 0; bytes + 1 < whole.size(); ++bytes) {
    ASSERT_EQ(gemm8_plan_deserialize(plan.get(), whole.data(), bytes), GEMM8_BAD_PLAN) << bytes;
  }
  EXPECT_TRUE(plan.get()->entries().empty());
}

class PlanFile : public ::testing::Test {
 protected:
  PlanFile() { fs::create_directories(folder_); }
  ~PlanFile() override { fs::remove_all(folder_); }

  static std::string text_of(const fs::path& path) {
    std::ifstream file(path);
    return {std::istreambuf_iterator<char>(file), {}};
  }

  size_t entries() const { return Plan::load(path_).get()->entries().size(); }
  int64_t files() const { return std::distance(fs::directory_iterator(folder_), {}); }

  // The child exits with the status that `work` returns.
  static pid_t in_child(const std::function<gemm8_status()>& work) {
    const pid_t child = fork();
    if (child == 0) _exit(work());
    return child;
  }

  static int end_of(pid_t child) {
    int status = -1;
    waitpid(child, &status, 0);
    return WIFSIGNALED(status) ? -WTERMSIG(status) : WEXITSTATUS(status);
  }

  const fs::path folder_ = fs::path(::testing::TempDir()) / ("gemm8-plans-" + std::to_string(getpid()));
  const std::string path_ = folder_ / "plan.json";
};

TEST_F(PlanFile, SavingMergesAndThePlansEntryWins) {
  Plan::deserialize(kPlanFormat1).save(path_);
  plan_number(1).save(path_);
  Plan::deserialize(replaced(kPlanFormat1, "first", "retuned")).save(path_);
  EXPECT_EQ(entries(), 4);
  EXPECT_NE(text_of(path_).find("retuned"), std::string::npos);
  EXPECT_EQ(files(), 1);
}

TEST_F(PlanFile, ParallelWritersLoseNothing) {
  constexpr int kWriters = 6;
  constexpr int kSaves = 5;
  std::vector<pid_t> writers(kWriters);
  for (int writer = 0; writer < kWriters; ++writer) {
    writers[writer] = in_child([&]() -> gemm8_status {
      for (int save = 0; save < kSaves; ++save) {
        const Plan plan = plan_number(writer * kSaves + save);
        if (gemm8_plan_save(plan.get(), path_.c_str()) != GEMM8_OK) return GEMM8_FILE_ERROR;
        if (gemm8_plan_load(plan.get(), path_.c_str()) != GEMM8_OK) return GEMM8_BAD_PLAN;
      }
      return GEMM8_OK;
    });
  }
  for (const pid_t writer : writers) EXPECT_EQ(end_of(writer), GEMM8_OK);
  EXPECT_EQ(entries(), 2 * kWriters * kSaves);
  EXPECT_EQ(files(), 1);
}

// A limit on a file's size stops the writer half way: by a signal, or as a full disk would.
TEST_F(PlanFile, AWriterThatDiesOrFailsLeavesTheOldFile) {
  Plan::deserialize(kPlanFormat1).save(path_);
  for (const bool dies : {true, false}) {
    const pid_t writer = in_child([&] {
      const rlimit no_core{0, 0};
      const rlimit small{700, 700};
      setrlimit(RLIMIT_CORE, &no_core);
      setrlimit(RLIMIT_FSIZE, &small);
      std::signal(SIGXFSZ, dies ? SIG_DFL : SIG_IGN);
      return gemm8_plan_save(plan_number(1).get(), path_.c_str());
    });
    EXPECT_EQ(end_of(writer), dies ? -SIGXFSZ : GEMM8_FILE_ERROR);
    EXPECT_EQ(text_of(path_), kPlanFormat1);
  }
  EXPECT_EQ(files(), 1);
}

TEST_F(PlanFile, ADamagedFileIsNamedThenSetAside) {
  std::ofstream(path_) << "{\"gemm8_plan\": 1,\n oops";
  EXPECT_TRUE(refused(gemm8_plan_load(Plan().get(), path_.c_str()), GEMM8_BAD_PLAN,
                      "plan_load: " + path_ + ": parse error at line 2"));
  plan_number(1).save(path_);
  EXPECT_EQ(entries(), 2);
  EXPECT_EQ(text_of(path_ + ".damaged"), "{\"gemm8_plan\": 1,\n oops");
  for (const std::string count : {"2", "3"}) {
    std::ofstream(path_) << "damage " << count;
    plan_number(1).save(path_);
    EXPECT_EQ(text_of(path_ + ".damaged." + count), "damage " + count);
  }
  EXPECT_EQ(text_of(path_ + ".damaged"), "{\"gemm8_plan\": 1,\n oops");
}

TEST_F(PlanFile, OtherJsonAndLaterFormatsAreNeverReplaced) {
  for (const std::string text : {R"({"hidden_size": 4096})", R"({"gemm8_plan": 2, "entries": {}})"}) {
    std::ofstream(path_) << text;
    EXPECT_EQ(gemm8_plan_save(plan_number(1).get(), path_.c_str()), GEMM8_BAD_PLAN);
    EXPECT_EQ(text_of(path_), text);
    EXPECT_EQ(files(), 1);
  }
}

TEST_F(PlanFile, KeepsLinksAndPermissions) {
  fs::create_symlink("plan.json", folder_ / "link.json");
  plan_number(1).save(folder_ / "link.json");
  fs::permissions(path_, fs::perms{0640});
  plan_number(2).save(folder_ / "link.json");
  EXPECT_EQ(entries(), 4);
  EXPECT_EQ(fs::status(path_).permissions(), fs::perms{0640});
}

TEST_F(PlanFile, WhatIsNoFileIsAFileError) {
  const Plan plan;
  EXPECT_TRUE(refused(gemm8_plan_load(plan.get(), path_.c_str()), GEMM8_FILE_ERROR,
                      "plan_load: cannot read " + path_ + ": No such file"));
  fs::create_directory(folder_ / "folder");
  ASSERT_EQ(mkfifo((folder_ / "pipe").c_str(), 0600), 0);
  for (const char* name : {"folder", "pipe", "missing/plan.json"}) {
    EXPECT_EQ(gemm8_plan_load(plan.get(), (folder_ / name).c_str()), GEMM8_FILE_ERROR) << name;
    EXPECT_EQ(gemm8_plan_save(plan.get(), (folder_ / name).c_str()), GEMM8_FILE_ERROR) << name;
  }
  EXPECT_EQ(files(), 2);
}

}  // namespace
}  // namespace gemm8::test
