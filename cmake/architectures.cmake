# gemm8_architectures(RESULT CHOICE) turns "all" or "native" into a list for CUDA_ARCHITECTURES. Any other choice is one.
function(gemm8_architectures result choice)
  set(real 80 86 89 90 120)
  set(fallback 100) # with its PTX, which the driver compiles for later cards
  set(all 80-real 86-real 89-real 90-real ${fallback} 120-real)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$") # Jetson Orin, which runs no other card's machine code
    list(INSERT real 2 87)
    list(INSERT all 2 87-real)
  endif()

  if(choice STREQUAL "native")
    # CMake's own "native" fails without a card, and may name one that this nvcc does not know.
    execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader OUTPUT_VARIABLE listing
                    RESULT_VARIABLE failed ERROR_QUIET)
    string(REGEX MATCHALL "[0-9]+\\.[0-9]" cards "${listing}")
    set(choice "")
    foreach(card IN LISTS cards)
      if(failed OR card VERSION_LESS 8.0)
        continue()
      endif()
      # Machine code runs on the cards of its major version, from its own minor version up.
      string(REPLACE "." "" capability ${card})
      math(EXPR generation "${capability} / 10 * 10")
      set(best ${fallback})
      foreach(architecture IN LISTS real)
        if(architecture GREATER_EQUAL generation AND architecture LESS_EQUAL capability)
          set(best ${architecture}-real)
        endif()
      endforeach()
      list(APPEND choice ${best})
    endforeach()
    list(REMOVE_DUPLICATES choice)
  endif()

  if(choice STREQUAL "all" OR choice STREQUAL "")
    set(choice ${all})
  endif()
  set(${result} ${choice} PARENT_SCOPE)
endfunction()

# gemm8_runs_on_hopper(RESULT ARCHITECTURES...) is false if all are Ampere's or Ada's machine code, or for later cards.
function(gemm8_runs_on_hopper result)
  list(FILTER ARGN EXCLUDE REGEX "^(8[0-9]-real$|1[0-9][0-9])")
  list(LENGTH ARGN count)
  set(${result} ${count} PARENT_SCOPE)
endfunction()
