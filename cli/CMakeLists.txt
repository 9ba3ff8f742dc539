find_package(CLI11 2.1 REQUIRED)
find_package(nlohmann_json 3.10 REQUIRED)
add_subdirectory(${PROJECT_SOURCE_DIR}/bench/kit kit)

add_executable(widelane_cli
  bench.cpp
  bench_in_python.cpp
  bench_lists.cpp
  bench_print.cpp
  command.cpp
  hand_over.cpp
  inspect.cpp
  main.cpp
  model_commands.cpp
  outputs.cpp
  pack.cpp
  parser.cpp
  pilot.cpp
  plan.cpp
  report_json.cpp
  report_text.cpp
  signals.cpp
  store.cpp
  terminal.cpp
  unpack.cpp)
set_target_properties(widelane_cli PROPERTIES
  OUTPUT_NAME widelane
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set_source_files_properties(parser.cpp PROPERTIES
  COMPILE_DEFINITIONS WIDELANE_VERSION="${PROJECT_VERSION}")
target_link_libraries(widelane_cli
  PRIVATE widelane_bench_kit widelane_core CLI11::CLI11 nlohmann_json::nlohmann_json)

if(WIDELANE_TESTS)
  enable_testing()
  find_package(GTest REQUIRED)
  add_executable(widelane_pack_test
    ${PROJECT_SOURCE_DIR}/tests/cli/pack_test.cpp
    ${PROJECT_SOURCE_DIR}/tests/cli/piece_test.cpp)
  target_link_libraries(widelane_pack_test PRIVATE widelane_core GTest::gtest_main)
  target_compile_definitions(widelane_pack_test
    PRIVATE WIDELANE_GOLDEN_PACKS="${PROJECT_SOURCE_DIR}/tests/golden/packs")
  add_test(NAME pack COMMAND widelane_pack_test)
endif()
