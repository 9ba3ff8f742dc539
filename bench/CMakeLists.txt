# The kit comes with the command, which also uses it.
if(NOT WIDELANE_CLI)
  return()
endif()
find_library(WIDELANE_ZSTD NAMES libzstd.a zstd REQUIRED)

foreach(name IN ITEMS cpu link pages store)
  add_executable(bench_${name} ${name}.cpp)
  set_target_properties(bench_${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
  target_link_libraries(bench_${name} PRIVATE widelane_bench_kit)
endforeach()
target_link_libraries(bench_cpu PRIVATE ${WIDELANE_ZSTD})

# The peer comes from PyPI's nvidia-libnvcomp-cu13. Nothing that is installed links it.
file(GLOB nvcomp_hints "${PROJECT_SOURCE_DIR}/.venv/lib/python3*/site-packages/nvidia/libnvcomp")
find_path(WIDELANE_NVCOMP include/nvcomp/ans.h HINTS ${nvcomp_hints})
if(WIDELANE_NVCOMP AND WIDELANE_HAS_CUDA)
  add_executable(bench_nvcomp nvcomp.cpp)
  set_target_properties(bench_nvcomp PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
  target_include_directories(bench_nvcomp SYSTEM PRIVATE ${WIDELANE_NVCOMP}/include)
  target_link_libraries(bench_nvcomp PRIVATE widelane_bench_kit ${WIDELANE_NVCOMP}/lib64/libnvcomp.so.6)
endif()
