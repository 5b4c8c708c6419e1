#include "check.hpp"

TEST(setters_change_one_node_each) {
    const auto one = rig.cell(1), two = rig.cell(2);
    auto a = rig.cell(0), b = rig.cell(0), c = rig.cell(0), d = rig.cell(0);
    auto adding = [&](uint32_t term) {
        return Graph::record(0, [&](Queue &q) { q.launch(rig.add, {1, 1}, d, term, 1); });
    };
    Node kernel{}, copy{}, fill{}, child{};
    auto exec = Graph::record(0, [&](Queue &q) {
                    kernel = q.launch(rig.mix, {1, 1}, a, one, 0, 10, 1);
                    copy = q.copy(b, one);
                    fill = q.fill(c, 5);
                    child = q.child(adding(1));
                }).instantiate();
    auto results = [&] {
        exec.launch(rig.stream);
        return Numbers{rig.read(a), rig.read(b), rig.read(c), rig.read(d)};
    };
    CHECK(results() == Numbers{11, 1, 5, 1});
    exec.set_arg<const uint32_t *>(kernel, 1, two);
    exec.set_arg<uint32_t>(kernel, 3, 20);
    exec.set_copy(copy, b, two);
    exec.set_fill(fill, c, 6);
    exec.set_child(child, adding(100));
    CHECK(results() == Numbers{22, 2, 6, 101});
    rig.stream.run([&](Queue &q) { q.fill(a, 0), q.fill(b, 0); });
    exec.set_enabled(kernel, false);
    exec.set_enabled(copy, false);
    CHECK(results() == Numbers{0, 0, 6, 201});
    CHECK(exec.stat(CGR_EXEC_LAUNCHES) == 3 && exec.stat(CGR_EXEC_PATCHES) >= 5);

    FAILS(CGR_REFUSED, "", exec.set_copy(copy, b, c));
    FAILS(CGR_REFUSED, "", exec.set_enabled(child, false));
    FAILS(CGR_INVALID_ARGUMENT, "8", exec.set_arg<uint64_t>(kernel, 3, 20));
    FAILS(CGR_INVALID_ARGUMENT, "another graph", adding(1).instantiate().set_enabled(kernel, false));
    FAILS(CGR_INVALID_ARGUMENT, "another graph", exec.set_enabled(Node(UINT64_MAX), false));
    CHECK(results() == Numbers{0, 0, 6, 301});
}

TEST(two_buffers_trade_places) {
    auto x = rig.cell(1), next = rig.cell(0);
    auto exec = Graph::record(0, [&](Queue &q) { q.launch(rig.mix, {1, 1}, next, x, 0, 1, 1); }).instantiate();
    for (int turn = 0; turn < 5; turn++) {
        exec.launch(rig.stream);
        exec.swap(x, next);
        std::swap(x, next);
    }
    CHECK(rig.read(x) == 6);
}

TEST(a_manager_patches_and_counts) {
    const Manager manager(0, 1);
    auto x = rig.cell(0);
    auto run = [&](const char *key, uint32_t term) {
        return manager.run(key, rig.stream, [&](Queue &q) { q.launch(rig.add, {1, 1}, x, term, 1); });
    };
    CHECK(run("a", 1) == CGR_OUTCOME_BUILT && run("a", 1) == CGR_OUTCOME_UNCHANGED &&
          run("a", 10) == CGR_OUTCOME_PATCHED);
    manager.launch("a", rig.stream);
    CHECK(run("b", 100) == CGR_OUTCOME_BUILT && rig.read(x) == 122);
    CHECK(manager.stat(CGR_MANAGER_GRAPHS) == 1 && manager.stat(CGR_MANAGER_LAUNCHES) == 5);
    CHECK(manager.stat(CGR_MANAGER_BUILDS) == 2 && manager.stat(CGR_MANAGER_PATCHES) == 1);
    CHECK(manager.stat(CGR_MANAGER_EVICTIONS) == 1 && manager.stat(CGR_MANAGER_REBUILDS) == 0);
    FAILS(CGR_NOT_FOUND, "", manager.remove("a"));
}

