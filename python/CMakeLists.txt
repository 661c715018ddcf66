# Leaves an importable package in <build>/python/gemm8. The binding knows no Python version and no framework.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} -m tvm_ffi.config --includedir
  OUTPUT_VARIABLE tvm_ffi_include OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE missing)
if(missing)
  message(FATAL_ERROR "${Python_EXECUTABLE} lacks apache-tvm-ffi: install it, or set Python_EXECUTABLE")
endif()
gemm8_link_headers(tvm_ffi_include)

set(package ${CMAKE_CURRENT_BINARY_DIR}/gemm8)

# tvm_ffi has loaded its library for the whole process before it loads this one, so that is not linked.
add_library(gemm8_python MODULE binding/arrays.cpp binding/call.cpp binding/experts.cpp binding/library.cpp
            binding/operators.cpp)
target_include_directories(gemm8_python SYSTEM PRIVATE ${tvm_ffi_include})
target_compile_options(gemm8_python PRIVATE -Wall -Wextra)
target_link_libraries(gemm8_python PRIVATE gemm8)
set_target_properties(gemm8_python PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY $<1:${package}> BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH $ORIGIN)

add_custom_target(gemm8_package ALL
  COMMAND ${CMAKE_COMMAND} -E copy_directory ${CMAKE_CURRENT_SOURCE_DIR}/gemm8 ${package}
  COMMAND ${CMAKE_COMMAND} -E copy_directory ${CMAKE_CURRENT_SOURCE_DIR}/gemm8_vllm ${package}_vllm
  COMMAND ${CMAKE_COMMAND} -E copy_if_different $<TARGET_FILE:gemm8> ${package}/$<TARGET_SONAME_FILE_NAME:gemm8>
  DEPENDS gemm8 gemm8_python COMMENT "Assembling the Python package")
if(GEMM8_CLI)
  add_custom_command(TARGET gemm8_package POST_BUILD
    COMMAND ${CMAKE_COMMAND} -E copy_if_different $<TARGET_FILE:gemm8_cli> ${package})
endif()

if(SKBUILD)
  install(TARGETS gemm8_python DESTINATION .) # CMake 3.25 has no default folder for a module
endif()
