find_package(GTest REQUIRED)

add_executable(widelane_test
  attention_test.cpp
  batch_test.cpp
  bounded_test.cpp
  calibrated_test.cpp
  choice_test.cpp
  conformance_test.cpp
  damage_test.cpp
  disk_test.cpp
  fixed_test.cpp
  index_test.cpp
  jobs_test.cpp
  link_test.cpp
  names_test.cpp
  pages_test.cpp
  plan_test.cpp
  pool_test.cpp
  samples.cpp
  soak_test.cpp
  socket_test.cpp
  store_test.cpp)
if(WIDELANE_HAS_CUDA)
  target_sources(widelane_test PRIVATE streams_test.cpp transfer_test.cpp)
endif()
if(TARGET widelane_ffmpeg)
  target_sources(widelane_test PRIVATE live_test.cpp nvenc_test.cpp video_test.cpp)
  add_library(nvenc_stand_in MODULE nvenc_stand_in.cpp)
  target_include_directories(nvenc_stand_in PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_include_directories(nvenc_stand_in SYSTEM PRIVATE ${WIDELANE_NVCODEC_INCLUDE})
  target_compile_definitions(nvenc_stand_in PRIVATE WIDELANE_FFMPEG_MODULE="$<TARGET_FILE:widelane_ffmpeg>")
  target_link_libraries(nvenc_stand_in PRIVATE ${CMAKE_DL_LIBS})
  set_target_properties(nvenc_stand_in PROPERTIES
    CXX_VISIBILITY_PRESET default LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
  add_dependencies(widelane_test nvenc_stand_in)
endif()
set_target_properties(widelane_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
target_compile_options(widelane_test PRIVATE -O1) # Halves the time to compile.
target_include_directories(widelane_test PRIVATE ${PROJECT_SOURCE_DIR}/bench)
target_link_libraries(widelane_test PRIVATE widelane_core GTest::gtest_main)

# These need a process of their own, whose main() sets CUDA up for several ranks on one GPU.
add_executable(widelane_collectives_test collectives_faults_test.cpp collectives_test.cpp samples.cpp)
set_target_properties(widelane_collectives_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
target_compile_options(widelane_collectives_test PRIVATE -O1)
target_include_directories(widelane_collectives_test PRIVATE ${PROJECT_SOURCE_DIR}/bench)
target_link_libraries(widelane_collectives_test PRIVATE widelane_core GTest::gtest)

# Every test that needs a GPU has that word in its name, and shows as skipped without one.
# Golden files are found from the root of the project.
add_test(NAME cpu COMMAND widelane_test --gtest_filter=-*Gpu*:On/Nvenc.* WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
if(TARGET nvenc_stand_in)
  # These take as long as all the rest.
  add_test(NAME nvenc COMMAND widelane_test --gtest_filter=On/Nvenc.*-*Gpu* WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(nvenc PROPERTIES COST 1)
endif()
set_tests_properties(cpu PROPERTIES COST 1)
add_test(NAME gpu COMMAND widelane_test --gtest_filter=*Gpu* WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
add_test(NAME collectives COMMAND widelane_collectives_test --gtest_filter=-*Gpu*)
add_test(NAME collectives_gpu COMMAND widelane_collectives_test --gtest_filter=*Gpu*)
set_tests_properties(gpu collectives_gpu PROPERTIES SKIP_REGULAR_EXPRESSION "PASSED  \\] 0 tests.\n\\[  SKIPPED")

foreach(level IN ITEMS avx2 avx512)
  if(TARGET widelane_${level})
    add_test(NAME ${level}_keeps_to_itself
      COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check_symbols.sh ${CMAKE_NM} ${level} $<TARGET_OBJECTS:widelane_${level}>
      COMMAND_EXPAND_LISTS)
  endif()
endforeach()
