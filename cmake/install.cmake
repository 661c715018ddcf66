# The library, its headers, and the package behind find_package(gemm8).
include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/gemm8)
if(SKBUILD)
  set(package_dir cmake)
endif()

install(TARGETS gemm8 EXPORT gemm8 INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/gemm8 TYPE INCLUDE)

# The library has no public dependency, so its exported target is the whole package.
install(EXPORT gemm8 NAMESPACE gemm8:: FILE gemm8Config.cmake DESTINATION ${package_dir})
write_basic_package_version_file(gemm8ConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/gemm8ConfigVersion.cmake DESTINATION ${package_dir})

set(GEMM8_BUNDLE "" CACHE PATH "A folder of run-time libraries to install beside libgemm8.so, which then uses them")
if(GEMM8_BUNDLE)
  install(DIRECTORY ${GEMM8_BUNDLE}/ TYPE LIB)
  set_target_properties(gemm8 PROPERTIES INSTALL_RPATH $ORIGIN)
endif()
