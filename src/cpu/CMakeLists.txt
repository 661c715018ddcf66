find_package(OpenMP REQUIRED COMPONENTS CXX)

gemm8_part(gemm8_cpu backend.cpp common/dense.cpp common/experts.cpp common/grouped.cpp common/lookup.cpp
           common/quantize.cpp common/router.cpp common/threads.cpp portable/product.cpp portable/spans.cpp)
target_link_libraries(gemm8_cpu PRIVATE OpenMP::OpenMP_CXX)
target_link_libraries(gemm8_impl PRIVATE OpenMP::OpenMP_CXX)

# Only these files may hold the instructions that their flags allow: x86/routines.hpp says what keeps them there.
function(gemm8_instruction_set source)
  target_sources(gemm8_cpu PRIVATE ${source})
  set_source_files_properties(${source} PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c;${ARGN}")
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  target_compile_definitions(gemm8_cpu PRIVATE GEMM8_X86)
  target_sources(gemm8_cpu PRIVATE x86/instruction_sets.cpp x86/operands.cpp x86/stream.cpp x86/tiled.cpp)
  gemm8_instruction_set(x86/avx2_spans.cpp)
  gemm8_instruction_set(x86/avx2.cpp)
  gemm8_instruction_set(x86/avx_vnni.cpp -mavxvnni)
  gemm8_instruction_set(x86/avx512.cpp -mavx512f -mavx512bw -mavx512vnni)
  gemm8_instruction_set(x86/avx512_bf16.cpp -mavx512f -mavx512bw -mavx512vbmi -mavx512bf16)
endif()
