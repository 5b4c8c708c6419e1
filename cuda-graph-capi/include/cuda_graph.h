// cuda-graph: CUDA graphs that cannot dangle, and that infer their own edges.
// SPDX-License-Identifier: MIT OR Apache-2.0
//
// Errors     A call returns a cgr_status, and cgr_error_message() says why it failed. A null pointer or a
//            handle of the wrong kind gives a status. After a failure, a handle output is null.
//            A panic in the library's Rust code gives CGR_INTERNAL.
// Pointers   A handle must not be used once it is destroyed, or destroyed while another thread is in a call
//            that names it. Any other pointer must be valid for its stated size until the call returns.
// Ownership  Destroy each handle once, in any order and at any time; destroying null does nothing. Graphs and
//            running work keep alive what they use.
// Threads    Any thread may use any handle at any time, except a queue and a wrapped per-thread stream.
// Order      Buffers end up as if all operations had run one by one in the order issued, on any mix of streams,
//            graphs and threads. For that, on every replay a kernel or foreign work must stay within the buffers
//            declared for it, and write only those declared CGR_WRITE.
// Callbacks  They must return: no C++ exception or longjmp may leave one.
// Const      `const` describes a handle, not its memory: work may write through a `const cgr_buffer *`.
// Growth     A later release may add functions, and values to any list of constants. It removes none, changes
//            no signature, and changes no constant but CGR_RELEASE. So a program runs with later releases, under the
//            soname libcuda_graph.so.1; the changelog lists the exceptions. Treat any status but CGR_OK as a failure.
//            There are no structs and no enums: a new figure or option is a new constant, and a new launch option
//            is a new call before cgr_launch.
// Devices    `device` is CUDA's ordinal. No call changes the thread's current device.

#ifndef CUDA_GRAPH_H
#define CUDA_GRAPH_H

// Generated from cuda-graph-capi/src by cbindgen. Do not edit.

#include <stddef.h>
#include <stdint.h>

// What cudaStream_t, cudaEvent_t, cudaGraph_t and cudaKernel_t point at. No CUDA header is needed.
struct CUstream_st;
struct CUevent_st;
struct CUgraph_st;
struct CUkern_st;

// The release that this header came from, as `major * 1000000 + minor * 1000 + patch`.
#define CGR_RELEASE 2000

// Memory for the scratch of several graphs, which then take turns. It is as large as the largest of them needs.
typedef struct cgr_arena cgr_arena;

// Bytes that work can use: device memory, pinned host memory, managed memory, or a step's scratch.
typedef struct cgr_buffer cgr_buffer;

// A mark in a stream's work, to wait for or to time. Work that shares a buffer needs none.
typedef struct cgr_event cgr_event;

// A graph that is ready to launch.
typedef struct cgr_exec cgr_exec;

// A finished graph, which never changes and keeps alive everything that its nodes point at.
typedef struct cgr_graph cgr_graph;

// A `__global__` function, with the sizes of its parameters.
typedef struct cgr_kernel cgr_kernel;

// Graphs under keys, which it keeps up to date. A key is any bytes, and is copied.
typedef struct cgr_manager cgr_manager;

// Compiled device code, loaded on one device.
typedef struct cgr_module cgr_module;

// Choices for the calls that make a graph, an exec or a manager. Each call copies those that concern it, and
// takes null for the defaults.
typedef struct cgr_options cgr_options;

// Stream-ordered device memory, which is kept for reuse.
typedef struct cgr_pool cgr_pool;

// When each node of one launch ran.
typedef struct cgr_profile cgr_profile;

// Where a `cgr_work` callback sends its operations: to a stream, a capture or a recording.
//
// It is valid only in that callback, and on its thread. After one call on it fails, so do the rest,
// and so does the call that ran the callback, with the first status and message. A callback can
// therefore ignore the statuses.
typedef struct cgr_queue cgr_queue;

// An ordered lane of work on one device. The library adds the waits between streams that share a
// buffer.
typedef struct cgr_stream cgr_stream;

// `CGR_OK`, or the broad cause of a failure. Later releases may add values.
typedef int32_t cgr_status;

// Is given one warning, in UTF-8 text that lasts until it returns. It may run on several threads at once, and
// must not call CUDA or this library.
typedef void (*cgr_warning_handler)(const char *text, void *user);

// Releases something of the caller's. It may be null.
//
// It is called exactly once, even if the call that it was given to fails, on any thread that is
// inside the library at the time. It may call CUDA and destroy handles, but must issue no work.
// To be sure that it has run, synchronize the streams and call `cgr_collect`.
typedef void (*cgr_destructor)(void *user);

// A figure that `cgr_pool_stat` reads.
typedef int32_t cgr_pool_figure;

// What an operation does with a buffer. Two operations are ordered if one writes bytes that
// the other uses.
typedef int32_t cgr_access;

// Issues a step's operations. Any result but 0 abandons the step.
typedef int32_t (*cgr_work)(struct cgr_queue *queue, void *user);

// The kind of a number that is passed to a kernel.
typedef int32_t cgr_number;

// Issues work on `stream`, a `cudaStream_t`. Any result but 0 abandons the step.
//
// If a CUDA call fails, return its `cudaError_t`, and the message will give the cause. The library cannot take it
// from your copy of the CUDA runtime.
typedef int32_t (*cgr_foreign_work)(struct CUstream_st *stream, void *user);

// A sum of the choices for foreign work.
typedef uint32_t cgr_foreign_flags;

// The same, given the address of each declared buffer, in order.
typedef int32_t (*cgr_addressed_work)(struct CUstream_st *stream, void *const *addresses, void *user);

// Runs on the host, given the address of each declared buffer, in order. It returns null, or else why it failed,
// in text that lasts until its next call.
typedef const char *(*cgr_host_function)(void *const *addresses, void *user);

// Issues the operations of one case of a switch. Any result but 0 abandons the step.
typedef int32_t (*cgr_case_work)(struct cgr_queue *queue, size_t index, void *user);

