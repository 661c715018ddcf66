// Calls from many threads and streams at once, directly and from graphs, as in a server.
#include <thread>

#include "support/scene.cuh"

namespace gemm8::test {
namespace {

// Layers that share one workspace. Each of the last three reads the result of the one before.
class Model {
 public:
  Model() {
    constexpr uint64_t kConstant = GEMM8_CONSTANT_WEIGHT;
    for (const SceneProduct& layer : {SceneProduct{150, 200, 512, GEMM8_FLOAT8_E4M3, true},
                                      SceneProduct{9, 333, 1024, GEMM8_INT8, false, kConstant},
                                      SceneProduct{9, 1024, 333, GEMM8_FLOAT8_E4M3, false, kConstant, GEMM8_BFLOAT16},
                                      SceneProduct{9, 256, 1024, GEMM8_FLOAT8_E4M3, true, 0, GEMM8_BFLOAT16},
                                      SceneProduct{9, 64, 256, GEMM8_INT8, false, 0, GEMM8_BFLOAT16}}) {
      gemm8_product_args args = layer.add_to(scene_);
      if (layer.x != GEMM8_ABSENT) args.a = layers_.back().out;
      layers_.push_back(args);
    }
    scene_.upload();
  }

  void queue(bool waits = false) const {
    scene_.poison();
    for (const gemm8_product_args& layer : layers_) {
      if (run_product(layer, scene_.queue()) != GEMM8_OK) throw std::runtime_error(gemm8_last_error());
      if (waits) require(cudaStreamSynchronize(scene_.stream()));
    }
  }

  Scene::Image step_by_step() const {
    queue(true);
    return results();
  }

  Scene::Image directly() const {
    for (int i = 0; i < kRepeats; ++i) queue();
    return results();
  }

  Scene::Image from_graph(cudaStreamCaptureMode mode) const {
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t replay = nullptr;
    require(cudaStreamBeginCapture(scene_.stream(), mode));
    queue();
    require(cudaStreamEndCapture(scene_.stream(), &graph));
    require(cudaGraphInstantiate(&replay, graph));
    for (int i = 0; i < kRepeats; ++i) require(cudaGraphLaunch(replay, scene_.stream()));
    Scene::Image image = results();
    require(cudaGraphExecDestroy(replay));
    require(cudaGraphDestroy(graph));
    return image;
  }

 private:
  static constexpr int kRepeats = 10;

  Scene::Image results() const { return scene_.download(Scene::kResults); }

  Scene scene_;
  std::vector<gemm8_product_args> layers_;
};

using Streams = DeviceTest;
INSTANTIATE_TEST_SUITE_P(, Streams, ::testing::Values(GEMM8_CUDA), [](const auto&) { return "cuda"; });

TEST_P(Streams, ManyThreadsGetOneThreadsBits) {
  const std::vector<Model> models(8);
  const Scene::Image wanted = models[0].step_by_step();
  std::vector<std::jthread> threads;
  threads.reserve(models.size());
  for (const Model& model : models) {
    threads.emplace_back([&] {
      for (int round = 0; round < 5; ++round) {
        EXPECT_NO_THROW(EXPECT_TRUE(model.directly() == wanted));
        EXPECT_NO_THROW(EXPECT_TRUE(model.from_graph(cudaStreamCaptureModeThreadLocal) == wanted));
      }
    });
  }
}

// The library meets the device, and loads its kernels, inside the capture: so this needs a process of its own.
TEST(StreamsDeathTest, FirstCallMayBeCaptured) {
  int major = 0;
  if (cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0) != cudaSuccess || major < 8) {
    GTEST_SKIP() << why_unusable(Scene::kDevice);
  }
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto agrees = [] {
    const Model model;
    const Scene::Image captured = model.from_graph(cudaStreamCaptureModeGlobal);
    return captured == model.step_by_step();
  };
  EXPECT_EXIT(std::_Exit(agrees() ? 0 : 1), ::testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace gemm8::test
