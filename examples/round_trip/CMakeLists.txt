cmake_minimum_required(VERSION 3.22)
project(RoundTrip LANGUAGES CXX)

if(NOT TARGET Widelane::core)
  find_package(Widelane 0.2 REQUIRED COMPONENTS core)
endif()

add_executable(round_trip round_trip.cpp)
target_link_libraries(round_trip PRIVATE Widelane::core)
