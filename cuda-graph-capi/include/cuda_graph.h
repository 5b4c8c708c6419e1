// cuda-graph: CUDA graphs that cannot dangle, and that infer their own edges.
// SPDX-License-Identifier: MIT OR Apache-2.0
//
// Errors     A call returns a cgr_status, and cgr_error_message() says why it failed. A null pointer or a
//            handle of the wrong kind gives a status. After a failure, a handle output is null.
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
// Growth     A later release may add functions, and values to any list of constants. It removes none.
// Devices    `device` is CUDA's ordinal. No call changes the thread's current device.

#ifndef CUDA_GRAPH_H
#define CUDA_GRAPH_H

// Generated from cuda-graph-capi/src by cbindgen. Do not edit.

#include <stddef.h>
#include <stdint.h>

// What cudaStream_t and cudaKernel_t point at. No CUDA header is needed.
struct CUstream_st;
struct CUkern_st;

// The release that this header came from, as `major * 1000000 + minor * 1000 + patch`.
#define CGR_VERSION 1000

// Bytes of device memory.
typedef struct cgr_buffer cgr_buffer;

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

// Stream-ordered device memory, which is kept for reuse.
typedef struct cgr_pool cgr_pool;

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

// A figure that `cgr_pool_stat` reads.
typedef int32_t cgr_pool_figure;

// Releases something of the caller's. It may be null.
//
// It is called exactly once, even if the call that it was given to fails, on any thread that is
// inside the library at the time. It may call CUDA and destroy handles, but must issue no work.
typedef void (*cgr_destructor)(void *user);

// Issues a step's operations. Any result but 0 abandons the step.
typedef int32_t (*cgr_work)(struct cgr_queue *queue, void *user);

// What an operation does with a buffer. Two operations are ordered if one writes bytes that
// the other uses.
typedef int32_t cgr_access;

// Issues work on `stream`, a `cudaStream_t`. Any result but 0 abandons the step.
typedef int32_t (*cgr_foreign_work)(struct CUstream_st *stream, void *user);

// A figure that `cgr_graph_stat` reads.
typedef int32_t cgr_graph_figure;

// What `cgr_manager_run` had to do before it launched. Later releases may add values.
typedef int32_t cgr_outcome;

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

// The call came from a forked child, or used a queue or a per-thread stream out of its place.
#define CGR_WRONG_CONTEXT 13

// Any other failure of a CUDA call, which the message names.
#define CGR_CUDA_FAILED 14

// The caller's callback returned a value other than 0, which the message gives.
#define CGR_CALLBACK_FAILED 15

// A bug in the library.
#define CGR_INTERNAL 16

// With `CUDA_GRAPH_CHECK=1`: foreign work would go wrong, as the message explains.
#define CGR_AUDIT_FAILED 17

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

// The number of nodes.
#define CGR_GRAPH_NODES 1

// The number of edges.
#define CGR_GRAPH_EDGES 2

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

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The `CGR_VERSION` of the library that is running. A program needs at least that of its header.
uint32_t cgr_version(void);

// Why this thread's latest failed call failed, in UTF-8; empty if none has. The text is for people
// and may change. It is valid until the thread's next failed call.
const char *cgr_error_message(void);

// Counts the devices. Where none can be used it gives 0 and `CGR_UNAVAILABLE`, whose message says why.
cgr_status cgr_device_count(int32_t *out);

// Makes a stream that does not synchronize with the legacy default stream.
cgr_status cgr_stream_create(int32_t device, struct cgr_stream **out);

// The same with one of CUDA's priorities: 0 is normal, and lower is more urgent. It is clamped to
// the device's range, so `INT32_MIN` gives the highest.
cgr_status cgr_stream_create_with_priority(int32_t device, int32_t priority, struct cgr_stream **out);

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
// Other code's accesses, and those through another wrapping of the same bytes, are the caller's to
// order, for example by sharing a stream.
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

// Gives its device address, which never changes. Declare accesses through it with `cgr_use_buffer`.
cgr_status cgr_buffer_address(const struct cgr_buffer *buffer, void **out);

// Waits for `stream` and for whatever writes the buffer, and copies it to `host`. `bytes` must be
// the buffer's size.
cgr_status cgr_buffer_download(const struct cgr_buffer *buffer,
                               const struct cgr_stream *stream,
                               void *host,
                               size_t bytes);

// Destroys the handle. The memory lives on while a slice, a graph or running work uses it.
cgr_status cgr_buffer_destroy(struct cgr_buffer *buffer);

// Loads PTX, or a cubin or fatbin that a CUDA compiler wrote. The image is copied.
cgr_status cgr_module_load(int32_t device, const void *image, size_t bytes, struct cgr_module **out);

// Finds a kernel by its name, which is mangled unless the kernel is `extern "C"`.
cgr_status cgr_module_kernel(const struct cgr_module *module, const char *name, struct cgr_kernel **out);

// Destroys the handle. The code stays loaded while a kernel, a graph or running work uses it.
cgr_status cgr_module_destroy(struct cgr_module *module);

