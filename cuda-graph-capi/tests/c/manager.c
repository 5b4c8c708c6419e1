#include <pthread.h>

#include "check.h"

static cgr_manager *manager;

static cgr_outcome run(uint64_t key, cgr_work work, void *user) {
    cgr_outcome outcome;
    OK(cgr_manager_run(manager, &key, sizeof key, stream, work, user, &outcome));
    return outcome;
}

static void the_manager_builds_replays_patches_rebuilds_and_evicts(void) {
    cgr_buffer *x = filled(0), *zero = filled(0);
    mixing steps[] = {{x, zero, 1, 1}, {x, zero, 1, 100}};
    const uint64_t first = 1, second = 2;
    OK(cgr_manager_create(0, 1, &manager));
    CHECK(run(first, issue_mix, steps) == CGR_OUTCOME_BUILT);
    CHECK(run(first, issue_mix, steps) == CGR_OUTCOME_UNCHANGED);
    steps[0].b = 10;
    CHECK(run(first, issue_mix, steps) == CGR_OUTCOME_PATCHED);
    CHECK(run(first, issue_pair, steps) == CGR_OUTCOME_REBUILT);
    OK(cgr_manager_launch(manager, &first, sizeof first, stream));
    CHECK(all_are(x, 1 + 1 + 10 + 110 + 110));

    CHECK(run(second, issue_mix, steps) == CGR_OUTCOME_BUILT);
    FAILS(cgr_manager_launch(manager, &first, sizeof first, stream), CGR_NOT_FOUND, "evicted");
    OK(cgr_buffer_destroy(x));
    OK(cgr_buffer_destroy(zero));
    CHECK(in_use() == 2 * BYTES);
    OK(cgr_manager_remove(manager, &second, sizeof second));
    CHECK(in_use() == 0);
    FAILS(cgr_manager_remove(manager, &second, sizeof second), CGR_NOT_FOUND, "no graph");
    OK(cgr_manager_destroy(manager));
}

enum { THREADS = 4, RUNS = 25 };

static void *add_repeatedly(void *step) {
    cgr_stream *own;
    OK(cgr_stream_create(0, &own));
    for (int i = 0; i < RUNS; i++) OK(cgr_manager_run(manager, "add", 3, own, issue_mix, step, NULL));
    OK(cgr_stream_destroy(own));
    return NULL;
}

static void threads_share_a_manager_and_a_buffer(void) {
    cgr_buffer *x = filled(0), *zero = filled(0);
    pthread_t threads[THREADS];
    mixing steps[THREADS];
    OK(cgr_manager_create(0, 4, &manager));
    for (int i = 0; i < THREADS; i++) {
        steps[i] = (mixing){x, zero, 1, 1u << 8 * i};
        CHECK(pthread_create(&threads[i], NULL, add_repeatedly, &steps[i]) == 0);
    }
    for (int i = 0; i < THREADS; i++) CHECK(pthread_join(threads[i], NULL) == 0);
    CHECK(all_are(x, RUNS * 0x01010101u));
    OK(cgr_manager_destroy(manager));
    OK(cgr_buffer_destroy(x));
    OK(cgr_buffer_destroy(zero));
}

static int32_t mix_and_destroy(cgr_queue *queue, void *step) {
    issue_mix(queue, step);
    return cgr_manager_destroy(manager);
}

static void a_callback_can_destroy_its_manager(void) {
    cgr_buffer *x = filled(4);
    OK(cgr_manager_create(0, 1, &manager));
    CHECK(run(0, mix_and_destroy, &(mixing){x, x, 1, 0}) == CGR_OUTCOME_BUILT);
    CHECK(all_are(x, 8));
    OK(cgr_buffer_destroy(x));
}

const test manager_tests[] = {
    TEST(the_manager_builds_replays_patches_rebuilds_and_evicts),
    TEST(threads_share_a_manager_and_a_buffer),
    TEST(a_callback_can_destroy_its_manager),
    {NULL, NULL},
};
