// What a program with CUDA calls of its own meets, and what a solver needs.
#include "check.hpp"

#ifdef SIMULATOR
extern "C" {
int32_t cgr_simulator_launch(const char *kernel, uint32_t threads, void **arguments, CUstream_st *on);
int32_t cgr_simulator_memcpy(void *to, const void *from, size_t bytes, CUstream_st *on);
}

template <class... Args> static int32_t launch(const char *kernel, uint32_t threads, CUstream_st *on, Args... args) {
    void *arguments[] = {&args...};
    return cgr_simulator_launch(kernel, threads, arguments, on);
}

static int32_t copy_on_stream_0(void *to, const void *from, size_t bytes) {
    return cgr_simulator_memcpy(to, from, bytes, nullptr);
}
#else
static cudaLibrary_t other_code() {
    static const cudaLibrary_t library = [] {
        cudaLibrary_t loaded = nullptr;
        const std::string path = path_of("basic.ptx");
        CHECK(cudaLibraryLoadFromFile(&loaded, path.c_str(), nullptr, nullptr, 0, nullptr, nullptr, 0) == cudaSuccess);
        return loaded;
    }();
    return library;
}

template <class... Args> static cudaError_t launch(const char *name, uint32_t threads, cudaStream_t on, Args... args) {
    void *arguments[] = {&args...};
    cudaKernel_t kernel = nullptr;
    CHECK(cudaLibraryGetKernel(&kernel, other_code(), name) == cudaSuccess);
    cudaLaunchKernel(reinterpret_cast<const void *>(kernel), 1, threads, arguments, 0, on);
    return cudaGetLastError();
}

static cudaError_t copy_on_stream_0(void *to, const void *from, size_t bytes) {
    return cudaMemcpy(to, from, bytes, cudaMemcpyDefault);
}
#endif

static auto add_one(CUstream_st *stream, uint32_t *x) { return launch("add_scalar", 1, stream, x, 1u, 1u); }

TEST(the_programs_own_copy_waits_for_a_launch) {
    const auto slow_fill = rig.module.kernel<void(uint32_t *, uint32_t, uint32_t, uint32_t)>("slow_fill");
    auto x = rig.cell(0);
    const auto exec = Graph::record(0, [&](Queue &q) { q.launch(slow_fill, {1, 1}, x, 7, 1, 20); }).instantiate();
    exec.launch(rig.stream);
    uint32_t seen = 0;
    CHECK(copy_on_stream_0(&seen, x.data(), sizeof seen) == 0 && seen == 7);
}

TEST(failed_work_gets_the_librarys_message) {
    auto x = rig.cell(0);
    rig.stream.run([&](Queue &q) { q.foreign(add_one, x); });
    auto too_wide = [](CUstream_st *stream, uint32_t *to) { return launch("add_scalar", 2048, stream, to, 1u, 1u); };
    FAILS(CGR_CALLBACK_FAILED, "more than 1,024 threads", Graph::import(0, too_wide, x));
    auto stray = [](CUstream_st *stream, uint32_t *to) { return add_one(stream, to), add_one(nullptr, to); };
    FAILS(CGR_CAPTURE_FAILED, "CGR_OPTION_ALLOW_DEFAULT_STREAM", Graph::import(0, stray, x));
    FAILS(CGR_CAPTURE_FAILED, "cannot capture stream 0", Graph::capture(Stream::wrap(nullptr), [](Queue &) {}));
    auto idle = [](CUstream_st *, uint32_t *) {};
    FAILS(CGR_CAPTURE_FAILED, "cgr_options_set_stream", Graph::import(0, idle, x));
    auto writes_its_input = [](CUstream_st *stream, const uint32_t *in) {
        return set_bytes(stream, const_cast<uint32_t *>(in), 0);
    };
    FAILS(CGR_UNSUPPORTED, "passed as CGR_READ", Graph::import(0, writes_its_input, x));
    auto throws = [&](CUstream_st *stream, uint32_t *to) {
        if (stray(stream, to)) throw Error(CGR_INTERNAL, "the program's own");
    };
    FAILS(CGR_INTERNAL, "the program's own", Graph::import(0, throws, x));
    CHECK(has(cgr_error_message(), "issued on stream 0"));
    CHECK(rig.read(x) == 1);
}

TEST(code_keeps_its_own_stream) {
    auto x = rig.cell(0);
    const Stream other = Stream::non_blocking();
    uint32_t expected = 0;
    for (const Stream *own : {&other, &std::as_const(rig.stream)}) {
        auto bound = [&](CUstream_st *, uint32_t *to) { return add_one(own->raw(), to); };
        rig.in_every_mode([&](Queue &q) { q.on(*own).foreign(bound, x); });
        Graph::import_with(0, Options().stream(*own), bound, x).instantiate().launch(rig.stream);
        CHECK(rig.read(x) == (expected += 5));
    }
}

TEST(padding_is_imported_once_the_work_is_vouched_for) {
    struct Gather {
        uint32_t n, padding;
        const uint32_t *sum, *rows[3];
        uint32_t bias, more_padding;
    };
    auto x = rig.cell(3);
    uint32_t calls = 0;
    auto twice = [&](CUstream_st *stream, uint32_t *to) {
        return launch("gather", 1, stream, Gather{1, ++calls, to, {to, to, nullptr}, 0, 0});
    };
    rig.stream.run([&](Queue &q) { q.foreign(twice, x); });
    FAILS(CGR_VARIES, "CGR_OPTION_SAME_WORK", Graph::import(0, twice, x));
    Graph::import_with(0, Options().set(CGR_OPTION_SAME_WORK), twice, x).instantiate().launch(rig.stream);
    CHECK(rig.read(x) == 12);
}

