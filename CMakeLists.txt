cmake_minimum_required(VERSION 3.25)

file(STRINGS include/gemm8/gemm8.h version_line REGEX "define GEMM8_VERSION")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(gemm8 VERSION ${version} LANGUAGES C CXX)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

include(cmake/cuda.cmake)

# The library's insides, as one archive that the tests can reach into.
add_library(gemm8_impl STATIC)

# gemm8_part(NAME SOURCES...) compiles one folder of src/ into that archive.
function(gemm8_part name)
  add_library(${name} OBJECT ${ARGN})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  # A contracted multiply and add would make results depend on the compiler.
  target_compile_options(${name} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -ffp-contract=off>)
  target_link_libraries(gemm8_impl PRIVATE ${name})
endfunction()

target_include_directories(gemm8_impl INTERFACE include src)
add_subdirectory(src/cpu)
add_subdirectory(src/cuda)