// Issues the operations of a loop's body. `turn` holds the number of the turn, from 0, as a `uint32_t`. That
// handle is lent until the callback returns. Any result but 0 abandons the step.
typedef int32_t (*cgr_turn_work)(struct cgr_queue *queue, const struct cgr_buffer *turn, void *user);

// Issues the kernels that set `condition`, and the branch or the loop that tests it. That handle has no memory, and
// serves only as their condition and for `cgr_arg_condition`. It is lent until the callback returns. Any result but 0
// abandons the step.
typedef int32_t (*cgr_condition_work)(struct cgr_queue *queue, const struct cgr_buffer *condition, void *user);

// Names one operation of one graph, for the setters of that graph's execs. It is 0 where there is no graph.
typedef uint64_t cgr_node;

// One of those choices. A switch is on if its value is not 0, and off by default unless it says otherwise.
typedef int32_t cgr_option;

// A figure that `cgr_graph_stat` reads.
typedef int32_t cgr_graph_figure;

// A figure that `cgr_exec_stat` reads.
typedef int32_t cgr_exec_figure;

// What `cgr_manager_run` had to do before it launched. Later releases may add values.
typedef int32_t cgr_outcome;

// A figure that `cgr_manager_stat` reads.
typedef int32_t cgr_manager_figure;

// The call succeeded.
#define CGR_OK 0

// An argument is null, of the wrong kind or out of range.
#define CGR_INVALID_ARGUMENT 1

// There is no usable runtime, driver or device.
#define CGR_UNAVAILABLE 2

// A kernel faulted. The device cannot be used again in this process.
#define CGR_DEVICE_LOST 3

// The device, the host or a pool's limit has no room.
#define CGR_OUT_OF_MEMORY 4

// A handle belongs to another device.
#define CGR_WRONG_DEVICE 5

// A capture or a running callback holds what the call needs.
#define CGR_BUSY 6

// A module could not be compiled or loaded.
#define CGR_BAD_MODULE 7

// No kernel or graph has that name or key.
#define CGR_NOT_FOUND 8

// A capture could not begin, or was broken.
#define CGR_CAPTURE_FAILED 9

// The exec cannot take that update, and is unchanged.
#define CGR_REFUSED 10

// CUDA or this device does not allow it.
#define CGR_UNSUPPORTED 11

// A graph, a module or a kernel's arguments are too large.
#define CGR_LIMIT_EXCEEDED 12

// The call came from a forked child or a host function, or used a queue or a per-thread stream out of its place.
#define CGR_WRONG_CONTEXT 13

// Any other failure of a CUDA call, which the message names.
#define CGR_CUDA_FAILED 14

// The caller's callback returned a value other than 0, or a host function failed. The message gives the value
// or the reason.
#define CGR_CALLBACK_FAILED 15

// A bug in the library.
#define CGR_INTERNAL 16

// One of the library's checks found a mistake in the program, which the message explains.
#define CGR_CHECK_FAILED 17

// The work uses a buffer or an arena that is asleep.
#define CGR_ASLEEP 18

// The work to import differs from one call to the next. Any graph of it would repeat one call, so use a manager.
#define CGR_VARIES 19

// Bytes asked for by live buffers, and by those that graphs keep alive.
#define CGR_POOL_IN_USE 1

// The most that `CGR_POOL_IN_USE` has been.
#define CGR_POOL_PEAK 2

// Bytes that the pool holds of the device's memory.
#define CGR_POOL_RESERVED 3

// It only reads.
#define CGR_READ 1

// It may read and write. `CGR_READ | CGR_WRITE` means the same.
#define CGR_WRITE 2

// An integer of 4 or 8 bytes, signed or not.
#define CGR_INTEGER 1

// A `float` or a `double`.
#define CGR_FLOAT 2

// It shares nothing but its declared buffers with other foreign work, so it need not keep its order with that.
#define CGR_FOREIGN_UNORDERED 1

// It may issue nothing.
#define CGR_FOREIGN_MAY_BE_EMPTY 2

// It is an error if it would have to be captured, as for a collective that the other ranks do not capture again.
#define CGR_FOREIGN_NO_CAPTURE 4

// It may copy from or to pageable host memory, which you keep allocated for as long as the graph.
#define CGR_FOREIGN_ALLOW_PAGEABLE 8

// For graphs and managers, a switch: add no edge that the reads and writes do not need, even for speed or memory.
#define CGR_OPTION_EXACT 1

// For graphs and managers: the bytes of scratch above which work is ordered so that it can share memory.
#define CGR_OPTION_SCRATCH_BUDGET 2

// For imports, a switch: order the graph's launches by its declared buffers alone, and not with all foreign work.
#define CGR_OPTION_UNORDERED 3

// For execs and managers, a switch: time every launch on the device.
#define CGR_OPTION_TIMED 4

// For execs and managers, a switch: before each launch, free what foreign work left allocated in the last one.
// If the work leaves any, `CGR_OPTION_CALLER_FREES` must be set too.
#define CGR_OPTION_AUTO_FREE 5

// For execs and managers, a switch that is on by default: before each launch, check that no memory was freed that
// foreign work uses, or that was wrapped with no destructor.
#define CGR_OPTION_CHECK_ALLOCATIONS 6

// For imports, a switch: two operations wait for each other only if their arguments point into the same memory.
// The caller vouches that no kernels share data in another way, such as a texture or a table of pointers.
#define CGR_OPTION_OVERLAP 7

// For execs and managers: who frees what the very last launch leaves allocated. It is you if the value is not 0, and
// otherwise the exec. There is no default.
#define CGR_OPTION_CALLER_FREES 8

// For graphs and managers, a switch: let captured code call `cudaMalloc` and `cudaFree`. They take effect at once, so
// what the graph uses must stay allocated.
#define CGR_OPTION_RELAXED_CAPTURE 9

// For graphs and managers, a switch: do not refuse work on stream 0 while your code is being captured. Such work is
// missing from every replay. Set this if other threads use stream 0, and capture only non-blocking streams.
#define CGR_OPTION_ALLOW_DEFAULT_STREAM 10

// For graphs, a switch: let a step use its buffers at once, which then comes before all of the graph's work.
#define CGR_OPTION_ALLOW_EAGER_WORK 11

