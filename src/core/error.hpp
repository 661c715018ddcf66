// Inside the library a failure is an exception. The API turns it into a status, and puts the operator's name first.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

#include "gemm8/gemm8.h"

namespace gemm8::impl {

class Error : public std::runtime_error {
 public:
  Error(gemm8_status status, const std::string& message) : std::runtime_error(message), status_(status) {}
  gemm8_status status() const { return status_; }

 private:
  gemm8_status status_;
};

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(gemm8_status status, const Parts&... parts) {
  throw Error(status, concat(parts...));
}

}  // namespace gemm8::impl
