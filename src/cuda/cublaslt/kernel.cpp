// cuBLASLt as one more candidate for FP8, on cards whose fastest instructions no kernel of ours uses yet.
// It is column-major, so it computes out^T = w . a^T: its A is our weight, and its B our activation.
#include "cuda/cublaslt/kernel.hpp"

#include <cublasLt.h>
#include <dlfcn.h>

#include <map>
#include <mutex>

#include "cuda/common/launch.hpp"

namespace gemm8::impl::cublaslt {
namespace {

constexpr uint64_t kMaxWorkspaceBytes = uint64_t{30} << 20;
constexpr int32_t kScaleByRow = 3;  // CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F, which the header of 12.8 lacks
constexpr size_t kScaleByRowVersion = 120900;

// The entry points, from the copy that a framework has loaded if there is one.
struct Library {
  void* module = dlopen(concat("libcublasLt.so.", CUBLAS_VER_MAJOR).c_str(), RTLD_LAZY | RTLD_LOCAL);
  bool complete = module != nullptr;

  void* find(const char* name) {
    void* function = complete ? dlsym(module, name) : nullptr;
    complete = function != nullptr;
    return function;
  }

// NOLINTBEGIN(bugprone-macro-parentheses): it declares a member
#define GEMM8_ENTRY(name) \
  decltype(&cublasLt##name) name = reinterpret_cast<decltype(&cublasLt##name)>(find("cublasLt" #name))
  // NOLINTEND(bugprone-macro-parentheses)
  GEMM8_ENTRY(Create);
  GEMM8_ENTRY(GetVersion);
  GEMM8_ENTRY(GetStatusString);
  GEMM8_ENTRY(MatmulDescCreate);
  GEMM8_ENTRY(MatmulDescDestroy);
  GEMM8_ENTRY(MatmulDescSetAttribute);
  GEMM8_ENTRY(MatrixLayoutCreate);
  GEMM8_ENTRY(MatrixLayoutDestroy);
  GEMM8_ENTRY(MatmulPreferenceCreate);
  GEMM8_ENTRY(MatmulPreferenceDestroy);
  GEMM8_ENTRY(MatmulPreferenceSetAttribute);
  GEMM8_ENTRY(MatmulAlgoGetHeuristic);
  GEMM8_ENTRY(Matmul);
#undef GEMM8_ENTRY
};

const Library& library() {
  static const Library kLibrary;
  return kLibrary;
}

void check(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS) fail(GEMM8_DEVICE_ERROR, "cuBLASLt failed: ", library().GetStatusString(status));
}

// Setting cuBLASLt up allocates, which would end a graph capture in any thread unless this one says that it is safe.
class OutsideCapture {
 public:
  OutsideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  OutsideCapture(const OutsideCapture&) = delete;
  OutsideCapture& operator=(const OutsideCapture&) = delete;
  ~OutsideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

// One for each device, shared by all threads, and never destroyed.
cublasLtHandle_t handle_of(int device) {
  static std::mutex mutex;
  static auto* const kHandles = new std::map<int, cublasLtHandle_t>;
  const std::lock_guard lock(mutex);
  if (!kHandles->contains(device)) {
    cublasLtHandle_t handle = nullptr;
    check(library().Create(&handle));
    kHandles->emplace(device, handle);
  }
  return kHandles->at(device);
}

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cublasStatus_t (*)(Handle)>;

template <class Handle, class Create, class... Arguments>
Owned<Handle> create(Create creator, cublasStatus_t (*destroy)(Handle), Arguments... arguments) {
  Handle handle = nullptr;
  check(creator(&handle, arguments...));
  return {handle, destroy};
}

cudaDataType type_of(Type type) {
  if (type == Type::kFp8) return CUDA_R_8F_E4M3;
  return type == Type::kFloat32 ? CUDA_R_32F : type == Type::kFloat16 ? CUDA_R_16F : CUDA_R_16BF;
}

Owned<cublasLtMatrixLayout_t> layout_of(const Matrix& matrix) {
  return create(library().MatrixLayoutCreate, library().MatrixLayoutDestroy, type_of(matrix.type), matrix.cols,
                matrix.rows, matrix.row_stride);
}

// A product's descriptors, and the algorithm that cuBLASLt ranks first for it.
class Matmul {
 public:
  Matmul(const Product& product, int device)
      : handle_(handle_of(device)),
        operation_(create(library().MatmulDescCreate, library().MatmulDescDestroy, CUBLAS_COMPUTE_32F, CUDA_R_32F)),
        w_(layout_of(product.w)),
        a_(layout_of(product.a)),
        out_(layout_of(product.out)) {
    set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
    set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, static_cast<int8_t>(product.fast_accum));
    if (product.scale_w.granularity == Granularity::kRow) {
      set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, kScaleByRow);
      set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, kScaleByRow);
    }
    // The search looks at these pointers' alignment, and its answer must serve every later call.
    const void* barely_aligned =
        reinterpret_cast<void*>(kWorkspaceAlignment + 16);  // NOLINT(performance-no-int-to-ptr)
    const bool biased = product.bias.type != Type::kAbsent;
    point_at(barely_aligned, barely_aligned, biased ? barely_aligned : nullptr);
    if (biased) {
      set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
      set(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, type_of(product.bias.type));
    }
    search();
  }

  bool is_supported() const { return found_ > 0; }
  size_t workspace_bytes() const { return best_.workspaceSize; }

  void launch(const Product& product, const Context& context) {
    point_at(product.scale_w.data, product.scale_a.data, product.bias.data);
    const float alpha = 1;
    const float beta = 0;
    check(library().Matmul(handle_, operation_.get(), &alpha, product.w.data, w_.get(), product.a.data, a_.get(), &beta,
                           product.out.data, out_.get(), product.out.data, out_.get(), &best_.algo,
                           workspace_bytes() > 0 ? context.workspace : nullptr, workspace_bytes(),
                           static_cast<cudaStream_t>(context.stream)));
  }

