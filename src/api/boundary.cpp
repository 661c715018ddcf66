#include "api/boundary.hpp"

#include <array>
#include <cstdio>
#include <new>

namespace gemm8::impl {
namespace {

// A fixed buffer, so that running out of memory can be reported too.
thread_local std::array<char, 2048> last_error{};

gemm8_status report(gemm8_status status, const char* operation, const char* message) {
  std::snprintf(last_error.data(), last_error.size(), "%s: %s", operation, message);
  return status;
}

}  // namespace

gemm8_status report_exception(const char* operation) noexcept {
  try {
    throw;
  } catch (const Error& error) {
    return report(error.status(), operation, error.what());
  } catch (const std::bad_alloc&) {
    return report(GEMM8_OUT_OF_MEMORY, operation, "out of host memory");
  } catch (const std::exception& error) {
    return report(GEMM8_INTERNAL_ERROR, operation, error.what());
  } catch (...) {
    return report(GEMM8_INTERNAL_ERROR, operation, "an exception of unknown type");
  }
}

void check_other_size(const char* name, const void* tagged, size_t size, size_t known_size) {
  constexpr size_t kLargestStruct = 16384;  // beyond it, the field was never set
  if (size == 0 || size > kLargestStruct || (size < known_size && size % sizeof size != 0)) {
    fail(GEMM8_BAD_VALUE, name, "->size is ", size, ": expected the struct's sizeof, ", known_size);
  }
  for (size_t offset = known_size; offset < size; ++offset) {
    if (static_cast<const char*>(tagged)[offset] == 0) continue;
    fail(GEMM8_UNSUPPORTED, name, " sets a field at byte ", offset,
         ", but gemm8 " GEMM8_VERSION " knows only the first ", known_size, " bytes: use a later release");
  }
}

DeviceGuard::~DeviceGuard() {
  if (previous_ == device_.index) return;
  try {
    device_.backend.exchange_device(previous_);
  } catch (...) {  // NOLINT(bugprone-empty-catch): the work is queued, and a lost device will fail its next call
  }
}

}  // namespace gemm8::impl

const char* gemm8_last_error(void) { return gemm8::impl::last_error.data(); }
