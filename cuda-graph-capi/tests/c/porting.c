// What a program with CUDA calls of its own meets. For the simulator only, which lends those calls.
#include <string.h>

#include "check.h"

typedef struct {
    cgr_buffer *buffer;
    cgr_addressed_work work;
    cgr_stream *own;
    uint32_t threads, calls;
    bool hides_errors;
} code;

static int32_t issue_code(cgr_queue *queue, void *user) {
    code *c = user;
    if (c->own) cgr_next_stream(queue, c->own);
    cgr_use_buffer(queue, c->buffer, CGR_WRITE);
    return cgr_foreign_with(queue, 0, 0, c->work, c);
}

// Imports the code with up to two options turned on, and launches it.
static cgr_status import(code *c, cgr_option first, cgr_option second) {
    const cgr_buffer *buffer = c->buffer;
    const cgr_access access = CGR_WRITE;
    cgr_options *options;
    cgr_graph *graph;
    cgr_exec *exec = NULL;
    OK(cgr_options_create(&options));
    if (first) OK(cgr_options_set(options, first, 1));
    if (second) OK(cgr_options_set(options, second, 1));
    if (c->own) OK(cgr_options_set_stream(options, c->own));
    const cgr_status status = cgr_graph_import(0, options, &buffer, &access, 1, c->work, c, &graph);
    if (status == CGR_OK) {
        OK(cgr_exec_create(graph, &exec));
        OK(cgr_exec_launch(exec, stream));
    }
    OK(cgr_exec_destroy(exec));
    OK(cgr_graph_destroy(graph));
    OK(cgr_options_destroy(options));
    return status;
}

static void stream_0_waits_for_a_stream_unless_that_is_non_blocking(void) {
    mixing m = {filled(0), filled(7), 0, 0};
    cgr_exec *exec = exec_of(issue_mix, &m);
    cgr_stream *apart;
    void *address;
    uint32_t seen = 0;
    OK(cgr_buffer_address(m.dst, &address));
    OK(cgr_stream_synchronize(stream));
    OK(cgr_exec_launch(exec, stream));
    CHECK(cgr_simulator_memcpy(&seen, address, sizeof seen, NULL) == 0 && seen == 7);

    OK(cgr_stream_create_non_blocking(0, 0, &apart));
    struct CUstream_st *raw;
    OK(cgr_stream_raw(apart, &raw));
    CHECK(cgr_simulator_is_non_blocking(raw));
    OK(cgr_stream_destroy(apart));
    OK(cgr_exec_destroy(exec));
    OK(cgr_buffer_destroy(m.dst));
    OK(cgr_buffer_destroy(m.src));
}

// Adds 1 to each element.
static int32_t add(struct CUstream_st *on, void *const *addresses, void *user) {
    const code *c = user;
    void *x = addresses[0];
    uint32_t one = 1, n = N;
    void *arguments[] = {&x, &one, &n};
    const int32_t error = cgr_simulator_launch("add_scalar", c->threads, arguments, on);
    return c->hides_errors ? 0 : error;
}

static int32_t use_stream_0(struct CUstream_st *on, void *const *addresses, void *user) {
    add(on, addresses, user);
    return add(NULL, addresses, user);
}

static void a_broken_capture_names_its_cause(void) {
    code c = {filled(0), add, NULL, 2048, 0, false};
    cgr_graph *graph;
    cgr_stream *legacy;
    FAILS(cgr_graph_record(0, issue_code, &c, &graph), CGR_CALLBACK_FAILED, "more than 1,024 threads");
    CHECK(!message_has("cudaMalloc"));
    FAILS(import(&c, 0, 0), CGR_CALLBACK_FAILED, "more than 1,024 threads");

    c.work = use_stream_0, c.threads = 32;
    FAILS(cgr_graph_record(0, issue_code, &c, &graph), CGR_CAPTURE_FAILED, "issued on stream 0");
    FAILS(cgr_graph_capture(stream, issue_code, &c, &graph), CGR_CALLBACK_FAILED, "stream 0, the default stream");
    CHECK(!message_has("cudaMalloc"));
    c.hides_errors = true;
    FAILS(cgr_graph_capture(stream, issue_code, &c, &graph), CGR_CAPTURE_FAILED, "stream 0");

    OK(cgr_stream_wrap(NULL, &legacy));
    FAILS(cgr_graph_capture(legacy, issue_code, &c, &graph), CGR_CAPTURE_FAILED, "--default-stream per-thread");
    OK(cgr_stream_destroy(legacy));
    OK(cgr_buffer_destroy(c.buffer));
}

static int32_t add_on_own_stream(struct CUstream_st *on, void *const *addresses, void *user) {
    OK(cgr_stream_raw(((code *)user)->own, &on));
    return add(on, addresses, user);
}

static int32_t do_nothing(struct CUstream_st *on, void *const *addresses, void *user) {
    (void)on, (void)addresses, (void)user;
    return 0;
}

