// Part of cuda_graph.hpp: the operations of a step.
#ifndef CUDA_GRAPH_QUEUE_HPP
#define CUDA_GRAPH_QUEUE_HPP

#include "kernel.hpp"

namespace cuda_graph {

class Graph;
class Queue;

namespace detail {

// The body of a C callback that runs a step. Its first parameter is a queue.
template <class Step> struct StepBody {
    Step &step;
    template <class... Rest> void operator()(cgr_queue *handle, Rest... rest) const;
};

template <class Step> StepBody<Step> step_body(Step &step) { return {step}; }

}  // namespace detail

// Names one operation of one graph, for the setters of that graph's execs.
enum class Node : cgr_node {};

// The key and the flags of cgr_foreign_with.
struct ForeignOptions {
    uint64_t key = 0;
    cgr_foreign_flags flags = 0;
};

// Where a step sends its operations. A step is any callable that takes a Queue &, and the same one can run at once,
// be recorded, be captured or be managed. The queue is valid only in that call, and a failure ends the step.
class Queue {
  public:
    explicit Queue(cgr_queue *handle) noexcept : handle_(handle) {}
    Queue(const Queue &) = delete;
    Queue &operator=(const Queue &) = delete;

    cgr_queue *get() const noexcept { return handle_; }
    int device() const { return detail::output<int32_t>(cgr_queue_device, handle_); }

    // Launches one of your own __global__ functions. A pointer parameter takes a buffer or nullptr, and a struct
    // that holds pointers takes a Struct. Anything else converts as it does for <<<>>>.
    template <class... P> Node launch(void (*function)(P...), const LaunchConfig &config, detail::ArgFor<P>... args) {
        return launch(detail::own_kernel(device(), function), config, args...);
    }

    // The same for a module's kernel.
    template <class... P>
    Node launch(const Kernel<void(P...)> &kernel, const LaunchConfig &config, detail::ArgFor<P>... args) {
        (args.add_to(handle_), ...);
        declare({});
        if (const auto &size = config.cluster) check(cgr_next_cluster(handle_, size->x, size->y, size->z));
        if (const auto &priority = config.priority) check(cgr_next_priority(handle_, *priority));
        if (const auto &window = config.l2_window) check(cgr_next_l2_window(handle_, window->first, window->second));
        if (config.cooperative) check(cgr_next_cooperative(handle_));
        if (config.programmatic) check(cgr_next_programmatic(handle_));
        const Dim3 grid = config.grid, block = config.block;
        return issued(
            cgr_launch(handle_, kernel.get(), grid.x, grid.y, grid.z, block.x, block.y, block.z, config.shared_bytes));
    }

    // Declares a buffer that the next launch, foreign call or host function reaches without being passed it, as
    // through a table of addresses.
    Queue &reads(BufferArg<const void> buffer) { return use(buffer); }
    Queue &writes(BufferArg<void> buffer) { return use(buffer); }

    // Makes the next operation wait for these too.
    Queue &after(std::initializer_list<Node> nodes) {
        std::vector<cgr_node> numbers;
        for (const Node node : nodes) numbers.push_back(cgr_node(node));
        check(cgr_next_after(handle_, numbers.data(), numbers.size()));
        return *this;
    }

    // Gives the next foreign work this stream, for code that is bound to it.
    Queue &on(const Stream &stream) {
        check(cgr_next_stream(handle_, stream.get()));
        return *this;
    }

    // Labels the next operation, for pictures, profiles and error messages.
    Queue &label(const std::string &text) {
        check(cgr_next_label(handle_, text.c_str()));
        return *this;
    }

    // As in memcpy, the target comes first.
    template <class B> Node copy(B &&target, BufferArg<const detail::ElementOf<B>> source) {
        return issued(cgr_copy(handle_, detail::writable(target), source.handle));
    }

    // Copies rows, as cudaMemcpy2DAsync does. The pitches and the width count elements.
    template <class B>
    Node copy_2d(B &&target, size_t target_pitch, BufferArg<const detail::ElementOf<B>> source, size_t source_pitch,
                 size_t width, size_t height) {
        const auto bytes = detail::bytes_of<detail::ElementOf<B>>;
        return issued(cgr_copy_2d(handle_, detail::writable(target), bytes(target_pitch), source.handle,
                                  bytes(source_pitch), bytes(width), height));
    }

