// The CUDA back end: its devices, its table of kernels, and what the tuner needs of it.
#include "core/backend.hpp"

#include <atomic>
#include <mutex>

#include "cuda/cublaslt/kernels.hpp"
#include "cuda/host/driver.hpp"
#include "cuda/host/tier.hpp"
#include "cuda/ops/operators.hpp"
#include "cuda/sm80/kernels.hpp"

#include "cuda/sm90/kernels.hpp"

namespace gemm8::impl {
namespace {

using gpu::check;
using gpu::driver_function;

int count_devices() {
  int count = 0;
  const cudaError_t result = cudaGetDeviceCount(&count);
  if (result == cudaSuccess) return count;
  cudaGetLastError();
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (driver == 0) fail(GEMM8_NO_DEVICE, "no NVIDIA driver is installed: libcuda.so.1 was not found");
  if (result == cudaErrorInsufficientDriver) {
    fail(GEMM8_NO_DEVICE, "the NVIDIA driver supports CUDA ", driver / 1000, ".", driver % 1000 / 10,
         ", but this build needs CUDA ", CUDART_VERSION / 1000, ": update the driver, or build with an older toolkit");
  }
  fail(GEMM8_NO_DEVICE, "no CUDA device can be used: ", cudaGetErrorString(result));
}

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cudaError_t (*)(Handle)>;

// Replays a graph, as a server would: the host's cost of launching stays out of the time.
class Stopwatch {
 public:
  explicit Stopwatch(const std::function<void(void*)>& work) {
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "cannot create a stream");
    stream_.reset(stream);
    cudaGraphExec_t replay = nullptr;
    check(cudaGraphInstantiate(&replay, capture(work).get()), "cannot instantiate a graph");
    replay_.reset(replay);
  }

  double microseconds() const {
    // The first replay keeps the device busy while the timed one is queued.
    check(cudaGraphLaunch(replay_.get(), stream_.get()), "cannot replay a graph");
    check(cudaEventRecord(start_.get(), stream_.get()), "cannot record an event");
    check(cudaGraphLaunch(replay_.get(), stream_.get()), "cannot replay a graph");
    check(cudaEventRecord(end_.get(), stream_.get()), "cannot record an event");
    check(cudaEventSynchronize(end_.get()), "a timed kernel failed");
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, start_.get(), end_.get()), "cannot read an event");
    return 1e3 * milliseconds;
  }

 private:
  static Owned<cudaEvent_t> create_event() {
    cudaEvent_t event = nullptr;
    check(cudaEventCreate(&event), "cannot create an event");
    return {event, cudaEventDestroy};
  }

  Owned<cudaGraph_t> capture(const std::function<void(void*)>& work) const {
    check(cudaStreamBeginCapture(stream_.get(), cudaStreamCaptureModeRelaxed), "cannot begin a capture");
    std::exception_ptr failure;
    try {
      work(stream_.get());
    } catch (...) {
      failure = std::current_exception();
    }
    cudaGraph_t graph = nullptr;
    const cudaError_t result = cudaStreamEndCapture(stream_.get(), &graph);
    Owned<cudaGraph_t> owned(graph, cudaGraphDestroy);
    if (failure) std::rethrow_exception(failure);
    check(result, "cannot end a capture");
    return owned;
  }

  Owned<cudaStream_t> stream_{nullptr, cudaStreamDestroy};
  Owned<cudaGraphExec_t> replay_{nullptr, cudaGraphExecDestroy};
  Owned<cudaEvent_t> start_ = create_event();
  Owned<cudaEvent_t> end_ = create_event();
};

class CudaBackend final : public Backend {
 public:
  CudaBackend() {
    sm90::add_kernels(table_);
    sm90::add_quantizing_kernels(quantizing_table_);
    sm90::add_activating_kernels(activating_table_);
    sm90::add_kernels(grouped_table_);
    sm90::add_kernels(expert_table_);
    sm80::add_kernels(table_);
    gpu::add_general_kernel(table_);
    cublaslt::add_kernels(table_);
    sm80::add_kernels(grouped_table_);
    sm80::add_kernels(expert_table_);
  }

  int device_count() const override { return static_cast<int>(devices().size()); }

  const Hardware& hardware(int device) const override {
    if (device < 0 || device >= device_count()) {
      fail(GEMM8_NO_DEVICE, "there is no CUDA device ", device, ": this process sees ", device_count());
    }
    Device& entry = devices()[device];
    if (!entry.described.load(std::memory_order_acquire)) describe(entry, device);
    return entry.hardware;
  }

