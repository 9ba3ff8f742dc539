cmake_minimum_required(VERSION 3.22)
project(RoundTrip LANGUAGES CXX)

if(NOT TARGET Widelane::widelane)
  find_package(Widelane 0.1 REQUIRED)
endif()

add_executable(round_trip round_trip.cpp)
target_link_libraries(round_trip PRIVATE Widelane::widelane)
