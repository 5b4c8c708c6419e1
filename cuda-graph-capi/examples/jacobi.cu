// Solves A x = b by Jacobi's method in one launch: the loop and its test of convergence run on the device.
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cuda_graph.hpp>

namespace cgr = cuda_graph;

constexpr unsigned N = 512, WARP = 32, MOST_ITERATIONS = 10000, KNOWN_ITERATIONS = 2954;
constexpr double TOLERANCE = 0.01, KNOWN_ERROR = 4.988e-3;

struct System {
    const double *a, *b;
    unsigned n;
};

__device__ double warp_sum(double value) {
    for (int lanes = WARP / 2; lanes > 0; lanes /= 2) value += __shfl_xor_sync(0xffffffffu, value, lanes);
    return value;
}

// One iteration, with a warp for each row.
__global__ void sweep(double *next, const double *x, System system) {
    const double *row = system.a + blockIdx.x * system.n;
    double product = 0;
    for (unsigned i = threadIdx.x; i < system.n; i += WARP) product += row[i] * x[i];
    product = warp_sum(product);
    if (threadIdx.x == 0) next[blockIdx.x] = x[blockIdx.x] + (system.b[blockIdx.x] - product) / row[blockIdx.x];
}

// Says whether another iteration is needed. It takes one warp.
__global__ void judge(unsigned *again, const double *next, const double *x, double tolerance, unsigned n) {
    double change = 0;
    for (unsigned i = threadIdx.x; i < n; i += WARP) change += fabs(next[i] - x[i]);
    change = warp_sum(change);
    if (threadIdx.x == 0) *again = change > tolerance;
}

int main() try {
    // The solution of this system is all ones.
    std::vector<double> matrix(N * N, 1);
    for (unsigned i = 0; i < N; i++) matrix[i * N + i] = N + 1;

    cgr::Stream stream;
    cgr::Pool pool;
    const auto a = pool.upload(stream, matrix), b = pool.upload(stream, std::vector<double>(N, 2 * N));
    auto x = pool.alloc<double>(stream, N);
    auto iterations = pool.alloc<unsigned>(stream, 1);
    cgr::Struct<System> system;
    system.set(system->a, a).set(system->b, b)->n = N;

    const auto graph = cgr::Graph::record(0, [&](cgr::Queue &q) {
        auto again = q.scratch<unsigned>(1);
        q.fill(x, 0);
        q.fill(again, 1);
        q.counted_while_loop(again, MOST_ITERATIONS, iterations, [&](cgr::Queue &body) {
            auto next = body.scratch<double>(N);
            body.launch(sweep, {N, WARP}, next, x, system);
            body.launch(judge, {1, WARP}, again, next, x, TOLERANCE, N);
            body.copy(x, next);
        });
    });
    const auto solve = graph.instantiate();

    // The first launch warms up.
    solve.launch(stream);
    stream.synchronize();
    const auto start = std::chrono::steady_clock::now();
    solve.launch(stream);
    const unsigned count = iterations.download(stream)[0];
    const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - start;

    double error = 0;
    for (const double value : x.download(stream)) error += std::abs(value - 1);
    std::printf("%u iterations, error %.3e, in %.1f ms\n", count, error, time.count());
    if (count != KNOWN_ITERATIONS || !(std::abs(error - KNOWN_ERROR) < 1e-6))
        throw std::runtime_error("that is not the expected answer");
} catch (const std::exception &error) {
    std::fprintf(stderr, "FAILED: %s\n", error.what());
    return 1;
}
