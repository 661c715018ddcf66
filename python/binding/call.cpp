#include "call.hpp"

#include <tvm/ffi/extra/c_env_api.h>

#include <algorithm>
#include <new>

namespace gemm8::python {
namespace {

const char* python_type(const TVMFFIAny& value) {
  switch (value.type_index) {
    case kTVMFFINone: return "None";
    case kTVMFFIBool: return "a bool";
    case kTVMFFIInt: return "an int";
    case kTVMFFIFloat: return "a float";
    case kTVMFFISmallStr:
    case kTVMFFIStr: return "a str";
    case kTVMFFITensor: return "an array";
    case kTVMFFIArray: return "a sequence";
    default: return "another kind of object";
  }
}

const char* python_exception(gemm8_status status) {
  switch (status) {
    case GEMM8_BAD_VALUE:
    case GEMM8_UNSUPPORTED:
    case GEMM8_BAD_PLAN: return "ValueError";
    case GEMM8_BAD_TYPE: return "TypeError";
    case GEMM8_FILE_ERROR: return "OSError";
    case GEMM8_OUT_OF_MEMORY: return "MemoryError";
    default: return "RuntimeError";
  }
}

std::optional<std::string_view> characters(const TVMFFIAny& value, int small_type, int object_type) {
  if (value.type_index == small_type) return std::string_view(value.v_bytes, value.small_str_len);
  if (value.type_index != object_type) return std::nullopt;
  const TVMFFIByteArray* array = TVMFFIBytesGetByteArrayPtr(value.v_obj);
  return std::string_view(array->data, array->size);
}

// PyTorch negates lazily only the imaginary parts of a conjugate, and those start at an odd element. Looking for that
// spares nearly every call the asking of each tensor, which would add a sixth to its time in Python.
bool may_be_imaginary_parts(const TVMFFIAny& value) {
  if (value.type_index != kTVMFFITensor) return false;
  const DLTensor* array = TVMFFITensorGetDLTensorPtr(value.v_obj);
  const uintptr_t address = reinterpret_cast<uintptr_t>(array->data) + array->byte_offset;
  return array->dtype.code == kDLFloat && (address & array->dtype.bits / 8U) != 0;
}

// Without the native backtrace, which takes milliseconds and tells Python's caller nothing.
void set_exception(std::string_view kind, std::string_view message) {
  const TVMFFIByteArray kind_bytes{kind.data(), kind.size()};
  const TVMFFIByteArray message_bytes{message.data(), message.size()};
  const TVMFFIByteArray backtrace{"", 0};
  TVMFFIObjectHandle error = nullptr;
  if (TVMFFIErrorCreate(&kind_bytes, &message_bytes, &backtrace, &error) != 0) return;
  TVMFFIErrorSetRaised(error);
  TVMFFIObjectDecRef(error);
}

}  // namespace

Argument Call::next(const char* name) {
  if (position_ == std::ssize(arguments_)) refuse("TypeError", name, " is missing");
  const int position = position_++;
  return {name, position, &arguments_[position]};
}

bool Call::flag(const char* name) {
  const Argument argument = next(name);
  if (argument.value->type_index != kTVMFFIBool && argument.value->type_index != kTVMFFIInt) {
    refuse_type(argument, "a bool");
  }
  return argument.value->v_int64 != 0;
}

std::optional<int64_t> Call::integer(const char* name) {
  const Argument argument = next(name);
  if (argument.absent()) return std::nullopt;
  if (argument.value->type_index != kTVMFFIInt) refuse_type(argument, "an int of 64 bits");
  return argument.value->v_int64;
}

std::optional<double> Call::number(const char* name) {
  const Argument argument = next(name);
  if (argument.absent()) return std::nullopt;
  if (argument.value->type_index == kTVMFFIInt) return static_cast<double>(argument.value->v_int64);
  if (argument.value->type_index != kTVMFFIFloat) refuse_type(argument, "a number");
  return argument.value->v_float64;
}

float Call::positive(const char* name) {
  const auto value = number(name);
  if (!value) return 0;
  const auto narrowed = static_cast<float>(*value);
  if (!(narrowed > 0)) refuse("ValueError", name, " is ", *value, ": expected a positive float32");
  return narrowed;
}

std::optional<std::string_view> Call::text(const char* name) {
  const Argument argument = next(name);
  if (argument.absent()) return std::nullopt;
  const auto text = characters(*argument.value, kTVMFFISmallStr, kTVMFFIStr);
  if (!text) refuse_type(argument, "a str");
  if (text->find('\0') != std::string_view::npos) refuse("ValueError", name, " holds a null character");
  return text;
}

std::string_view Call::bytes(const char* name) {
  const Argument argument = next(name);
  const auto bytes = characters(*argument.value, kTVMFFISmallBytes, kTVMFFIBytes);
  if (!bytes) refuse_type(argument, "bytes");
  return *bytes;
}

gemm8_queue Call::queue(gemm8_device device) {
  gemm8_queue queue{};
  if (position_ < std::ssize(arguments_)) {
    queue.stream = next("stream").value->v_ptr;
    allocator_ = next("allocator").value->v_obj;
    return queue;
  }
  if (std::ranges::any_of(arguments_, may_be_imaginary_parts)) throw NeedsSigns{};
  if (device.kind == GEMM8_CUDA) queue.stream = TVMFFIEnvGetStream(kDLCUDA, device.index);
  return queue;
}

void Call::reserve(gemm8_queue& queue, gemm8_device device, size_t bytes) {
  if (bytes <= queue.workspace_bytes) return;
  queue.workspace_bytes = bytes;
  auto length = static_cast<int64_t>(bytes);
  if (allocator_ != nullptr) {
    TVMFFIAny request{};
    TVMFFIAny address{};
    request.type_index = kTVMFFIInt;
    request.v_int64 = length;
    if (TVMFFIFunctionCall(allocator_, &request, 1, &address) != 0) throw Refusal{};
    if (address.type_index == kTVMFFINone) throw NoWorkspace{};
    queue.workspace = address.v_ptr;
    return;
  }
  DLTensor prototype{};
  prototype.device = {device.kind == GEMM8_CUDA ? kDLCUDA : kDLCPU, device.index};
  prototype.ndim = 1;
  prototype.dtype = {kDLUInt, 8, 1};
  prototype.shape = &length;
  TVMFFIObjectHandle tensor = nullptr;
  if (TVMFFIEnvTensorAlloc(&prototype, &tensor) != 0) throw Refusal{};
  workspace_.reset(tensor);
  const DLTensor* memory = TVMFFITensorGetDLTensorPtr(tensor);
  queue.workspace = static_cast<char*>(memory->data) + memory->byte_offset;
}

void Call::check(gemm8_status status) const {
  if (status == GEMM8_OK) return;
  // The library names its own function first, which is not always the one that Python's caller wrote.
  std::string_view message = gemm8_last_error();
  const size_t end = message.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_");
  if (end != std::string_view::npos && message.substr(end).starts_with(": ")) message.remove_prefix(end + 2);
  refuse(python_exception(status), message);
}

void Call::answer(int64_t value) {
  result_->type_index = kTVMFFIInt;
  result_->v_int64 = value;
}

void Call::answer(std::string_view text) {
  const TVMFFIByteArray array{text.data(), text.size()};
  if (TVMFFIStringFromByteArray(&array, result_) != 0) throw Refusal{};
}

void Call::refuse_type(const Argument& argument, const char* expected) const {
  refuse("TypeError", argument.name, " is ", python_type(*argument.value), ": expected ", expected);
}

int guard(Call call, void (*body)(Call&)) noexcept {
  try {
    body(call);
    return 0;
  } catch (const NeedsCopy& request) {
    call.answer(request.position);
    return 0;
  } catch (const NeedsSigns&) {
    call.answer(NeedsSigns::kAnswer);
    return 0;
  } catch (const NoWorkspace&) {
    call.answer(NoWorkspace::kAnswer);
    return 0;
  } catch (const Refusal& refusal) {
    if (refusal.kind != nullptr) set_exception(refusal.kind, refusal.message);
  } catch (const std::bad_alloc&) {
    set_exception("MemoryError", "out of host memory");
  } catch (const std::exception& error) {
    set_exception("RuntimeError", error.what());
  }
  return -1;
}

}  // namespace gemm8::python