// For imports, a switch: the caller vouches that the work is the same on every call, with no counter, seed or number
// computed from an address among its arguments. Bytes that differ between the captures are then kept as padding.
// Thrust, cuDNN, CuPy and PyTorch need this.
#define CGR_OPTION_SAME_WORK 12

// For imports with `CGR_OPTION_OVERLAP`, a switch: run the work in its own order and in the most different one that
// the overlap allows, and give `CGR_CHECK_FAILED` if the results differ. The memory is then put back as it was. It
// must be ready as for a launch, hold inputs that the work has not run on yet, and be used by nothing else meanwhile.
#define CGR_OPTION_CHECK_OVERLAP 13

// The number of nodes.
#define CGR_GRAPH_NODES 1

// The number of edges.
#define CGR_GRAPH_EDGES 2

// The number of nodes on the longest path.
#define CGR_GRAPH_DEPTH 3

// The bytes that its scratch takes.
#define CGR_GRAPH_SCRATCH_BYTES 4

// The bytes of the device buffers that it keeps alive.
#define CGR_GRAPH_BUFFER_BYTES 5

// The bytes that foreign work allocates inside it.
#define CGR_GRAPH_ALLOCATED_BYTES 6

// For an imported graph, the nodes that its capture had.
#define CGR_GRAPH_CAPTURED_NODES 7

// For an imported graph, the depth that its capture had.
#define CGR_GRAPH_CAPTURED_DEPTH 8

// How many allocations its foreign work points at that have been freed. A launch would then go wrong.
#define CGR_GRAPH_FREED_ALLOCATIONS 9

// How many live allocations its foreign work points at that it does not keep alive.
#define CGR_GRAPH_OUTSIDE_ALLOCATIONS 10

// How many of its foreign work's copies use host memory that is not pinned.
#define CGR_GRAPH_PAGEABLE_COPIES 11

// How often it has been launched.
#define CGR_EXEC_LAUNCHES 1

// How often it has been changed in place.
#define CGR_EXEC_PATCHES 2

// With `CGR_OPTION_TIMED`: how many launches have ended and been timed.
#define CGR_EXEC_TIMED_LAUNCHES 3

// The median of their times on the device, in nanoseconds; 0 if there are none.
#define CGR_EXEC_MEDIAN_TIME 4

// The 99th percentile of those times.
#define CGR_EXEC_P99_TIME 5

// There was no graph under the key yet.
#define CGR_OUTCOME_BUILT 1

// Nothing had changed.
#define CGR_OUTCOME_UNCHANGED 2

// Arguments had changed, and were set in place.
#define CGR_OUTCOME_PATCHED 3

// The shape had changed, and the graph was instantiated anew.
#define CGR_OUTCOME_REBUILT 4

// No graph was used, as `CUDA_GRAPH_EAGER=1` asks.
#define CGR_OUTCOME_EAGER 5

// The graphs that it holds.
#define CGR_MANAGER_GRAPHS 1

// The launches of all its graphs so far.
#define CGR_MANAGER_LAUNCHES 2

// How often it has built a graph for a new key.
#define CGR_MANAGER_BUILDS 3

// How often it has changed a graph in place.
#define CGR_MANAGER_PATCHES 4

// How often it has had to instantiate a key's graph anew.
#define CGR_MANAGER_REBUILDS 5

// How many graphs it has evicted.
#define CGR_MANAGER_EVICTIONS 6

// The bytes that its graphs' scratch takes.
#define CGR_MANAGER_SCRATCH_BYTES 7

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The `CGR_RELEASE` of the library that is running. With at least that of its header, a program has all it needs.
uint32_t cgr_release(void);

// Why this thread's latest failed call failed, in UTF-8; empty if none has. The text is for people
// and may change. It is valid until the thread's next failed call.
const char *cgr_error_message(void);

// Frees the UTF-8 text that a call gave through a `char **`. Null is fine.
void cgr_string_free(char *string);

// Sends the library's warnings to `handler`, or to stderr again if that is null. They tell of what no status can,
// such as memory that could not be released. `destructor(user)` follows its last call.
cgr_status cgr_set_warning_handler(cgr_warning_handler handler,
                                   cgr_destructor destructor,
                                   void *user);

// Gives a warning as the library does. It is for bindings to other languages, such as `cuda_graph.hpp`.
cgr_status cgr_warn(const char *text);

// Counts the devices. Where none can be used it gives 0 and `CGR_UNAVAILABLE`, whose message says why.
cgr_status cgr_device_count(int32_t *out);

// Makes a stream as `cudaStreamCreate` does. Work on stream 0, such as a `cudaMemcpy`, waits for its work, and it
// waits for that.
cgr_status cgr_stream_create(int32_t device,
                             struct cgr_stream **out);

// The same with one of CUDA's priorities: 0 is normal, and lower is more urgent. It is clamped to
// the device's range, so `INT32_MIN` gives the highest.
cgr_status cgr_stream_create_with_priority(int32_t device, int32_t priority, struct cgr_stream **out);

// The same for a stream that is not ordered with stream 0, as with `cudaStreamNonBlocking`.
cgr_status cgr_stream_create_non_blocking(int32_t device, int32_t priority, struct cgr_stream **out);

// Borrows the caller's `cudaStream_t`, of a device's primary context. It must be live in every
// call that names the result. Null and `cudaStreamPerThread` mean those of the current device.
//
// Wrap a stream once and keep the handle: each handle counts as a different stream.
cgr_status cgr_stream_wrap(struct CUstream_st *raw, struct cgr_stream **out);

// Gives its `cudaStream_t`. Do not destroy that, or begin a capture on it, unless it is your own.
cgr_status cgr_stream_raw(const struct cgr_stream *stream, struct CUstream_st **out);

// Waits for everything issued on the stream.
cgr_status cgr_stream_synchronize(const struct cgr_stream *stream);

// Destroys the handle, and the stream unless it was wrapped. Its work goes on.
cgr_status cgr_stream_destroy(struct cgr_stream *stream);