// Borrows a `cudaKernel_t` or `CUkernel`, which must stay loaded while anything uses it.
//
// For one of the program's own `__global__` functions, pass what `cudaGetKernel` gives. The
// function's address is refused: only the program's own copy of the CUDA runtime knows it.
cgr_status cgr_kernel_wrap(int32_t device, struct CUkern_st *raw, struct cgr_kernel **out);

// Destroys the handle. Graphs that launch the kernel are unaffected.
cgr_status cgr_kernel_destroy(struct cgr_kernel *kernel);

// Calls `work`, and issues each of its operations on `stream` at once, with no graph. Those issued
// before a failure still run.
cgr_status cgr_stream_run(const struct cgr_stream *stream, cgr_work work, void *user);

// Calls `destructor(user)` once the graph, its execs and their launches are gone; with no graph,
// once the callback has returned and its work is done.
cgr_status cgr_keep_alive(struct cgr_queue *queue, cgr_destructor destructor, void *user);

// Adds a pointer argument for the next `cgr_launch`. One buffer may be passed more than once.
cgr_status cgr_arg_buffer(struct cgr_queue *queue, const struct cgr_buffer *buffer, cgr_access access);

// Adds a by-value argument for the next `cgr_launch`, and copies it. Zero a struct's padding, or a
// manager may take the struct to have changed.
cgr_status cgr_arg_value(struct cgr_queue *queue, const void *value, size_t bytes);

// Declares a buffer that the next `cgr_launch` or `cgr_foreign` reaches by its address. It fills no
// parameter, but is kept alive and ordered like an argument.
cgr_status cgr_use_buffer(struct cgr_queue *queue, const struct cgr_buffer *buffer, cgr_access access);

// Launches a kernel with the arguments added since the last launch. Their number and sizes are
// checked against its parameters. `shared_bytes` is each block's dynamic shared memory.
cgr_status cgr_launch(struct cgr_queue *queue,
                      const struct cgr_kernel *kernel,
                      uint32_t grid_x,
                      uint32_t grid_y,
                      uint32_t grid_z,
                      uint32_t block_x,
                      uint32_t block_y,
                      uint32_t block_z,
                      uint32_t shared_bytes);

// Runs `<<<>>>` launches, cuBLAS or any other stream-ordered code, on the buffers just declared
// with `cgr_use_buffer`. Foreign operations also keep their order among themselves.
//
// `work` is called at once, and in a graph what it issues is captured. It must issue something, and
// only on the stream that it is given or on streams that it forks from and joins to that one.
//
// If `key` is not 0, a manager skips `work` and replays what it captured last time while the key
// and the buffers are unchanged. Hash into it everything else that the work depends on.
cgr_status cgr_foreign(struct cgr_queue *queue, uint64_t key, cgr_foreign_work work, void *user);

// Copies between buffers of the same size that do not overlap. As in `memcpy`, the target is first.
cgr_status cgr_copy(struct cgr_queue *queue,
                    const struct cgr_buffer *target,
                    const struct cgr_buffer *source);

// Sets every byte of a buffer to `value`.
cgr_status cgr_fill(struct cgr_queue *queue, const struct cgr_buffer *target, uint8_t value);

// Copies what `host` holds now to a buffer of exactly `bytes`. A graph keeps a snapshot, which
// every launch uploads.
cgr_status cgr_upload(struct cgr_queue *queue,
                      const struct cgr_buffer *target,
                      const void *host,
                      size_t bytes);

// Records what `work` issues, with only the edges that its reads and writes need. Nothing runs.
cgr_status cgr_graph_record(int32_t device, cgr_work work, void *user, struct cgr_graph **out);

// Captures what `work` issues, in stream order and in thread-local mode. Nothing runs, and the
// capture ends whatever happens. The legacy default stream cannot be captured.
//
// What `work` issues directly on the `cudaStream_t` is captured too, but the library neither orders
// nor keeps alive the buffers that it uses; `cgr_foreign` declares them.
cgr_status cgr_graph_capture(const struct cgr_stream *stream,
                             cgr_work work,
                             void *user,
                             struct cgr_graph **out);

// Reads one of the graph's figures.
cgr_status cgr_graph_stat(const struct cgr_graph *graph, cgr_graph_figure figure, uint64_t *out);

// Destroys the handle. Execs made from the graph are unaffected.
cgr_status cgr_graph_destroy(struct cgr_graph *graph);

// Instantiates a graph.
cgr_status cgr_exec_create(const struct cgr_graph *graph, struct cgr_exec **out);

// Launches it on `stream`, after earlier work on any stream that it shares data with.
cgr_status cgr_exec_launch(const struct cgr_exec *exec, const struct cgr_stream *stream);

// Makes later launches do what `graph` does. A graph of another shape gives `CGR_REFUSED`.
cgr_status cgr_exec_update(const struct cgr_exec *exec, const struct cgr_graph *graph);

// Destroys the handle. Launches that were issued go on.
cgr_status cgr_exec_destroy(struct cgr_exec *exec);

// Makes a manager that keeps at most `capacity` graphs, and evicts the one used longest ago.
cgr_status cgr_manager_create(int32_t device, size_t capacity, struct cgr_manager **out);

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

// Destroys the handle and its graphs. Launches that were issued go on.
cgr_status cgr_manager_destroy(struct cgr_manager *manager);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* CUDA_GRAPH_H */
