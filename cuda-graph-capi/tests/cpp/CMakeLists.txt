cmake_minimum_required(VERSION 3.16)
project(cuda-graph-tests LANGUAGES CXX)

# The library must raise this to what its header needs.
set(CMAKE_CXX_STANDARD 11)

if(NOT CMAKE_VERSION VERSION_LESS 3.19)
  foreach(range 0.1...0.1.9 0.1...<0.2 99...100)
    find_package(cuda-graph ${range} QUIET)
    if(cuda-graph_FOUND)
      message(FATAL_ERROR "${cuda-graph_VERSION} was found for ${range}")
    endif()
  endforeach()
  find_package(cuda-graph 0.1...<99 REQUIRED)
endif()
find_package(cuda-graph 0.2.0 REQUIRED)
find_package(Threads REQUIRED)
link_libraries(Threads::Threads)

add_library(tests OBJECT main.cpp memory.cpp steps.cpp graphs.cpp porting.cpp)
target_compile_definitions(tests PRIVATE SIMULATOR)
target_compile_options(tests PRIVATE -pedantic -Wall -Wextra -Wshadow -Werror)
target_link_libraries(tests PRIVATE cuda-graph::cuda-graph)

add_executable(cpp-shared $<TARGET_OBJECTS:tests>)
target_link_libraries(cpp-shared PRIVATE cuda-graph::cuda-graph)

add_executable(cpp-static $<TARGET_OBJECTS:tests>)
target_link_libraries(cpp-static PRIVATE cuda-graph::cuda-graph-static)

# It has no include folder of its own, so it shows that the target brings one.
add_executable(well-typed ill_typed.cpp)
target_compile_features(well-typed PRIVATE cxx_std_20)
target_link_libraries(well-typed PRIVATE cuda-graph::cuda-graph)
