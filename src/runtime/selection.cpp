#include "runtime/selection.hpp"

#include <algorithm>
#include <bit>
#include <string_view>

#include "core/error.hpp"
#include "core/names.hpp"
#include "runtime/fields.hpp"
#include "runtime/former_names.hpp"
#include "runtime/problem_kinds.hpp"

namespace gemm8::impl {
namespace {

template <class Problem>
const KernelFor<Problem>* find(const TableFor<Problem>& table, std::string_view name) {
  const auto row = std::ranges::find_if(table, [&](const auto& kernel) { return kernel->name() == name; });
  return row != table.end() ? row->get() : nullptr;
}

// The library's INT8 sums pass through memory on their way to our epilogue. Ours is faster where the mma.sync kernels
// are native, and elsewhere for few tokens.
bool suits_library(const GemmProblem& gemm, const Hardware& hardware) {
  return gemm.w.type != Type::kInt8 || (hardware.capability >= 90 && gemm.m() > 64);
}
bool suits_library(const LinearProblem& problem, const Hardware& hardware) {
  return suits_library(problem.gemm, hardware);
}
bool suits_library(const auto& /*stack*/, const Hardware& /*hardware*/) { return true; }

// Such kernels come before every estimate, in the table's order.
template <class Problem>
bool is_preferred(const KernelFor<Problem>& kernel, const Problem& problem, const Hardware& hardware) {
  return hardware.tier == Tier::kLibrary && kernel.is_external() && suits_library(problem, hardware);
}

template <class Problem>
const KernelFor<Problem>& default_for(const Problem& problem, const TableFor<Problem>& table,
                                      const Hardware& hardware) {
  for (const auto& kernel : table) {
    if (is_preferred(*kernel, problem, hardware) && kernel->declines(problem, hardware) == nullptr) return *kernel;
  }
  const KernelFor<Problem>* best = nullptr;
  std::pair<bool, double> lowest{true, INFINITY};
  for (const auto& kernel : table) {
    if (kernel->is_external() || kernel->declines(problem, hardware) != nullptr) continue;
    const std::pair standing{kernel->is_fallback(problem, hardware), kernel->estimate(problem, hardware)};
    if (standing.second < INFINITY && standing < lowest) {
      best = kernel.get();
      lowest = standing;
    }
  }
  if (best == nullptr) fail(GEMM8_UNSUPPORTED, "this build has no kernel for the call on ", hardware.name);
  return *best;
}

// An entry was timed at one M, and a tile that just covers it may need a second wave at the next. So the measured ratio
// to the default is carried over to this M by the estimates, and the entry serves unless that makes it the slower.
template <class Problem>
bool keeps_its_lead(const KernelFor<Problem>& kernel, const PlanEntry& entry, const Problem& problem,
                    const TableFor<Problem>& table, const Hardware& hardware) {
  constexpr double kTolerance = 1.02;
  if (entry.m == tokens_of(problem) || kernel.is_external() || entry.kernel_us <= 0 || entry.default_us <= 0)
    return true;
  Problem timed = problem;
  set_tokens(timed, entry.m);
  if (kernel.declines(timed, hardware) != nullptr) return true;
  const auto handicap = [&](const Problem& at) {
    return kernel.estimate(at, hardware) / default_for(at, table, hardware).estimate(at, hardware);
  };
  return entry.kernel_us / entry.default_us * handicap(problem) <= kTolerance * handicap(timed);
}

template <class Problem>
std::optional<PlanEntry> entry_for(const Problem& problem, const TableFor<Problem>& table, const Hardware& hardware,
                                   const Plan& plan) {
  std::optional<PlanEntry> entry = plan.find(key_of(problem, hardware));
  if constexpr (std::is_same_v<Problem, LinearProblem>) {
    if (entry) return entry;
    entry = plan.find(key_of(problem.gemm, hardware));
    // Only a kernel that quantizes by itself needs no room for the codes.
    if (entry && entry->gemm_only && default_for(problem, table, hardware).workspace_bytes(problem, hardware) == 0) {
      entry.reset();
    }
  }
  return entry;
}

template <class Problem>
ChoiceFor<Problem> decide(const Problem& problem, const TableFor<Problem>& table, const Hardware& hardware,
                          const char* name, const Plan* plan) {
  const auto chosen = [&](const KernelFor<Problem>* kernel, int32_t origin) {
    return ChoiceFor<Problem>{kernel, kernel->workspace_bytes(problem, hardware), origin};
  };
  if (name != nullptr) {
    const KernelFor<Problem>* kernel = find(table, name);
    if (kernel == nullptr) {
      fail(GEMM8_BAD_VALUE, "kernel is '", name, "', which ", hardware.name, " lacks: expected one of the candidates");
    }
    if (const char* reason = kernel->declines(problem, hardware)) {
      fail(GEMM8_BAD_VALUE, "kernel is '", name, "', which cannot run this call: ", reason);
    }
    return chosen(kernel, GEMM8_CHOSEN_BY_NAME);
  }
  if (const auto entry = plan != nullptr ? entry_for(problem, table, hardware, *plan) : std::nullopt) {
    const KernelFor<Problem>* kernel = find(table, entry->kernel);
    if (kernel == nullptr) kernel = find(table, current_name(entry->kernel));
    if (kernel != nullptr && kernel->declines(problem, hardware) == nullptr &&
        keeps_its_lead(*kernel, *entry, problem, table, hardware)) {
      return chosen(kernel, GEMM8_CHOSEN_BY_PLAN);
    }
  }
  return chosen(&default_for(problem, table, hardware), GEMM8_CHOSEN_BY_ESTIMATE);
}

// The fields of a problem that take a word of a question. The others, and a pointer's misalignment, take four bits.
template <class Field>
constexpr bool kIsWide = std::is_arithmetic_v<Field> && !std::is_same_v<Field, bool>;

template <class Problem>
constexpr size_t count_fields(bool wide) {
  size_t count = 0;
  const auto add = [&]<class Field>(const Field& /*field*/) { count += kIsWide<Field> == wide ? 1 : 0; };
  const Problem problem{};
  for_each_field(add, problem);
  return count;
}

// All that a decision depends on, but for the text of a kernel's name.
template <class Problem>
using QuestionFor = std::array<uint64_t, 4 + count_fields<Problem>(true) + (count_fields<Problem>(false) + 15) / 16>;

template <class Problem>
[[gnu::flatten]] QuestionFor<Problem> question_of(const Problem& problem, const TableFor<Problem>& table,
                                                  const Hardware& hardware, const char* name, const Plan* plan) {
  const uint64_t wish = name != nullptr ? std::hash<std::string_view>{}(name) : plan != nullptr ? plan->stamp() : 0;
  QuestionFor<Problem> question{reinterpret_cast<uintptr_t>(&table), reinterpret_cast<uintptr_t>(&hardware),
                                name != nullptr, wish};
  size_t word = 4;
  size_t nibble = 0;
  const auto add = [&]<class Field>(const Field& field) {
    if constexpr (std::is_floating_point_v<Field>) {
      question[word++] = bit_cast<uint32_t>(field);
    } else if constexpr (kIsWide<Field>) {
      question[word++] = field;
    } else {
      uint64_t& packed = question[question.size() - 1 - nibble++ / 16];
      if constexpr (std::is_pointer_v<Field>) {
        packed = packed << 4 | misalignment(field);
      } else {
        packed = packed << 4 | static_cast<uint64_t>(field);
      }
    }
  };
  static_assert(kTypeNames.size() <= 16 && kGranularityNames.size() <= 16);
  for_each_field(add, problem);
  return question;
}

// A set-associative cache: a model's few hundred problems stay in it, and no stream of new ones makes it grow.
template <class Problem>
class Answers {
 public:
  struct Answer {
    QuestionFor<Problem> question;
    ChoiceFor<Problem> choice;
  };
  using Set = std::array<Answer, 4>;  // the newest first

