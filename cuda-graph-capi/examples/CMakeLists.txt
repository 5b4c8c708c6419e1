# cmake -S . -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build
cmake_minimum_required(VERSION 3.18)
project(cuda-graph-examples LANGUAGES CXX CUDA)

find_package(cuda-graph 0.2.0 REQUIRED)

foreach(example jacobi import own_kernels porting)
  add_executable(${example} ${example}.cu)
  target_link_libraries(${example} PRIVATE cuda-graph::cuda-graph)
endforeach()