 private:
  template <class Value>
  void set(cublasLtMatmulDescAttributes_t attribute, Value value) {
    check(
        library().MatmulDescSetAttribute(operation_.get(), attribute, static_cast<const void*>(&value), sizeof(Value)));
  }

  void point_at(const void* scale_w, const void* scale_a, const void* bias) {
    set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, scale_w);
    set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, scale_a);
    if (bias != nullptr) set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
  }

  void search() {
    const auto wishes = create(library().MatmulPreferenceCreate, library().MatmulPreferenceDestroy);
    const auto wish = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      check(library().MatmulPreferenceSetAttribute(wishes.get(), attribute, &value, sizeof value));
    };
    wish(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kMaxWorkspaceBytes);
    // The other ways to split K round partial sums to the output's type.
    wish(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    for (const auto operand :
         {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
          CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
      wish(operand, uint32_t{16});
    }
    const cublasStatus_t status = library().MatmulAlgoGetHeuristic(
        handle_, operation_.get(), w_.get(), a_.get(), out_.get(), out_.get(), wishes.get(), 1, &best_, &found_);
    if (status != CUBLAS_STATUS_SUCCESS || best_.state != CUBLAS_STATUS_SUCCESS) found_ = 0;
  }

  cublasLtHandle_t handle_;
  Owned<cublasLtMatmulDesc_t> operation_;
  Owned<cublasLtMatrixLayout_t> w_, a_, out_;
  cublasLtMatmulHeuristicResult_t best_{};
  int found_ = 0;
};

// Each thread has its own, because a launch writes its pointers into the descriptor.
Matmul& matmul_for(const Product& product) {
  constexpr size_t kRemembered = 1024;
  using Key = std::tuple<int, std::array<int64_t, 6>, Type, Type, Granularity, bool>;
  thread_local std::map<Key, Matmul> known;
  int device = 0;
  gpu::check(cudaGetDevice(&device), "cannot find the current device");
  const Key key{
      device,
      {product.m(), product.n(), product.k(), product.a.row_stride, product.w.row_stride, product.out.row_stride},
      product.out.type,
      product.bias.type,
      product.scale_w.granularity,
      product.fast_accum};
  if (const auto entry = known.find(key); entry != known.end()) return entry->second;
  if (known.size() == kRemembered) known.clear();
  const OutsideCapture outside;
  return known.try_emplace(key, product, device).first->second;
}

bool is_dense(const Scales& scales, int64_t rows) {
  return is_aligned(scales.data, 16) &&
         (scales.granularity == Granularity::kTensor || rows == 1 || scales.row_stride == 1);
}

const char* declines_unasked(const Product& product, const Hardware& hardware) {
  const Vector& bias = product.bias;
  if (product.w.type != Type::kFp8) return "cuBLASLt scales only FP8 products";
  if (hardware.capability < 89) return "cuBLASLt's FP8 needs compute capability 8.9";
  if (product.batch_invariant) return "cuBLASLt's order of summation depends on M";
  if (product.block_scaled() || product.scale_a.granularity != product.scale_w.granularity) {
    return "cuBLASLt needs two tensor scales, or two row scales";
  }
  if (product.k() == 0 || product.k() % 16 != 0 || product.n() % 16 != 0) {
    return "cuBLASLt needs N and K to be multiples of 16";
  }
  if (!product.a.has_aligned_rows() || !product.w.has_aligned_rows() || !product.out.has_aligned_rows() ||
      !is_dense(product.scale_a, product.m()) || !is_dense(product.scale_w, product.n())) {
    return "cuBLASLt needs contiguous rows and scales, aligned to 16 bytes";
  }
  if (bias.type != Type::kAbsent && (bias.type != product.out.type || bias.type == Type::kFloat32 || bias.stride != 1 ||
                                     !is_aligned(bias.data, 16))) {
    return "cuBLASLt needs a contiguous, aligned bias of the output's 16-bit type";
  }
  return nullptr;
}

class CublasLtKernel final : public Kernel {
 public:
  CublasLtKernel() : Kernel("cublaslt") {}

  bool is_external() const override { return true; }

  const char* declines(const Product& product, const Hardware& hardware) const override {
    if (const char* reason = declines_unasked(product, hardware)) return reason;
    int device = 0;
    if (cudaGetDevice(&device) != cudaSuccess) return "there is no device to ask cuBLASLt about";
    const OutsideCapture outside;
    if (!library().complete) return "libcublasLt.so, of this build's major CUDA version, is not on the library path";
    if (product.scale_w.granularity == Granularity::kRow && library().GetVersion() < kScaleByRowVersion) {
      return "cuBLASLt takes row scales from version 12.9 on";
    }
    try {
      return matmul_for(product).is_supported() ? nullptr : "cuBLASLt has no algorithm for this product";
    } catch (const Error&) {
      return "cuBLASLt could not be set up for this product";
    }
  }

  double estimate(const Product& /*product*/, const Hardware& /*hardware*/) const override { return INFINITY; }

  size_t workspace_bytes(const Product& product, const Hardware& /*hardware*/) const override {
    return matmul_for(product).workspace_bytes();
  }

  size_t workspace_bound(const Product& /*product*/, const Hardware& /*hardware*/) const override {
    return kMaxWorkspaceBytes;
  }

  void launch(const Product& product, const Context& context) const override {
    matmul_for(product).launch(product, context);
  }
};

}  // namespace

void add_kernel(KernelTable& table) { table.push_back(std::make_unique<CublasLtKernel>()); }

}  // namespace gemm8::impl::cublaslt