  Set& set_of(const QuestionFor<Problem>& question) {
    // No product waits for the one before it.
    constexpr uint64_t kOdd = 0x9E3779B97F4A7C15U;
    uint64_t hash = 0;
    for (const uint64_t word : question) hash = std::rotl(hash, 23) + word * kOdd;
    hash = (hash ^ hash >> 32) * kOdd;
    return sets_[hash >> (64 - kSetBits)];
  }

 private:
  static constexpr int kSetBits = 9;
  std::vector<Set> sets_ = std::vector<Set>(size_t{1} << kSetBits);
};

// Null once the thread is ending: a destructor of the caller's may still make a call then.
template <class Problem>
Answers<Problem>* thread_answers() {
  thread_local bool ended = false;
  struct Owner {
    ~Owner() { ended = true; }
    Answers<Problem> answers;
  };
  if (ended) return nullptr;
  thread_local Owner owner;
  return &owner.answers;
}

}  // namespace

template <class Problem>
ChoiceFor<Problem> select(const Problem& problem, const TableFor<Problem>& table, const Hardware& hardware,
                          const char* name, const Plan* plan) {
  Answers<Problem>* answers = thread_answers<Problem>();
  if (answers == nullptr) return decide(reduced(problem), table, hardware, name, plan);
  // The plan's stamp is read before its entries, so a change in between only files a fresh answer as a stale one.
  const QuestionFor<Problem> question = question_of(problem, table, hardware, name, plan);
  auto& set = answers->set_of(question);
  for (const auto& answer : set) {
    if (answer.question == question && (name == nullptr || answer.choice.kernel->name() == name)) return answer.choice;
  }
  const ChoiceFor<Problem> choice = decide(reduced(problem), table, hardware, name, plan);
  std::shift_right(set.begin(), set.end(), 1);
  set.front() = {question, choice};
  return choice;
}

template <class Problem>
size_t workspace_bound(const Problem& problem, const TableFor<Problem>& table, const Hardware& hardware, bool steered) {
  const Problem plain = reduced(problem);
  size_t bytes = 0;
  for (const auto& kernel : table) {
    if (kernel->is_external() && !steered && hardware.tier != Tier::kLibrary) continue;
    bytes = std::max(bytes, kernel->workspace_bound(plain, hardware));
  }
  return bytes;
}

template <class Problem>
std::vector<CandidateFor<Problem>> rank(const Problem& problem, const TableFor<Problem>& table,
                                        const Hardware& hardware) {
  const Problem plain = reduced(problem);
  std::vector<CandidateFor<Problem>> rows;
  for (const auto& kernel : table) {
    CandidateFor<Problem>& row =
        rows.emplace_back(CandidateFor<Problem>{kernel.get(), kernel->declines(plain, hardware), INFINITY, 0});
    if (row.declined != nullptr) continue;
    row.estimate = kernel->estimate(plain, hardware);
    row.workspace_bytes = kernel->workspace_bytes(plain, hardware);
  }
  std::ranges::stable_sort(rows, {}, [&](const CandidateFor<Problem>& row) {
    return std::tuple(row.declined != nullptr, !is_preferred(*row.kernel, plain, hardware),
                      row.kernel->is_fallback(plain, hardware), row.estimate);
  });
  // The default may be a fallback, where the card's own kernels have no estimate.
  const auto usual = std::ranges::find_if(rows, [&](const CandidateFor<Problem>& row) {
    return row.declined == nullptr && (is_preferred(*row.kernel, plain, hardware) || row.estimate < INFINITY);
  });
  if (usual != rows.end()) std::rotate(rows.begin(), usual, usual + 1);
  return rows;
}

#define GEMM8_SELECT_FOR(Problem)                                                                            \
  template ChoiceFor<Problem> select(const Problem&, const TableFor<Problem>&, const Hardware&, const char*, \
                                     const Plan*);                                                           \
  template size_t workspace_bound(const Problem&, const TableFor<Problem>&, const Hardware&, bool);          \
  template std::vector<CandidateFor<Problem>> rank(const Problem&, const TableFor<Problem>&, const Hardware&)

GEMM8_SELECT_FOR(GemmProblem);
GEMM8_SELECT_FOR(LinearProblem);
GEMM8_SELECT_FOR(GroupedGemm);
GEMM8_SELECT_FOR(ExpertLayer);

}  // namespace gemm8::impl
