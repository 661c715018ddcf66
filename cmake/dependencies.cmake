# gemm8_require(NAME VERSION REPOSITORY TAG) takes the system's package if there is one, and else downloads the tag.
include(FetchContent)
macro(gemm8_require name version repository tag)
  find_package(${name} ${version} QUIET)
  if(NOT ${name}_FOUND)
    FetchContent_Declare(${name} SYSTEM GIT_REPOSITORY ${repository} GIT_TAG ${tag} GIT_SHALLOW ON)
    FetchContent_MakeAvailable(${name})
  endif()
endmacro()

gemm8_require(nlohmann_json 3.11 https://github.com/nlohmann/json.git v3.11.3)
