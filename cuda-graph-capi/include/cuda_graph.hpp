// cuda-graph for C++17, over the C library of cuda_graph.h, whose comments give each call's exact terms.
// SPDX-License-Identifier: MIT OR Apache-2.0
//
//   cuda_graph::Stream stream;
//   cuda_graph::Pool pool;
//   auto x = pool.upload(stream, std::vector<float>(1024, 1)), y = pool.alloc<float>(stream, 1024);
//   auto exec = cuda_graph::Graph::record(0, [&](cuda_graph::Queue &q) {
//       q.launch(scale, {4, 256}, y, x, 2.0f);  // __global__ void scale(float *y, const float *x, float by)
//   }).instantiate();
//   exec.launch(stream);
//
// Errors     A failure throws cuda_graph::Error. What your own lambda throws is carried around the C library, and
//            thrown again by the call that ran the lambda. If it threw because a CUDA call broke a capture,
//            cgr_error_message() gives the cause.
// Ownership  Each object owns one C handle, which get() lends. It can be moved and not copied, and may be destroyed
//            at any time: graphs and running work keep alive what they use.
// Access     A `const T *` parameter reads its buffer, and a `T *` parameter writes it. Edges follow from that.
#ifndef CUDA_GRAPH_HPP
#define CUDA_GRAPH_HPP

#if __cplusplus < 201703L && !(defined(_MSVC_LANG) && _MSVC_LANG >= 201703L)
#error "cuda_graph.hpp needs C++17: compile with -std=c++17, or use cuda_graph.h"
#endif

#include "cuda_graph/graph.hpp"

#endif
