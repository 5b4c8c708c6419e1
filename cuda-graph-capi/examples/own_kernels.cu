// A program with its own kernels, memory, stream and copy of the CUDA runtime uses the library.
#include <cuda_graph.h>
#include <cuda_runtime.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

#define CHECK(condition) check(condition, #condition, __LINE__)
#define OK(call) CHECK((call) == CGR_OK)
#define CUDA(call) CHECK((call) == cudaSuccess)

static void check(bool holds, const char *text, int line) {
    if (holds) return;
    std::fprintf(stderr, "line %d: FAILED: %s\ncuda-graph says: %s\nCUDA says: %s\n", line, text,
                 cgr_error_message(), cudaGetErrorString(cudaGetLastError()));
    std::exit(1);
}

constexpr unsigned BLOCKS = 8, THREADS = 128, N = BLOCKS * THREADS;

template <typename T> __global__ void scale(T *x, T by) { x[blockIdx.x * blockDim.x + threadIdx.x] *= by; }

__global__ void add(unsigned *x, unsigned term) { x[blockIdx.x * blockDim.x + threadIdx.x] += term; }

struct Model {
    cudaStream_t stream;
    unsigned *x;
    cgr_buffer *buffer;
    cgr_kernel *scale;
    unsigned factor, term;
    bool freed;
};

// x = x * factor + term, with one kernel going in by each way.
static int32_t step(cgr_queue *queue, void *user) {
    Model &m = *static_cast<Model *>(user);
    // By handle: the manager sees the arguments, and patches those that change.
    cgr_arg_buffer(queue, m.buffer, CGR_WRITE);
    cgr_arg_value(queue, &m.factor, sizeof m.factor);
    cgr_launch(queue, m.scale, BLOCKS, 1, 1, THREADS, 1, 1, 0);
    // As foreign work: the launch stays as it was written.
    cgr_use_buffer(queue, m.buffer, CGR_WRITE);
    auto launch = [](cudaStream_t stream, void *user) -> int32_t {
        Model &m = *static_cast<Model *>(user);
        add<<<BLOCKS, THREADS, 0, stream>>>(m.x, m.term);
        return cudaGetLastError();
    };
    return cgr_foreign(queue, 0, launch, user);
}

// In a capture, a launch on the program's own stream needs nothing more.
static int32_t add_one_then_step(cgr_queue *queue, void *user) {
    Model &m = *static_cast<Model *>(user);
    add<<<BLOCKS, THREADS, 0, m.stream>>>(m.x, 1);
    CUDA(cudaGetLastError());
    return step(queue, user);
}

static void free_model(void *user) {
    Model &m = *static_cast<Model *>(user);
    CUDA(cudaFree(m.x));
    m.freed = true;
}

int main() {
    Model m{};
    std::vector<unsigned> expected(N), actual(N);
    for (unsigned i = 0; i < N; i++) expected[i] = i;
    const size_t bytes = N * sizeof(unsigned);
    CUDA(cudaStreamCreate(&m.stream));
    CUDA(cudaMalloc(&m.x, bytes));
    CUDA(cudaMemcpyAsync(m.x, expected.data(), bytes, cudaMemcpyHostToDevice, m.stream));
    auto check_step = [&](unsigned first_add) {
        for (unsigned &x : expected) x = (x + first_add) * m.factor + m.term;
        CUDA(cudaMemcpyAsync(actual.data(), m.x, bytes, cudaMemcpyDeviceToHost, m.stream));
        CUDA(cudaStreamSynchronize(m.stream));
        CHECK(actual == expected);
    };

    // Only this program's runtime knows the address. Any runtime takes the handle.
    void *address = reinterpret_cast<void *>(scale<unsigned>);
    cudaKernel_t handle;
    CHECK(cgr_kernel_wrap(0, static_cast<cudaKernel_t>(address), &m.scale) == CGR_INVALID_ARGUMENT);
    CUDA(cudaGetKernel(&handle, static_cast<const void *>(address)));
    OK(cgr_kernel_wrap(0, handle, &m.scale));

    cgr_stream *stream;
    OK(cgr_stream_wrap(m.stream, &stream));
    OK(cgr_buffer_wrap(0, m.x, bytes, free_model, &m, &m.buffer));

    m.factor = 3, m.term = 5;
    OK(cgr_stream_run(stream, step, &m));
    check_step(0);

    cgr_manager *manager;
    OK(cgr_manager_create(0, 8, &manager));
    for (unsigned i = 0; i < 10; i++) {
        cgr_outcome outcome;
        m.factor = 2 * i + 1, m.term = 100 + i;
        OK(cgr_manager_run(manager, "step", 4, stream, step, &m, &outcome));
        check_step(0);
        CHECK(outcome == (i == 0 ? CGR_OUTCOME_BUILT : CGR_OUTCOME_PATCHED));
    }
    OK(cgr_manager_destroy(manager));

    cgr_graph *graph;
    cgr_exec *exec;
    OK(cgr_graph_capture(stream, add_one_then_step, &m, &graph));
    OK(cgr_exec_create(graph, &exec));
    OK(cgr_graph_destroy(graph));
    OK(cgr_buffer_destroy(m.buffer));
    OK(cgr_kernel_destroy(m.scale));
    for (int i = 0; i < 3; i++) {
        OK(cgr_collect(0));
        CHECK(!m.freed);
        OK(cgr_exec_launch(exec, stream));
        check_step(1);
    }
    OK(cgr_exec_destroy(exec));
    OK(cgr_stream_synchronize(stream));
    OK(cgr_collect(0));
    CHECK(m.freed);

    OK(cgr_stream_destroy(stream));
    CUDA(cudaStreamDestroy(m.stream));
    std::puts("the program's own kernels gave the right answer eagerly, managed and captured");
}
