// Imports calls of NVIDIA's libraries, and compares each graph with the eager calls. It needs a GPU and a whole
// toolkit:
//   nvcc -std=c++17 libraries.cu -lcuda_graph -lcublas -lcufft -lcusolver
#include <cublas_v2.h>
#include <cufft.h>
#include <cusolverDn.h>
#include <thrust/execution_policy.h>
#include <thrust/fill.h>
#include <thrust/transform.h>

#include <cstdio>
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_reduce.cuh>
#include <cub/device/device_scan.cuh>
#include <cuda_graph.hpp>
#include <random>

using namespace cuda_graph;

constexpr int N = 1 << 14, SIDE = 128, ROUNDS = 20;

#define OK(call) expect((call) == 0, #call)

static void expect(bool holds, const std::string &what) {
    if (!holds) throw std::runtime_error(what);
}

// Two arrays of N floats, on which work is `work(stream, out, in)`.
struct Rig {
    Stream stream;
    Pool pool;
    Buffer<float> in = pool.alloc<float>(stream, N), out = pool.alloc<float>(stream, N);
    std::mt19937 random;

    void new_input() {
        std::vector<float> values(N);
        for (float &value : values) value = float(random() % 16);
        stream.run([&](Queue &q) { q.upload(in, values), q.fill(out, 0); });
    }

    template <class Work> void run_eagerly(Work &work) {
        stream.run([&](Queue &q) { q.foreign(work, out, in); });
    }

    // Every other import asks for overlap, and has it checked.
    template <class Work> void imports_each_time(const char *name, Work work) {
        new_input();
        run_eagerly(work);
        int unvouched = 0;
        for (int round = 0; round < ROUNDS; round++) {
            new_input();
            Options options;
            options.stream(stream);
            try {
                Graph::import_with(0, options, work, out, in);
                unvouched++;
            } catch (const Error &error) {
                expect(error.status() == CGR_VARIES, error.what());
            }
            options.set(CGR_OPTION_SAME_WORK).set(CGR_OPTION_OVERLAP, round % 2).set(CGR_OPTION_CHECK_OVERLAP);
            const auto exec = Graph::import_with(0, options, work, out, in).instantiate();
            exec.launch(stream);
            const auto replayed = out.download(stream);
            stream.run([&](Queue &q) { q.fill(out, 0); });
            run_eagerly(work);
            expect(replayed == out.download(stream) && replayed != std::vector<float>(N), "the results differ");
        }
        std::printf("%s: %d imports equal the eager results; %d import without CGR_OPTION_SAME_WORK\n", name, ROUNDS,
                    unvouched);
    }

    // The check must refuse overlap and name `kernel`, and a plain import must be right.
    template <class Work> void cannot_overlap(const char *name, const char *kernel, Work work) {
        new_input();
        run_eagerly(work);
        new_input();
        Options options;
        options.stream(stream).set(CGR_OPTION_SAME_WORK);
        const auto exec = Graph::import_with(0, options, work, out, in).instantiate();
        try {
            Graph::import_with(0, options.set(CGR_OPTION_OVERLAP).set(CGR_OPTION_CHECK_OVERLAP), work, out, in);
            expect(false, "the overlap passed its check");
        } catch (const Error &error) {
            const std::string text = error.what();
            expect(text.find("cannot overlap") != text.npos && text.find(kernel) != text.npos, text);
            std::printf("%s: %s\n", name, error.what());
        }
        exec.launch(stream);
        const auto replayed = out.download(stream);
        run_eagerly(work);
        expect(replayed == out.download(stream), "the results differ");
    }
};

// Memory that the code holds itself.
template <class T> static std::shared_ptr<T> held(size_t count) {
    T *memory = nullptr;
    OK(cudaMalloc(&memory, count * sizeof(T)));
    return {memory, cudaFree};
}

template <class T> static T *temporary(size_t count, cudaStream_t stream) {
    T *memory = nullptr;
    OK(cudaMallocAsync(&memory, count * sizeof(T), stream));
    return memory;
}

// Seven bytes of padding follow `shift`.
struct Blend {
    char shift;
    double weight;
    __device__ float operator()(float a, float b) const { return float(weight * a + b + shift); }
};

static void thrust_in_a_loop(Rig &rig) {
    rig.imports_each_time("Thrust", [](cudaStream_t stream, float *out, const float *in) {
        const auto policy = thrust::cuda::par_nosync.on(stream);
        for (int turn = 0; turn < 8; turn++) {
            float *negated = temporary<float>(N, stream);
            thrust::transform(policy, in, in + N, negated, cuda::std::negate<float>());
            thrust::transform(policy, out, out + N, negated, out, Blend{char(turn), 0.5});
            thrust::fill_n(policy, negated, N / 2, 1.0f);
            thrust::transform(policy, out, out + N, negated, out, cuda::std::plus<float>());
            OK(cudaFreeAsync(negated, stream));
        }
    });
}

static void cub_sorts_scans_and_reduces(Rig &rig) {
    rig.imports_each_time("CUB", [](cudaStream_t stream, float *out, const float *in) {
        auto with_workspace = [&](auto call) {
            size_t bytes = 0;
            OK(call(nullptr, bytes));
            char *workspace = temporary<char>(bytes, stream);
            OK(call(workspace, bytes));
            OK(cudaFreeAsync(workspace, stream));
        };
        float *sorted = temporary<float>(N, stream);
        with_workspace(
            [&](void *w, size_t &n) { return cub::DeviceRadixSort::SortKeys(w, n, in, sorted, N, 0, 32, stream); });
        with_workspace([&](void *w, size_t &n) { return cub::DeviceScan::InclusiveSum(w, n, sorted, out, N, stream); });
        with_workspace([&](void *w, size_t &n) { return cub::DeviceReduce::Sum(w, n, in, out, N, stream); });
        OK(cudaFreeAsync(sorted, stream));
    });
}

