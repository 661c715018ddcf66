add_executable(gemm8_cli arguments.cpp bench.cpp checkpoint.cpp describe.cpp device.cpp families.cpp layer_reference.cpp
               main.cpp measurement.cpp model.cpp operands.cpp problem.cpp reference.cpp scheme.cpp tune.cpp)
target_compile_options(gemm8_cli PRIVATE -Wall -Wextra -ffp-contract=off)
target_link_libraries(gemm8_cli PRIVATE gemm8 nlohmann_json::nlohmann_json)
if(GEMM8_CUDA)
  target_compile_definitions(gemm8_cli PRIVATE GEMM8_WITH_CUDA)
  target_link_libraries(gemm8_cli PRIVATE CUDA::cudart_static)
endif()

# The program finds the rest of its installation from its own place, so the whole can be moved.
file(RELATIVE_PATH to_library ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
file(RELATIVE_PATH to_prefix ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_PREFIX})
set_property(SOURCE describe.cpp PROPERTY COMPILE_DEFINITIONS
             GEMM8_PROGRAM_TO_PREFIX="${to_prefix}" GEMM8_PACKAGE_DIR="${package_dir}")
set_target_properties(gemm8_cli PROPERTIES OUTPUT_NAME gemm8 RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
                                           BUILD_RPATH_USE_ORIGIN ON INSTALL_RPATH $ORIGIN/${to_library})
install(TARGETS gemm8_cli)
if(SKBUILD)
  install(PROGRAMS launcher.py DESTINATION ${SKBUILD_SCRIPTS_DIR} RENAME gemm8)
endif()