TEST(the_check_of_overlap_names_two_kernels) {
    auto x = rig.cell(0), copy = rig.cell(0);
    const auto table = rig.pool.upload(rig.stream, std::vector<uint64_t>{reinterpret_cast<uintptr_t>(x.data())});
    auto work = [](CUstream_st *stream, uint32_t *to, uint32_t *copied, const uint64_t *addresses) {
        return add_one(stream, to), launch("sum_indirect", 1, stream, copied, addresses, 1u, 1u);
    };
    rig.stream.run([&](Queue &q) { q.foreign(work, x, copy, table); });
    FAILS(CGR_CHECK_FAILED, "(kernel \"sum_indirect\") runs before node 0 of the capture (kernel \"add_scalar\")",
          Graph::import_with(0, Options().set(CGR_OPTION_OVERLAP).set(CGR_OPTION_CHECK_OVERLAP), work, x, copy, table));
    CHECK(rig.read(x) == 1 && rig.read(copy) == 1);
}

TEST(rows_are_copied_into_managed_memory) {
    const auto matrix = rig.pool.upload(rig.stream, Numbers{1, 2, 3, 4, 5, 6});
    ManagedBuffer<uint32_t> wide(0, 4);
    std::fill_n(wide.write(), 4, 0);
    wide.prefetch_to_device(rig.stream);
    rig.in_every_mode([&](Queue &q) { q.copy_2d(wide, 2, matrix.slice(1, 5), 3, 1, 2); });
    wide.prefetch_to_host(rig.stream);
    const uint32_t *values = wide.read();
    CHECK(Numbers(values, values + 4) == Numbers{2, 0, 5, 0});
}

TEST(a_kernel_ends_a_loop) {
    const auto decide = load("conditional.ptx").kernel<void(unsigned long long, const uint32_t *)>("set_conditional");
    const auto count_down = rig.module.kernel<void(uint32_t *, uint32_t *)>("count_down");
    auto left = rig.cell(0), turns = rig.cell(0);
    rig.in_every_mode([&](Queue &outer) {
        outer.fill(left, 3);
        outer.with_condition([&](Queue &q, const Condition &again) {
            q.launch(decide, {1, 1}, again, left);
            q.while_loop(again, [&](Queue &body) {
                body.launch(count_down, {1, 1}, left, turns);
                body.launch(decide, {1, 1}, again, left);
            });
        });
    });
    CHECK(rig.read(turns) == 12);
}

TEST(a_warning_reaches_its_handler) {
    std::string seen;
    on_warning([&](const char *text) { seen += text; });
    check(cgr_warn("pass it as `&mut`"));
    check(cgr_set_warning_handler(nullptr, nullptr, nullptr));
    CHECK(seen == "pass it as CGR_WRITE");
}

#ifdef __CUDACC__
namespace ops {
template <class T> __global__ void bump(T *x, T by) { *x += by; }
}  // namespace ops

TEST(an_earlier_error_is_not_blamed_on_the_work) {
    auto x = rig.cell(0);
    int warnings = 0;
    on_warning([&](const char *text) { warnings += has(text, "nobody had taken"); });
    auto work = [](cudaStream_t stream, uint32_t *to) {
        ops::bump<<<1, 1, 0, stream>>>(to, 1u);
        return cudaGetLastError();
    };
    rig.in_every_mode([&](Queue &q) {
        CHECK(cudaSetDevice(-1) != cudaSuccess);
        q.foreign(work, x);
    });
    check(cgr_set_warning_handler(nullptr, nullptr, nullptr));
    CHECK(rig.read(x) == 4 && warnings == 4);
}

TEST(an_error_that_the_work_ignores_gets_its_cause) {
    auto x = rig.cell(0);
    auto too_wide = [](cudaStream_t stream, uint32_t *to) { ops::bump<<<1, 2048, 0, stream>>>(to, 1u); };
    FAILS(CGR_CUDA_FAILED, "more than 1,024 threads", Graph::import(0, too_wide, x));
    auto goes_on = [&](cudaStream_t stream, uint32_t *to) {
        too_wide(stream, to);
        ops::bump<<<1, 1, 0, stream>>>(to, 1u);
    };
    // CUDA 12's runtime refuses the first launch by itself. Later ones leave only the driver's log to tell of it.
    FAILS(CGR_CUDA_FAILED, CUDART_VERSION < 13000 ? "1,024 threads" : "(2048,1,1)", Graph::import(0, goes_on, x));
    auto waits = [](cudaStream_t stream, uint32_t *) { cudaStreamSynchronize(stream); };
    FAILS(CGR_CUDA_FAILED, "cannot hold a wait", Graph::import(0, waits, x));
    auto clears = [](cudaStream_t, uint32_t *to) { cudaMemset(to, 0, sizeof *to); };
    FAILS(CGR_CAPTURE_FAILED, "issued on stream 0", Graph::import(0, clears, x));
    uint32_t step = 0;
    auto counts = [&](cudaStream_t stream, uint32_t *to) { ops::bump<<<1, 1, 0, stream>>>(to, ++step); };
    FAILS(CGR_VARIES, "kernel \"ops::bump<...>\"", Graph::import(0, counts, x));
}
#endif
