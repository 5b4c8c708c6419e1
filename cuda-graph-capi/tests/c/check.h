// What the parts of the C test program share.
#ifndef CHECK_H
#define CHECK_H

#include <cuda_graph.h>
#include <stdbool.h>

enum { N = 1000, BYTES = N * sizeof(uint32_t) };

// Each ends the program if it does not hold.
#define CHECK(condition) check(condition, #condition, __FILE__, __LINE__)
#define OK(call) CHECK((call) == CGR_OK)
#define FAILS(call, status, words) CHECK((call) == (status) && message_has(words))

void check(bool holds, const char *text, const char *file, int line);
bool message_has(const char *words);

// Made anew for each test.
extern cgr_stream *stream;
extern cgr_pool *pool;
extern cgr_module *module;
extern cgr_kernel *mix;

// Loads a module that lies beside basic.ptx.
cgr_module *load(const char *name);

// N numbers, each `value`.
cgr_buffer *filled(uint32_t value);
bool all_are(const cgr_buffer *buffer, uint32_t value);
uint64_t in_use(void);
// A destructor that counts its calls in an int.
void count(void *calls);

// dst = dst * a + src + b, as a cgr_work.
typedef struct {
    cgr_buffer *dst, *src;
    uint32_t a, b;
} mixing;
int32_t issue_mix(cgr_queue *queue, void *step);

// Two of them in a row.
int32_t issue_pair(cgr_queue *queue, void *steps);
cgr_exec *exec_of(cgr_work work, void *user);

typedef struct {
    const char *name;
    void (*run)(void);
} test;
#define TEST(name) {#name, name}

// Each ends with a null name.
extern const test memory_tests[], graph_tests[], manager_tests[], misuse_tests[], argument_tests[], foreign_tests[],
    mistake_tests[], porting_tests[], solver_tests[];

#ifdef SIMULATOR
void cgr_simulator_start(void);
size_t cgr_simulator_complaints(void);
bool cgr_simulator_catches_a_panic(void);
int32_t cgr_simulator_memset(void *address, int32_t value, size_t bytes, struct CUstream_st *on);
void *cgr_simulator_malloc(size_t bytes);
int32_t cgr_simulator_free(void *address);
int32_t cgr_simulator_malloc_async(size_t bytes, struct CUstream_st *on);
int32_t cgr_simulator_memcpy(void *to, const void *from, size_t bytes, struct CUstream_st *on);
bool cgr_simulator_is_non_blocking(struct CUstream_st *stream);
void cgr_simulator_leave_an_error(void);
int32_t cgr_simulator_launch(const char *kernel, uint32_t threads, void **arguments, struct CUstream_st *on);
#endif

#endif
