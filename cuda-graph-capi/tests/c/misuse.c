#include "check.h"

#define INVALID(call, words) FAILS(call, CGR_INVALID_ARGUMENT, words)

static int32_t nothing(cgr_queue *queue, void *user) {
    (void)queue;
    return user != NULL;
}

static void null_and_wrong_arguments_give_a_status(void) {
    cgr_buffer *buffer = filled(0), *no_buffer;
    cgr_module *no_module;
    cgr_kernel *no_kernel;
    cgr_graph *no_graph;
    cgr_exec *no_exec;
    cgr_manager *no_manager;
    cgr_stream *no_stream;
    uint64_t figure;
    INVALID(cgr_device_count(NULL), "output");
    INVALID(cgr_stream_create(0, NULL), "output");
    INVALID(cgr_stream_create(-1, &no_stream), "negative");
    CHECK(cgr_stream_create(1000, &no_stream) != CGR_OK && message_has("1000"));
    INVALID(cgr_stream_synchronize(NULL), "cgr_stream is null");
    INVALID(cgr_stream_raw(stream, NULL), "output");
    INVALID(cgr_stream_run(stream, NULL, NULL), "callback is null");
    INVALID(cgr_pool_stat(pool, 99, &figure), "no figure 99");
    INVALID(cgr_pool_trim(NULL), "cgr_pool is null");
    INVALID(cgr_buffer_alloc(pool, NULL, 4, &no_buffer), "cgr_stream is null");
    INVALID(cgr_buffer_download(buffer, stream, NULL, BYTES), "null");
    INVALID(cgr_buffer_download(buffer, stream, &figure, sizeof figure), "4000");
    INVALID(cgr_module_load(0, NULL, 4, &no_module), "image is null");
    FAILS(cgr_module_load(0, NULL, 0, &no_module), CGR_BAD_MODULE, "empty");
    INVALID(cgr_module_kernel(module, NULL, &no_kernel), "name is null");
    FAILS(cgr_module_kernel(module, "absent", &no_kernel), CGR_NOT_FOUND, "absent");
    INVALID(cgr_kernel_wrap(0, NULL, &no_kernel), "null");
    INVALID(cgr_kernel_wrap(0, (struct CUkern_st *)(uintptr_t)nothing, &no_kernel), "cudaGetKernel");
    INVALID(cgr_graph_capture(NULL, nothing, NULL, &no_graph), "cgr_stream is null");
    INVALID(cgr_graph_stat(NULL, CGR_GRAPH_NODES, &figure), "cgr_graph is null");
    INVALID(cgr_exec_create(NULL, &no_exec), "cgr_graph is null");
    INVALID(cgr_exec_update(NULL, NULL), "cgr_exec is null");
    INVALID(cgr_manager_create(0, 0, &no_manager), "capacity");
    INVALID(cgr_manager_run(NULL, "", 0, stream, nothing, NULL, NULL), "cgr_manager is null");
    INVALID(cgr_fill(NULL, buffer, 0), "cgr_queue is null");

    INVALID(cgr_exec_launch((cgr_exec *)buffer, stream), "not a cgr_exec");
    INVALID(cgr_pool_destroy((cgr_pool *)buffer), "not a cgr_pool");
    FAILS(cgr_fill((cgr_queue *)stream, buffer, 0), CGR_WRONG_CONTEXT, "queue");
    OK(cgr_exec_destroy(NULL));
    CHECK(all_are(buffer, 0));
    OK(cgr_buffer_destroy(buffer));
}

static int mistake;

// Makes one mistake between two good launches, and ignores every status.
static int32_t blunder(cgr_queue *queue, void *user) {
    const mixing *step = user;
    issue_mix(queue, user);
    switch (mistake) {
    case 0: cgr_arg_buffer(queue, NULL, CGR_READ); break;
    case 1: cgr_arg_buffer(queue, step->dst, 0); break;
    case 2: cgr_launch(queue, mix, 1, 1, 1, 1, 1, 1, 0); break;
    case 3: cgr_foreign(queue, 0, NULL, NULL); break;
    case 4: cgr_fill(queue, (cgr_buffer *)queue, 0); break;
    case 5: return cgr_use_buffer(queue, step->dst, CGR_READ);
    }
    return issue_mix(queue, user);
}

static void an_ignored_failure_fails_the_whole_step(void) {
    const char *words[] = {
        "cgr_buffer is null", "CGR_WRITE",        "takes 5 arguments",
        "callback is null",   "not a cgr_buffer", "no cgr_launch",
    };
    cgr_buffer *x = filled(1);
    mixing step = {x, x, 1, 0};
    cgr_manager *manager;
    cgr_graph *graph;
    OK(cgr_manager_create(0, 1, &manager));
    for (mistake = 0; mistake < 6; mistake++) {
        INVALID(cgr_graph_record(0, blunder, &step, &graph), words[mistake]);
        INVALID(cgr_graph_capture(stream, blunder, &step, &graph), words[mistake]);
        INVALID(cgr_manager_run(manager, NULL, 0, stream, blunder, &step, NULL), words[mistake]);
    }
    FAILS(cgr_graph_capture(stream, nothing, x, &graph), CGR_CALLBACK_FAILED, "returned 1");
    CHECK(graph == NULL && all_are(x, 1));
    OK(cgr_manager_destroy(manager));
    OK(cgr_buffer_destroy(x));
}

static cgr_queue *escaped;

static int32_t use_the_escaped_queue(cgr_queue *queue, void *buffer) {
    (void)queue;
    FAILS(cgr_fill(escaped, buffer, 1), CGR_WRONG_CONTEXT, "queue");
    return 0;
}

static int32_t reach_outside(cgr_queue *queue, void *buffer) {
    cgr_graph *graph;
    escaped = queue;
    FAILS(cgr_stream_synchronize(stream), CGR_BUSY, "being captured");
    FAILS(cgr_graph_capture(stream, nothing, NULL, &graph), CGR_BUSY, "using the stream");
    OK(cgr_graph_record(0, use_the_escaped_queue, buffer, &graph));
    OK(cgr_graph_destroy(graph));
    return cgr_fill(queue, buffer, 2);
}

static void a_queue_works_in_its_own_callback_only(void) {
    cgr_buffer *x = filled(0);
    cgr_graph *graph;
    OK(cgr_graph_capture(stream, reach_outside, x, &graph));
    use_the_escaped_queue(NULL, x);
    OK(cgr_stream_run(stream, use_the_escaped_queue, x));
    CHECK(all_are(x, 0));
    OK(cgr_graph_destroy(graph));
    OK(cgr_buffer_destroy(x));
}

const test misuse_tests[] = {
    TEST(null_and_wrong_arguments_give_a_status),
    TEST(an_ignored_failure_fails_the_whole_step),
    TEST(a_queue_works_in_its_own_callback_only),
    {NULL, NULL},
};
