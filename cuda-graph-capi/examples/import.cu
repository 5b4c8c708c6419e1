// Imports an existing program unchanged, and times it beside plain launches and a plain capture.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cuda_graph.hpp>

#include "existing_program.cuh"

namespace cgr = cuda_graph;

static void check_cuda(cudaError_t error) {
    if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

// The median time of `run` until the stream is idle, in microseconds.
template <class Run> static double median_time(const cgr::Stream &stream, Run run) {
    std::vector<double> times(301);
    for (double &time : times) {
        const auto begin = std::chrono::steady_clock::now();
        run();
        stream.synchronize();
        time = std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - begin).count();
    }
    std::sort(times.begin(), times.end());
    return times[times.size() / 2];
}

int main() try {
    std::vector<float> wave(N);
    for (unsigned i = 0; i < N; i++) wave[i] = std::sin(0.1f * i);
    cgr::Stream stream;
    cgr::Pool pool;
    const auto signal = pool.upload(stream, wave);
    auto sum = pool.alloc<float>(stream, N);

    // This is all that the import takes. `const` in the function's parameters says that `signal` is only read.
    // The filters may overlap, since each kernel gets all of its memory as arguments.
    const auto graph = cgr::Graph::import_with(0, cgr::Options().set(CGR_OPTION_OVERLAP), filter_bank, sum, signal);
    auto imported = graph.instantiate();

    // What the program would otherwise do.
    auto plain = [&] { check_cuda(filter_bank(stream.raw(), sum.data(), signal.data())); };
    cudaGraph_t capture;
    cudaGraphExec_t captured;
    check_cuda(cudaStreamBeginCapture(stream.raw(), cudaStreamCaptureModeThreadLocal));
    plain();
    check_cuda(cudaStreamEndCapture(stream.raw(), &capture));
    check_cuda(cudaGraphInstantiate(&captured, capture));

    plain();
    const auto expected = sum.download(stream);
    auto report = [&](const char *way, auto run) {
        stream.run([&](cgr::Queue &q) { q.fill(sum, -1); });
        std::printf("%-16s %6.0f us\n", way, median_time(stream, run));
        if (sum.download(stream) != expected) throw std::runtime_error("the results differ");
    };
    report("plain launches", plain);
    report("a plain capture", [&] { check_cuda(cudaGraphLaunch(captured, stream.raw())); });
    report("imported", [&] { imported.launch(stream); });
    std::printf("nodes: %zu to %zu; depth: %zu to %zu\n", size_t(graph.stat(CGR_GRAPH_CAPTURED_NODES)),
                size_t(graph.stat(CGR_GRAPH_NODES)), size_t(graph.stat(CGR_GRAPH_CAPTURED_DEPTH)),
                size_t(graph.stat(CGR_GRAPH_DEPTH)));

    // Unlike the capture, it takes another input with no copy.
    const auto silence = pool.upload(stream, std::vector<float>(N));
    imported.rebind(signal, silence);
    imported.launch(stream);
    if (sum.download(stream) != std::vector<float>(N)) throw std::runtime_error("the new input was not used");
    check_cuda(cudaGraphExecDestroy(captured));
    check_cuda(cudaGraphDestroy(capture));
} catch (const std::exception &error) {
    std::fprintf(stderr, "FAILED: %s\n", error.what());
    return 1;
}