// This and the next are bound to a stream through their handles.
static void cufft_there_and_back(Rig &rig) {
    cufftHandle plan;
    OK(cufftPlan2d(&plan, SIDE, SIDE / 2, CUFFT_C2C));
    OK(cufftSetStream(plan, rig.stream.raw()));
    rig.imports_each_time("cuFFT", [&](cudaStream_t stream, float *out, const float *in) {
        auto *spectrum = temporary<cufftComplex>(N / 2, stream);
        OK(cufftExecC2C(plan, reinterpret_cast<cufftComplex *>(const_cast<float *>(in)), spectrum, CUFFT_FORWARD));
        OK(cufftExecC2C(plan, spectrum, reinterpret_cast<cufftComplex *>(out), CUFFT_INVERSE));
        OK(cudaFreeAsync(spectrum, stream));
    });
    OK(cufftDestroy(plan));
}

__global__ void make_definite(float *matrix, const float *in) {
    const int row = blockIdx.x, column = threadIdx.x;
    matrix[row * SIDE + column] = in[row * SIDE + column] + in[column * SIDE + row] + (row == column ? 32 * SIDE : 0);
}

static void cusolver_factors_and_solves(Rig &rig) {
    cusolverDnHandle_t solver;
    int floats = 0;
    const auto lower = CUBLAS_FILL_MODE_LOWER;
    OK(cusolverDnCreate(&solver));
    OK(cusolverDnSetStream(solver, rig.stream.raw()));
    OK(cusolverDnSpotrf_bufferSize(solver, lower, SIDE, nullptr, SIDE, &floats));
    rig.imports_each_time("cuSOLVER", [&](cudaStream_t stream, float *out, const float *in) {
        float *matrix = temporary<float>(N, stream), *workspace = temporary<float>(floats + 1, stream);
        int *info = temporary<int>(1, stream);
        make_definite<<<SIDE, SIDE, 0, stream>>>(matrix, in);
        OK(cudaMemcpyAsync(out, in, N * sizeof(float), cudaMemcpyDefault, stream));
        OK(cusolverDnSpotrf(solver, lower, SIDE, matrix, SIDE, workspace, floats, info));
        OK(cusolverDnSpotrs(solver, lower, SIDE, SIDE, matrix, SIDE, out, SIDE, info));
        for (void *memory : {(void *)matrix, (void *)workspace, (void *)info}) OK(cudaFreeAsync(memory, stream));
    });
    OK(cusolverDnDestroy(solver));
}

__global__ void twice(float *y, const float *x) {
    y[blockIdx.x * SIDE + threadIdx.x] = 2 * x[blockIdx.x * SIDE + threadIdx.x];
}

__global__ void sample(float *y, cudaTextureObject_t texture) {
    y[blockIdx.x * SIDE + threadIdx.x] = tex1Dfetch<float>(texture, blockIdx.x * SIDE + threadIdx.x);
}

static void kernels_share_a_texture(Rig &rig) {
    const auto image = held<float>(N);
    cudaResourceDesc resource{};
    resource.resType = cudaResourceTypeLinear;
    resource.res.linear = {image.get(), cudaCreateChannelDesc<float>(), N * sizeof(float)};
    const cudaTextureDesc description{};
    cudaTextureObject_t texture;
    OK(cudaCreateTextureObject(&texture, &resource, &description, nullptr));
    rig.cannot_overlap("a texture", "\"sample\"", [&](cudaStream_t stream, float *out, const float *in) {
        twice<<<SIDE, SIDE, 0, stream>>>(image.get(), in);
        sample<<<SIDE, SIDE, 0, stream>>>(out, texture);
    });
    OK(cudaDestroyTextureObject(texture));
}

static void cublas_takes_arrays_of_pointers(Rig &rig) {
    constexpr int BATCH = 4, ROWS = SIDE / 2;
    const auto factors = held<float>(N), products = held<float>(N);
    const auto table = held<float *>(2 * BATCH);
    float *pointers[2 * BATCH];
    for (int i = 0; i < BATCH; i++)
        pointers[i] = factors.get() + i * ROWS * ROWS, pointers[BATCH + i] = products.get() + i * ROWS * ROWS;
    OK(cudaMemcpy(table.get(), pointers, sizeof pointers, cudaMemcpyDefault));
    cublasHandle_t blas;
    OK(cublasCreate(&blas));
    OK(cublasSetStream(blas, rig.stream.raw()));
    rig.cannot_overlap("batched cuBLAS", "\"twice\"", [&](cudaStream_t stream, float *out, const float *in) {
        const float one = 1, zero = 0;
        twice<<<SIDE, SIDE, 0, stream>>>(factors.get(), in);
        OK(cublasSgemmBatched(blas, CUBLAS_OP_N, CUBLAS_OP_N, ROWS, ROWS, ROWS, &one, table.get(), ROWS, table.get(),
                              ROWS, &zero, table.get() + BATCH, ROWS, BATCH));
        twice<<<SIDE, SIDE, 0, stream>>>(out, products.get());
    });
    OK(cublasDestroy(blas));
}

int main() {
    int failures = 0;
    for (const auto test : {thrust_in_a_loop, cub_sorts_scans_and_reduces, cufft_there_and_back,
                            cusolver_factors_and_solves, kernels_share_a_texture, cublas_takes_arrays_of_pointers}) {
        try {
            Rig rig;
            test(rig);
        } catch (const std::exception &error) {
            std::printf("FAILED: %s\n", error.what());
            failures++;
        }
        std::fflush(stdout);
    }
    return failures;
}
