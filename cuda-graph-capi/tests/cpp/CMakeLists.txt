cmake_minimum_required(VERSION 3.16)
project(cuda-graph-tests LANGUAGES CXX)

find_package(cuda-graph 0.2.0 REQUIRED)
find_package(Threads REQUIRED)
link_libraries(Threads::Threads)

add_library(tests OBJECT main.cpp memory.cpp steps.cpp graphs.cpp)
target_compile_features(tests PRIVATE cxx_std_17)
target_compile_definitions(tests PRIVATE SIMULATOR)
target_compile_options(tests PRIVATE -pedantic -Wall -Wextra -Wshadow -Werror)
target_include_directories(tests PRIVATE $<TARGET_PROPERTY:cuda-graph::cuda-graph,INTERFACE_INCLUDE_DIRECTORIES>)

add_executable(cpp-shared $<TARGET_OBJECTS:tests>)
target_link_libraries(cpp-shared PRIVATE cuda-graph::cuda-graph)

add_executable(cpp-static $<TARGET_OBJECTS:tests>)
target_link_libraries(cpp-static PRIVATE cuda-graph::cuda-graph-static)

# It has no include folder of its own, so it shows that the target brings one.
add_executable(well-typed ill_typed.cpp)
target_compile_features(well-typed PRIVATE cxx_std_20)
target_link_libraries(well-typed PRIVATE cuda-graph::cuda-graph)
