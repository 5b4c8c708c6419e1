# What find_package(cuda-graph) reads. It defines cuda-graph::cuda-graph and cuda-graph::cuda-graph-static.
if(TARGET cuda-graph::cuda-graph)
  return()
endif()

# Every path is relative to this file, so that the prefix can be moved.
get_filename_component(_cuda_graph_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)

add_library(cuda-graph::cuda-graph SHARED IMPORTED)
set_target_properties(cuda-graph::cuda-graph PROPERTIES
  IMPORTED_LOCATION "${_cuda_graph_prefix}/lib/@SONAME@"
  IMPORTED_SONAME "@SONAME@"
  INTERFACE_INCLUDE_DIRECTORIES "${_cuda_graph_prefix}/include")

add_library(cuda-graph::cuda-graph-static STATIC IMPORTED)
set_target_properties(cuda-graph::cuda-graph-static PROPERTIES
  IMPORTED_LOCATION "${_cuda_graph_prefix}/lib/@ARCHIVE@"
  INTERFACE_INCLUDE_DIRECTORIES "${_cuda_graph_prefix}/include"
  INTERFACE_LINK_DIRECTORIES [==[@LINK_DIRECTORIES@]==]
  INTERFACE_LINK_LIBRARIES [==[@LINK_LIBRARIES@]==])

# cuda_graph.hpp needs C++17. CMake refuses a feature of a language that the project lacks, as one in plain C does.
set_property(TARGET cuda-graph::cuda-graph cuda-graph::cuda-graph-static PROPERTY INTERFACE_COMPILE_FEATURES
  "$<$<BOOL:$<CXX_COMPILER_ID>>:cxx_std_17>")
if(NOT CMAKE_VERSION VERSION_LESS 3.18)
  set_property(TARGET cuda-graph::cuda-graph cuda-graph::cuda-graph-static APPEND PROPERTY INTERFACE_COMPILE_FEATURES
    "$<$<BOOL:$<CUDA_COMPILER_ID>>:cuda_std_17>")
endif()

unset(_cuda_graph_prefix)
