#include "check.hpp"

struct Gather {
    uint32_t n;
    uint32_t *sum;
    const uint32_t *rows[3];
    uint32_t bias;
};

TEST(the_buffers_in_a_struct_are_ordered_and_rebound) {
    const auto gather = rig.module.kernel<void(Gather)>("gather");
    const auto row = rig.cell(20), other = rig.cell(50);
    auto sum = rig.cell(0);
    auto step = [&](Queue &q) {
        auto temporary = q.scratch<uint32_t>(1);
        q.fill(temporary, 1);
        Struct<Gather> params;
        params->n = 1, params->bias = 300;
        q.launch(gather, {1, 32},
                 params.set(params->sum, sum).set(params->rows[0], temporary).set(params->rows[2], row));
    };
    rig.in_every_mode(step);
    CHECK(rig.read(sum) == 321);
    const auto graph = Graph::record(0, step);
    CHECK(graph.stat(CGR_GRAPH_EDGES) == 1);
    auto exec = graph.instantiate();
    exec.rebind(row, other);
    exec.launch(rig.stream);
    CHECK(rig.read(sum) == 351);

    // A Struct keeps its buffers, and can be set in an exec.
    Struct<Gather> params;
    params->n = 1;
    params.set(params->sum, sum).set(params->rows[0], rig.cell(7)).set(params->rows[1], row);
    Node node{};
    exec = Graph::record(0, [&](Queue &q) { node = q.launch(gather, {1, 32}, params); }).instantiate();
    params.set(params->rows[1], nullptr)->bias = 100;
    exec.set_arg<Gather>(node, 0, params);
    exec.launch(rig.stream);
    CHECK(rig.read(sum) == 107);
    FAILS(CGR_INVALID_ARGUMENT, "writes the buffer", exec.rebind(sum, other));
    Gather elsewhere{};
    FAILS(CGR_INVALID_ARGUMENT, "not a member", params.set(elsewhere.sum, sum));
}

TEST(a_modules_variable_is_a_buffer) {
    const Module module = load("globals.ptx");
    const auto line = module.kernel<void(uint32_t *, uint32_t)>("line");
    auto coefficients = module.global<uint32_t>("coefficients", 2);
    auto x = rig.cell(1);
    Node node{};
    const auto graph = Graph::record(0, [&](Queue &q) {
        q.upload(coefficients, {10, 5});
        node = q.launch(line, {1, 32}, x, 0);
    });
    auto exec = graph.instantiate();
    exec.set_arg<uint32_t>(node, 1, 1);
    exec.launch(rig.stream);
    CHECK(graph.stat(CGR_GRAPH_EDGES) == 1 && rig.read(x) == 15);
    FAILS(CGR_INVALID_ARGUMENT, "is 8 bytes", module.global<uint32_t>("coefficients", 3));
}

TEST(a_signature_that_the_ptx_contradicts_is_refused) {
    const auto axpy = rig.module.kernel<void(float *, const float *, float, uint32_t)>("axpy");
    const auto with_int = rig.module.kernel<void(float *, const float *, int, uint32_t)>("axpy");
    const auto with_const = rig.module.kernel<void(const float *, const float *, float, uint32_t)>("axpy");
    auto y = rig.pool.upload(rig.stream, std::vector<float>{1});
    const auto x = rig.pool.upload(rig.stream, std::vector<float>{10});
    auto launch = [&](const auto &kernel) { rig.stream.run([&](Queue &q) { q.launch(kernel, {1, 1}, y, x, 2, 1); }); };
    FAILS(CGR_INVALID_ARGUMENT, "argument 2 is an integer", launch(with_int));
    FAILS(CGR_INVALID_ARGUMENT, "code writes to it", launch(with_const));
    Node node{};
    auto exec = Graph::record(0, [&](Queue &q) { node = q.reads(x).launch(axpy, {1, 1}, y, x, 2, 1); }).instantiate();
    FAILS(CGR_INVALID_ARGUMENT, "argument 2 is an integer", exec.set_arg<int>(node, 2, 3));
    FAILS(CGR_INVALID_ARGUMENT, "argument 3 is a float", exec.set_arg<float>(node, 3, 1));
    exec.set_arg<float>(node, 2, 3);
    exec.launch(rig.stream);
    CHECK(y.download(rig.stream).at(0) == 31);
}