// Makes an event, which can be timed if `timed` is not 0. `cgr_record_event` places it.
cgr_status cgr_event_create(int32_t device, int32_t timed, struct cgr_event **out);

// Waits for the work before it.
cgr_status cgr_event_synchronize(const struct cgr_event *event);

// Gives 1 if the work before it is done, and 0 if not.
cgr_status cgr_event_is_complete(const struct cgr_event *event, int32_t *out);

// Gives the nanoseconds between two timed events, which must both be complete.
cgr_status cgr_event_elapsed(const struct cgr_event *start, const struct cgr_event *end, uint64_t *out);

// Gives its `cudaEvent_t`, which stays the library's.
cgr_status cgr_event_raw(const struct cgr_event *event, struct CUevent_st **out);

// Destroys the handle. The event lives on while a graph or running work uses it.
cgr_status cgr_event_destroy(struct cgr_event *event);

// Makes a pool that refuses to have more than `limit` bytes in use. `SIZE_MAX` is no limit.
cgr_status cgr_pool_create(int32_t device, size_t limit, struct cgr_pool **out);

// Reads one of the pool's figures.
cgr_status cgr_pool_stat(const struct cgr_pool *pool, cgr_pool_figure figure, uint64_t *out);

// Does `cgr_collect`, and gives back to the device the pool's memory that nothing needs.
cgr_status cgr_pool_trim(const struct cgr_pool *pool);

// Destroys the handle. The pool lives on while it has buffers.
cgr_status cgr_pool_destroy(struct cgr_pool *pool);

// Releases everything that was destroyed and that the device has finished with, and calls the
// destructors that are due. Most of that also happens in passing. It may wait for the whole device.
cgr_status cgr_collect(int32_t device);

// Allocates a buffer with unspecified contents, as an operation on `stream`. It can then be used on
// any stream.
cgr_status cgr_buffer_alloc(const struct cgr_pool *pool,
                            const struct cgr_stream *stream,
                            size_t bytes,
                            struct cgr_buffer **out);

// Wraps device memory that other code allocated, which must stay valid until `destructor(user)`.
// That is called once the handle, and every slice, graph and launch that uses it, is gone.
//
// If `destructor` is null, each use checks that the memory is still allocated, and otherwise gives
// `CGR_CHECK_FAILED`. The same bytes may be wrapped again, but a part of them may not: use
// `cgr_buffer_slice`. Other code's accesses are the caller's to order, for example by sharing a stream.
cgr_status cgr_buffer_wrap(int32_t device,
                           void *address,
                           size_t bytes,
                           cgr_destructor destructor,
                           void *user,
                           struct cgr_buffer **out);

// Makes a handle to part of a buffer, which keeps the whole alive. Work on parts that do not
// overlap can run at once.
cgr_status cgr_buffer_slice(const struct cgr_buffer *buffer,
                            size_t offset,
                            size_t bytes,
                            struct cgr_buffer **out);

// Makes a second handle to the same bytes, which is destroyed on its own.
cgr_status cgr_buffer_share(const struct cgr_buffer *buffer, struct cgr_buffer **out);

// Gives its address, which never changes. Declare accesses through it with `cgr_use_buffer`.
//
// A graph's scratch has none yet: pass it with `cgr_arg_buffer`, `cgr_arg_field` or `cgr_foreign_with`.
cgr_status cgr_buffer_address(const struct cgr_buffer *buffer, void **out);

// Gives its size in bytes.
cgr_status cgr_buffer_size(const struct cgr_buffer *buffer, size_t *out);

// Names the whole buffer, for pictures and error messages.
cgr_status cgr_buffer_set_name(const struct cgr_buffer *buffer, const char *name);

// Waits for `stream` and for whatever writes the buffer, and copies it to `host`. `bytes` must be
// the buffer's size. To download without waiting, `cgr_copy` to a pinned buffer.
cgr_status cgr_buffer_download(const struct cgr_buffer *buffer,
                               const struct cgr_stream *stream,
                               void *host,
                               size_t bytes);

// Destroys the handle. The memory lives on while a slice, a graph or running work uses it.
cgr_status cgr_buffer_destroy(struct cgr_buffer *buffer);

// Allocates zeroed host memory that the device can reach, so that copies to and from it do not block.
// The host uses it through `cgr_buffer_address`, after `cgr_buffer_wait`.
cgr_status cgr_buffer_alloc_pinned(int32_t device, size_t bytes, struct cgr_buffer **out);

// Pins the caller's writable host memory where it lies. It must stay valid until `destructor(user)`.
cgr_status cgr_buffer_pin(int32_t device,
                          void *host,
                          size_t bytes,
                          cgr_destructor destructor,
                          void *user,
                          struct cgr_buffer **out);

// Waits until the host may read, or write, a pinned or managed buffer: for the work on any stream that
// conflicts with that, in the whole of the buffer. The host may then do so until such work is next issued.
cgr_status cgr_buffer_wait(const struct cgr_buffer *buffer, cgr_access access);

// Gives 1 if `cgr_buffer_wait` would return at once, and 0 if not.
cgr_status cgr_buffer_is_ready(const struct cgr_buffer *buffer, cgr_access access, int32_t *out);

// Allocates memory with unspecified contents, whose pages move to whichever of the host and the device touches them.
//
// The host uses it through `cgr_buffer_address`, after `cgr_buffer_wait`. Where the host may not touch such memory
// while any kernel runs, as under Windows, that wait gives `CGR_UNSUPPORTED`: upload and download instead.
cgr_status cgr_buffer_alloc_managed(int32_t device,
                                    size_t bytes,
                                    struct cgr_buffer **out);

// Moves the pages of such a buffer to its device, or to the host if `to_host` is not 0, after the work that writes
// them. A graph cannot hold this, so call it before the launch.
cgr_status cgr_buffer_prefetch(const struct cgr_buffer *buffer,
                               const struct cgr_stream *stream,
                               int32_t to_host);

// Makes an empty buffer that can grow to `capacity` bytes without moving. The capacity costs only addresses.
//
// As an argument of a kernel or of foreign work, it stands for all that it holds when the graph is launched.
// A copy, a fill or a slice has the size that it was made with.
cgr_status cgr_buffer_reserve(const struct cgr_pool *pool, size_t capacity, struct cgr_buffer **out);

