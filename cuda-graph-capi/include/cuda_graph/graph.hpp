// Part of cuda_graph.hpp: graphs, execs and the manager.
#ifndef CUDA_GRAPH_GRAPH_HPP
#define CUDA_GRAPH_GRAPH_HPP

#include "queue.hpp"

namespace cuda_graph {

// Choices for making a graph, an exec or a manager. Each takes those that concern it.
class Options : public detail::Handle<cgr_options, cgr_options_destroy> {
  public:
    Options() : Handle(create(cgr_options_create)) {}

    // Takes one of the CGR_OPTION_ constants. The default value turns a switch on.
    Options &set(cgr_option option, size_t value = 1) {
        check(cgr_options_set(get(), option, value));
        return *this;
    }

    Options &arena(const Arena &shared) {
        check(cgr_options_set_arena(get(), shared.get()));
        return *this;
    }

    // The stream that imported code is bound to.
    Options &stream(const Stream &own) {
        check(cgr_options_set_stream(get(), own.get()));
        return *this;
    }
};

// When each node of one launch ran.
struct Profile {
    struct NodeTime {
        std::string name;
        std::chrono::nanoseconds start, duration;
    };
    std::vector<NodeTime> nodes;
    // The same as JSON in Chrome's trace format.
    std::string trace;
};

class Exec;

// A finished graph. It never changes, and keeps alive everything that its nodes point at.
class Graph : public detail::Handle<cgr_graph, cgr_graph_destroy> {
  public:
    using Handle::Handle;

    // Records `step(Queue &)`, with edges that follow from its reads and writes. Nothing runs.
    template <class Step> static Graph record(int device, Step &&step, const Options &options = {}) {
        return make<cgr_queue *>(detail::step_body(step), cgr_graph_record_with, device, options.get());
    }

    // Captures it on a stream, in stream order. Nothing runs.
    template <class Step> static Graph capture(const Stream &stream, Step &&step, const Options &options = {}) {
        return make<cgr_queue *>(detail::step_body(step), cgr_graph_capture_with, stream.get(), options.get());
    }

    // Turns `work(cudaStream_t, pointers...)`, which is unchanged CUDA code, into an ordinary graph. It is called
    // at least twice, with a pointer for each buffer; cgr_graph_import says what that asks of it. The work keeps its
    // order, unless import_with is given CGR_OPTION_OVERLAP.
    template <class Work, class... B> static Graph import(int device, Work &&work, B &&...buffers) {
        return import_with(device, {}, work, buffers...);
    }

    template <class Work, class... B>
    static Graph import_with(int device, const Options &options, Work &&work, B &&...buffers) {
        const detail::UseArrays uses = detail::ForeignParameters<Work &>::uses(buffers...);
        return make<CUstream_st *, void *const *>(detail::foreign_body(work), cgr_graph_import, device, options.get(),
                                                  uses.buffers.data(), uses.accesses.data(), uses.buffers.size());
    }

    // Takes over a cudaGraph_t. A buffer that is const is declared as read, and any other as written.
    template <class... B> static Graph adopt(int device, CUgraph_st *raw, B &&...buffers) {
        return adopt_with(device, 0, raw, std::forward<B>(buffers)...);
    }

    template <class... B>
    static Graph adopt_with(int device, cgr_foreign_flags flags, CUgraph_st *raw, B &&...buffers) {
        const std::vector<const cgr_buffer *> handles{buffers.get()...};
        const std::vector<cgr_access> accesses{(std::is_convertible_v<B, BufferArg<void>> ? CGR_WRITE : CGR_READ)...};
        return Graph(create(cgr_graph_adopt_with, device, flags, raw, handles.data(), accesses.data(), handles.size()));
    }

    // A copy as a cudaGraph_t, which you destroy.
    CUgraph_st *to_raw() const { return detail::output<CUgraph_st *>(cgr_graph_export, get()); }

    inline Exec instantiate(const Options &options = {}) const;

    uint64_t stat(cgr_graph_figure figure) const { return detail::output<uint64_t>(cgr_graph_stat, get(), figure); }
    // A picture in Graphviz's DOT language.
    std::string to_dot() const { return detail::text(cgr_graph_dot, get()); }
    // What could go wrong with the memory that its foreign work points at.
    std::string audit() const { return detail::text(cgr_graph_audit, get()); }

  private:
    // Calls a C function whose last parameters are a callback, its user pointer and a new graph.
    template <class... Args, class Body, class Function, class... First>
    static Graph make(Body body, Function function, First... first) {
        cgr_graph *graph = nullptr;
        detail::with_callback<Args...>(
            body, [&](auto callback, void *user) { return function(first..., callback, user, &graph); });
        return Graph(graph);
    }
};

// A graph that is ready to launch. A change affects later launches only, and one that is refused changes nothing.
class Exec : public detail::Handle<cgr_exec, cgr_exec_destroy> {
  public:
    using Handle::Handle;

