find_package(Python 3.10 REQUIRED
  COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(widelane_python STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN widelane
  native/attention.cpp native/batch.cpp native/calibrated.cpp native/collectives.cpp native/dlpack.cpp native/files.cpp native/link.cpp
  native/module.cpp native/owners.cpp native/plan.cpp native/pool.cpp native/store.cpp native/torch_allocator.cpp native/video.cpp)
# nanobind's own sources are compiled here too, and are not ours to keep free of warnings.
foreach(runtime IN ITEMS nanobind-static nanobind-static-abi3)
  if(TARGET ${runtime})
    target_compile_options(${runtime} PRIVATE -w)
  endif()
endforeach()
set_target_properties(widelane_python PROPERTIES OUTPUT_NAME _native)
target_compile_definitions(widelane_python PRIVATE WIDELANE_VERSION="${PROJECT_VERSION}")
target_link_libraries(widelane_python PRIVATE widelane_core)
# The process may hold another CUDA runtime, such as torch's. Ours must not meet it.
# Nor must the C++ runtime that a release wheel links statically, so only the entry point is exported.
target_link_options(widelane_python PRIVATE LINKER:--version-script,${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

install(TARGETS widelane_python DESTINATION widelane COMPONENT wheel EXCLUDE_FROM_ALL)
if(TARGET widelane_ffmpeg)
  install(TARGETS widelane_ffmpeg DESTINATION widelane COMPONENT wheel EXCLUDE_FROM_ALL)
endif()
if(WIDELANE_THIRD_PARTY_LICENSES) # A folder that scripts/dist fills.
  install(DIRECTORY ${WIDELANE_THIRD_PARTY_LICENSES}/ DESTINATION "${SKBUILD_METADATA_DIR}/licenses/third-party"
    COMPONENT wheel EXCLUDE_FROM_ALL)
endif()
if(WIDELANE_CLI)
  install(TARGETS widelane_cli DESTINATION "${SKBUILD_SCRIPTS_DIR}" COMPONENT wheel EXCLUDE_FROM_ALL)
endif()