// Makes such a buffer at least `bytes` long. The new bytes have unspecified contents. It waits for no work.
cgr_status cgr_buffer_grow(const struct cgr_buffer *buffer, size_t bytes);

// Waits for the work that uses such a buffer, and gives its memory back to the device. Its contents wait in
// host memory if `keep` is not 0, and are otherwise lost. Until it wakes, work on it gives `CGR_ASLEEP`.
cgr_status cgr_buffer_sleep(const struct cgr_buffer *buffer, int32_t keep);

// Gives it memory again, at the same address. Every graph then works as before.
cgr_status cgr_buffer_wake(const struct cgr_buffer *buffer);

// Makes an empty arena that counts against the limit of `pool`. `cgr_options_set_arena` gives it to graphs.
cgr_status cgr_arena_create(const struct cgr_pool *pool, struct cgr_arena **out);

// Gives the bytes that it holds.
cgr_status cgr_arena_size(const struct cgr_arena *arena, size_t *out);

// Waits for its graphs' launches, and gives its memory back. Until it wakes, those graphs give `CGR_ASLEEP`.
cgr_status cgr_arena_sleep(const struct cgr_arena *arena);

// Gives it memory again, at the same addresses.
cgr_status cgr_arena_wake(const struct cgr_arena *arena);

// Destroys the handle. The arena lives on while a graph uses it.
cgr_status cgr_arena_destroy(struct cgr_arena *arena);

// Loads PTX, or a cubin or fatbin that a CUDA compiler wrote. The image is copied.
cgr_status cgr_module_load(int32_t device, const void *image, size_t bytes, struct cgr_module **out);

// Finds a kernel by its name, which is mangled unless the kernel is `extern "C"`.
cgr_status cgr_module_kernel(const struct cgr_module *module, const char *name, struct cgr_kernel **out);

// Gives a `__device__` or `__constant__` variable of exactly `bytes` as a buffer, one at a time. Work on it is
// ordered with the module's kernels that use it.
cgr_status cgr_module_global(const struct cgr_module *module,
                             const char *name,
                             size_t bytes,
                             struct cgr_buffer **out);

// Destroys the handle. The code stays loaded while a kernel, a graph or running work uses it.
cgr_status cgr_module_destroy(struct cgr_module *module);

// Borrows a `cudaKernel_t` or `CUkernel`, which must stay loaded while anything uses it.
//
// For one of the program's own `__global__` functions, pass what `cudaGetKernel` gives. The
// function's address is refused: only the program's own copy of the CUDA runtime knows it.
// The library cannot read such a kernel's code, so declare the variables that it uses with `cgr_use_buffer`.
cgr_status cgr_kernel_wrap(int32_t device, struct CUkern_st *raw, struct cgr_kernel **out);

// Destroys the handle. Graphs that launch the kernel are unaffected.
cgr_status cgr_kernel_destroy(struct cgr_kernel *kernel);

// Calls `work`, and issues each of its operations on `stream` at once, with no graph. Those issued
// before a failure still run.
cgr_status cgr_stream_run(const struct cgr_stream *stream, cgr_work work, void *user);

// Gives the queue's device.
cgr_status cgr_queue_device(struct cgr_queue *queue, int32_t *out);

// Calls `destructor(user)` once the graph, its execs and their launches are gone; with no graph,
// once the callback has returned and its work is done.
cgr_status cgr_keep_alive(struct cgr_queue *queue, cgr_destructor destructor, void *user);

// Adds a pointer argument for the next `cgr_launch`. One buffer may be passed more than once.
cgr_status cgr_arg_buffer(struct cgr_queue *queue, const struct cgr_buffer *buffer, cgr_access access);

// Adds a by-value argument for the next `cgr_launch`, and copies it. Zero a struct's padding, or a
// manager may take the struct to have changed.
cgr_status cgr_arg_value(struct cgr_queue *queue, const void *value, size_t bytes);

// Adds a number for the next `cgr_launch`, as `cgr_arg_value` does. The launch then refuses an integer for a float,
// and a float for an integer, if the kernel's PTX declares the parameter's type.
cgr_status cgr_arg_number(struct cgr_queue *queue,
                          const void *value,
                          size_t bytes,
                          cgr_number kind);

// Puts a buffer's address into the struct or the array that `cgr_arg_value` has just added, at `offset` bytes.
// The buffer is ordered, kept alive and rebound like any other argument, and may be scratch.
cgr_status cgr_arg_field(struct cgr_queue *queue,
                         size_t offset,
                         const struct cgr_buffer *buffer,
                         cgr_access access);

// Declares a buffer that the next `cgr_launch`, `cgr_foreign` or `cgr_host` reaches by its address. It fills no
// parameter, but is kept alive and ordered like an argument.
cgr_status cgr_use_buffer(struct cgr_queue *queue,
                          const struct cgr_buffer *buffer,
                          cgr_access access);

// Groups the next launch's blocks into clusters of this shape.
cgr_status cgr_next_cluster(struct cgr_queue *queue, uint32_t x, uint32_t y, uint32_t z);

// Gives the next launch one of CUDA's priorities, in place of its stream's.
cgr_status cgr_next_priority(struct cgr_queue *queue, int32_t priority);

// Asks the L2 cache to keep a share, from 0 to 1, of the buffer that is the next launch's argument number
// `argument`, counted from 0.
cgr_status cgr_next_l2_window(struct cgr_queue *queue, size_t argument, float hit_ratio);

// Makes all blocks of the next launch run at once, so that they can wait for each other.
cgr_status cgr_next_cooperative(struct cgr_queue *queue);

// Lets the next launch start before the kernel before it ends. It must call `cudaGridDependencySynchronize`
// before it touches a buffer.
cgr_status cgr_next_programmatic(struct cgr_queue *queue);

