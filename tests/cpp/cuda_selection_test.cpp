// What the CUDA table chooses on cards that are only described. It needs a build with CUDA, but no GPU.
#include <gtest/gtest.h>

#include <list>
#include <set>

#include "compose/tables.hpp"
#include "core/backend.hpp"
#include "core/error.hpp"
#include "cuda/cublaslt/kernels.hpp"
#include "cuda/host/tier.hpp"
#include "cuda/ops/operators.hpp"
#include "cuda/sm80/kernels.hpp"
#include "cuda/sm80/tiles.hpp"
#include "cuda/sm90/kernels.hpp"
#include "runtime/former_names.hpp"
#include "runtime/selection.hpp"

namespace gemm8::test {
namespace {

using impl::GemmProblem;
using impl::Granularity;
using impl::Hardware;
using impl::Kernel;
using impl::Type;

Hardware card(const char* name, int capability, int multiprocessors, int shared_kb, int cache_mb, double gb_per_s) {
  Hardware hardware{name,           capability,    multiprocessors, (shared_kb - 1) << 10, shared_kb << 10,
                    cache_mb << 20, gb_per_s * 1e3};
  for (int size = 1; capability >= 90 && size <= 8; ++size) hardware.clusters.at(size) = multiprocessors / size;
  hardware.tier = impl::gpu::tier_of(capability, nullptr);
  return hardware;
}

GemmProblem product_of(int64_t m, int64_t n, int64_t k, Type type, bool block_scaled) {
  GemmProblem product;
  product.a = {nullptr, type, m, k, k, 1};
  product.w = {nullptr, type, n, k, k, 1};
  product.out = {nullptr, Type::kBFloat16, m, n, n, 1};
  const int64_t groups = impl::ceil_div(k, impl::kScaleBlock);
  product.scale_a = product.scale_w = {nullptr, Granularity::kRow, 1, 0};
  if (block_scaled) {
    product.scale_a = {nullptr, Granularity::kGroup, groups, 1};
    product.scale_w = {nullptr, Granularity::kBlock, groups, 1};
  }
  return product;
}

std::vector<GemmProblem> products() {
  std::vector<GemmProblem> products;
  for (const int64_t m : {1, 16, 50, 300, 8192}) {
    for (const auto& [n, k] : {std::pair{1, 1}, {1280, 8192}, {4096, 4099}, {50257, 768}, {128256, 13653}}) {
      for (const Type type : {Type::kFp8, Type::kInt8}) {
        for (const bool block_scaled : {false, true}) products.push_back(product_of(m, n, k, type, block_scaled));
      }
    }
  }
  return products;
}

std::string describe(const GemmProblem& product) {
  return impl::concat(product.m(), "x", product.n(), "x", product.k(), product.w.type == Type::kFp8 ? " fp8" : " int8",
                      product.block_scaled() ? " block-scaled" : "");
}

const impl::sm80::Tile* tile_of(const std::string& name) {
  for (const auto& tile : impl::sm80::kTiles) {
    const std::string size = impl::concat(".", tile.channels, "x", tile.tokens, ".");
    if (tile.unaligned != (name.find(".unaligned") != std::string::npos)) continue;
    if (name.starts_with("sm80.") && (name + ".").find(size) != std::string::npos) return &tile;
  }
  return nullptr;
}

// The back end's table, with a stand-in for cuBLASLt that takes all that it is asked about, or is not installed.
const impl::KernelTable& table_with(bool library) {
  const auto make = [](impl::cublaslt::Ask ask) {
    impl::KernelTable table;
    impl::sm90::add_kernels(table);
    impl::sm80::add_kernels(table);
    impl::gpu::add_general_kernel(table);
    impl::cublaslt::add_kernels(table, ask);
    return table;
  };
  using impl::cublaslt::Verdict;
  static const auto kWith = make([](const GemmProblem&, auto) {
    return Verdict{nullptr, impl::cublaslt::kMaxWorkspaceBytes};
  });
  static const auto kWithout = make([](const GemmProblem&, auto) { return Verdict{"not installed"}; });
  return library ? kWith : kWithout;
}

std::string default_on(const Hardware& hardware, const GemmProblem& product, bool library) {
  static std::list<Hardware> kept;  // the cache knows a device by its address
  return impl::select(product, table_with(library), kept.emplace_back(hardware), nullptr, nullptr).kernel->name();
}

GemmProblem by_tensor(GemmProblem product) {
  product.scale_a = product.scale_w = {};
  return product;
}

class CudaSelection : public ::testing::TestWithParam<Hardware> {
 protected:
  static std::string own_default(const GemmProblem& product) { return default_on(GetParam(), product, false); }

