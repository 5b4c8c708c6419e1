// Part of cuda_graph.hpp: errors, ownership, streams and events.
#ifndef CUDA_GRAPH_CORE_HPP
#define CUDA_GRAPH_CORE_HPP

#include <chrono>
#include <exception>
#include <memory>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>

#include "../cuda_graph.h"

namespace cuda_graph {

// A failure, with the C library's status and message.
class Error : public std::runtime_error {
  public:
    Error(cgr_status status, const std::string &message) : std::runtime_error(message), status_(status) {}
    cgr_status status() const noexcept { return status_; }

  private:
    cgr_status status_;
};

// Throws if a call of the C library has failed.
inline void check(cgr_status status) {
    if (status != CGR_OK) throw Error(status, cgr_error_message());
}

namespace detail {

// The result of a C function whose last parameter is its output.
template <class T, class Function, class... Args> T output(Function function, Args... args) {
    T value{};
    check(function(args..., &value));
    return value;
}

template <class Function, class... Args> std::string text(Function function, Args... args) {
    std::unique_ptr<char, void (*)(char *)> chars(output<char *>(function, args...), cgr_string_free);
    return chars.get();
}

// A cgr_destructor for an object from `new`.
template <class T> void destroy(void *object) noexcept { delete static_cast<T *>(object); }

// What a body throws to make its callback return `result`. The C library then words the error, under `status` unless
// it has found a better one.
struct Returned {
    int32_t result;
    cgr_status status;
};

// Hands `call` a C callback with these parameters and its user pointer. The callback runs `body`, and lets no
// exception out; one that it caught is thrown once `call` has returned.
template <class... Args, class Body, class Call> void with_callback(Body body, Call call) {
    struct State {
        Body &body;
        std::exception_ptr thrown;
        cgr_status blamed;
        static int32_t run(Args... args, void *user) noexcept {
            State &state = *static_cast<State *>(user);
            try {
                state.body(args...);
                return 0;
            } catch (const Returned &returned) {
                state.blamed = returned.status;
                return returned.result;
            } catch (...) {
                state.thrown = std::current_exception();
                return -1;
            }
        }
    } state{body, nullptr, CGR_CALLBACK_FAILED};
    const cgr_status status = call(&State::run, static_cast<void *>(&state));
    if (state.thrown) std::rethrow_exception(state.thrown);
    check(status == CGR_CALLBACK_FAILED ? state.blamed : status);
}

template <class T, cgr_status (*Destroy)(T *)> class Handle {
  public:
    // An empty object, as one is after a move. Using it is an error until another is moved in.
    Handle() = default;
    // Takes over a handle of the C library's. Being a template keeps it from taking a 0 for a null pointer.
    template <class U, class = std::enable_if_t<std::is_same_v<U, T>>>
    explicit Handle(U *handle) noexcept : handle_(handle) {}

    explicit operator bool() const noexcept { return bool(handle_); }
    // Lends the handle to the C library.
    T *get() const noexcept { return handle_.get(); }
    // Gives it up, for the caller to destroy.
    T *release() noexcept { return handle_.release(); }

  protected:
    template <class Function, class... Args> static T *create(Function function, Args... args) {
        return output<T *>(function, args...);
    }

  private:
    struct Deleter {
        void operator()(T *handle) const noexcept { Destroy(handle); }
    };
    std::unique_ptr<T, Deleter> handle_;
};

}  // namespace detail

// The number of devices. It throws, with the reason, if there are none.
inline int device_count() { return detail::output<int32_t>(cgr_device_count); }

// Releases what was destroyed and is no longer in use. It may wait for the whole device.
inline void collect(int device = 0) { check(cgr_collect(device)); }

// Sends the library's warnings to `handler(const char *)` instead of stderr; see cgr_warning_handler.
template <class Handler> void on_warning(Handler handler) {
    auto call = [](const char *text, void *user) noexcept { (*static_cast<Handler *>(user))(text); };
    check(cgr_set_warning_handler(call, detail::destroy<Handler>, new Handler(std::move(handler))));
}

// An ordered lane of work. The library adds the waits between streams that share a buffer.
class Stream : public detail::Handle<cgr_stream, cgr_stream_destroy> {
  public:
    using Handle::Handle;
    // It is ordered with stream 0, as one from cudaStreamCreate is. A lower priority is more urgent.
    explicit Stream(int device = 0, int priority = 0)
        : Handle(create(cgr_stream_create_with_priority, device, priority)) {}
    static Stream non_blocking(int device = 0, int priority = 0) {
        return Stream(create(cgr_stream_create_non_blocking, device, priority));
    }
    // Borrows your cudaStream_t, which must outlive its uses. Null is the legacy default stream, however you compile.
    static Stream wrap(CUstream_st *raw) { return Stream(create(cgr_stream_wrap, raw)); }

    // Calls `step(Queue &)`, and issues each of its operations at once, with no graph.
    template <class Step> void run(Step &&step) const;
    void synchronize() const { check(cgr_stream_synchronize(get())); }
    CUstream_st *raw() const { return detail::output<CUstream_st *>(cgr_stream_raw, get()); }
};

// A mark in a stream's work, which Queue::record_event places.
class Event : public detail::Handle<cgr_event, cgr_event_destroy> {
  public:
    using Handle::Handle;
    explicit Event(int device = 0) : Handle(create(cgr_event_create, device, 0)) {}
    static Event with_timing(int device = 0) { return Event(create(cgr_event_create, device, 1)); }

    void synchronize() const { check(cgr_event_synchronize(get())); }
    bool is_complete() const { return detail::output<int32_t>(cgr_event_is_complete, get()) != 0; }
    std::chrono::nanoseconds elapsed_since(const Event &start) const {
        return std::chrono::nanoseconds(detail::output<uint64_t>(cgr_event_elapsed, start.get(), get()));
    }
    CUevent_st *raw() const { return detail::output<CUevent_st *>(cgr_event_raw, get()); }
};

}  // namespace cuda_graph

#endif
