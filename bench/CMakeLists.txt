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
