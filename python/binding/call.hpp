// One call from Python. Only tvm-ffi's C ABI is used, so that one binary serves its every 0.1 release.
#pragma once

#include <tvm/ffi/c_api.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <sstream>
#include <string>
#include <string_view>

#include "gemm8/gemm8.h"

namespace gemm8::python {

// Becomes the Python exception named `kind`. With no kind, tvm-ffi already holds the exception.
struct Refusal {
  const char* kind = nullptr;
  std::string message;
};

// Asks the caller to call again with a contiguous copy of this argument, whose rows have no single stride.
struct NeedsCopy {
  int position;
};

// An array may be lazily negated, which DLPack does not tell. The caller must export the arrays itself, and look.
struct NeedsSigns {
  static constexpr int kAnswer = -1;
};

// The caller's allocator gave no memory. It keeps its own exception, whose type would be lost on the way through here.
struct NoWorkspace {
  static constexpr int kAnswer = -2;
};

struct Argument {
  const char* name;
  int position;
  const TVMFFIAny* value;

  bool absent() const { return value->type_index == kTVMFFINone; }
};

// Arguments are read in order. A caller that exports the arrays itself follows an operator's with a stream and an
// allocator. Otherwise tvm-ffi gets both from the framework.
class Call {
 public:
  Call(std::string_view name, std::span<const TVMFFIAny> arguments, TVMFFIAny* result)
      : name_(name.substr(name.starts_with("fused_") ? 6 : 0)), arguments_(arguments), result_(result) {}

  Argument next(const char* name);
  bool flag(const char* name);
  std::optional<int64_t> integer(const char* name);
  std::optional<double> number(const char* name);
  float positive(const char* name);                        // zero for None, which is how C says that there is none
  std::optional<std::string_view> text(const char* name);  // null-terminated
  std::string_view bytes(const char* name);

  // After the last argument: the framework's current stream.
  gemm8_queue queue(gemm8_device device);
  // The memory returns to the framework's allocator, in stream order, when the call ends.
  void reserve(gemm8_queue& queue, gemm8_device device, size_t bytes);

  void check(gemm8_status status) const;
  void answer(int64_t value);
  void answer(std::string_view text);

  template <class... Parts>
  [[noreturn, gnu::cold]] void refuse(const char* kind, const Parts&... parts) const {
    std::ostringstream text;
    text.imbue(std::locale::classic());
    ((text << name_ << ": ") << ... << parts);
    throw Refusal{kind, text.str()};
  }
  [[noreturn]] void refuse_type(const Argument& argument, const char* expected) const;

 private:
  struct Release {
    void operator()(void* object) const { TVMFFIObjectDecRef(object); }
  };

  std::string_view name_;
  std::span<const TVMFFIAny> arguments_;
  TVMFFIAny* result_;
  int position_ = 0;
  TVMFFIObjectHandle allocator_ = nullptr;
  std::unique_ptr<void, Release> workspace_;
};

int guard(Call call, void (*body)(Call&)) noexcept;

}  // namespace gemm8::python

// Exports `void function(Call&)` under its own name. Messages leave out the prefix of a fused form.
#define GEMM8_PYTHON_EXPORT(function)                                                                                  \
  extern "C" GEMM8_API int __tvm_ffi_##function(void*, const TVMFFIAny* arguments, int32_t count, TVMFFIAny* result) { \
    return guard(Call(#function, {arguments, static_cast<size_t>(count)}, result), function);                          \
  }
