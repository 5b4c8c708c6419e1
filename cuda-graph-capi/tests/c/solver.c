// Rows, managed memory, and conditions that a kernel sets.
#include "check.h"

static int32_t copy_columns(cgr_queue *queue, void *user) {
    const mixing *m = user;
    return cgr_copy_2d(queue, m->dst, 4 * sizeof(uint32_t), m->src, m->a * sizeof(uint32_t), 2 * sizeof(uint32_t), 3);
}

static void rows_are_copied_between_managed_buffers(void) {
    mixing m = {NULL, NULL, 5, 0};
    void *to, *from;
    OK(cgr_buffer_alloc_managed(0, BYTES, &m.dst));
    OK(cgr_buffer_alloc_managed(0, BYTES, &m.src));
    OK(cgr_buffer_address(m.dst, &to));
    OK(cgr_buffer_address(m.src, &from));
    OK(cgr_buffer_wait(m.dst, CGR_WRITE));
    OK(cgr_buffer_wait(m.src, CGR_WRITE));
    for (uint32_t i = 0; i < N; i++) ((uint32_t *)to)[i] = 99, ((uint32_t *)from)[i] = i;
    OK(cgr_buffer_prefetch(m.src, stream, 0));
    cgr_exec *exec = exec_of(copy_columns, &m);
    OK(cgr_exec_launch(exec, stream));
    OK(cgr_buffer_wait(m.dst, CGR_READ));
    const uint32_t expected[] = {0, 1, 99, 99, 5, 6, 99, 99, 10, 11, 99, 99, 99};
    for (int i = 0; i < 13; i++) CHECK(((uint32_t *)to)[i] == expected[i]);

    m.a = 1;
    FAILS(cgr_stream_run(stream, copy_columns, &m), CGR_INVALID_ARGUMENT, "less than the width");
    m.a = N;
    FAILS(cgr_stream_run(stream, copy_columns, &m), CGR_INVALID_ARGUMENT, "out of bounds");
    cgr_buffer *plain = filled(0);
    FAILS(cgr_buffer_prefetch(plain, stream, 1), CGR_UNSUPPORTED, "managed cgr_buffer");
    OK(cgr_buffer_destroy(plain));
    OK(cgr_exec_destroy(exec));
    OK(cgr_buffer_destroy(m.dst));
    OK(cgr_buffer_destroy(m.src));
}

typedef struct {
    mixing mixing;
    cgr_kernel *decide;
    enum { NONE, UNTESTED, FILLED, NO_CONDITION } mistake;
} branch;

static int32_t decide_and_mix(cgr_queue *queue, const cgr_buffer *condition, void *user) {
    branch *b = user;
    if (b->mistake == FILLED) return cgr_fill(queue, condition, 1);
    cgr_arg_condition(queue, b->mistake == NO_CONDITION ? b->mixing.src : condition);
    cgr_arg_buffer(queue, b->mixing.src, CGR_READ);
    cgr_launch(queue, b->decide, 1, 1, 1, 1, 1, 1, 0);
    return b->mistake == UNTESTED ? 0 : cgr_if(queue, condition, issue_mix, NULL, &b->mixing);
}

static int32_t issue_branch(cgr_queue *queue, void *user) { return cgr_with_condition(queue, decide_and_mix, user); }

static void a_kernel_sets_a_condition(void) {
    cgr_module *conditional = load("conditional.ptx");
    branch b = {{filled(0), NULL, 1, 10}, NULL, NONE};
    OK(cgr_module_kernel(conditional, "set_conditional", &b.decide));
    for (uint32_t holds = 0; holds < 2; holds++) {
        OK(cgr_buffer_destroy(b.mixing.src));
        b.mixing.src = filled(holds);
        OK(cgr_stream_run(stream, issue_branch, &b));
        CHECK(all_are(b.mixing.dst, 11 * holds));
    }
    b.mistake = UNTESTED;
    FAILS(cgr_stream_run(stream, issue_branch, &b), CGR_INVALID_ARGUMENT, "no conditional tests");
    b.mistake = FILLED;
    FAILS(cgr_stream_run(stream, issue_branch, &b), CGR_INVALID_ARGUMENT, "not a cgr_buffer");
    b.mistake = NO_CONDITION;
    FAILS(cgr_stream_run(stream, issue_branch, &b), CGR_INVALID_ARGUMENT, "cgr_with_condition");
    OK(cgr_kernel_destroy(b.decide));
    OK(cgr_module_destroy(conditional));
    OK(cgr_buffer_destroy(b.mixing.dst));
    OK(cgr_buffer_destroy(b.mixing.src));
}

const test solver_tests[] = {
    TEST(rows_are_copied_between_managed_buffers),
    TEST(a_kernel_sets_a_condition),
    {NULL, NULL},
};
