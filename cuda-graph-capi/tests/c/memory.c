#include "check.h"

static void a_pool_keeps_to_its_limit(void) {
    cgr_buffer *most, *more;
    uint64_t figure;
    OK(cgr_buffer_alloc(pool, stream, 7 * BYTES, &most));
    more = most;
    FAILS(cgr_buffer_alloc(pool, stream, BYTES + 1, &more), CGR_OUT_OF_MEMORY, "limit");
    CHECK(more == NULL && in_use() == 7 * BYTES);
    OK(cgr_pool_stat(pool, CGR_POOL_RESERVED, &figure));
    CHECK(figure >= 7 * BYTES);
    OK(cgr_buffer_destroy(most));
    OK(cgr_pool_trim(pool));
    OK(cgr_pool_stat(pool, CGR_POOL_PEAK, &figure));
    CHECK(figure == 7 * BYTES);
}

static int32_t fill_and_copy(cgr_queue *queue, void *user) {
    cgr_buffer **halves = user;
    cgr_fill(queue, halves[0], 7);
    return cgr_copy(queue, halves[1], halves[0]);
}

static void slices_share_their_buffer_and_keep_it_alive(void) {
    cgr_buffer *whole = filled(0), *halves[2], *inner;
    void *start, *address;
    OK(cgr_buffer_slice(whole, 0, BYTES / 2, &halves[0]));
    OK(cgr_buffer_slice(whole, BYTES / 2, BYTES / 2, &halves[1]));
    OK(cgr_stream_run(stream, fill_and_copy, halves));
    CHECK(all_are(whole, 0x07070707));

    FAILS(cgr_buffer_slice(halves[0], 1, BYTES / 2, &inner), CGR_INVALID_ARGUMENT, "out of bounds");
    FAILS(cgr_buffer_slice(whole, 8, SIZE_MAX, &inner), CGR_INVALID_ARGUMENT, "out of bounds");
    OK(cgr_buffer_slice(halves[1], 8, 4, &inner));
    OK(cgr_buffer_address(whole, &start));
    OK(cgr_buffer_address(inner, &address));
    CHECK((uintptr_t)address == (uintptr_t)start + BYTES / 2 + 8);

    cgr_buffer *overlapping[] = {whole, whole};
    FAILS(cgr_stream_run(stream, fill_and_copy, overlapping), CGR_INVALID_ARGUMENT, "overlap");
    OK(cgr_buffer_destroy(whole));
    OK(cgr_buffer_destroy(halves[0]));
    OK(cgr_buffer_destroy(halves[1]));
    CHECK(in_use() == BYTES);
    OK(cgr_buffer_destroy(inner));
}

static void the_librarys_own_memory_cannot_be_wrapped(void) {
    cgr_buffer *own = filled(5), *wrapped;
    void *address;
    OK(cgr_buffer_address(own, &address));
    FAILS(cgr_buffer_wrap(0, address, BYTES, NULL, NULL, &wrapped), CGR_INVALID_ARGUMENT, "overlaps");
    OK(cgr_buffer_destroy(own));
}

static void a_refused_wrapping_calls_its_destructor(void) {
    cgr_buffer *buffer;
    int calls = 0;
    FAILS(cgr_buffer_wrap(0, NULL, 4, count, &calls, &buffer), CGR_INVALID_ARGUMENT, "null");
    FAILS(cgr_buffer_wrap(0, NULL, 0, count, &calls, NULL), CGR_INVALID_ARGUMENT, "output");
    CHECK(calls == 2);
}

const test memory_tests[] = {
    TEST(a_pool_keeps_to_its_limit),
    TEST(slices_share_their_buffer_and_keep_it_alive),
    TEST(the_librarys_own_memory_cannot_be_wrapped),
    TEST(a_refused_wrapping_calls_its_destructor),
    {NULL, NULL},
};
