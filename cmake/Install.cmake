# The installed tree: the shared library, its headers, the command, and find_package(Widelane).
include(CMakePackageConfigHelpers)

# Before 1.0, any minor version may break the binary interface.
set_target_properties(widelane PROPERTIES
  VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
target_compile_features(widelane INTERFACE cxx_std_20)

install(TARGETS widelane EXPORT Widelane INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
# A component that is left out takes its header with it, so that using it fails at compile time.
set(widelane_absent_headers)
foreach(component IN ITEMS attention collectives files plan store)
  if(NOT component IN_LIST widelane_components)
    list(APPEND widelane_absent_headers PATTERN ${component}.hpp EXCLUDE)
  endif()
endforeach()
if(NOT "store" IN_LIST widelane_components)
  list(APPEND widelane_absent_headers PATTERN pool.hpp EXCLUDE)
endif()
install(DIRECTORY include/widelane TYPE INCLUDE ${widelane_absent_headers})
if(TARGET widelane_ffmpeg)
  install(TARGETS widelane_ffmpeg LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()
if(TARGET widelane_cli)
  install(TARGETS widelane_cli)
endif()

set(widelane_package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/Widelane)
install(EXPORT Widelane
  FILE WidelaneTargets.cmake NAMESPACE Widelane:: DESTINATION ${widelane_package_folder})
configure_file(cmake/WidelaneConfig.cmake.in WidelaneConfig.cmake @ONLY)
# A program that was written for an earlier 0.x release still compiles.
write_basic_package_version_file(WidelaneConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/WidelaneConfig.cmake ${PROJECT_BINARY_DIR}/WidelaneConfigVersion.cmake
  DESTINATION ${widelane_package_folder})
