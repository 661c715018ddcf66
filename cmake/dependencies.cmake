# gemm8_require(NAME VERSION REPOSITORY TAG) takes the system's package if there is one, and else downloads the tag.
include(FetchContent)
macro(gemm8_require name version repository tag)
  find_package(${name} ${version} QUIET)
  if(NOT ${name}_FOUND)
    FetchContent_Declare(${name} SYSTEM GIT_REPOSITORY ${repository} GIT_TAG ${tag} GIT_SHALLOW ON)
    FetchContent_MakeAvailable(${name})
  endif()
endmacro()

# gemm8_link_headers(VARIABLE) replaces the folder in VARIABLE by a link to it in the build tree. pip builds in a new
# environment each time, and ccache would miss every file whose headers have moved.
function(gemm8_link_headers variable)
  file(CREATE_LINK ${${variable}} ${PROJECT_BINARY_DIR}/${variable} SYMBOLIC)
  set(${variable} ${PROJECT_BINARY_DIR}/${variable} PARENT_SCOPE)
endfunction()

# pip and the Makefile bring these headers as the Python package nlohmann-json, so that they need only a package index.
find_package(Python 3.10 QUIET COMPONENTS Interpreter)
if(Python_FOUND)
  execute_process(COMMAND ${Python_EXECUTABLE} -c "import nlohmann_json; print(nlohmann_json.get_include())"
                  OUTPUT_VARIABLE json_include OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
if(json_include AND NOT TARGET nlohmann_json::nlohmann_json)
  gemm8_link_headers(json_include)
  add_library(nlohmann_json::nlohmann_json INTERFACE IMPORTED)
  target_include_directories(nlohmann_json::nlohmann_json INTERFACE ${json_include})
else()
  gemm8_require(nlohmann_json 3.11 https://github.com/nlohmann/json.git v3.11.3)
endif()
