// cuBLASLt is column-major, so it computes out^T = w . a^T: its A is our weight, and its B our activation.
#include "cuda/cublaslt/matmul.hpp"

#include <cublasLt.h>
#include <dlfcn.h>

#include <map>
#include <mutex>

#include "cuda/host/driver.hpp"

namespace gemm8::impl::cublaslt {
namespace {

constexpr int32_t kScaleByRow = 3;  // CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F, which the header of 12.8 lacks
constexpr size_t kScaleByRowVersion = 120900;
constexpr size_t kSharesTensorMemoryVersion = 130300;  // that of CUDA 13.2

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

// One for each context, shared by all threads, and never destroyed.
cublasLtHandle_t handle_of(uint64_t context) {
  static std::mutex mutex;
  static auto* const kHandles = new std::map<uint64_t, cublasLtHandle_t>;
  const std::lock_guard lock(mutex);
  if (!kHandles->contains(context)) {
    cublasLtHandle_t handle = nullptr;
    check(library().Create(&handle));
    kHandles->emplace(context, handle);
  }
  return kHandles->at(context);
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
  switch (type) {
    case Type::kFp8: return CUDA_R_8F_E4M3;
    case Type::kInt8: return CUDA_R_8I;
    case Type::kInt32: return CUDA_R_32I;
    case Type::kFloat16: return CUDA_R_16F;
    case Type::kBFloat16: return CUDA_R_16BF;
    default: return CUDA_R_32F;
  }
}

Owned<cublasLtMatrixLayout_t> layout_of(const Matrix& matrix) {
  return create(library().MatrixLayoutCreate, library().MatrixLayoutDestroy, type_of(matrix.type), matrix.cols,
                matrix.rows, matrix.row_stride);
}

// A GEMM's descriptors, and the algorithm that cuBLASLt ranks first for it.
class Matmul {
 public:
  Matmul(const GemmProblem& gemm, Form form, uint64_t context)
      : integer_(gemm.w.type == Type::kInt8),
        scaled_(form == Form::kScaled),
        handle_(handle_of(context)),
        operation_(create(library().MatmulDescCreate, library().MatmulDescDestroy,
                          integer_ ? CUBLAS_COMPUTE_32I : CUBLAS_COMPUTE_32F, integer_ ? CUDA_R_32I : CUDA_R_32F)),
        w_(layout_of(gemm.w)),
        a_(layout_of(gemm.a)),
        out_(layout_of(gemm.out)) {
    set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
    if (!integer_) set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, static_cast<int8_t>(gemm.fast_accum));
    if (gemm.scale_w.granularity == Granularity::kRow) {
      set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, kScaleByRow);
      set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, kScaleByRow);
    }
    // The search looks at these pointers' alignment, and its answer must serve every later call.
    const void* barely_aligned =
        reinterpret_cast<void*>(kWorkspaceAlignment + 16);  // NOLINT(performance-no-int-to-ptr)
    const bool biased = gemm.bias.type != Type::kAbsent;
    point_at(barely_aligned, barely_aligned, biased ? barely_aligned : nullptr);
    if (biased) {
      set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
      set(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, type_of(gemm.bias.type));
    }
    search();
  }

  bool is_supported() const { return found_ > 0; }
  size_t workspace_bytes() const { return best_.workspaceSize; }

  void launch(const GemmProblem& gemm, const Context& context) {
    point_at(gemm.scale_w.data, gemm.scale_a.data, gemm.bias.data);
    const uint32_t alpha = integer_ ? 1 : bit_cast<uint32_t>(1.0F);  // of the type of the sums
    const uint32_t beta = 0;
    check(library().Matmul(handle_, operation_.get(), &alpha, gemm.w.data, w_.get(), gemm.a.data, a_.get(), &beta,
                           gemm.out.data, out_.get(), gemm.out.data, out_.get(), &best_.algo,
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
    if (!scaled_) return;
    set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, scale_w);
    set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, scale_a);
    if (bias != nullptr) set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
  }

  void search() {
    const auto wishes = create(library().MatmulPreferenceCreate, library().MatmulPreferenceDestroy);
    const auto wish = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      check(library().MatmulPreferenceSetAttribute(wishes.get(), attribute, &value, sizeof value));
    };
    wish(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{kMaxWorkspaceBytes});
    // The other ways to split K round partial sums to the output's type.
    wish(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    for (const auto operand :
         {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
          CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
      wish(operand, uint32_t{16});
    }
    const cublasStatus_t status = library().MatmulAlgoGetHeuristic(
        handle_, operation_.get(), w_.get(), a_.get(), out_.get(), out_.get(), wishes.get(), 1, &best_, &found_);
    // Any other failure may pass, as one under graph capture does, so it must not be remembered.
    if (status != CUBLAS_STATUS_NOT_SUPPORTED) check(status);
    if (status != CUBLAS_STATUS_SUCCESS || best_.state != CUBLAS_STATUS_SUCCESS) found_ = 0;
  }

  bool integer_;
  bool scaled_;
  cublasLtHandle_t handle_;
  Owned<cublasLtMatmulDesc_t> operation_;
  Owned<cublasLtMatrixLayout_t> w_, a_, out_;
  cublasLtMatmulHeuristicResult_t best_{};
  int found_ = 0;
};

// Each thread has its own, because a launch writes its pointers into the descriptor.
Matmul& matmul_for(const GemmProblem& gemm, Form form) {
  constexpr size_t kRemembered = 4096;
  using Key = std::tuple<std::array<int64_t, 6>, uint64_t, Form, Type, Type, Type, Granularity, bool>;
  thread_local std::map<Key, Matmul> known;
  const uint64_t context = gpu::current_context_id();
  const Key key{{gemm.m(), gemm.n(), gemm.k(), gemm.a.row_stride, gemm.w.row_stride, gemm.out.row_stride},
                context,
                form,
                gemm.w.type,
                gemm.out.type,
                gemm.bias.type,
                gemm.scale_w.granularity,
                gemm.fast_accum};
  if (const auto entry = known.find(key); entry != known.end()) return entry->second;
  if (known.size() == kRemembered) known.clear();
  const gpu::RelaxedCapture relaxed;
  return known.try_emplace(key, gemm, form, context).first->second;
}

}  // namespace

Verdict ask(const GemmProblem& gemm, Form form) {
  int device = 0;
  if (cudaGetDevice(&device) != cudaSuccess) return {"there is no device to ask cuBLASLt about"};
  const gpu::RelaxedCapture relaxed;
  if (!library().complete) return {"libcublasLt.so, of this build's major CUDA version, is not on the library path"};
  if (gemm.scale_w.granularity == Granularity::kRow && library().GetVersion() < kScaleByRowVersion) {
    return {"cuBLASLt takes row scales from version 12.9 on"};
  }
  int major = 0;
  cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
  if (major == 10 && library().GetVersion() < kSharesTensorMemoryVersion) {
    return {"before CUDA 13.2, cuBLASLt can give wrong results here beside another kernel that uses Tensor Memory"};
  }
  try {
    const Matmul& matmul = matmul_for(gemm, form);
    return {matmul.is_supported() ? nullptr : "cuBLASLt has no algorithm for this product", matmul.workspace_bytes()};
  } catch (const Error&) {
    return {"cuBLASLt could not be set up for this product"};
  }
}

void multiply(const GemmProblem& gemm, Form form, const Context& context) {
  matmul_for(gemm, form).launch(gemm, context);
}

}  // namespace gemm8::impl::cublaslt
