// Tests the installed library through its header alone. Its argument is the path of basic.ptx.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "check.h"

cgr_stream *stream;
cgr_pool *pool;
cgr_module *module;
cgr_kernel *mix;
static const char *first_module;

void check(bool holds, const char *text, const char *file, int line) {
    if (holds) return;
    fprintf(stderr, "%s:%d: FAILED: %s\nlatest message: %s\n", file, line, text, cgr_error_message());
    exit(1);
}

bool message_has(const char *words) { return strstr(cgr_error_message(), words) != NULL; }

static int32_t upload(cgr_queue *queue, void *user) {
    const mixing *step = user;
    uint32_t values[N];
    for (int i = 0; i < N; i++) values[i] = step->b;
    return cgr_upload(queue, step->dst, values, BYTES);
}

cgr_buffer *filled(uint32_t value) {
    mixing step = {.b = value};
    OK(cgr_buffer_alloc(pool, stream, BYTES, &step.dst));
    OK(cgr_stream_run(stream, upload, &step));
    return step.dst;
}

bool all_are(const cgr_buffer *buffer, uint32_t value) {
    uint32_t values[N];
    OK(cgr_buffer_download(buffer, stream, values, BYTES));
    for (int i = 0; i < N; i++) {
        if (values[i] == value) continue;
        fprintf(stderr, "element %d is %u, not %u\n", i, values[i], value);
        return false;
    }
    return true;
}

uint64_t in_use(void) {
    uint64_t bytes;
    OK(cgr_stream_synchronize(stream));
    OK(cgr_collect(0));
    OK(cgr_pool_stat(pool, CGR_POOL_IN_USE, &bytes));
    return bytes;
}

void count(void *calls) { ++*(int *)calls; }

int32_t issue_mix(cgr_queue *queue, void *user) {
    const mixing *step = user;
    const uint32_t n = N;
    cgr_arg_buffer(queue, step->dst, CGR_WRITE);
    cgr_arg_buffer(queue, step->src, CGR_READ);
    cgr_arg_value(queue, &step->a, sizeof step->a);
    cgr_arg_value(queue, &step->b, sizeof step->b);
    cgr_arg_value(queue, &n, sizeof n);
    cgr_launch(queue, mix, 4, 1, 1, 256, 1, 1, 0);
    return 0;
}

int32_t issue_pair(cgr_queue *queue, void *steps) {
    issue_mix(queue, steps);
    return issue_mix(queue, (mixing *)steps + 1);
}

cgr_exec *exec_of(cgr_work work, void *user) {
    cgr_graph *graph;
    cgr_exec *exec;
    OK(cgr_graph_record(0, work, user, &graph));
    OK(cgr_exec_create(graph, &exec));
    OK(cgr_graph_destroy(graph));
    return exec;
}

cgr_module *load(const char *name) {
    static char path[4096], ptx[1 << 20];
    const char *slash = strrchr(first_module, '/');
    snprintf(path, sizeof path, "%.*s%s", slash ? (int)(slash + 1 - first_module) : 0, first_module, name);
    FILE *file = fopen(path, "rb");
    check(file != NULL, path, __FILE__, __LINE__);
    const size_t bytes = fread(ptx, 1, sizeof ptx, file);
    fclose(file);
    cgr_module *loaded;
    OK(cgr_module_load(0, ptx, bytes, &loaded));
    return loaded;
}

static void run(const test *one) {
    fprintf(stderr, "%s\n", one->name);
    OK(cgr_stream_create(0, &stream));
    OK(cgr_pool_create(0, 8 * BYTES, &pool));
    module = load("basic.ptx");
    OK(cgr_module_kernel(module, "mix", &mix));
    one->run();
    OK(cgr_module_destroy(module));
    OK(cgr_kernel_destroy(mix));
    CHECK(in_use() == 0);
    OK(cgr_pool_destroy(pool));
    OK(cgr_stream_destroy(stream));
#ifdef SIMULATOR
    CHECK(cgr_simulator_complaints() == 0);
#endif
}

int main(int argc, char **argv) {
    if (argc != 2) {
        fprintf(stderr, "usage: %s PATH/basic.ptx\n", argv[0]);
        return 2;
    }
    first_module = argv[1];
    CHECK(cgr_release() == CGR_RELEASE);

    const test *parts[] = {
        memory_tests, graph_tests, manager_tests, misuse_tests, argument_tests, solver_tests,
#ifdef SIMULATOR
        foreign_tests, mistake_tests, porting_tests,
#endif
        NULL,
    };
#ifdef SIMULATOR
    cgr_simulator_start();
    CHECK(cgr_simulator_catches_a_panic());
#endif
    int passed = 0;
    for (const test **part = parts; *part; part++)
        for (const test *one = *part; one->name; one++, passed++) run(one);
    printf("%d C tests passed\n", passed);
    return 0;
}
