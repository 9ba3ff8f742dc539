add_library(widelane_bench_kit STATIC race.cpp rig.cpp sample.cpp)
target_include_directories(widelane_bench_kit PUBLIC ..)
target_link_libraries(widelane_bench_kit PUBLIC widelane_core)
