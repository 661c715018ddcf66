gemm8_part(gemm8_runtime plan.cpp selection.cpp)
target_link_libraries(gemm8_runtime PRIVATE nlohmann_json::nlohmann_json)
