// For the simulator only. On a GPU, examples/own_kernels.cu does the same with real launches.
#include "check.h"

typedef struct {
    mixing mixing;
    int32_t byte;
    int calls;
} step;

static int32_t set_bytes(struct CUstream_st *on, void *user) {
    step *s = user;
    void *address;
    s->calls++;
    OK(cgr_buffer_address(s->mixing.src, &address));
    return s->byte < 0 ? s->byte : cgr_simulator_memset(address, s->byte, BYTES, on);
}

static int32_t set_then_mix(cgr_queue *queue, void *user) {
    step *s = user;
    cgr_use_buffer(queue, s->mixing.src, CGR_READ | CGR_WRITE);
    cgr_foreign(queue, (uint64_t)s->byte, set_bytes, s);
    return issue_mix(queue, &s->mixing);
}

static void foreign_work_is_ordered_and_skipped_while_its_key_stays(void) {
    step s = {{filled(0), filled(0), 1, 0}, 1, 0};
    cgr_manager *manager;
    OK(cgr_manager_create(0, 1, &manager));
    OK(cgr_stream_run(stream, set_then_mix, &s));
    for (int i = 0; i < 6; i++) {
        s.byte = 2 + i / 3;
        OK(cgr_manager_run(manager, "step", 4, stream, set_then_mix, &s, NULL));
    }
    CHECK(s.calls == 3);
    s.byte = -9;
    FAILS(cgr_manager_run(manager, "step", 4, stream, set_then_mix, &s, NULL), CGR_CALLBACK_FAILED, "-9");
    CHECK(all_are(s.mixing.dst, (1 + 3 * 2 + 3 * 3) * 0x01010101u));
    OK(cgr_manager_destroy(manager));
    OK(cgr_buffer_destroy(s.mixing.dst));
    OK(cgr_buffer_destroy(s.mixing.src));
}

static int32_t set_directly_in_between(cgr_queue *queue, void *user) {
    step *s = user;
    struct CUstream_st *raw;
    OK(cgr_stream_raw(stream, &raw));
    set_then_mix(queue, s);
    s->byte = 5;
    CHECK(set_bytes(raw, s) == 0);
    return issue_mix(queue, &s->mixing);
}

static void direct_calls_keep_their_place_in_a_capture(void) {
    step s = {{filled(0), filled(0), 2, 0}, 1, 0};
    cgr_graph *graph;
    cgr_exec *exec;
    OK(cgr_graph_capture(stream, set_directly_in_between, &s, &graph));
    OK(cgr_exec_create(graph, &exec));
    OK(cgr_exec_launch(exec, stream));
    CHECK(all_are(s.mixing.dst, 0x07070707));
    OK(cgr_graph_destroy(graph));
    OK(cgr_exec_destroy(exec));
    OK(cgr_buffer_destroy(s.mixing.dst));
    OK(cgr_buffer_destroy(s.mixing.src));
}

const test foreign_tests[] = {
    TEST(foreign_work_is_ordered_and_skipped_while_its_key_stays),
    TEST(direct_calls_keep_their_place_in_a_capture),
    {NULL, NULL},
};
