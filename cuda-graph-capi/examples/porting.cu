// Ports the solver of heat.cuh step by step, as docs/porting.md describes. Each way is checked and timed.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cuda_graph.hpp>

#include "heat.cuh"

namespace cgr = cuda_graph;

constexpr float TOLERANCE = 1e-6f;
constexpr unsigned MOST_TURNS = 10000, STEPS = 200;

static void check_cuda(cudaError_t error) {
    if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

__global__ void judge(unsigned *again, const float *change) { *again = *change > TOLERANCE; }

int main() try {
    // The program keeps its own memory, and lends it to the library.
    float *raw_u, *raw_change, *raw_source;
    check_cuda(cudaMalloc(&raw_u, CELLS * sizeof(float)));
    check_cuda(cudaMalloc(&raw_change, sizeof(float)));
    check_cuda(cudaMalloc(&raw_source, CELLS * sizeof(float)));
    auto u = cgr::Buffer<float>::wrap(0, raw_u, CELLS), change = cgr::Buffer<float>::wrap(0, raw_change, 1);
    auto source = cgr::Buffer<float>::wrap(0, raw_source, CELLS);
    const cgr::Stream stream;
    const cudaStream_t raw_stream = stream.raw();

    // Without this, the plain code would give its temporary back to the system at every wait.
    cudaMemPool_t pool;
    uint64_t kept = UINT64_MAX;
    check_cuda(cudaDeviceGetDefaultMemPool(&pool, 0));
    check_cuda(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &kept));

    // Prints the median time of `run` from a cold plate. It must leave what the first way since `expected.clear()` did.
    std::vector<float> expected;
    auto report = [&](const char *way, auto run) {
        std::vector<double> times(11);
        std::vector<float> result(CELLS);
        for (double &time : times) {
            check_cuda(cudaMemset(raw_u, 0, CELLS * sizeof(float)));
            warm<<<SIDE, SIDE>>>(raw_source, 0);
            check_cuda(cudaDeviceSynchronize());
            const auto begin = std::chrono::steady_clock::now();
            run();
            check_cuda(cudaMemcpy(result.data(), raw_u, CELLS * sizeof(float), cudaMemcpyDeviceToHost));
            time = std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - begin).count();
            if (expected.empty()) expected = result;
            if (result != expected || !(result[CELLS / 2] > 0)) throw std::runtime_error("the results differ");
        }
        std::sort(times.begin(), times.end());
        std::printf("%-38s %6.2f ms\n", way, times[times.size() / 2]);
    };
    auto until_settled = [&](auto turn) {
        return [=] {
            float last = 0;
            do {
                turn();
                check_cuda(cudaMemcpy(&last, raw_change, sizeof last, cudaMemcpyDeviceToHost));
            } while (last > TOLERANCE);
        };
    };

    std::puts("Solving until the plate has settled");
    auto plain = [&] { check_cuda(relax(raw_stream, raw_u, raw_change, raw_source)); };
    report("plain launches", until_settled(plain));

    cudaGraph_t raw_graph;
    cudaGraphExec_t raw_exec;
    check_cuda(cudaStreamBeginCapture(raw_stream, cudaStreamCaptureModeThreadLocal));
    plain();
    check_cuda(cudaStreamEndCapture(raw_stream, &raw_graph));
    check_cuda(cudaGraphInstantiate(&raw_exec, raw_graph));
    report("a raw capture", until_settled([&] { check_cuda(cudaGraphLaunch(raw_exec, raw_stream)); }));
    check_cuda(cudaGraphExecDestroy(raw_exec));
    check_cuda(cudaGraphDestroy(raw_graph));

    const auto captured =
        cgr::Graph::capture(stream, [&](cgr::Queue &q) { q.foreign(relax, u, change, source); }).instantiate();
    report("a capture", until_settled([&] { captured.launch(stream); }));

    const auto turn = cgr::Graph::import(0, relax, u, change, source);
    const auto imported = turn.instantiate();
    report("an import", until_settled([&] { imported.launch(stream); }));

    const auto solve = cgr::Graph::record(0, [&](cgr::Queue &q) {
        auto again = q.scratch<unsigned>(1);
        q.fill(again, 1);
        q.while_loop(again, MOST_TURNS, [&](cgr::Queue &body) {
            body.child(turn);
            body.launch(judge, {1, 1}, again, change);
        });
    }).instantiate();
    report("a loop on the device", [&] { solve.launch(stream); });

    std::printf("\n%u steps, each with another time as a kernel's argument\n", STEPS);
    expected.clear();
    auto in_time = [](auto step) {
        return [=] {
            for (unsigned i = 0; i < STEPS; i++) step(0.1f * i);
        };
    };
    auto plain_step = [&](float time) {
        warm<<<SIDE, SIDE, 0, raw_stream>>>(raw_source, time);
        plain();
    };
    report("plain launches", in_time(plain_step));

    const cgr::Manager manager(0, 1);
    report("a manager, with the import as a child", in_time([&](float time) {
        manager.run("step", stream, [&](cgr::Queue &q) {
            q.launch(warm, {SIDE, SIDE}, source, time);
            q.child(turn);
        });
    }));

    stream.synchronize();
    for (float *memory : {raw_u, raw_change, raw_source}) check_cuda(cudaFree(memory));
} catch (const std::exception &error) {
    std::fprintf(stderr, "FAILED: %s\n", error.what());
    return 1;
}
