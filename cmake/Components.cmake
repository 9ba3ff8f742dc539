# Decides which components go into the library, and finds the packages that they need. It sets
# `widelane_components` to their names.

set(widelane_known_components core attention collectives calibrated video files plan store)
# The components on which each one rests, besides core.
set(widelane_files_rests_on calibrated)
set(widelane_plan_rests_on attention calibrated collectives files)
set(widelane_store_rests_on ${widelane_plan_rests_on} plan)

set(widelane_asked core)
foreach(component IN LISTS WIDELANE_COMPONENTS)
  if(component STREQUAL "all")
    list(APPEND widelane_asked ${widelane_known_components})
  elseif(component IN_LIST widelane_known_components)
    list(APPEND widelane_asked ${component} ${widelane_${component}_rests_on})
  else()
    message(FATAL_ERROR
      "WIDELANE_COMPONENTS names '${component}'. It takes all, or some of: ${widelane_known_components}")
  endif()
endforeach()
set(widelane_components)
foreach(component IN LISTS widelane_known_components)
  if(component IN_LIST widelane_asked)
    list(APPEND widelane_components ${component})
  endif()
endforeach()
message(STATUS "Widelane components: ${widelane_components}")

if(WIDELANE_PYTHON AND NOT "store" IN_LIST widelane_components)
  message(FATAL_ERROR "The Python package needs the component store")
endif()
if(WIDELANE_TESTS AND NOT widelane_components STREQUAL widelane_known_components)
  message(FATAL_ERROR "The tests need WIDELANE_COMPONENTS=all")
endif()

# Stops with advice unless the variable named `found` is true.
function(widelane_require found component what debian_package)
  if(NOT ${found})
    message(FATAL_ERROR
      "Widelane's component ${component} needs ${what}, which was not found. Install it (on Debian "
      "or Ubuntu: apt install ${debian_package}), or list only the components that you use, as in "
      "-DWIDELANE_COMPONENTS=core. See docs/building.md.")
  endif()
endfunction()

find_package(Threads REQUIRED)
if("calibrated" IN_LIST widelane_components)
  find_package(nlohmann_json 3.10 QUIET)
  widelane_require(nlohmann_json_FOUND calibrated "nlohmann/json 3.10 or later" nlohmann-json3-dev)
endif()
if("video" IN_LIST widelane_components)
  find_path(WIDELANE_NVCODEC_INCLUDE ffnvcodec/nvEncodeAPI.h)
  widelane_require(WIDELANE_NVCODEC_INCLUDE video "nv-codec-headers 11.1 or later" libffmpeg-nvenc-dev)
endif()
if("files" IN_LIST widelane_components)
  # Static, because a wheel may rely on nothing else being installed.
  find_path(WIDELANE_ZLIB_INCLUDE zlib.h)
  find_library(WIDELANE_ZLIB libz.a)
  widelane_require(WIDELANE_ZLIB_INCLUDE files zlib zlib1g-dev)
  widelane_require(WIDELANE_ZLIB files "a static zlib" zlib1g-dev)
endif()
if("store" IN_LIST widelane_components)
  # Only its headers: store/openssl.cpp loads the library on first use.
  find_package(OpenSSL 3.0 QUIET)
  widelane_require(OPENSSL_FOUND store "OpenSSL 3" libssl-dev)
  find_path(WIDELANE_HIREDIS_INCLUDE hiredis/hiredis.h)
  # Static where there is a choice, since its name changes with each release.
  find_library(WIDELANE_HIREDIS NAMES libhiredis.a hiredis)
  widelane_require(WIDELANE_HIREDIS_INCLUDE store hiredis libhiredis-dev)
  widelane_require(WIDELANE_HIREDIS store hiredis libhiredis-dev)
endif()
