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

option(GEMM8_CLI "Build the gemm8 command" ${PROJECT_IS_TOP_LEVEL})
option(GEMM8_TESTS "Build the C++ tests" OFF)
option(GEMM8_BENCH "Build the benchmark programs" OFF)
option(GEMM8_PYTHON "Build the Python binding" OFF)
option(GEMM8_SANITIZE "Build the host code with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
if(GEMM8_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:${sanitizers};-O1;-g1>")
  add_link_options(${sanitizers})
endif()

if(SKBUILD) # a wheel is an installation in its package's folder, with the programs and libraries side by side
  set(CMAKE_INSTALL_BINDIR .)
  set(CMAKE_INSTALL_LIBDIR .)
endif()
include(GNUInstallDirs)
include(cmake/cuda.cmake)
include(cmake/dependencies.cmake)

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
add_subdirectory(src/runtime)
add_subdirectory(src/compose)
add_subdirectory(src/api)

# The library itself. Only gemm8_* is exported, so its CUDA runtime never meets a framework's.
add_library(gemm8 SHARED $<TARGET_OBJECTS:gemm8_api>)
add_library(gemm8::gemm8 ALIAS gemm8)
target_include_directories(gemm8 INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(gemm8 PRIVATE gemm8_impl)
target_link_options(gemm8 PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map)
set_target_properties(gemm8 PROPERTIES LINKER_LANGUAGE CXX LINK_DEPENDS ${PROJECT_SOURCE_DIR}/cmake/exports.map)
if(NOT SKBUILD) # a wheel cannot hold the links
  set_target_properties(gemm8 PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
endif()

include(cmake/install.cmake)

if(GEMM8_CLI)
  add_subdirectory(cli)
endif()
if(GEMM8_PYTHON)
  add_subdirectory(python)
endif()
if(GEMM8_BENCH)
  add_subdirectory(bench)
endif()
if(GEMM8_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  add_test(NAME architectures COMMAND ${CMAKE_COMMAND} -P ${PROJECT_SOURCE_DIR}/tests/architectures.cmake)
endif()
if(GEMM8_TESTS AND NOT GEMM8_SANITIZE) # a sanitized library loads only into a sanitized program
  add_test(NAME installed COMMAND ${PROJECT_SOURCE_DIR}/tests/installed.sh ${CMAKE_COMMAND} ${PROJECT_BINARY_DIR}
                                  -DCMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit=$<NOT:$<BOOL:${GEMM8_CUDA}>>)
endif()
