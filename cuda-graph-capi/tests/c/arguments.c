// Null and wrong arguments for the calls that the C++ tests use only rightly.
#include <stdlib.h>

#include "check.h"

#define INVALID(call, words) FAILS(call, CGR_INVALID_ARGUMENT, words)

static void null_and_wrong_handles_give_a_status(void) {
    mixing step = {filled(0), filled(0), 1, 0};
    cgr_exec *exec = exec_of(issue_mix, &step);
    cgr_buffer *no_buffer;
    cgr_arena *no_arena;
    cgr_graph *no_graph;
    cgr_profile *profile;
    cgr_options *options;
    const cgr_buffer *none = NULL;
    const cgr_access wrong = 9;
    const char *name;
    char *text = (char *)&step;
    uint64_t figure;
    int32_t flag;
    INVALID(cgr_buffer_size(step.dst, NULL), "output");
    INVALID(cgr_buffer_set_name(step.dst, NULL), "name is null");
    INVALID(cgr_buffer_wait(step.dst, CGR_READ), "not pinned");
    INVALID(cgr_buffer_is_ready(step.dst, CGR_WRITE, &flag), "not pinned");
    INVALID(cgr_buffer_grow(step.dst, 1), "cgr_buffer_reserve");
    INVALID(cgr_buffer_sleep(NULL, 0), "cgr_buffer is null");
    INVALID(cgr_buffer_reserve(NULL, 1, &no_buffer), "cgr_pool is null");
    INVALID(cgr_buffer_pin(0, NULL, 8, NULL, NULL, &no_buffer), "host memory is null");
    INVALID(cgr_module_global(module, NULL, 4, &no_buffer), "name is null");
    INVALID(cgr_arena_create((cgr_pool *)stream, &no_arena), "not a cgr_pool");
    INVALID(cgr_event_elapsed(NULL, NULL, &figure), "cgr_event is null");
    OK(cgr_options_create(&options));
    INVALID(cgr_options_set(options, 99, 1), "no option 99");
    INVALID(cgr_options_set_arena(options, NULL), "cgr_arena is null");
    OK(cgr_options_destroy(options));
    INVALID(cgr_graph_record_with(0, (cgr_options *)pool, issue_mix, &step, &no_graph), "not a cgr_options");
    INVALID(cgr_graph_import(0, NULL, NULL, NULL, 0, NULL, NULL, &no_graph), "callback to import is null");
    INVALID(cgr_graph_adopt(0, NULL, NULL, NULL, 0, &no_graph), "null");
    INVALID(cgr_graph_adopt(0, NULL, NULL, NULL, 1, &no_graph), "array of buffers is null");
    INVALID(cgr_graph_adopt(0, NULL, &none, &wrong, 1, &no_graph), "neither CGR_READ");
    INVALID(cgr_graph_dot(NULL, &text), "cgr_graph is null");
    CHECK(text == NULL);
    cgr_string_free(text);
    INVALID(cgr_exec_stat(exec, 99, &figure), "no figure 99");
    INVALID(cgr_exec_set_value(exec, 0, 2, &flag, sizeof flag), "another graph");
    INVALID(cgr_exec_set_value(exec, 0, 2, NULL, 4), "value is null");
    INVALID(cgr_exec_set_number(exec, 0, 2, &figure, 2, CGR_FLOAT), "4 or 8 bytes");
    INVALID(cgr_exec_set_number(exec, 0, 2, &figure, 8, 9), "the kind 9");
    INVALID(cgr_exec_rebind(exec, step.dst, NULL, CGR_WRITE), "cgr_buffer is null");
    INVALID(cgr_manager_stat(NULL, CGR_MANAGER_GRAPHS, &figure), "cgr_manager is null");
    OK(cgr_exec_profile(exec, stream, &profile));
    INVALID(cgr_profile_node(profile, 1, &name, &figure, &figure), "no node 1");
    OK(cgr_profile_destroy(profile));
    OK(cgr_exec_destroy(exec));
    OK(cgr_buffer_destroy(step.dst));
    OK(cgr_buffer_destroy(step.src));
}

static size_t mistake;
static int released;

static int32_t blunder(cgr_queue *queue, void *user) {
    cgr_buffer *buffer = user, *scratch = user;
    const uint64_t value = 0;
    cgr_node node;
    switch (mistake) {
    case 0: cgr_arg_field(queue, 0, buffer, CGR_READ); break;
    case 1:
        cgr_arg_value(queue, &value, sizeof value);
        cgr_arg_field(queue, 4, buffer, CGR_READ);
        cgr_launch(queue, mix, 1, 1, 1, 1, 1, 1, 0);
        break;
    case 2: cgr_next_cooperative(queue); break;
    case 3: cgr_fill_elements(queue, buffer, &value, 3); break;
    case 4: cgr_fill_elements(queue, buffer, NULL, 0); break;
    case 5: cgr_if(queue, buffer, blunder, NULL, user); break;
    case 6: cgr_switch(queue, buffer, 2, NULL, NULL); break;
    case 7: cgr_repeat(queue, 2, NULL, NULL); break;
    case 8: cgr_while(queue, NULL, 2, NULL, blunder, user); break;
    case 9: cgr_child(queue, NULL); break;
    case 10: cgr_last_node(queue, &node); break;
    case 11: cgr_next_after(queue, NULL, 1); break;
    case 12: cgr_host(queue, NULL, count, &released); break;
    case 13: cgr_foreign_with(queue, 0, 0, NULL, NULL); break;
    default:
        cgr_wait_event(queue, NULL);
        // A queue that has failed still clears its outputs.
        CHECK(cgr_scratch(queue, 4, &scratch) != CGR_OK && scratch == NULL);
    }
    return 0;
}

static void a_mistake_in_a_step_is_named(void) {
    const char *words[] = {
        "must follow", "does not fit", "launch option", "elements of 3", "elements of 0",
        "has 1000 elements", "body is null", "body is null", "cgr_buffer is null", "cgr_graph is null",
        "no operation yet", "array of nodes", "host function is null", "callback is null", "cgr_event is null",
    };
    cgr_buffer *buffer = filled(0);
    cgr_graph *graph;
    for (mistake = 0; mistake < sizeof words / sizeof *words; mistake++)
        INVALID(cgr_graph_record(0, blunder, buffer, &graph), words[mistake]);
    CHECK(released == 1);
    OK(cgr_buffer_destroy(buffer));
}

static int32_t copy(cgr_queue *queue, void *user) {
    const mixing *step = user;
    return cgr_copy(queue, step->dst, step->src);
}

static void the_callers_memory_is_pinned_in_place(void) {
    uint32_t *values = calloc(N, sizeof *values);
    mixing step = {NULL, filled(7), 0, 0};
    int32_t ready;
    OK(cgr_buffer_pin(0, values, BYTES, free, values, &step.dst));
    OK(cgr_stream_run(stream, copy, &step));
    OK(cgr_buffer_wait(step.dst, CGR_WRITE));
    OK(cgr_buffer_is_ready(step.dst, CGR_WRITE, &ready));
    CHECK(ready && values[0] == 7 && values[N - 1] == 7);
    OK(cgr_buffer_destroy(step.dst));
    OK(cgr_buffer_destroy(step.src));
}

const test argument_tests[] = {
    TEST(null_and_wrong_handles_give_a_status),
    TEST(a_mistake_in_a_step_is_named),
    TEST(the_callers_memory_is_pinned_in_place),
    {NULL, NULL},
};
