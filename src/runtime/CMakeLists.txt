gemm8_part(gemm8_runtime plan.cpp plan_file.cpp plan_text.cpp selection.cpp trial.cpp tuner.cpp)
target_link_libraries(gemm8_runtime PRIVATE nlohmann_json::nlohmann_json)
