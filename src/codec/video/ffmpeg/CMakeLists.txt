# The software HEVC back end. It is a module of its own, so that nothing else links GPL code.
find_path(WIDELANE_AVCODEC_INCLUDE libavcodec/avcodec.h PATH_SUFFIXES ffmpeg)
find_library(WIDELANE_AVCODEC avcodec)
find_library(WIDELANE_AVUTIL avutil)
if(NOT (WIDELANE_AVCODEC_INCLUDE AND WIDELANE_AVCODEC AND WIDELANE_AVUTIL))
  if(NOT WIDELANE_FFMPEG STREQUAL "AUTO")
    message(FATAL_ERROR "WIDELANE_FFMPEG is on, but libavcodec's headers and library were not found")
  endif()
  message(STATUS "Widelane software video: OFF, as libavcodec was not found")
  return()
endif()

add_library(widelane_ffmpeg MODULE module.cpp)
target_include_directories(widelane_ffmpeg PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_include_directories(widelane_ffmpeg SYSTEM PRIVATE ${WIDELANE_AVCODEC_INCLUDE})
target_link_libraries(widelane_ffmpeg PRIVATE ${WIDELANE_AVCODEC} ${WIDELANE_AVUTIL})
set_target_properties(widelane_ffmpeg PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib
  INSTALL_RPATH_USE_LINK_PATH ON)
