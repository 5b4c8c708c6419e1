#include "check.h"

// The number of edges between two launches. It destroys the graph.
static uint64_t edges_of(cgr_graph *graph) {
    uint64_t nodes, edges;
    OK(cgr_graph_stat(graph, CGR_GRAPH_NODES, &nodes));
    OK(cgr_graph_stat(graph, CGR_GRAPH_EDGES, &edges));
    OK(cgr_graph_destroy(graph));
    CHECK(nodes == 2);
    return edges;
}

static void edges_follow_the_declared_reads_and_writes(void) {
    cgr_buffer *a = filled(1), *b = filled(2), *c = filled(3);
    mixing readers[] = {{a, c, 1, 0}, {b, c, 1, 0}}, chain[] = {{a, c, 1, 0}, {b, a, 1, 0}};
    cgr_graph *graph;
    OK(cgr_graph_record(0, issue_pair, readers, &graph));
    CHECK(edges_of(graph) == 0);
    OK(cgr_graph_record(0, issue_pair, chain, &graph));
    CHECK(edges_of(graph) == 1);
    OK(cgr_graph_capture(stream, issue_pair, readers, &graph));
    CHECK(edges_of(graph) == 1);

    cgr_exec *exec = exec_of(issue_pair, chain);
    CHECK(all_are(b, 2));
    OK(cgr_buffer_destroy(a));
    OK(cgr_buffer_destroy(c));
    OK(cgr_exec_launch(exec, stream));
    OK(cgr_exec_launch(exec, stream));
    CHECK(all_are(b, 2 + 4 + 7));
    OK(cgr_exec_destroy(exec));
    OK(cgr_buffer_destroy(b));
}

static void one_buffer_can_be_passed_twice_on_any_stream(void) {
    cgr_buffer *x = filled(1);
    mixing triple[] = {{x, x, 2, 0}, {x, x, 2, 0}};
    cgr_stream *other;
    OK(cgr_stream_create(0, &other));
    cgr_exec *exec = exec_of(issue_pair, triple);
    OK(cgr_stream_run(other, issue_mix, triple));
    OK(cgr_exec_launch(exec, stream));
    OK(cgr_exec_launch(exec, other));
    CHECK(all_are(x, 243));
    OK(cgr_stream_destroy(other));
    OK(cgr_exec_destroy(exec));
    OK(cgr_buffer_destroy(x));
}

static void an_exec_takes_a_graph_of_the_same_shape_only(void) {
    cgr_buffer *x = filled(0), *y = filled(10);
    mixing steps[] = {{x, y, 1, 1}, {x, y, 1, 500}};
    cgr_exec *exec = exec_of(issue_mix, &steps[0]);
    cgr_graph *same, *longer;
    OK(cgr_graph_record(0, issue_mix, &steps[1], &same));
    OK(cgr_graph_record(0, issue_pair, steps, &longer));
    OK(cgr_exec_launch(exec, stream));
    OK(cgr_exec_update(exec, same));
    FAILS(cgr_exec_update(exec, longer), CGR_REFUSED, "differ");
    OK(cgr_exec_launch(exec, stream));
    CHECK(all_are(x, 11 + 510));
    OK(cgr_graph_destroy(same));
    OK(cgr_graph_destroy(longer));
    OK(cgr_exec_destroy(exec));
    OK(cgr_buffer_destroy(x));
    OK(cgr_buffer_destroy(y));
}

static int released;

static int32_t mix_and_keep(cgr_queue *queue, void *step) {
    issue_mix(queue, step);
    return cgr_keep_alive(queue, count, &released);
}

static void a_capture_on_a_borrowed_stream_keeps_an_object_alive(void) {
    // cudaStreamPerThread: a stream that is not the library's, and needs no CUDA call to get.
    struct CUstream_st *const per_thread = (struct CUstream_st *)2, *raw;
    cgr_buffer *x = filled(3);
    mixing step = {x, x, 1, 0};
    cgr_stream *borrowed;
    cgr_graph *graph;
    cgr_exec *exec;
    OK(cgr_stream_wrap(per_thread, &borrowed));
    OK(cgr_stream_raw(borrowed, &raw));
    CHECK(raw == per_thread);
    OK(cgr_graph_capture(borrowed, mix_and_keep, &step, &graph));
    OK(cgr_exec_create(graph, &exec));
    OK(cgr_graph_destroy(graph));
    OK(cgr_exec_launch(exec, borrowed));
    CHECK(all_are(x, 6) && in_use() == BYTES && released == 0);
    OK(cgr_exec_destroy(exec));
    OK(cgr_stream_destroy(borrowed));
    CHECK(in_use() == BYTES && released == 1);

    OK(cgr_stream_run(stream, mix_and_keep, &step));
    CHECK(all_are(x, 12) && in_use() == BYTES && released == 2);
    OK(cgr_buffer_destroy(x));
}

static void the_last_device_has_an_urgent_stream_and_the_next_none(void) {
    int32_t devices = 0;
    cgr_stream *urgent;
    OK(cgr_device_count(&devices));
    FAILS(cgr_stream_create_with_priority(devices, 0, &urgent), CGR_INVALID_ARGUMENT, "no device");
    OK(cgr_stream_create_with_priority(devices - 1, INT32_MIN, &urgent));
    OK(cgr_stream_synchronize(urgent));
    OK(cgr_stream_destroy(urgent));
}

const test graph_tests[] = {
    TEST(the_last_device_has_an_urgent_stream_and_the_next_none),
    TEST(edges_follow_the_declared_reads_and_writes),
    TEST(one_buffer_can_be_passed_twice_on_any_stream),
    TEST(an_exec_takes_a_graph_of_the_same_shape_only),
    TEST(a_capture_on_a_borrowed_stream_keeps_an_object_alive),
    {NULL, NULL},
};