    template <class B> Node fill(B &&target, const detail::ElementOf<B> &value) {
        return issued(cgr_fill_elements(handle_, detail::writable(target), &value, sizeof value));
    }

    // A graph keeps a snapshot of the values, which every launch uploads.
    template <class B> Node upload(B &&target, const std::vector<detail::ElementOf<B>> &values) {
        return issued(cgr_upload(handle_, detail::writable(target), values.data(), values.size() * sizeof values[0]));
    }

    // A temporary for this step's operations, with unspecified contents. In a graph, temporaries share memory.
    template <class T> Buffer<T> scratch(size_t count) {
        return Buffer<T>(detail::output<cgr_buffer *>(cgr_scratch, handle_, detail::bytes_of<T>(count)));
    }

    // Calls `work(cudaStream_t, pointers...)` at once, with a pointer for each buffer. It may use <<<>>>, cuBLAS or
    // any other stream-ordered code on that stream. It returns nothing, or a status for which 0 is success.
    template <class Work, class... B> Node foreign(Work &&work, B &&...buffers) {
        return foreign_with({}, work, buffers...);
    }

    template <class Work, class... B> Node foreign_with(ForeignOptions options, Work &&work, B &&...buffers) {
        declare(detail::ForeignParameters<Work &>::uses(buffers...));
        return issue<CUstream_st *, void *const *>(detail::foreign_body(work),
                                                   [&](cgr_addressed_work callback, void *user) {
            return cgr_foreign_with(handle_, options.key, options.flags, callback, user);
        });
    }

    // Runs `function(pointers...)` on the host on each launch, with a pointer for each pinned buffer. The function
    // is kept, so it should capture by value. What it throws becomes an Error of the waits that cover it.
    template <class Function, class... B> Node host(Function function, B &&...buffers) {
        using Parameters = detail::HostParameters<Function &>;
        static_assert(std::is_void_v<decltype(Parameters::call(function, nullptr))>,
                      "a host function returns nothing, and throws to fail");
        struct Kept {
            Function function;
            char reason[256];
            static const char *run(void *const *addresses, void *user) noexcept {
                Kept &kept = *static_cast<Kept *>(user);
                try {
                    Parameters::call(kept.function, addresses);
                    return nullptr;
                } catch (const std::exception &error) {
                    return std::strncpy(kept.reason, error.what(), sizeof kept.reason - 1);
                } catch (...) {
                    return "it threw something that is not a std::exception";
                }
            }
        };
        declare(Parameters::uses(buffers...));
        return issued(cgr_host(handle_, Kept::run, detail::destroy<Kept>, new Kept{std::move(function), {}}));
    }

    // A condition is one element, which the device tests when it gets there. Each body is a step, and is called once,
    // at once, to record it.
    template <class Then> Node if_then(ConditionArg condition, Then &&then) {
        return issue<cgr_queue *>(detail::step_body(then), [&](cgr_work callback, void *user) {
            return cgr_if(handle_, condition.handle, callback, nullptr, user);
        });
    }

    template <class Then, class Otherwise>
    Node if_else(ConditionArg condition, Then &&then, Otherwise &&otherwise) {
        bool is_first = true;
        auto both = [&](Queue &queue) { std::exchange(is_first, false) ? (void)then(queue) : (void)otherwise(queue); };
        return issue<cgr_queue *>(detail::step_body(both), [&](cgr_work callback, void *user) {
            return cgr_if(handle_, condition.handle, callback, callback, user);
        });
    }

    // `body(Queue &, size_t index)` records each case.
    template <class Body> Node switch_on(ConditionArg condition, size_t cases, Body &&body) {
        return issue<cgr_queue *, size_t>(detail::step_body(body), [&](cgr_case_work callback, void *user) {
            return cgr_switch(handle_, condition.handle, cases, callback, user);
        });
    }

    // Runs the body while the condition is not 0, but at most `max_turns` times.
    template <class Body> Node while_loop(BufferArg<const uint32_t> condition, uint32_t max_turns, Body &&body) {
        return loop(condition.handle, max_turns, nullptr, body);
    }

    // Runs the body for as long as its kernels leave the condition set. They must count the turns themselves.
    template <class Body> Node while_loop(const Condition &condition, Body &&body) {
        return loop(condition.get(), UINT32_MAX, nullptr, body);
    }

