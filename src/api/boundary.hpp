// What every function of the C ABI does on the way in and on the way out.
#pragma once

#include <algorithm>
#include <cstring>

#include "core/backend.hpp"
#include "core/error.hpp"

namespace gemm8::impl {

// Stores the message of the exception being handled for gemm8_last_error, and returns its status.
gemm8_status report_exception(const char* operation) noexcept;

template <class Body>
gemm8_status guarded(const char* operation, const Body& body) noexcept {
  try {
    body();
    return GEMM8_OK;
  } catch (...) {
    return report_exception(operation);
  }
}

template <class Pointer>
Pointer non_null(const char* name, Pointer pointer) {
  if (pointer == nullptr) fail(GEMM8_BAD_VALUE, name, " is null: expected a pointer");
  return pointer;
}

void check_other_size(const char* name, const void* tagged, size_t size, size_t known_size);

// A copy of the caller's struct, as this release declares it. The fields that an earlier header lacked are zero. A
// caller built against a later header may pass a longer struct, if it uses none of the fields that were appended.
template <class Struct>
Struct size_checked(const char* name, const Struct* tagged) {
  const size_t size = non_null(name, tagged)->size;
  if (size == sizeof(Struct)) return *tagged;
  check_other_size(name, tagged, size, sizeof(Struct));
  Struct known{};
  std::memcpy(&known, tagged, std::min(size, sizeof known));
  return known;
}

// A device that exists.
struct Device {
  explicit Device(gemm8_device device)
      : backend(device.kind == GEMM8_CUDA ? cuda_backend() : cpu_backend()),
        hardware(backend.hardware(device.index)),
        index(device.index) {}

  const Backend& backend;
  const Hardware& hardware;
  int index;
};

// Makes a device current, and gives the caller's back afterwards.
class DeviceGuard {
 public:
  explicit DeviceGuard(const Device& device)
      : device_(device), previous_(device.backend.exchange_device(device.index)) {}
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;
  ~DeviceGuard();

 private:
  const Device& device_;
  int previous_;
};

}  // namespace gemm8::impl
