# The installed tree: the shared library, its headers, the command, and find_package(Widelane).
include(CMakePackageConfigHelpers)

# Before 1.0, any minor version may break the interface.
set_target_properties(widelane PROPERTIES
  VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
target_compile_features(widelane INTERFACE cxx_std_20)

install(TARGETS widelane EXPORT Widelane INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/widelane TYPE INCLUDE)
if(TARGET widelane_ffmpeg)
  install(TARGETS widelane_ffmpeg LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()
if(WIDELANE_CLI)
  install(TARGETS widelane_cli)
endif()

# The library depends on no other package, CUDA included, so its exported target is the whole config.
set(widelane_package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/Widelane)
install(EXPORT Widelane
  FILE WidelaneConfig.cmake NAMESPACE Widelane:: DESTINATION ${widelane_package_folder})
write_basic_package_version_file(WidelaneConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/WidelaneConfigVersion.cmake
  DESTINATION ${widelane_package_folder})