static int32_t name_a_stream(cgr_queue *queue, void *own) { return cgr_next_stream(queue, own); }

static void code_keeps_its_own_stream(void) {
    code c = {filled(0), do_nothing, NULL, 32, 0, false};
    cgr_manager *manager;
    OK(cgr_manager_create(0, 1, &manager));
    FAILS(import(&c, 0, 0), CGR_CAPTURE_FAILED, "cgr_options_set_stream");
    FAILS(cgr_manager_run(manager, "", 0, stream, issue_code, &c, NULL), CGR_CAPTURE_FAILED, "cgr_next_stream");

    OK(cgr_stream_create(0, &c.own));
    c.work = add_on_own_stream;
    OK(import(&c, 0, 0));
    OK(cgr_stream_run(stream, issue_code, &c));
    OK(cgr_manager_run(manager, "", 0, stream, issue_code, &c, NULL));
    OK(cgr_manager_run(manager, "", 0, c.own, issue_code, &c, NULL));
    CHECK(all_are(c.buffer, 4));
    FAILS(cgr_stream_run(stream, name_a_stream, c.own), CGR_INVALID_ARGUMENT, "no cgr_foreign follows");
    OK(cgr_stream_destroy(c.own));
    OK(cgr_manager_destroy(manager));
    OK(cgr_buffer_destroy(c.buffer));
}

// Doubles each element, with a struct whose padding differs on each call.
static int32_t double_with_padding(struct CUstream_st *on, void *const *addresses, void *user) {
    struct {
        uint32_t n, padding;
        void *sum, *rows[3];
        uint32_t bias, more_padding;
    } gather = {N, ++((code *)user)->calls, addresses[0], {addresses[0], addresses[0], NULL}, 0, 0};
    void *arguments[] = {&gather};
    return cgr_simulator_launch("gather", 32, arguments, on);
}

static void padding_is_imported_once_the_work_is_vouched_for(void) {
    code c = {filled(3), double_with_padding, NULL, 0, 0, false};
    FAILS(import(&c, 0, 0), CGR_VARIES, "CGR_OPTION_SAME_WORK");
    CHECK(message_has("cgr_manager_run") && !message_has("::"));
    OK(import(&c, CGR_OPTION_SAME_WORK, 0));
    CHECK(all_are(c.buffer, 6));
    OK(cgr_buffer_destroy(c.buffer));
}

static void *table, *copy;

// Adds 1, and then copies the buffer through the address in `table`.
static int32_t add_and_follow(struct CUstream_st *on, void *const *addresses, void *user) {
    uint32_t one = 1, n = N;
    void *arguments[] = {&copy, &table, &one, &n};
    add(on, addresses, user);
    return cgr_simulator_launch("sum_indirect", 32, arguments, on);
}

static void the_check_of_overlap_names_two_kernels(void) {
    code c = {filled(3), add_and_follow, NULL, 32, 0, false};
    void *address;
    uint32_t seen;
    table = cgr_simulator_malloc(sizeof address), copy = cgr_simulator_malloc(BYTES);
    OK(cgr_buffer_address(c.buffer, &address));
    CHECK(cgr_simulator_memcpy(table, &address, sizeof address, NULL) == 0);
    CHECK(cgr_simulator_memcpy(&seen, address, sizeof seen, NULL) == 0);
    FAILS(import(&c, CGR_OPTION_OVERLAP, CGR_OPTION_CHECK_OVERLAP), CGR_CHECK_FAILED,
          "(kernel \"sum_indirect\") runs before node 0 of the capture (kernel \"add_scalar\")");
    CHECK(all_are(c.buffer, 3));
    CHECK(cgr_simulator_free(table) == 0 && cgr_simulator_free(copy) == 0);
    OK(cgr_buffer_destroy(c.buffer));
}

static void count_warnings(const char *text, void *warnings) {
    *(int *)warnings += strstr(text, "nobody had taken") != NULL;
}

static void a_warning_reaches_its_handler(void) {
    code c = {filled(0), add, NULL, 32, 0, false};
    cgr_graph *graph;
    int warnings = 0;
    OK(cgr_set_warning_handler(count_warnings, count, &warnings));
    cgr_simulator_leave_an_error();
    OK(cgr_graph_record(0, issue_code, &c, &graph));
    CHECK(warnings == 1);
    OK(cgr_set_warning_handler(NULL, NULL, NULL));
    CHECK(warnings == 2);
    OK(cgr_graph_destroy(graph));
    OK(cgr_buffer_destroy(c.buffer));
}

const test porting_tests[] = {
    TEST(stream_0_waits_for_a_stream_unless_that_is_non_blocking),
    TEST(a_broken_capture_names_its_cause),
    TEST(code_keeps_its_own_stream),
    TEST(padding_is_imported_once_the_work_is_vouched_for),
    TEST(the_check_of_overlap_names_two_kernels),
    TEST(a_warning_reaches_its_handler),
    {NULL, NULL},
};