// Launches a kernel with the arguments and options added since the last launch. The arguments' number and
// sizes are checked against its parameters. `shared_bytes` is each block's dynamic shared memory.
cgr_status cgr_launch(struct cgr_queue *queue,
                      const struct cgr_kernel *kernel,
                      uint32_t grid_x,
                      uint32_t grid_y,
                      uint32_t grid_z,
                      uint32_t block_x,
                      uint32_t block_y,
                      uint32_t block_z,
                      uint32_t shared_bytes);

// Copies between buffers of the same size that do not overlap. As in `memcpy`, the target is first.
cgr_status cgr_copy(struct cgr_queue *queue,
                    const struct cgr_buffer *target,
                    const struct cgr_buffer *source);

// Copies `height` rows of `width` bytes, as `cudaMemcpy2DAsync` does. A pitch is the bytes from the start of one
// row to the start of the next. For the order of work, the gaps between the rows count as used too.
cgr_status cgr_copy_2d(struct cgr_queue *queue,
                       const struct cgr_buffer *target,
                       size_t target_pitch,
                       const struct cgr_buffer *source,
                       size_t source_pitch,
                       size_t width,
                       size_t height);

// Sets every byte of a buffer to `value`.
cgr_status cgr_fill(struct cgr_queue *queue, const struct cgr_buffer *target, uint8_t value);

// Repeats an element of any size through a buffer, which must hold a whole number of them.
cgr_status cgr_fill_elements(struct cgr_queue *queue,
                             const struct cgr_buffer *target,
                             const void *element,
                             size_t element_bytes);

// Copies what `host` holds now to a buffer of exactly `bytes`. A graph keeps a snapshot, which
// every launch uploads.
cgr_status cgr_upload(struct cgr_queue *queue,
                      const struct cgr_buffer *target,
                      const void *host,
                      size_t bytes);

// Makes a temporary buffer with unspecified contents, for this callback's operations alone. Destroy the handle
// after its last use. A graph keeps its scratch in an arena, where temporaries share memory.
cgr_status cgr_scratch(struct cgr_queue *queue,
                       size_t bytes,
                       struct cgr_buffer **out);

// Places an event after the work so far.
cgr_status cgr_record_event(struct cgr_queue *queue, const struct cgr_event *event);

// Makes later work wait for what the event was last placed after.
cgr_status cgr_wait_event(struct cgr_queue *queue, const struct cgr_event *event);

// Runs `<<<>>>` launches, cuBLAS or any other stream-ordered code, on the buffers just declared
// with `cgr_use_buffer`. Foreign operations also keep their order among themselves.
//
// `work` is called at once, and in a graph what it issues is captured. It must issue something, and
// only on the stream that it is given or on streams that it forks from and joins to that one.
//
// If `key` is not 0, a manager skips `work` and replays what it captured last time while the key
// and the buffers are unchanged. Hash into it everything else that the work depends on.
cgr_status cgr_foreign(struct cgr_queue *queue, uint64_t key, cgr_foreign_work work, void *user);

// `cgr_foreign` with flags. `work` is given its buffers' addresses, so they may be scratch.
cgr_status cgr_foreign_with(struct cgr_queue *queue,
                            uint64_t key,
                            cgr_foreign_flags flags,
                            cgr_addressed_work work,
                            void *user);

// Makes the next foreign work be given this stream, for code that is bound to one: it has the stream in a handle, uses
// `cudaStreamPerThread`, or keeps a workspace for each stream. The work still takes its place in the step.
//
// Nothing else may use the stream during that call. In a capture of another stream, the work may not allocate.
cgr_status cgr_next_stream(struct cgr_queue *queue,
                           const struct cgr_stream *stream);

// Runs `function` on the host, on each launch, in order with the other work on the pinned buffers just declared
// with `cgr_use_buffer`. `destructor(user)` follows its last run.
//
// It runs on a thread of CUDA's, and must not call CUDA or this library, or wait for work on the device. If it
// fails, later work still runs, and the waits that cover it give `CGR_CALLBACK_FAILED`.
cgr_status cgr_host(struct cgr_queue *queue,
                    cgr_host_function function,
                    cgr_destructor destructor,
                    void *user);

// Runs what `then` issues if `condition`, one `uint32_t`, is not 0 when the device gets there. Otherwise it runs
// what `otherwise` issues, which may be null, and is called second.
//
// Here and in a loop or a switch, each callback is called once, at once, with a queue of its own. A body may hold
// anything but host functions and events.
cgr_status cgr_if(struct cgr_queue *queue,
                  const struct cgr_buffer *condition,
                  cgr_work then,
                  cgr_work otherwise,
                  void *user);

// Runs the case whose index `condition`, one `uint32_t`, holds; or none, if there is no such case.
cgr_status cgr_switch(struct cgr_queue *queue,
                      const struct cgr_buffer *condition,
                      size_t cases,
                      cgr_case_work work,
                      void *user);

// Tests `condition`, one `uint32_t`, and runs the body again for as long as it is not 0, but at most `max_turns`
// times. Unless it is null, `turns` is another `uint32_t`, which counts the turns that have ended.
cgr_status cgr_while(struct cgr_queue *queue,
                     const struct cgr_buffer *condition,
                     uint32_t max_turns,
                     const struct cgr_buffer *turns,
                     cgr_work body,
                     void *user);

// Runs the body `turns` times. The graph stays small however many those are.
cgr_status cgr_repeat(struct cgr_queue *queue, uint32_t turns, cgr_turn_work body, void *user);

// Gives `work` a condition that your own kernels set with `cudaGraphSetConditional`. That saves the small kernel that
// the library otherwise adds for each test. Exactly one branch or loop inside `work` must test it. It is 0 at the
// start of each launch, and after that the last value set.
//
// The kernels must then end a loop themselves: give `cgr_while` `UINT32_MAX` for `max_turns`, and null for `turns`.
cgr_status cgr_with_condition(struct cgr_queue *queue,
                              cgr_condition_work work,
                              void *user);

// Adds such a condition as an argument for the next `cgr_launch`, where it is a `cudaGraphConditionalHandle`.
cgr_status cgr_arg_condition(struct cgr_queue *queue, const struct cgr_buffer *condition);

// Runs a whole graph as one operation. It must have no conditionals, and no foreign work that allocates.
cgr_status cgr_child(struct cgr_queue *queue, const struct cgr_graph *graph);

