// Ordinary mistakes, and the options that their errors name. For the simulator only, which lends its CUDA calls.
#include "check.h"

typedef struct {
    cgr_buffer *buffer;
    cgr_addressed_work work;
    cgr_foreign_flags flags;
    void *allocated;
} step;

static int32_t issue_foreign(cgr_queue *queue, void *user) {
    step *s = user;
    cgr_use_buffer(queue, s->buffer, CGR_WRITE);
    return cgr_foreign_with(queue, 0, s->flags, s->work, s);
}

// Records `work` with one option turned on, or with none if that is 0.
static cgr_status record(cgr_work work, void *user, cgr_option option) {
    cgr_options *options;
    cgr_graph *graph;
    OK(cgr_options_create(&options));
    if (option) OK(cgr_options_set(options, option, 1));
    cgr_status status = cgr_graph_record_with(0, options, work, user, &graph);
    OK(cgr_graph_destroy(graph));
    OK(cgr_options_destroy(options));
    return status;
}

static int32_t use_stream_0(struct CUstream_st *on, void *const *addresses, void *user) {
    cgr_simulator_memset(((step *)user)->allocated, 0, BYTES, NULL);
    return cgr_simulator_memset(addresses[0], 1, BYTES, on);
}

static int32_t allocate(struct CUstream_st *on, void *const *addresses, void *user) {
    ((step *)user)->allocated = cgr_simulator_malloc(BYTES);
    return cgr_simulator_memset(addresses[0], 1, BYTES, on);
}

static int32_t upload_pageable(struct CUstream_st *on, void *const *addresses, void *user) {
    static uint32_t values[N];
    (void)user;
    return cgr_simulator_memcpy(addresses[0], values, BYTES, on);
}

static void half_ported_code_is_refused_unless_its_option_is_set(void) {
    step s = {filled(0), allocate, 0, NULL};
    CHECK(record(issue_foreign, &s, 0) != CGR_OK && s.allocated == NULL);
    CHECK(message_has("CGR_OPTION_RELAXED_CAPTURE"));
    OK(record(issue_foreign, &s, CGR_OPTION_RELAXED_CAPTURE));

    s.work = use_stream_0;
    FAILS(record(issue_foreign, &s, 0), CGR_CAPTURE_FAILED, "CGR_OPTION_ALLOW_DEFAULT_STREAM");
    OK(record(issue_foreign, &s, CGR_OPTION_ALLOW_DEFAULT_STREAM));
    CHECK(cgr_simulator_free(s.allocated) == 0);

    s.work = upload_pageable;
    FAILS(record(issue_foreign, &s, 0), CGR_CHECK_FAILED, "CGR_FOREIGN_ALLOW_PAGEABLE");
    s.flags = CGR_FOREIGN_ALLOW_PAGEABLE;
    OK(record(issue_foreign, &s, 0));
    OK(cgr_buffer_destroy(s.buffer));
}

static int32_t mix_and_download(cgr_queue *queue, void *user) {
    uint32_t values[N];
    issue_mix(queue, user);
    cgr_status status = cgr_buffer_download(((mixing *)user)->dst, stream, values, BYTES);
    CHECK(status == CGR_OK || (status == CGR_BUSY && message_has("CGR_OPTION_ALLOW_EAGER_WORK")));
    return status;
}

static void a_download_in_the_middle_of_a_step_is_refused(void) {
    mixing m = {filled(0), filled(0), 1, 1};
    CHECK(record(mix_and_download, &m, 0) == CGR_CALLBACK_FAILED);
    OK(record(mix_and_download, &m, CGR_OPTION_ALLOW_EAGER_WORK));
    OK(cgr_buffer_destroy(m.dst));
    OK(cgr_buffer_destroy(m.src));
}

static void a_launch_is_refused_once_memory_with_no_owner_is_freed(void) {
    void *memory = cgr_simulator_malloc(BYTES);
    mixing m = {NULL, filled(1), 0, 0};
    OK(cgr_buffer_wrap(0, memory, BYTES, NULL, NULL, &m.dst));
    cgr_exec *exec = exec_of(issue_mix, &m);
    OK(cgr_exec_launch(exec, stream));
    CHECK(all_are(m.dst, 1));
    OK(cgr_buffer_destroy(m.dst));
    CHECK(cgr_simulator_free(memory) == 0);
    FAILS(cgr_exec_launch(exec, stream), CGR_CHECK_FAILED, "has been freed");
    OK(cgr_exec_destroy(exec));
    OK(cgr_buffer_destroy(m.src));
}

static void wrapped_memory_is_released_after_its_last_exec(void) {
    void *memory = cgr_simulator_malloc(BYTES);
    mixing m = {NULL, filled(5), 0, 2};
    int releases = 0;
    OK(cgr_buffer_wrap(0, memory, BYTES, count, &releases, &m.dst));
    cgr_exec *exec = exec_of(issue_mix, &m);
    OK(cgr_exec_launch(exec, stream));
    CHECK(all_are(m.dst, 7));
    OK(cgr_buffer_destroy(m.dst));
    CHECK(in_use() == BYTES && releases == 0);
    OK(cgr_exec_launch(exec, stream));
    OK(cgr_exec_destroy(exec));
    CHECK(in_use() == BYTES && releases == 1 && cgr_simulator_free(memory) == 0);
    OK(cgr_buffer_destroy(m.src));
}

static int32_t leave_allocated(struct CUstream_st *on, void *const *addresses, void *user) {
    (void)addresses, (void)user;
    return cgr_simulator_malloc_async(BYTES, on);
}

static void auto_free_needs_to_be_told_who_frees(void) {
    step s = {filled(0), leave_allocated, 0, NULL};
    cgr_graph *graph;
    cgr_options *options;
    cgr_exec *exec;
    OK(cgr_graph_capture(stream, issue_foreign, &s, &graph));
    OK(cgr_options_create(&options));
    OK(cgr_options_set(options, CGR_OPTION_AUTO_FREE, 1));
    FAILS(cgr_exec_create_with(graph, options, &exec), CGR_CHECK_FAILED, "CGR_OPTION_CALLER_FREES");
    OK(cgr_options_set(options, CGR_OPTION_CALLER_FREES, 0));
    OK(cgr_exec_create_with(graph, options, &exec));
    OK(cgr_exec_launch(exec, stream));
    OK(cgr_exec_launch(exec, stream));
    OK(cgr_exec_destroy(exec));
    OK(cgr_options_destroy(options));
    OK(cgr_graph_destroy(graph));
    OK(cgr_buffer_destroy(s.buffer));
}

const test mistake_tests[] = {
    TEST(half_ported_code_is_refused_unless_its_option_is_set),
    TEST(a_download_in_the_middle_of_a_step_is_refused),
    TEST(a_launch_is_refused_once_memory_with_no_owner_is_freed),
    TEST(wrapped_memory_is_released_after_its_last_exec),
    TEST(auto_free_needs_to_be_told_who_frees),
    {NULL, NULL},
};
