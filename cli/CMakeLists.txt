gemm8_require(CLI11 2.1 https://github.com/CLIUtils/CLI11.git v2.4.2)

add_executable(gemm8_cli bench.cpp describe.cpp device.cpp main.cpp model.cpp operands.cpp problem.cpp reference.cpp
               tune.cpp)
target_compile_options(gemm8_cli PRIVATE -Wall -Wextra -ffp-contract=off)
target_link_libraries(gemm8_cli PRIVATE gemm8 CLI11::CLI11 nlohmann_json::nlohmann_json)
if(GEMM8_CUDA)
  target_compile_definitions(gemm8_cli PRIVATE GEMM8_WITH_CUDA)
  target_link_libraries(gemm8_cli PRIVATE CUDA::cudart_static)
endif()
set_target_properties(gemm8_cli PROPERTIES OUTPUT_NAME gemm8 RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
                                           BUILD_RPATH_USE_ORIGIN ON)

if(SKBUILD)
  set_target_properties(gemm8_cli PROPERTIES INSTALL_RPATH $ORIGIN)
  install(TARGETS gemm8_cli DESTINATION gemm8 COMPONENT wheel)
  install(PROGRAMS launcher.py DESTINATION ${SKBUILD_SCRIPTS_DIR} RENAME gemm8 COMPONENT wheel)
else()
  file(RELATIVE_PATH to_library ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
  set_target_properties(gemm8_cli PROPERTIES INSTALL_RPATH $ORIGIN/${to_library})
  install(TARGETS gemm8_cli)
endif()