    void launch(const Stream &stream) const { check(cgr_exec_launch(get(), stream.get())); }

    // Makes it do what a graph of the same shape does.
    void update(const Graph &graph) { check(cgr_exec_update(get(), graph.get())); }

    // Replaces a kernel's argument, with anything that a launch takes. Name the parameter's type exactly, as in
    // set_arg<const float *>(node, 1, x): its `const` says whether the kernel writes the buffer.
    template <class P> void set_arg(Node node, size_t index, detail::ArgFor<P> arg) {
        arg.set_in(get(), cgr_node(node), index);
    }

    void set_shape(Node node, Dim3 grid, Dim3 block, uint32_t shared_bytes = 0) {
        check(
            cgr_exec_set_shape(get(), cgr_node(node), grid.x, grid.y, grid.z, block.x, block.y, block.z, shared_bytes));
    }

    template <class B> void set_copy(Node node, B &&target, BufferArg<const detail::ElementOf<B>> source) {
        check(cgr_exec_set_copy(get(), cgr_node(node), detail::writable(target), source.handle));
    }

    template <class B> void set_fill(Node node, B &&target, const detail::ElementOf<B> &value) {
        check(cgr_exec_set_fill(get(), cgr_node(node), detail::writable(target), &value, sizeof value));
    }

    void set_child(Node node, const Graph &graph) { check(cgr_exec_set_child(get(), cgr_node(node), graph.get())); }
    void set_enabled(Node node, bool enabled) { check(cgr_exec_set_enabled(get(), cgr_node(node), enabled)); }

    // Uses `replacement` wherever it used `buffer`, with no copy. If it writes the one, the other must not be const.
    template <class T, class B> void rebind(const Buffer<T> &buffer, B &&replacement) {
        const cgr_access access = std::is_convertible_v<B, BufferArg<void>> ? CGR_WRITE : CGR_READ;
        check(cgr_exec_rebind(get(), buffer.get(), BufferArg<const T>(replacement).handle, access));
    }

    // Uses each of the two wherever it used the other.
    template <class T> void swap(Buffer<T> &a, Buffer<T> &b) { check(cgr_exec_swap(get(), a.get(), b.get())); }

    uint64_t stat(cgr_exec_figure figure) const { return detail::output<uint64_t>(cgr_exec_stat, get(), figure); }

    // Launches its work once, with each node timed, and waits for it.
    Profile profile(const Stream &stream) const {
        const detail::Handle<cgr_profile, cgr_profile_destroy> raw(
            detail::output<cgr_profile *>(cgr_exec_profile, get(), stream.get()));
        Profile result{{}, detail::text(cgr_profile_trace, raw.get())};
        for (size_t i = 0, count = detail::output<size_t>(cgr_profile_count, raw.get()); i < count; i++) {
            const char *name = nullptr;
            uint64_t start = 0, duration = 0;
            check(cgr_profile_node(raw.get(), i, &name, &start, &duration));
            result.nodes.push_back({name, std::chrono::nanoseconds(start), std::chrono::nanoseconds(duration)});
        }
        return result;
    }
};

// Graphs under keys, which it keeps up to date.
class Manager : public detail::Handle<cgr_manager, cgr_manager_destroy> {
  public:
    using Handle::Handle;
    Manager() = default;
    // It keeps at most `capacity` graphs, and evicts the one that was used longest ago.
    Manager(int device, size_t capacity, const Options &options = {})
        : Handle(create(cgr_manager_create_with, device, capacity, options.get())) {}

    // Calls `step(Queue &)` to record it, and then replays, patches or rebuilds the key's graph on `stream`.
    template <class Step> cgr_outcome run(std::string_view key, const Stream &stream, Step &&step) const {
        cgr_outcome outcome = 0;
        detail::with_callback<cgr_queue *>(detail::step_body(step), [&](cgr_work callback, void *user) {
            return cgr_manager_run(get(), key.data(), key.size(), stream.get(), callback, user, &outcome);
        });
        return outcome;
    }

    // Launches the key's graph as it last ran.
    void launch(std::string_view key, const Stream &stream) const {
        check(cgr_manager_launch(get(), key.data(), key.size(), stream.get()));
    }

    void remove(std::string_view key) const { check(cgr_manager_remove(get(), key.data(), key.size())); }
    uint64_t stat(cgr_manager_figure figure) const { return detail::output<uint64_t>(cgr_manager_stat, get(), figure); }
};

inline Exec Graph::instantiate(const Options &options) const {
    return Exec(detail::output<cgr_exec *>(cgr_exec_create_with, get(), options.get()));
}

inline Node Queue::child(const Graph &graph) { return issued(cgr_child(handle_, graph.get())); }

}  // namespace cuda_graph

#endif