  // A thread that has not used CUDA has no device. Giving it device 0 back would create a context there, which costs
  // hundreds of megabytes of a card that the process may never use.
  int exchange_device(int device) const override {
    static const auto get_context = driver_function<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
    static const auto set_context = driver_function<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
    CUcontext context = nullptr;
    int previous = kNoDevice;
    if (get_context(&context) == CUDA_SUCCESS && context != nullptr) {
      check(cudaGetDevice(&previous), "cannot find the current device");
    }
    if (device == previous) return previous;
    if (device == kNoDevice) {
      set_context(nullptr);
      return previous;
    }
    check(cudaSetDevice(device), "cannot select the device");
    return previous == kNoDevice && device == 0 ? 0 : previous;  // CUDA would have given it device 0 as well
  }

  const KernelTable& kernels() const override { return table_; }
  const GroupedKernelTable& grouped_kernels() const override { return grouped_table_; }
  const LinearKernelTable& quantizing_kernels() const override { return quantizing_table_; }
  const LinearKernelTable& activating_kernels() const override { return activating_table_; }
  const ExpertKernelTable& expert_kernels() const override { return expert_table_; }

  size_t workspace_bytes(const Quantization& problem, const Hardware& /*hardware*/) const override {
    return gpu::quantize_workspace_bytes(problem);
  }
  void quantize(const Quantization& problem, const Context& context) const override { gpu::quantize(problem, context); }
  void router_logits(const RouterLogits& problem, const Context& context) const override {
    gpu::router_logits(problem, context);
  }
  void top_k(const TopK& problem, const Context& context) const override { gpu::top_k(problem, context); }
  bool route(const RouterLogits& logits, const TopK& top_k, const ExpertLayer& layer,
             const Context& context) const override {
    return sm90::route(logits, top_k, layer, context);
  }
  void look_up(const Lookup& problem, const Context& context) const override { gpu::look_up(problem, context); }
  void pack(const Packing& problem, const Context& context) const override { gpu::pack(problem, context); }

  bool is_capturing(void* stream) const override {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    const cudaError_t result = cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status);
    if (result == cudaErrorStreamCaptureImplicit) {  // the default stream, while one that it waits for is captured
      cudaGetLastError();
      return true;
    }
    check(result, "cannot query the stream");
    return status != cudaStreamCaptureStatusNone;
  }

  Buffer allocate(size_t bytes) const override {
    void* data = nullptr;
    check(cudaMalloc(&data, bytes), "cannot allocate device memory");
    return {static_cast<std::byte*>(data), [](std::byte* memory) { cudaFree(memory); }};
  }

  void copy(void* to, const void* from, size_t bytes, void* stream) const override {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, static_cast<cudaStream_t>(stream)), "cannot copy");
    wait_for(stream);
  }

  std::function<double()> stopwatch(void* stream, std::function<void(void*)> work) const override {
    wait_for(stream);
    return [watch = std::make_shared<Stopwatch>(work)] { return watch->microseconds(); };
  }

 private:
  static constexpr int kNoDevice = -1;

  struct Device {
    std::atomic<bool> described = false;
    std::mutex mutex;
    Hardware hardware;
  };

  // Never destroyed: another thread may still be in a call while the process exits.
  static std::vector<Device>& devices() {
    static auto* const devices = new std::vector<Device>(count_devices());
    return *devices;
  }

  static void wait_for(void* stream) {
    check(cudaStreamSynchronize(static_cast<cudaStream_t>(stream)), "the stream's work failed");
  }

  void describe(Device& entry, int device) const {
    const std::scoped_lock lock(entry.mutex);
    if (entry.described) return;
    const int previous = exchange_device(device);
    try {
      entry.hardware = gpu::describe_device(device);
      const char* forced = std::getenv("GEMM8_TIER");  // NOLINT(concurrency-mt-unsafe): read once for a device
      entry.hardware.tier = gpu::tier_of(entry.hardware.capability, forced);
    } catch (...) {
      exchange_device(previous);
      throw;
    }
    exchange_device(previous);
    entry.described.store(true, std::memory_order_release);
  }

  KernelTable table_;
  LinearKernelTable quantizing_table_;
  LinearKernelTable activating_table_;
  GroupedKernelTable grouped_table_;
  ExpertKernelTable expert_table_;
};

}  // namespace

const Backend& cuda_backend() {
  static const auto* const backend = new CudaBackend;
  return *backend;
}

}  // namespace gemm8::impl