TEST(launch_options_reach_the_kernel_and_survive_a_new_shape) {
    const auto cluster_size = load("sm90.ptx").kernel<void(uint32_t *)>("cluster_size");
    auto size = rig.cell(0), x = rig.cell(0);
    LaunchConfig clustered(4, 32), tuned(1, 32), early(1, 32);
    clustered.cluster = 2;
    tuned.cooperative = true, tuned.priority = -1, tuned.l2_window = {0, 1.0f};
    early.programmatic = true;
    const auto early_add = load("sm90.ptx").kernel<void(uint32_t *, uint32_t, uint32_t)>("programmatic_add");
    Node node{};
    auto exec = Graph::record(0, [&](Queue &q) {
                    node = q.launch(cluster_size, clustered, size);
                    q.launch(rig.add, tuned, x, 1, 1);
                    q.launch(early_add, early, x, 10, 1);
                }).instantiate();
    exec.set_shape(node, 8, 32);
    exec.launch(rig.stream);
    CHECK(rig.read(size) == 2 && rig.read(x) == 11);
    tuned.l2_window = {1, 1.0f};
    FAILS(CGR_INVALID_ARGUMENT, "argument 1", rig.stream.run([&](Queue &q) { q.launch(rig.add, tuned, x, 1, 1); }));
}

TEST(branches_follow_their_conditions) {
    const auto yes = rig.cell(1), no = rig.cell(0), third = rig.cell(2);
    auto x = rig.cell(0);
    auto adding = [&](uint32_t term) { return [&, term](Queue &q) { q.launch(rig.add, {1, 1}, x, term, 1); }; };
    rig.in_every_mode([&](Queue &q) {
        q.if_then(yes, adding(1));
        q.if_then(no, adding(1000000));
        q.if_else(no, adding(1000000), adding(10));
        q.switch_on(third, 4, [&](Queue &body, size_t index) { adding(100 * index)(body); });
    });
    CHECK(rig.read(x) == 4 * 211);
}

TEST(loops_nest_and_count_their_turns) {
    const auto count_down = rig.module.kernel<void(uint32_t *, uint32_t *)>("count_down");
    auto left = rig.cell(0), passes = rig.cell(0), turns = rig.cell(0), sum = rig.cell(0);
    auto pass = [&](Queue &q) { q.launch(count_down, {1, 1}, left, passes); };
    rig.in_every_mode([&](Queue &q) {
        q.fill(left, 7);
        q.while_loop(left, 2, pass);
        q.counted_while_loop(left, 100, turns, [&](Queue &outer) {
            pass(outer);
            outer.repeat(4, [&](Queue &inner, const Buffer<uint32_t> &turn) {
                inner.launch(rig.mix, {1, 1}, sum, turn, 1, 0, 1);
            });
        });
    });
    CHECK(rig.read(passes) == 4 * 7 && rig.read(turns) == 5 && rig.read(sum) == 4 * 5 * 6);
}

TEST(a_body_that_uses_the_queue_around_it_fails_the_step) {
    auto flag = rig.cell(1);
    // It ignores the status, as C may.
    auto step = [&](Queue &outer) { outer.if_then(flag, [&](Queue &) { cgr_fill(outer.get(), flag.get(), 0); }); };
    FAILS(CGR_WRONG_CONTEXT, "callback inside", Graph::record(0, step));
}

TEST(a_host_function_runs_in_order_and_is_released) {
    PinnedBuffer<uint32_t> in(0, 1), out(0, 1);
    auto x = rig.cell(1);
    const auto calls = std::make_shared<int>(0);
    rig.in_every_mode([&](Queue &q) {
        q.copy(in, x);
        q.host([calls](uint32_t *to, const uint32_t *from) { ++*calls, *to = 2 * *from; }, out, in);
        q.copy(x, out);
    });
    CHECK(rig.read(x) == 16 && *calls == 4);
    rig.stream.synchronize();
    collect();
    CHECK(calls.use_count() == 1);
    FAILS(CGR_INVALID_ARGUMENT, "device memory", rig.stream.run([&](Queue &q) { q.host([calls](uint32_t *) {}, x); }));
    CHECK(calls.use_count() == 1);
}

TEST(what_a_host_function_throws_fails_the_wait) {
    const Stream stream;
    stream.run([](Queue &q) { q.host([] { throw std::runtime_error("out of tokens"); }); });
    FAILS(CGR_CALLBACK_FAILED, "out of tokens", stream.synchronize());
    rig.stream.synchronize();
}

TEST(what_a_step_throws_comes_out_unchanged_and_nothing_is_stuck) {
    struct Mine {};
    auto x = rig.cell(1);
    const std::function<void(Queue &)> steps[] = {
        [](Queue &) { throw Mine(); },
        [&](Queue &q) { q.if_then(x, [](Queue &) { throw Mine(); }); },
        [&](Queue &q) { q.foreign([](CUstream_st *, uint32_t *) { throw Mine(); }, x); },
    };
    int caught = 0;
    for (const auto &step : steps) {
        const std::function<void()> ways[] = {
            [&] { rig.stream.run(step); },
            [&] { Graph::record(0, step); },
            [&] { Graph::capture(rig.stream, step); },
            [&] { Manager(0, 1).run("step", rig.stream, step); },
        };
        for (const auto &way : ways) try {
                way();
            } catch (Mine) {
                caught++;
            }
    }
    CHECK(caught == 12 && rig.read(x) == 1);
}