// Gives the queue's latest operation.
cgr_status cgr_last_node(struct cgr_queue *queue, cgr_node *out);

// Makes the next operation wait for these too, for an order that the buffers do not show.
cgr_status cgr_next_after(struct cgr_queue *queue, const cgr_node *nodes, size_t count);

// Labels the next operation, for pictures, profiles and error messages.
cgr_status cgr_next_label(struct cgr_queue *queue, const char *label);

// Makes options that hold the defaults.
cgr_status cgr_options_create(struct cgr_options **out);

// Sets one choice.
cgr_status cgr_options_set(const struct cgr_options *options, cgr_option option, size_t value);

// For graphs and managers: keep scratch in this arena, and not in one of their own.
cgr_status cgr_options_set_arena(const struct cgr_options *options, const struct cgr_arena *arena);

// For imports: capture the work on this stream, for code that is bound to one, as `cgr_next_stream` describes.
cgr_status cgr_options_set_stream(const struct cgr_options *options,
                                  const struct cgr_stream *stream);

// Destroys the handle.
cgr_status cgr_options_destroy(struct cgr_options *options);

// Records what `work` issues, with edges that follow from its reads and writes. Nothing runs.
cgr_status cgr_graph_record(int32_t device, cgr_work work, void *user, struct cgr_graph **out);

// The same with options.
cgr_status cgr_graph_record_with(int32_t device,
                                 const struct cgr_options *options,
                                 cgr_work work,
                                 void *user,
                                 struct cgr_graph **out);

// Captures what `work` issues, in stream order and in thread-local mode. Nothing runs, and the
// capture ends whatever happens. The legacy default stream cannot be captured.
//
// Until it ends, other calls that would use the stream give `CGR_BUSY`, but `cgr_stream_raw` works.
// Allocate before the capture, or on another stream.
//
// What `work` issues directly on the `cudaStream_t` is captured too, but the library neither orders
// nor keeps alive the buffers that it uses; `cgr_foreign` declares them.
cgr_status cgr_graph_capture(const struct cgr_stream *stream,
                             cgr_work work,
                             void *user,
                             struct cgr_graph **out);

// The same with options.
cgr_status cgr_graph_capture_with(const struct cgr_stream *stream,
                                  const struct cgr_options *options,
                                  cgr_work work,
                                  void *user,
                                  struct cgr_graph **out);

// Reads one of the graph's figures.
cgr_status cgr_graph_stat(const struct cgr_graph *graph, cgr_graph_figure figure, uint64_t *out);

// Gives a picture of it in Graphviz's DOT language, with the buffer behind each edge.
cgr_status cgr_graph_dot(const struct cgr_graph *graph, char **out);

// Says, for people to read, what could go wrong with the memory that its foreign work points at.
cgr_status cgr_graph_audit(const struct cgr_graph *graph, char **out);

// Destroys the handle. Execs made from the graph are unaffected.
cgr_status cgr_graph_destroy(struct cgr_graph *graph);

// Turns unchanged code, such as `<<<>>>` launches, cuBLAS and `cudaMallocAsync`, into an ordinary graph. Its
// allocations become scratch, and its operations keep their order unless `CGR_OPTION_OVERLAP` is set.
// `buffers` and `accesses` declare `count` buffers, which an exec can then rebind. Nothing runs.
//
// `work` is called at least twice, with other addresses each time. It must free all that it allocates, and pass
// the addresses that it gets only to its kernels, copies and fills. Work that differs between the calls gives
// `CGR_VARIES`, as a struct's unset padding does without `CGR_OPTION_SAME_WORK`. Anything else that cannot be
// imported gives `CGR_UNSUPPORTED`, with the reason.
//
// No argument may be a number that is computed from those addresses, such as the distance between two
// temporaries. Do not rebind a buffer that the work also reaches through an older address, as in a texture
// object. All else that the work uses, such as weights, modules and handles, must outlast the last launch.
cgr_status cgr_graph_import(int32_t device,
                            const struct cgr_options *options,
                            const struct cgr_buffer *const *buffers,
                            const cgr_access *accesses,
                            size_t count,
                            cgr_addressed_work work,
                            void *user,
                            struct cgr_graph **out);

// Takes over a `cudaGraph_t`, which the library then destroys. After a failure it is still the caller's.
// `buffers` and `accesses` declare the `count` buffers that it uses; the rest of its memory must outlive it.
// Its launches keep their order with all other foreign work.
cgr_status cgr_graph_adopt(int32_t device,
                           struct CUgraph_st *raw,
                           const struct cgr_buffer *const *buffers,
                           const cgr_access *accesses,
                           size_t count,
                           struct cgr_graph **out);

// `cgr_graph_adopt` with flags, of which `CGR_FOREIGN_UNORDERED` and `CGR_FOREIGN_ALLOW_PAGEABLE` apply.
cgr_status cgr_graph_adopt_with(int32_t device,
                                cgr_foreign_flags flags,
                                struct CUgraph_st *raw,
                                const struct cgr_buffer *const *buffers,
                                const cgr_access *accesses,
                                size_t count,
                                struct cgr_graph **out);

// Gives a copy as a `cudaGraph_t`, which the caller destroys. What it points at lives until CUDA has finished
// with it and its execs, but their launches are the caller's to order. CUDA cannot copy a graph that has
// conditionals, or foreign work that allocates.
cgr_status cgr_graph_export(const struct cgr_graph *graph, struct CUgraph_st **out);

// Instantiates a graph.
cgr_status cgr_exec_create(const struct cgr_graph *graph, struct cgr_exec **out);

// The same with options.
cgr_status cgr_exec_create_with(const struct cgr_graph *graph,
                                const struct cgr_options *options,
                                struct cgr_exec **out);

// Launches it on `stream`, after earlier work on any stream that it shares data with.
cgr_status cgr_exec_launch(const struct cgr_exec *exec, const struct cgr_stream *stream);

// Makes later launches do what `graph` does. A graph of another shape gives `CGR_REFUSED`.
cgr_status cgr_exec_update(const struct cgr_exec *exec, const struct cgr_graph *graph);

