// Plans store kernels by name, so there a name that was released keeps selecting its kernel, or the nearest one left.
#pragma once

#include <string>
#include <utility>

namespace gemm8::impl {

// Today's name for one that the table lacks. Any other text comes back as it is.
inline std::string current_name(std::string name) {
  using Change = std::pair<std::string_view, std::string_view>;
  if (!name.starts_with("sm90.")) return name;
  for (const auto& [former, current] :
       {Change{".decode.", ".swap_ab."}, Change{".tile.", ".cooperative."}, Change{".relay.", ".pingpong."},
        Change{".pair", ".multicast"}, Change{".shifted", ""}}) {
    if (const size_t at = name.find(former); at != std::string::npos) name.replace(at, former.size(), current);
  }
  return name;
}

}  // namespace gemm8::impl