TEST(an_import_has_no_allocations_and_takes_new_inputs) {
    const auto input = rig.cell(1), other = rig.cell(2);
    auto output = rig.cell(0);
    const auto captured =
        Graph::capture(rig.stream, [&](Queue &q) { q.foreign(copy_through_a_temporary, output, input); });
    CHECK(captured.stat(CGR_GRAPH_ALLOCATED_BYTES) > 0);
    FAILS(CGR_INVALID_ARGUMENT, "not imported", captured.stat(CGR_GRAPH_CAPTURED_NODES));
    const auto graph = Graph::import(0, copy_through_a_temporary, output, input);
    CHECK(graph.stat(CGR_GRAPH_CAPTURED_NODES) == 4 && graph.stat(CGR_GRAPH_CAPTURED_DEPTH) == 4);
    CHECK(graph.stat(CGR_GRAPH_NODES) == 2 && graph.stat(CGR_GRAPH_DEPTH) == 2);
    CHECK(graph.stat(CGR_GRAPH_ALLOCATED_BYTES) == 0 && graph.stat(CGR_GRAPH_SCRATCH_BYTES) > 0);
    auto exec = graph.instantiate();
    exec.rebind(input, other);
    exec.launch(rig.stream);
    CHECK(rig.read(output) == 2);
    int calls = 0;
    auto fickle = [&](CUstream_st *stream, uint32_t *target) { return set_bytes(stream, target, ++calls); };
    FAILS(CGR_VARIES, "manager", Graph::import_with(0, Options().set(CGR_OPTION_OVERLAP), fickle, output));
}

TEST(an_audit_finds_memory_that_was_not_declared) {
    const auto cell = foreign_cell();
    uint32_t *address = cell.get();
    const auto graph =
        Graph::record(0, [&](Queue &q) { q.foreign([&](CUstream_st *on) { return set_bytes(on, address, 1); }); });
    CHECK(graph.stat(CGR_GRAPH_OUTSIDE_ALLOCATIONS) == 1 && graph.stat(CGR_GRAPH_FREED_ALLOCATIONS) == 0);
    CHECK(graph.stat(CGR_GRAPH_PAGEABLE_COPIES) == 0 && has(graph.audit(), "allocation"));
}

TEST(a_raw_graph_goes_out_and_comes_back) {
    // CUDA lets go of a raw graph's buffers in its own time, so this one is not of the pool that is checked.
    auto x = Pool().upload(rig.stream, Numbers{1});
    CUgraph_st *raw = Graph::record(0, [&](Queue &q) { q.launch(rig.add, {1, 1}, x, 2, 1); }).to_raw();
    const auto graph = Graph::adopt(0, raw, x);
    graph.instantiate().launch(Stream());
    CHECK(rig.read(x) == 3 && graph.stat(CGR_GRAPH_BUFFER_BYTES) == 4);
}

TEST(the_picture_the_profile_and_the_times_name_the_work) {
    auto x = rig.cell(0), y = rig.cell(0);
    x.set_name("the \"state\"");
    const auto graph = Graph::record(
        0,
        [&](Queue &q) {
        const Node first = q.label("warm up").fill(y, 1);
        q.after({first}).launch(rig.add, {1, 1}, x, 1, 1);
        q.launch(rig.add, {1, 1}, x, 1, 1);
        },
        Options().set(CGR_OPTION_EXACT));
    CHECK(graph.stat(CGR_GRAPH_DEPTH) == 3 && has(graph.to_dot(), "warm up") &&
          has(graph.to_dot(), "the \\\"state\\\""));
    const auto exec = graph.instantiate(Options().set(CGR_OPTION_TIMED));
    exec.launch(rig.stream);
    rig.stream.synchronize();
    CHECK(exec.stat(CGR_EXEC_TIMED_LAUNCHES) == 1 && exec.stat(CGR_EXEC_MEDIAN_TIME) > 0);
    const Profile profile = exec.profile(rig.stream);
    CHECK(profile.nodes.size() == 3 && has(profile.nodes[2].name, "add_scalar") && has(profile.trace, "warm up"));
    CHECK(rig.read(x) == 4);
}