// Reads one of the exec's figures.
cgr_status cgr_exec_stat(const struct cgr_exec *exec, cgr_exec_figure figure, uint64_t *out);

// Destroys the handle. Launches that were issued go on.
cgr_status cgr_exec_destroy(struct cgr_exec *exec);

// Replaces a kernel's argument number `index`, counted from 0, with a value of the same size. The value must hold
// no buffer's address.
//
// This and the other setters affect later launches only. One that gives `CGR_REFUSED` changes nothing: a new
// buffer must be of the same kind of memory, and share no data with work that the graph leaves unordered.
cgr_status cgr_exec_set_value(const struct cgr_exec *exec,
                              cgr_node node,
                              size_t index,
                              const void *value,
                              size_t bytes);

// The same for a number, whose kind is checked as that of `cgr_arg_number` is.
cgr_status cgr_exec_set_number(const struct cgr_exec *exec,
                               cgr_node node,
                               size_t index,
                               const void *value,
                               size_t bytes,
                               cgr_number kind);

// The same for a struct that holds `count` buffers. The three arrays give what `cgr_arg_field` takes for each.
cgr_status cgr_exec_set_struct(const struct cgr_exec *exec,
                               cgr_node node,
                               size_t index,
                               const void *value,
                               size_t bytes,
                               const size_t *offsets,
                               const struct cgr_buffer *const *buffers,
                               const cgr_access *accesses,
                               size_t count);

// Replaces a kernel's argument number `index` with a buffer.
cgr_status cgr_exec_set_buffer(const struct cgr_exec *exec,
                               cgr_node node,
                               size_t index,
                               const struct cgr_buffer *buffer,
                               cgr_access access);

// Replaces a kernel's grid, block and shared memory.
cgr_status cgr_exec_set_shape(const struct cgr_exec *exec,
                              cgr_node node,
                              uint32_t grid_x,
                              uint32_t grid_y,
                              uint32_t grid_z,
                              uint32_t block_x,
                              uint32_t block_y,
                              uint32_t block_z,
                              uint32_t shared_bytes);

// Replaces the target and the source of a copy or an upload.
cgr_status cgr_exec_set_copy(const struct cgr_exec *exec,
                             cgr_node node,
                             const struct cgr_buffer *target,
                             const struct cgr_buffer *source);

// Replaces the target and the element of a fill.
cgr_status cgr_exec_set_fill(const struct cgr_exec *exec,
                             cgr_node node,
                             const struct cgr_buffer *target,
                             const void *element,
                             size_t element_bytes);

// Replaces a child with a graph of the same shape.
cgr_status cgr_exec_set_child(const struct cgr_exec *exec, cgr_node node, const struct cgr_graph *graph);

// Turns a kernel, a copy or a fill off if `enabled` is 0, and otherwise on. It keeps its edges and its buffers.
cgr_status cgr_exec_set_enabled(const struct cgr_exec *exec,
                                cgr_node node,
                                int32_t enabled);

// Makes later launches use `replacement` wherever they used `buffer`, so that new data needs no copy. Both are
// whole buffers of one size. With `CGR_READ`, it is an error if the exec writes `buffer`. One that
// `cgr_use_buffer` declared cannot be rebound.
cgr_status cgr_exec_rebind(const struct cgr_exec *exec,
                           const struct cgr_buffer *buffer,
                           const struct cgr_buffer *replacement,
                           cgr_access access);

// Makes later launches use each of two such buffers wherever they used the other.
cgr_status cgr_exec_swap(const struct cgr_exec *exec, const struct cgr_buffer *a, const struct cgr_buffer *b);

// Launches the exec's work once on `stream`, with each node timed, and waits for it.
cgr_status cgr_exec_profile(const struct cgr_exec *exec,
                            const struct cgr_stream *stream,
                            struct cgr_profile **out);

// Gives the number of its nodes.
cgr_status cgr_profile_count(const struct cgr_profile *profile, size_t *out);

// Gives a node's name, which lives as long as the profile, and its start and duration in nanoseconds.
cgr_status cgr_profile_node(const struct cgr_profile *profile,
                            size_t index,
                            const char **name,
                            uint64_t *start,
                            uint64_t *duration);

// Gives it as JSON in Chrome's trace format, which Perfetto shows as a timeline.
cgr_status cgr_profile_trace(const struct cgr_profile *profile, char **out);

// Destroys the handle.
cgr_status cgr_profile_destroy(struct cgr_profile *profile);

// Makes a manager that keeps at most `capacity` graphs, and evicts the one used longest ago.
cgr_status cgr_manager_create(int32_t device, size_t capacity, struct cgr_manager **out);

// The same with options, which hold for all its graphs and execs.
cgr_status cgr_manager_create_with(int32_t device,
                                   size_t capacity,
                                   const struct cgr_options *options,
                                   struct cgr_manager **out);

// Runs `work` on `stream`, exactly once, as the graph under the key.
//
// `work` is called every time, to record; the manager then replays, patches or rebuilds. The result
// is that of `cgr_stream_run`, except that a failed recording runs nothing. `outcome` may be null.
cgr_status cgr_manager_run(const struct cgr_manager *manager,
                           const void *key,
                           size_t key_bytes,
                           const struct cgr_stream *stream,
                           cgr_work work,
                           void *user,
                           cgr_outcome *outcome);

// Launches the graph under the key as it last ran, without recording. Eager runs make no graph.
cgr_status cgr_manager_launch(const struct cgr_manager *manager,
                              const void *key,
                              size_t key_bytes,
                              const struct cgr_stream *stream);

// Removes the graph under the key, which lets go of its buffers once its launches are done.
cgr_status cgr_manager_remove(const struct cgr_manager *manager, const void *key, size_t key_bytes);

// Reads one of the manager's figures.
cgr_status cgr_manager_stat(const struct cgr_manager *manager, cgr_manager_figure figure, uint64_t *out);

// Destroys the handle and its graphs. Launches that were issued go on.
cgr_status cgr_manager_destroy(struct cgr_manager *manager);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* CUDA_GRAPH_H */
