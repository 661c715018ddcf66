set(INSTALL_GTEST OFF)
set(BUILD_GMOCK OFF)
gemm8_require(GTest 1.12 https://github.com/google/googletest.git v1.15.2)
find_package(OpenMP REQUIRED COMPONENTS CXX)

file(GLOB sources CONFIGURE_DEPENDS *.cpp support/*.cpp)
if(GEMM8_CUDA)
  file(GLOB cuda_sources CONFIGURE_DEPENDS *.cu)
else()
  list(FILTER sources EXCLUDE REGEX "sm90_|cuda_selection")
endif()

# One program with no data files, so that it can be built here and copied to a machine with a GPU.
add_executable(gemm8_tests ${sources} ${cuda_sources})
set_target_properties(gemm8_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
# The tests' own kernels need no speed, and each target costs another pass over GoogleTest.
set_target_properties(gemm8_tests PROPERTIES CUDA_ARCHITECTURES "80-real;90")
target_include_directories(gemm8_tests PRIVATE .)
target_compile_options(gemm8_tests PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -Wno-missing-field-initializers
                                                                      -ffp-contract=off -O1>)
set_source_files_properties(support/expert_oracle.cpp support/oracle.cpp support/router_case.cpp support/stacks.cpp
                            support/tensor.cpp
                            PROPERTIES COMPILE_OPTIONS -O3)
target_link_libraries(gemm8_tests PRIVATE gemm8_impl GTest::gtest_main OpenMP::OpenMP_CXX)
add_test(NAME cpp COMMAND gemm8_tests)

# The command's check of a result is tested too.
target_sources(gemm8_tests PRIVATE ../../cli/layer_reference.cpp ../../cli/operands.cpp ../../cli/problem.cpp
                                   ../../cli/reference.cpp)

# What earlier releases left with their users: a program built against 0.1.0's header, plans, and names of kernels.
add_executable(released_program ../released/program.c)
target_link_libraries(released_program PRIVATE gemm8)
add_dependencies(gemm8_tests released_program)
add_test(NAME released_program COMMAND released_program)
file(READ ../released/plan_format_1.json plan)
file(READ ../released/kernel_names.txt names)
file(READ ../released/plan_0_2_0.json later_plan)
file(READ ../released/kernel_names_0_2_0.txt later_names)
file(CONFIGURE OUTPUT released.hpp @ONLY CONTENT [[
inline constexpr char kPlanFormat1[] = R"json(@plan@)json";
inline constexpr char kReleasedKernelNames[] = R"(@names@)";
inline constexpr char kPlanOfRelease020[] = R"json(@later_plan@)json";
inline constexpr char kKernelNamesOfRelease020[] = R"(@later_names@)";
]])
target_include_directories(gemm8_tests PRIVATE ${CMAKE_CURRENT_BINARY_DIR})

# The rows of every instruction set ran above. A cap also changes the element-wise code and the batch-invariant row.
set(dispatch_tests "--gtest_filter=RandomProblems.*/cpu:*.BatchInvariant*/cpu:Quantize.EverySixteen*/cpu")
foreach(set IN ITEMS portable avx2)
  add_test(NAME cpp.${set} COMMAND gemm8_tests ${dispatch_tests})
  set_tests_properties(cpp.${set} PROPERTIES ENVIRONMENT GEMM8_CPU_ISA=${set})
endforeach()

# The path of the cards without tuned kernels, on whichever card is there.
if(GEMM8_CUDA)
  add_test(NAME cpp.library_tier COMMAND gemm8_tests "--gtest_filter=CublasLt*:Product.*/cuda:RandomProblems.*/cuda")
  set_tests_properties(cpp.library_tier PROPERTIES ENVIRONMENT "GEMM8_TIER=library;GEMM8_TEST_KERNELS=cublaslt,default")
endif()