  static std::vector<const Kernel*> accepting(const GemmProblem& product, bool library = false) {
    std::vector<const Kernel*> kernels;
    for (const impl::Candidate& row : impl::rank(product, table_with(library), GetParam())) {
      if (row.declined == nullptr) kernels.push_back(row.kernel);
    }
    return kernels;
  }

  static bool is_hopper() { return GetParam().capability == 90; }
  static std::string family() { return is_hopper() ? "sm90." : "sm80."; }
};

TEST_P(CudaSelection, WithoutTheLibraryTheDefaultIsOnTheCardsOwnTensorCores) {
  for (const GemmProblem& product : products()) {
    EXPECT_TRUE(own_default(product).starts_with(family())) << own_default(product) << " for " << describe(product);
  }
  EXPECT_EQ(own_default(product_of(5, 7, 0, Type::kFp8, false)), "cuda.general");
}

TEST_P(CudaSelection, TheLibraryIsTheDefaultWhereNoKernelIsTunedAndItTakesTheProduct) {
  if (!table_with(true).back()->is_external()) GTEST_SKIP() << "built without cuBLASLt's header";
  const bool takes_fp8 = !is_hopper() && GetParam().capability >= 89;
  const auto expect = [](const GemmProblem& product, bool takes, const char* name) {
    const std::string chosen = default_on(GetParam(), product, true);
    EXPECT_EQ(chosen, takes ? name : own_default(product)) << describe(product);
    EXPECT_EQ(chosen, accepting(product, true).at(0)->name()) << describe(product);
  };
  for (const int64_t m : {1, 300, 20000}) {
    const bool takes_int8 = GetParam().capability > 90 && m > 64;
    const GemmProblem fp8 = product_of(m, 6144, 4096, Type::kFp8, false);
    GemmProblem int8 = product_of(m, 6144, 4096, Type::kInt8, false);
    expect(by_tensor(fp8), takes_fp8, "cublaslt");
    expect(fp8, takes_fp8, "cublaslt.epilogue");
    expect(int8, takes_int8, "cublaslt.epilogue");
    int8.zero_points = int8.weight_sums = {nullptr, Type::kInt32, 1};
    expect(int8, takes_int8, "cublaslt.epilogue");

    GemmProblem other = by_tensor(fp8);
    other.bias = {nullptr, Type::kFloat32, 1};
    expect(other, takes_fp8, "cublaslt.epilogue");
    other = fp8;
    other.batch_invariant = true;
    expect(other, false, "");
    expect(product_of(m, 6144, 4096, Type::kFp8, true), false, "");
    expect(product_of(m, 50257, 4096, Type::kInt8, false), false, "");
    expect(product_of(m, 6144, 4099, Type::kInt8, false), false, "");
  }
}

TEST_P(CudaSelection, ATierCanBeForced) {
  if (!table_with(true).back()->is_external()) GTEST_SKIP() << "built without cuBLASLt's header";
  Hardware hardware = GetParam();
  const GemmProblem int8 = product_of(300, 6144, 4096, Type::kInt8, false);
  hardware.tier = impl::gpu::tier_of(hardware.capability, "portable");
  EXPECT_EQ(default_on(hardware, int8, true), own_default(int8));
  hardware.tier = impl::gpu::tier_of(hardware.capability, "library");
  EXPECT_EQ(default_on(hardware, int8, true), hardware.capability >= 90 ? "cublaslt.epilogue" : own_default(int8));
  EXPECT_NE(default_on(hardware, product_of(300, 6144, 4096, Type::kFp8, false), true), "cublaslt");
  EXPECT_THROW(impl::gpu::tier_of(hardware.capability, "tuned"), impl::Error);
}

// An MLP if there are no experts. It starts from the residual stream.
impl::ExpertLayer layer_of(int64_t m, int64_t experts, int64_t inner, Type type, bool block_scaled) {
  const GemmProblem up = product_of(m, 2 * inner, 3072, type, block_scaled);
  const GemmProblem down = product_of(m, 3072, inner, type, block_scaled);
  impl::ExpertLayer layer{.x = down.out, .scale_x = up.scale_a, .dynamic = true};
  layer.norm = {{nullptr, Type::kBFloat16, 1}, down.out, down.out};
  layer.w13 = {up.w, up.scale_w, {}, up.n() * up.k()};
  layer.w2 = {down.w, down.scale_w, {}, down.n() * down.k()};
  layer.out = down.out;
  if (experts > 0)
    layer.routing = {{nullptr, Type::kInt32, m, 4, 4, 1}, {nullptr, Type::kFloat32, m, 4, 4, 1}, experts};
  return layer;
}

void pack(impl::Matrix& w, impl::Scales& scales, int64_t& stride) {
  w.type = Type::kMxfp4;
  w.row_stride = 33 * w.cols / 2;
  scales = {nullptr, Granularity::kRow, 1, 0};
  stride = impl::ceil_div(w.rows, 32) * w.row_stride;
}

impl::ExpertLayer mxfp4_layer(int64_t m, int64_t inner) {
  impl::ExpertLayer layer = layer_of(m, 64, inner, Type::kFp8, true);
  for (impl::WeightStack* stack : {&layer.w13, &layer.w2}) pack(stack->w, stack->scales, stack->w_stride);
  return layer;
}

impl::GroupedGemm grouped_of(int64_t m, int64_t n, int64_t k, bool packed) {
  impl::GroupedGemm grouped{product_of(m, n, k, Type::kFp8, true), 64, {.w = n * k}, {nullptr, Type::kInt32, 1}};
  if (packed) pack(grouped.first.w, grouped.first.scale_w, grouped.strides.w);
  return grouped;
}

// With the library's own tables. Without a GPU, cuBLASLt declines.
template <class Problem>
std::string first_of(const impl::TableFor<Problem>& table, const Problem& problem, const Hardware& hardware) {
  static std::list<Hardware> kept;
  return impl::select(problem, table, kept.emplace_back(hardware), nullptr, nullptr).kernel->name();
}

TEST_P(CudaSelection, AnMlpRunsOnTheDenseKernels) {
  const auto& table = impl::composed_tables(impl::cuda_backend()).experts;
  for (const int64_t m : {1, 64, 8192}) {
    for (const Type type : {Type::kFp8, Type::kInt8}) {
      const std::string name = first_of(table, layer_of(m, 0, 11008, type, type == Type::kFp8), GetParam());
      EXPECT_TRUE(name == "cuda.mlp.unfused" || (is_hopper() && name.ends_with(".mlp"))) << name << " for " << m;
      // With many tokens, FP8's hidden values never exist in 16 bits.
      if (is_hopper() && m == 8192 && type == Type::kFp8) {
        EXPECT_TRUE(name.starts_with("sm90.cooperative.")) << name;
      }
    }
  }
}

TEST_P(CudaSelection, ExpertsAndGroupsTakeTheFamilyForTheirSize) {
  const auto expect = [](const std::string& name, const char* on_hopper) {
    EXPECT_TRUE(name.starts_with(is_hopper() ? on_hopper : "sm80.")) << name;
  };
  for (const auto& [m, family] :
       {std::pair{1, "sm90.unsorted."}, {128, "sm90.swap_ab."}, {8192, "sm90.cooperative."}}) {
    const impl::ExpertLayer layer = layer_of(m, 64, 1024, Type::kFp8, true);
    expect(first_of(impl::composed_tables(impl::cuda_backend()).experts, layer, GetParam()), family);
    if (m == 1) continue;
    const impl::GroupedGemm grouped = grouped_of(4 * int64_t{m}, 2048, 3072, false);
    expect(first_of(impl::cuda_backend().grouped_kernels(), grouped, GetParam()), family);
  }
}

TEST_P(CudaSelection, Mxfp4TakesTheFamilyAndTheTileForItsSize) {
  const auto& layers = impl::composed_tables(impl::cuda_backend()).experts;
  const auto& products = impl::cuda_backend().grouped_kernels();
  const auto expect = [](const std::string& name, int least_tokens, int most_tokens) {
    ASSERT_TRUE(name.starts_with(is_hopper() ? "sm90.swap_ab.mxfp4." : "sm80.")) << name;
    const int tokens = std::stoi(name.substr(name.rfind('x') + 1));
    EXPECT_TRUE(!is_hopper() || (tokens >= least_tokens && tokens <= most_tokens)) << name;
  };
  for (const int64_t side : {1024, 2880}) {
    const std::string one = first_of(layers, mxfp4_layer(1, side), GetParam());
    EXPECT_TRUE(one.starts_with(is_hopper() ? "sm90.unsorted.mxfp4" : "sm80.")) << one;
    expect(first_of(layers, mxfp4_layer(128, side), GetParam()), 8, 32);
    expect(first_of(layers, mxfp4_layer(8192, side), GetParam()), 64, 256);
    expect(first_of(products, grouped_of(512, side, side, true), GetParam()), 8, 32);
    expect(first_of(products, grouped_of(32768, side, side, true), GetParam()), 64, 256);
  }
  EXPECT_TRUE(first_of(products, grouped_of(512, 1001, 32, true), GetParam()).starts_with("sm80."));
}

// Hopper's kernels say in their names whether they read MXFP4, and every one that says so takes this problem.
template <class Problem>
void expect_kernels_of_format(const impl::TableFor<Problem>& table, const Problem& problem, bool packed,
                              const Hardware& hardware) {
  for (const auto& row : impl::rank(problem, table, hardware)) {
    const std::string& name = row.kernel->name();
    if (name.find(".mxfp4") != std::string::npos) {
      EXPECT_EQ(row.declined == nullptr, packed && hardware.capability == 90) << name;
    } else if (packed) {
      EXPECT_EQ(row.declined == nullptr, name.starts_with("sm80.")) << name;
    }
  }
}

TEST_P(CudaSelection, Mxfp4AndEightBitKernelsDeclineEachOthersWeights) {
  for (const bool packed : {false, true}) {
    expect_kernels_of_format(impl::composed_tables(impl::cuda_backend()).experts,
                             packed ? mxfp4_layer(2, 1024) : layer_of(2, 64, 1024, Type::kFp8, true), packed,
                             GetParam());
    expect_kernels_of_format(impl::cuda_backend().grouped_kernels(), grouped_of(512, 2048, 3072, packed), packed,
                             GetParam());
  }
}

TEST_P(CudaSelection, BatchInvarianceLeavesMxfp4OneFamily) {
  for (const int64_t m : {1, 128, 8192}) {
    impl::ExpertLayer layer = mxfp4_layer(m, 2880);
    layer.batch_invariant = true;
    int accepting = 0;
    for (const auto& row : impl::rank(layer, impl::composed_tables(impl::cuda_backend()).experts, GetParam())) {
      if (row.declined != nullptr) continue;
      ++accepting;
      const std::string& name = row.kernel->name();
      EXPECT_TRUE(name.starts_with(is_hopper() ? "sm90.swap_ab.mxfp4." : "sm80.")) << name << " for " << m;
    }
    EXPECT_GT(accepting, 0) << m;
  }
}

TEST_P(CudaSelection, TileSuitsTheNumberOfTokens) {
  for (const Type type : {Type::kFp8, Type::kInt8}) {
    const std::string few = impl::current_name(own_default(product_of(8, 4096, 4096, type, false)));
    EXPECT_TRUE(few.starts_with(is_hopper() ? "sm90.swap_ab." : "sm80.decode.")) << few;
    // Whatever its family, a tile for many tokens has at least 128 x 128 results.
    const std::string many = own_default(product_of(8192, 4096, 4096, type, false));
    const size_t cross = many.rfind('x');
    EXPECT_GE(std::stoi(many.substr(many.rfind('.', cross) + 1)), 128) << many;
    EXPECT_GE(std::stoi(many.substr(cross + 1)), 128) << many;
  }
}

TEST_P(CudaSelection, TheWorkspaceBoundCoversEverySmallerM) {
  for (const auto& [n, k] : {std::pair{1280, 8192}, {28672, 4096}, {13653, 5003}}) {
    size_t most = 0;
    for (int64_t m = 1; m < 40000; m += 1 + m / 2) {
      const GemmProblem product = product_of(m, n, k, Type::kInt8, false);
      for (const Kernel* kernel : accepting(product, true)) {
        most = std::max(most, kernel->workspace_bytes(product, GetParam()));
      }
      const size_t bound = impl::workspace_bound(product, table_with(true), GetParam(), false);
      ASSERT_GE(bound, most) << describe(product);
      ASSERT_LE(bound, m * (k + 128) + (160 << 20)) << describe(product);
    }
  }
}

TEST_P(CudaSelection, CandidatesFitTheCardAndTheWorkspaceLimit) {
  std::vector<GemmProblem> all = products();
  all.push_back(product_of(3, 1000, 1'000'001, Type::kFp8, true));  // one block of scales outgrows a panel
  for (const GemmProblem& product : all) {
    for (const Kernel* kernel : accepting(product)) {
      SCOPED_TRACE(kernel->name() + " for " + describe(product));
      const auto* tile = tile_of(kernel->name());
      ASSERT_LE(tile != nullptr ? tile->shared_bytes() : 0, GetParam().shared_bytes_per_block);
      ASSERT_TRUE(GetParam().capability == 90 || !kernel->name().starts_with("sm90."));
      ASSERT_LE(kernel->workspace_bytes(product, GetParam()), product.m() * product.k() + (32 << 20));
    }
  }
}

TEST_P(CudaSelection, BatchInvarianceLeavesOneFamilyAndNoSplit) {
  for (GemmProblem product : products()) {
    if (product.w.type == Type::kInt8 && !product.block_scaled()) continue;
    product.batch_invariant = true;
    const auto kernels = accepting(product, true);
    ASSERT_FALSE(kernels.empty()) << describe(product);
    for (const Kernel* kernel : kernels) {
      ASSERT_TRUE(kernel->name().starts_with(family()) && kernel->name().find("split") == std::string::npos)
          << kernel->name() << " for " << describe(product);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, CudaSelection,
                         ::testing::Values(card("A100", 80, 108, 164, 40, 2039), card("A10", 86, 72, 100, 6, 600),
                                           card("Orin", 87, 16, 164, 4, 205), card("L40S", 89, 142, 100, 96, 864),
                                           card("H100", 90, 132, 228, 50, 3352), card("B200", 100, 148, 228, 126, 8000),
                                           card("B300", 103, 160, 228, 126, 8000),
                                           card("RTX5090", 120, 170, 100, 96, 1792)),
                         [](const auto& test) { return test.param.name; });

TEST(CudaGrid, BlocksCoverEveryTileOnce) {
  for (const int token_tiles : {1, 2, 15, 16, 17, 50}) {
    for (const int channel_tiles : {1, 3, 40}) {
      const impl::sm80::Job job{.token_tiles = token_tiles, .channel_tiles = channel_tiles};
      std::set<std::pair<int, int>> seen;
      for (int block = 0; block < token_tiles * channel_tiles; ++block) {
        const auto [down, across] = job.position(block);
        ASSERT_TRUE(down >= 0 && down < token_tiles && across >= 0 && across < channel_tiles);
        ASSERT_TRUE(seen.emplace(down, across).second);
      }
    }
  }
}

TEST(CudaGrid, SplitsCoverKAndNoneIsEmpty) {
  for (int splits = 1; splits <= impl::sm80::kMostSplits; ++splits) {
    for (const int steps : {splits, splits + 1, 37, 1 << 24}) {
      const impl::sm80::Job job{.steps = steps, .splits = splits};
      EXPECT_EQ(job.first_step(0), 0);
      EXPECT_EQ(job.first_step(splits), steps);
      for (int split = 0; split < splits; ++split) EXPECT_LT(job.first_step(split), job.first_step(split + 1));
    }
  }
}

}  // namespace
}  // namespace gemm8::test
