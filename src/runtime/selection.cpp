#include "runtime/selection.hpp"

#include <algorithm>
#include <bit>
#include <string_view>

#include "core/error.hpp"
#include "core/names.hpp"
#include "runtime/fields.hpp"
#include "runtime/former_names.hpp"

namespace gemm8::impl {
namespace {

uint64_t misalignment(const void* data) { return reinterpret_cast<uintptr_t>(data) % 16; }

// Kernels see the same pointers for a query as for its call, so that the two cannot be answered differently.
Product reduced(Product product) {
  const auto reduce = []<class T>(T*& data) {
    data = reinterpret_cast<T*>(kWorkspaceAlignment + misalignment(data));  // NOLINT(performance-no-int-to-ptr)
  };
  for (Matrix* matrix : {&product.a, &product.w, &product.out}) {
    reduce(matrix->data);
    matrix->rows = std::max<int64_t>(matrix->rows, 1);
  }
  product.out.cols = product.w.rows;
  reduce(product.scale_a.data);
  reduce(product.scale_w.data);
  for (Vector* vector : {&product.bias, &product.zero_points, &product.weight_sums}) {
    if (vector->type != Type::kAbsent) reduce(vector->data);
  }
  return product;
}

const Kernel* find(const KernelTable& table, std::string_view name) {
  const auto row = std::ranges::find_if(table, [&](const auto& kernel) { return kernel->name() == name; });
  if (row != table.end()) return row->get();
  const std::string current = current_name(std::string(name));
  return current != name ? find(table, current) : nullptr;
}

const Kernel& default_for(const Product& product, const KernelTable& table, const Hardware& hardware) {
  const Kernel* best = nullptr;
  double lowest = INFINITY;
  for (const auto& kernel : table) {
    if (kernel->is_external() || kernel->declines(product, hardware) != nullptr) continue;
    const double estimate = kernel->estimate(product, hardware);
    if (estimate < lowest) {
      best = kernel.get();
      lowest = estimate;
    }
  }
  if (best == nullptr) fail(GEMM8_UNSUPPORTED, "this build has no kernel for the call on ", hardware.name);
  return *best;
}

// An entry was timed at one M, and a tile that just covers it may need a second wave at the next. So the measured ratio
// to the default is carried over to this M by the estimates, and the entry serves unless that makes it the slower.
bool keeps_its_lead(const Kernel& kernel, const PlanEntry& entry, const Product& product, const KernelTable& table,
                    const Hardware& hardware) {
  constexpr double kTolerance = 1.02;
  if (entry.m == product.m() || kernel.is_external() || entry.kernel_us <= 0 || entry.default_us <= 0) return true;
  Product timed = product;
  timed.a.rows = timed.out.rows = entry.m;
  if (kernel.declines(timed, hardware) != nullptr) return true;
  const auto handicap = [&](const Product& problem) {
    return kernel.estimate(problem, hardware) / default_for(problem, table, hardware).estimate(problem, hardware);
  };
  return entry.kernel_us / entry.default_us * handicap(product) <= kTolerance * handicap(timed);
}

Choice decide(const Product& product, const KernelTable& table, const Hardware& hardware, const char* name,
              const Plan* plan) {
  const auto chosen = [&](const Kernel* kernel, int32_t origin) {
    return Choice{kernel, kernel->workspace_bytes(product, hardware), origin};
  };
  if (name != nullptr) {
    const Kernel* kernel = find(table, name);
    if (kernel == nullptr) {
      fail(GEMM8_BAD_VALUE, "kernel is '", name, "', which ", hardware.name, " lacks: expected one of the candidates");
    }
    if (const char* reason = kernel->declines(product, hardware)) {
      fail(GEMM8_BAD_VALUE, "kernel is '", name, "', which cannot run this call: ", reason);
    }
    return chosen(kernel, GEMM8_CHOSEN_BY_NAME);
  }
  if (const auto entry = plan != nullptr ? plan->find(key_of(product, hardware)) : std::nullopt) {
    const Kernel* kernel = find(table, entry->kernel);
    if (kernel != nullptr && kernel->declines(product, hardware) == nullptr &&
        keeps_its_lead(*kernel, *entry, product, table, hardware)) {
      return chosen(kernel, GEMM8_CHOSEN_BY_PLAN);
    }
  }
  return chosen(&default_for(product, table, hardware), GEMM8_CHOSEN_BY_ESTIMATE);
}

// The fields of a problem that take a word of a question. The others, and a pointer's misalignment, take four bits.
template <class Field>
constexpr bool kIsWide = std::is_integral_v<Field> && !std::is_same_v<Field, bool>;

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
using Question = QuestionFor<Product>;

[[gnu::flatten]] Question question_of(const Product& problem, const KernelTable& table, const Hardware& hardware,
                                      const char* name, const Plan* plan) {
  const uint64_t wish = name != nullptr ? std::hash<std::string_view>{}(name) : plan != nullptr ? plan->stamp() : 0;
  Question question{reinterpret_cast<uintptr_t>(&table), reinterpret_cast<uintptr_t>(&hardware), name != nullptr, wish};
  size_t word = 4;
  size_t nibble = 0;
  const auto add = [&]<class Field>(const Field& field) {
    static_assert(!std::is_floating_point_v<Field>);
    if constexpr (kIsWide<Field>) {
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
class Answers {
 public:
  struct Answer {
    Question question;
    Choice choice;
  };
  using Set = std::array<Answer, 4>;  // the newest first

  Set& set_of(const Question& question) {
    uint64_t hash = 0;
    for (const uint64_t word : question) hash = (std::rotl(hash, 23) ^ word) * 0x9E3779B97F4A7C15U;
    return sets_[hash >> (64 - kSetBits)];
  }

 private:
  static constexpr int kSetBits = 9;
  std::vector<Set> sets_ = std::vector<Set>(size_t{1} << kSetBits);
};

// Null once the thread is ending: a destructor of the caller's may still make a call then.
Answers* thread_answers() {
  thread_local bool ended = false;
  struct Owner {
    ~Owner() { ended = true; }
    Answers answers;
  };
  if (ended) return nullptr;
  thread_local Owner owner;
  return &owner.answers;
}

}  // namespace

Choice select(const Product& product, const KernelTable& table, const Hardware& hardware, const char* name,
              const Plan* plan) {
  Answers* answers = thread_answers();
  if (answers == nullptr) return decide(reduced(product), table, hardware, name, plan);
  // The plan's stamp is read before its entries, so a change in between only files a fresh answer as a stale one.
  const Question question = question_of(product, table, hardware, name, plan);
  Answers::Set& set = answers->set_of(question);
  for (const Answers::Answer& answer : set) {
    if (answer.question != question) continue;
    const Kernel* kernel = answer.choice.kernel;
    if (name == nullptr || kernel->name() == name || kernel->name() == current_name(name)) return answer.choice;
  }
  const Choice choice = decide(reduced(product), table, hardware, name, plan);
  std::shift_right(set.begin(), set.end(), 1);
  set.front() = {question, choice};
  return choice;
}

size_t workspace_bound(const Product& product, const KernelTable& table, const Hardware& hardware, bool steered) {
  const Product problem = reduced(product);
  size_t bytes = 0;
  for (const auto& kernel : table) {
    if (kernel->is_external() && !steered && hardware.tier != Tier::kLibrary) continue;
    bytes = std::max(bytes, kernel->workspace_bound(problem, hardware));
  }
  return bytes;
}

std::vector<Candidate> rank(const Product& product, const KernelTable& table, const Hardware& hardware) {
  const Product problem = reduced(product);
  std::vector<Candidate> rows;
  for (const auto& kernel : table) {
    Candidate& row = rows.emplace_back(Candidate{kernel.get(), kernel->declines(problem, hardware), INFINITY, 0});
    if (row.declined != nullptr) continue;
    row.estimate = kernel->estimate(problem, hardware);
    row.workspace_bytes = kernel->workspace_bytes(problem, hardware);
  }
  std::ranges::stable_sort(rows, {},
                           [](const Candidate& row) { return std::pair(row.declined != nullptr, row.estimate); });
  return rows;
}

}  // namespace gemm8::impl