    // A loop on a buffer, in which `turns` counts the turns that have ended.
    template <class Body>
    Node counted_while_loop(BufferArg<const uint32_t> condition, uint32_t max_turns, BufferArg<uint32_t> turns,
                            Body &&body) {
        return loop(condition.handle, max_turns, turns.handle, body);
    }

    // Runs `body(Queue &, const Buffer<uint32_t> &turn)` so many times. `turn` holds the turn's number, from 0.
    template <class Body> Node repeat(uint32_t turns, Body &&body) {
        auto with_turn = [&](Queue &queue, const cgr_buffer *lent) {
            const Buffer<uint32_t> turn(
                detail::output<cgr_buffer *>(cgr_buffer_slice, lent, size_t{0}, sizeof(uint32_t)));
            body(queue, turn);
        };
        return issue<cgr_queue *, const cgr_buffer *>(
            detail::step_body(with_turn),
            [&](cgr_turn_work callback, void *user) { return cgr_repeat(handle_, turns, callback, user); });
    }

    // Calls `step(Queue &, const Condition &)` at once, with a condition that its own kernels set.
    template <class Step> void with_condition(Step &&step) {
        auto with_handle = [&](Queue &queue, const cgr_buffer *lent) { step(queue, Condition(lent)); };
        detail::with_callback<cgr_queue *, const cgr_buffer *>(
            detail::step_body(with_handle),
            [&](cgr_condition_work callback, void *user) { return cgr_with_condition(handle_, callback, user); });
    }

    // Runs a whole graph as one operation.
    inline Node child(const Graph &graph);

    Node record_event(const Event &event) { return issued(cgr_record_event(handle_, event.get())); }
    Node wait_event(const Event &event) { return issued(cgr_wait_event(handle_, event.get())); }

    // Keeps `value`, such as a workspace's smart pointer, for as long as the step's work can still run.
    template <class T> void keep_alive(T value) {
        check(cgr_keep_alive(handle_, detail::destroy<T>, new T(std::move(value))));
    }

  private:
    template <class Step> friend struct detail::StepBody;

    Node issued(cgr_status status) {
        check(status);
        expect_no_uses();
        return Node(detail::output<cgr_node>(cgr_last_node, handle_));
    }

    template <class... Args, class Body, class Call> Node issue(Body body, Call call) {
        detail::with_callback<Args...>(body, call);
        return issued(CGR_OK);
    }

    template <class Body>
    Node loop(const cgr_buffer *condition, uint32_t max_turns, const cgr_buffer *turns, Body &body) {
        return issue<cgr_queue *>(detail::step_body(body), [&](cgr_work callback, void *user) {
            return cgr_while(handle_, condition, max_turns, turns, callback, user);
        });
    }

    Queue &use(detail::Use one) {
        uses_.push_back(std::move(one));
        return *this;
    }

    // A lambda's own buffers come first, since it is given the first addresses.
    void declare(detail::UseArrays all) {
        const std::vector<detail::Use> more = std::exchange(uses_, {});
        for (const detail::Use &one : more) all.add(one.buffer.get(), one.access);
        for (size_t i = 0; i < all.buffers.size(); i++) check(cgr_use_buffer(handle_, all.buffers[i], all.accesses[i]));
    }

    void expect_no_uses() const {
        if (!uses_.empty())
            throw Error(CGR_INVALID_ARGUMENT,
                        "reads() and writes() must come just before a launch, foreign work or a host function");
    }

    cgr_queue *handle_;
    std::vector<detail::Use> uses_;
};

template <class Step>
template <class... Rest>
void detail::StepBody<Step>::operator()(cgr_queue *handle, Rest... rest) const {
    Queue queue(handle);
    step(queue, rest...);
    queue.expect_no_uses();
}

template <class Step> void Stream::run(Step &&step) const {
    detail::with_callback<cgr_queue *>(
        detail::step_body(step), [&](cgr_work callback, void *user) { return cgr_stream_run(get(), callback, user); });
}

template <class T> Buffer<T> Pool::upload(const Stream &stream, const std::vector<T> &values) const {
    Buffer<T> buffer = alloc<T>(stream, values.size());
    stream.run([&](Queue &queue) { queue.upload(buffer, values); });
    return buffer;
}

}  // namespace cuda_graph

#endif
