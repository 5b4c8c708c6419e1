// The benchmark's row `replay`, from C++: the host's time to launch a graph of one node, beside raw CUDA's.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cuda_graph.hpp>

namespace cgr = cuda_graph;

constexpr unsigned ROUNDS = 400, BATCH = 50;

__global__ void count(unsigned *launches) { ++*launches; }

static void check_cuda(cudaError_t error) {
    if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

// The mean time of one of a batch of launches, in microseconds.
template <class Launch> static double time_batch(const cgr::Stream &stream, Launch launch) {
    stream.synchronize();
    const auto begin = std::chrono::steady_clock::now();
    for (unsigned i = 0; i < BATCH; i++) launch();
    return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - begin).count() / BATCH;
}

static double median(std::vector<double> times) {
    std::sort(times.begin(), times.end());
    return times[times.size() / 2];
}

int main() try {
    cgr::Stream stream;
    auto launches = cgr::Pool().upload(stream, std::vector<unsigned>{0});
    const auto graph = cgr::Graph::record(0, [&](cgr::Queue &q) { q.launch(count, {1, 1}, launches); });
    const auto exec = graph.instantiate();
    const cudaStream_t raw_stream = stream.raw();
    cudaGraph_t raw_graph;
    cudaGraphExec_t raw_exec;
    check_cuda(cudaStreamBeginCapture(raw_stream, cudaStreamCaptureModeThreadLocal));
    count<<<1, 1, 0, raw_stream>>>(launches.data());
    check_cuda(cudaStreamEndCapture(raw_stream, &raw_graph));
    check_cuda(cudaGraphInstantiate(&raw_exec, raw_graph));

    std::vector<double> ours, raw;
    for (unsigned round = 0; round < ROUNDS; round++) {
        ours.push_back(time_batch(stream, [&] { exec.launch(stream); }));
        raw.push_back(time_batch(stream, [&] { check_cuda(cudaGraphLaunch(raw_exec, raw_stream)); }));
    }
    if (launches.download(stream)[0] != 2 * ROUNDS * BATCH) throw std::runtime_error("a launch was lost");
    const double ratio = median(ours) / median(raw);
    std::printf("replay from C++: %.3f us, raw %.3f us, ratio %.3f, target at most 1.10%s\n", median(ours), median(raw),
                ratio, ratio > 1.10 ? ": MISSED" : "");
    check_cuda(cudaGraphExecDestroy(raw_exec));
    check_cuda(cudaGraphDestroy(raw_graph));
} catch (const std::exception &error) {
    std::fprintf(stderr, "FAILED: %s\n", error.what());
    return 1;
}
