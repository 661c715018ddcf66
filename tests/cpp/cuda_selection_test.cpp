// What the CUDA table chooses on cards that are only described. It needs a build with CUDA, but no GPU.
#include <gtest/gtest.h>

#include <map>
#include <set>

#include "core/backend.hpp"
#include "core/error.hpp"
#include "cuda/sm80/tiles.hpp"

namespace gemm8::test {
namespace {

using impl::Granularity;
using impl::Hardware;
using impl::Kernel;
using impl::Product;
using impl::Type;

Hardware card(const char* name, int capability, int multiprocessors, int shared_kb, int cache_mb, double gb_per_s) {
  Hardware hardware{name,           capability,    multiprocessors, (shared_kb - 1) << 10, shared_kb << 10,
                    cache_mb << 20, gb_per_s * 1e3};
  for (int size = 1; capability >= 90 && size <= 8; ++size) hardware.clusters.at(size) = multiprocessors / size;
  return hardware;
}

Product product_of(int64_t m, int64_t n, int64_t k, Type type, bool block_scaled) {
  Product product;
  product.a = {nullptr, type, m, k, k, 1};
  product.w = {nullptr, type, n, k, k, 1};
  product.out = {nullptr, Type::kBFloat16, m, n, n, 1};
  const int64_t groups = impl::ceil_div(k, impl::kCell);
  product.scale_a = product.scale_w = {nullptr, Granularity::kRow, 1, 0};
  if (block_scaled) {
    product.scale_a = {nullptr, Granularity::kGroup, groups, 1};
    product.scale_w = {nullptr, Granularity::kBlock, groups, 1};
  }
  return product;
}

std::vector<Product> products() {
  std::vector<Product> products;
  for (const int64_t m : {1, 16, 50, 300, 8192}) {
    for (const auto& [n, k] : {std::pair{1, 1}, {1280, 8192}, {4096, 4099}, {50257, 768}, {128256, 13653}}) {
      for (const Type type : {Type::kFp8, Type::kInt8}) {
        for (const bool block_scaled : {false, true}) products.push_back(product_of(m, n, k, type, block_scaled));
      }
    }
  }
  return products;
}

std::string describe(const Product& product) {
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

class CudaSelection : public ::testing::TestWithParam<Hardware> {
 protected:
  void SetUp() override {
    try {
      impl::cuda_backend();
    } catch (const impl::Error& error) {
      GTEST_SKIP() << error.what();
    }
  }

  // The default comes first.
  static std::vector<const Kernel*> accepting(const Product& product) {
    std::multimap<double, const Kernel*> by_estimate;
    for (const auto& kernel : impl::cuda_backend().kernels()) {
      if (kernel->name().starts_with("cublaslt") || kernel->declines(product, GetParam()) != nullptr) continue;
      by_estimate.emplace(kernel->estimate(product, GetParam()), kernel.get());
    }
    std::vector<const Kernel*> kernels;
    for (const auto& [estimate, kernel] : by_estimate) kernels.push_back(kernel);
    return kernels;
  }

  static std::string family() { return GetParam().capability == 90 ? "sm90." : "sm80."; }
};

TEST_P(CudaSelection, DefaultIsOnTheCardsOwnTensorCores) {
  for (const Product& product : products()) {
    const std::string name = accepting(product).at(0)->name();
    EXPECT_TRUE(name.starts_with(family())) << name << " for " << describe(product);
  }
  EXPECT_EQ(accepting(product_of(5, 7, 0, Type::kFp8, false)).at(0)->name(), "cuda.general");
}

TEST_P(CudaSelection, TileSuitsTheNumberOfTokens) {
  for (const Type type : {Type::kFp8, Type::kInt8}) {
    EXPECT_TRUE(accepting(product_of(8, 4096, 4096, type, false)).at(0)->name().starts_with(family() + "decode"));
    if (GetParam().capability == 90) continue;  // whose swapped tiles serve many tokens too
    EXPECT_TRUE(accepting(product_of(8192, 4096, 4096, type, false)).at(0)->name().starts_with("sm80.prefill"));
  }
}

TEST_P(CudaSelection, CandidatesFitTheCardAndTheWorkspaceLimit) {
  std::vector<Product> all = products();
  all.push_back(product_of(3, 1000, 1'000'001, Type::kFp8, true));  // one block of scales outgrows a panel
  for (const Product& product : all) {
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
  for (Product product : products()) {
    if (product.w.type == Type::kInt8 && !product.block_scaled()) continue;
    product.batch_invariant = true;
    const auto kernels = accepting(product);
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