TEST(foreign_work_takes_scratch_and_keeps_its_order_unless_told) {
    auto a = rig.cell(0), b = rig.cell(0);
    auto ones = [](CUstream_st *stream, uint32_t *target) { return set_bytes(stream, target, 1); };
    rig.in_every_mode([&](Queue &q) {
        auto temporary = q.scratch<uint32_t>(1);
        q.foreign(ones, temporary);
        q.launch(rig.mix, {1, 1}, a, temporary, 1, 0, 1);
    });
    CHECK(rig.read(a) == 0x04040404);
    auto edges = [&](cgr_foreign_flags flags) {
        auto both = [&](Queue &q) { q.foreign_with({0, flags}, ones, a), q.foreign_with({0, flags}, ones, b); };
        return Graph::record(0, both).stat(CGR_GRAPH_EDGES);
    };
    CHECK(edges(0) == 1 && edges(CGR_FOREIGN_UNORDERED) == 0);
    FAILS(CGR_CAPTURE_FAILED, "would have to be captured", edges(CGR_FOREIGN_NO_CAPTURE));
    Graph::record(0, [&](Queue &q) {
        q.foreign_with(
            {0, CGR_FOREIGN_MAY_BE_EMPTY}, [](CUstream_st *, uint32_t *) {}, a);
    });
    FAILS(CGR_CALLBACK_FAILED, "returned 7",
          rig.stream.run([](Queue &q) { q.foreign([](CUstream_st *) { return 7; }); }));
}

TEST(buffers_that_are_only_declared_do_not_shift_a_lambdas_pointers) {
    const auto declared = rig.cell(5);
    auto target = rig.cell(0);
    auto ones = [](CUstream_st *stream, uint32_t *to) { return set_bytes(stream, to, 1); };
    rig.in_every_mode([&](Queue &q) { q.reads(declared).foreign(ones, target); });
    CHECK(rig.read(declared) == 5 && rig.read(target) == 0x01010101);
    FAILS(CGR_INVALID_ARGUMENT, "just before", Graph::record(0, [&](Queue &q) { q.reads(declared).fill(target, 0); }));
    FAILS(CGR_INVALID_ARGUMENT, "just before", Graph::record(0, [&](Queue &q) { q.reads(declared); }));
}

TEST(a_grid_takes_any_integer_that_fits) {
    auto x = rig.cell(0);
    auto launch = [&](auto blocks) { rig.stream.run([&](Queue &q) { q.launch(rig.add, {blocks, {8, 1}}, x, 1, 1); }); };
    launch(3), launch(size_t{3});
    CHECK(rig.read(x) == 2);
    FAILS(CGR_INVALID_ARGUMENT, "-1 is not", launch(-1));
    FAILS(CGR_INVALID_ARGUMENT, "4294967297 is not", launch((size_t{1} << 32) + 1));
}

TEST(events_order_and_time_streams) {
    const auto slow_fill = rig.module.kernel<void(uint32_t *, uint32_t, uint32_t, uint32_t)>("slow_fill");
    const Event start = Event::with_timing(), end = Event::with_timing(), later;
    auto x = rig.cell(0);
    rig.stream.run([&](Queue &q) {
        q.record_event(start), q.launch(slow_fill, {1, 1}, x, 1, 1, 5), q.record_event(end);
    });
    Stream().run([&](Queue &q) { q.wait_event(end), q.record_event(later); });
    later.synchronize();
    CHECK(end.is_complete() && end.elapsed_since(start).count() > 0 && end.raw() != start.raw());
}

#ifdef __CUDACC__
#include <cuda_fp16.h>

__global__ void widen(float *y, __half x) { *y = x; }

TEST(an_argument_converts_as_it_does_for_a_plain_launch) {
    auto y = rig.pool.alloc<float>(rig.stream, 1);
    rig.stream.run([&](Queue &q) { q.launch(widen, {1, 1}, y, 1.5f); });
    CHECK(y.download(rig.stream)[0] == 1.5f);
}

template <class T> __global__ void scale(T *__restrict__ y, const T *__restrict__ x, T by) {
    y[threadIdx.x] += by * x[threadIdx.x];
}

TEST(the_programs_own_kernels_launch_in_every_mode) {
    const auto x = rig.pool.upload(rig.stream, std::vector<float>{1, 2});
    auto y = rig.pool.upload(rig.stream, std::vector<float>{0, 0});
    // The first use of a kernel is inside a capture.
    auto step = [&](Queue &q) { q.launch(scale<float>, {dim3(1), dim3(2)}, y, x, 10); };
    Graph::capture(rig.stream, step).instantiate().launch(rig.stream);
    rig.in_every_mode(step);
    CHECK(y.download(rig.stream) == std::vector<float>{50, 100});
    auto too_wide = [](cudaStream_t stream, float *to) { scale<float><<<1, 5000, 0, stream>>>(to, to, 1); };
    FAILS(CGR_CUDA_FAILED, "invalid", Graph::record(0, [&](Queue &q) { q.foreign(too_wide, y); }));
}
#endif
