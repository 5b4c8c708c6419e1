// Part of cuda_graph.hpp: kernels, the shape of a launch, and arguments.
#ifndef CUDA_GRAPH_KERNEL_HPP
#define CUDA_GRAPH_KERNEL_HPP

#include <cstring>
#include <functional>
#include <map>
#include <optional>
#include <string_view>

#include "memory.hpp"

// Your own __global__ functions are known only to your copy of the CUDA runtime, so they need its header.
#if defined(__CUDACC__) || defined(CUDART_VERSION)
#include <cuda_runtime_api.h>
#define CUDA_GRAPH_HAS_RUNTIME
#endif

namespace cuda_graph {

// The size of a grid, a block or a cluster. CUDA's dim3 converts to it.
struct Dim3 {
    uint32_t x, y, z;

    // Takes integers of any type, and refuses those that do not fit.
    template <class X, class Y = int, class Z = int, class = std::enable_if_t<std::is_convertible_v<X, long long>>>
    Dim3(X width, Y height = 1, Z depth = 1) : x(fit(width)), y(fit(height)), z(fit(depth)) {}
    template <class D, class = decltype(D::z)> Dim3(const D &size) : Dim3(size.x, size.y, size.z) {}

  private:
    static uint32_t fit(long long size) {
        if (size < 0 || size > UINT32_MAX)
            throw Error(CGR_INVALID_ARGUMENT, std::to_string(size) + " is not the size of a grid or a block");
        return uint32_t(size);
    }
};

// What goes between <<< and >>>, and the options that the cgr_next_ functions describe.
struct LaunchConfig {
    Dim3 grid, block;
    uint32_t shared_bytes;
    std::optional<Dim3> cluster;
    std::optional<int> priority;
    // An argument's number, and the share of its buffer that the L2 cache should keep.
    std::optional<std::pair<size_t, float>> l2_window;
    bool cooperative = false, programmatic = false;

    LaunchConfig(Dim3 blocks, Dim3 threads, size_t shared = 0)
        : grid(blocks), block(threads), shared_bytes(shared < UINT32_MAX ? uint32_t(shared) : UINT32_MAX) {}
};

// A kernel of a module. Its signature is written as a function's type, such as void(float *, unsigned).
template <class Signature> class Kernel : public detail::Handle<cgr_kernel, cgr_kernel_destroy> {
  public:
    using Handle::Handle;
};

// Compiled device code.
class Module : public detail::Handle<cgr_module, cgr_module_destroy> {
  public:
    using Handle::Handle;
    Module() = default;
    // Loads PTX, a cubin or a fatbin.
    Module(int device, std::string_view image) : Handle(create(cgr_module_load, device, image.data(), image.size())) {}

    // A launch checks the number and the sizes of the signature's parameters. Where the module's PTX tells, it also
    // refuses an integer for a float, a float for an integer, and a pointer to const that the kernel writes through.
    template <class Signature> Kernel<Signature> kernel(const std::string &name) const {
        return Kernel<Signature>(detail::output<cgr_kernel *>(cgr_module_kernel, get(), name.c_str()));
    }
    // A __device__ or __constant__ variable. Work on it is ordered with the module's kernels that use it.
    template <class T> Buffer<T> global(const std::string &name, size_t count) const {
        return Buffer<T>(
            detail::output<cgr_buffer *>(cgr_module_global, get(), name.c_str(), detail::bytes_of<T>(count)));
    }
};

// A condition that your own kernels set with cudaGraphSetConditional. Queue::with_condition lends it. Pass it for a
// cudaGraphConditionalHandle, and to the one branch or loop that tests it.
class Condition {
  public:
    explicit Condition(const cgr_buffer *handle) noexcept : handle_(handle) {}
    Condition(const Condition &) = delete;
    Condition &operator=(const Condition &) = delete;

    const cgr_buffer *get() const noexcept { return handle_; }

  private:
    const cgr_buffer *handle_;
};

// What a branch tests: a buffer of one element, or a Condition.
struct ConditionArg {
    const cgr_buffer *handle;

    ConditionArg(const Condition &condition) : handle(condition.get()) {}
    template <class B, class = std::enable_if_t<std::is_convertible_v<B, BufferArg<const uint32_t>>>>
    ConditionArg(B &&buffer) : handle(BufferArg<const uint32_t>(std::forward<B>(buffer)).handle) {}
};

namespace detail {

// A buffer and its access. It has a handle of its own, since the caller's may be replaced or destroyed.
struct Use {
    Handle<cgr_buffer, cgr_buffer_destroy> buffer;
    cgr_access access;

    template <class T>
    Use(BufferArg<T> arg) : buffer(output<cgr_buffer *>(cgr_buffer_share, arg.handle)), access(arg.access) {}
};

// Uses, as the parallel arrays that C takes.
struct UseArrays {
    std::vector<const cgr_buffer *> buffers;
    std::vector<cgr_access> accesses;

    void add(const cgr_buffer *buffer, cgr_access access) {
        buffers.push_back(buffer);
        accesses.push_back(access);
    }
};

// Names the buffer argument for a pointer, also for one that is __restrict__.
template <class T> BufferArg<T> arg_for(T *);

template <class T> class ValueArg;

}  // namespace detail

// A struct that holds buffers, as one argument. Set its numbers through ->, and its pointers with set().
// In a plain struct, every buffer that is pointed at counts as written.
//
//   Struct<Params> params;
//   params->rows = 128;
//   params.set(params->out, y).set(params->in[0], x);
template <class T> class Struct {
  public:
    // Its padding is zeroed too, so that a manager sees no change in it.
    Struct() { std::memset(static_cast<void *>(&value_), 0, detail::bytes_of<T>(1)); }
    T *operator->() { return &value_; }

    // Points one of its members at a buffer, which it then keeps alive.
    template <class Member, class B> Struct &set(Member &member, B &&buffer) {
        fields_.insert_or_assign(offset_of(member), decltype(detail::arg_for(member))(buffer));
        return *this;
    }

    template <class Member> Struct &set(Member &member, std::nullptr_t) {
        fields_.erase(offset_of(member));
        return *this;
    }

  private:
    template <class Member> size_t offset_of(Member &member) const {
        const size_t offset = reinterpret_cast<uintptr_t>(&member) - reinterpret_cast<uintptr_t>(&value_);
        if (offset >= sizeof(T)) throw Error(CGR_INVALID_ARGUMENT, "the pointer is not a member of this Struct");
        return offset;
    }

    friend class detail::ValueArg<T>;
    T value_;
    std::map<size_t, detail::Use> fields_;
};

namespace detail {

// Each of these two takes what can be passed for one parameter of a kernel, and adds it to a launch or sets it in an
// exec. They refer to
// their argument, which lives until the launch's call has returned.
template <class T> class ValueArg {
    static_assert(std::is_trivially_copyable_v<T>, "a kernel's parameter must be trivially copyable");

  public:
    ValueArg(const T &value) : given_(&value) {}
    ValueArg(const Struct<T> &value) : given_(&value.value_), fields_(&value.fields_) {}
    // For a class that converts from something else, as __half does from float.
    template <class U, class = std::enable_if_t<std::is_class_v<T> && std::is_convertible_v<const U &, T>>>
    ValueArg(const U &value) : converted_(value) {}
    template <class U = T, class = std::enable_if_t<std::is_same_v<U, unsigned long long>>>
    ValueArg(const Condition &condition) : condition_(condition.get()) {}

    void add_to(cgr_queue *queue) const {
        if (condition_) return check(cgr_arg_condition(queue, condition_));
        if constexpr (is_number) return check(cgr_arg_number(queue, value(), sizeof(T), kind));
        check(cgr_arg_value(queue, value(), sizeof(T)));
        if (fields_)
            for (const auto &[offset, use] : *fields_)
                check(cgr_arg_field(queue, offset, use.buffer.get(), use.access));
    }

    void set_in(const cgr_exec *exec, cgr_node node, size_t index) const {
        if (condition_) throw Error(CGR_INVALID_ARGUMENT, "a condition can be passed only to a launch");
        if constexpr (is_number) return check(cgr_exec_set_number(exec, node, index, value(), sizeof(T), kind));
        std::vector<size_t> offsets;
        UseArrays uses;
        if (fields_)
            for (const auto &[offset, use] : *fields_)
                offsets.push_back(offset), uses.add(use.buffer.get(), use.access);
        check(cgr_exec_set_struct(exec, node, index, value(), sizeof(T), offsets.data(), uses.buffers.data(),
                                  uses.accesses.data(), offsets.size()));
    }

  private:
    static constexpr bool is_number = std::is_arithmetic_v<T> && (sizeof(T) == 4 || sizeof(T) == 8);
    static constexpr cgr_number kind = std::is_floating_point_v<T> ? CGR_FLOAT : CGR_INTEGER;

    const T *value() const { return given_ ? given_ : &*converted_; }

    const T *given_ = nullptr;
    const cgr_buffer *condition_ = nullptr;
    std::optional<T> converted_;
    const std::map<size_t, Use> *fields_ = nullptr;
};

template <class T> class PointerArg {
  public:
    PointerArg(std::nullptr_t) {}
    template <class B, class = std::enable_if_t<std::is_convertible_v<B, BufferArg<T>>>>
    PointerArg(B &&buffer) : buffer_(std::forward<B>(buffer)) {}

    void add_to(cgr_queue *queue) const {
        check(buffer_ ? cgr_arg_buffer(queue, buffer_->handle, buffer_->access)
                      : cgr_arg_value(queue, &null, sizeof null));
    }

    void set_in(const cgr_exec *exec, cgr_node node, size_t index) const {
        check(buffer_ ? cgr_exec_set_buffer(exec, node, index, buffer_->handle, buffer_->access)
                      : cgr_exec_set_value(exec, node, index, &null, sizeof null));
    }

  private:
    static constexpr const void *null = nullptr;
    std::optional<BufferArg<T>> buffer_;
};

template <class Parameter>
using ArgFor =
    std::conditional_t<std::is_pointer_v<Parameter>, PointerArg<std::remove_pointer_t<Parameter>>, ValueArg<Parameter>>;

// The parameters of a lambda that is given its buffers' addresses.
template <class... T> struct BufferParameters {
    static UseArrays uses(BufferArg<T>... buffers) { return {{buffers.handle...}, {buffers.access...}}; }

    template <class Function, class... First>
    static auto call(Function &function, void *const *addresses, First... first) {
        return call_at(std::index_sequence_for<T...>(), function, addresses, first...);
    }

    template <size_t... I, class Function, class... First>
    static auto call_at(std::index_sequence<I...>, Function &function, [[maybe_unused]] void *const *addresses,
                        First... first) {
        return function(first..., static_cast<T *>(addresses[I])...);
    }
};

template <class R, class... T> BufferParameters<T...> host_parameters(std::function<R(T *...)>);
template <class R, class... T> BufferParameters<T...> foreign_parameters(std::function<R(CUstream_st *, T *...)>);
template <class F> using HostParameters = decltype(host_parameters(std::function(std::declval<F>())));
template <class F> using ForeignParameters = decltype(foreign_parameters(std::function(std::declval<F>())));

template <class Status> constexpr bool returns_cuda_error = false;
#ifdef CUDA_GRAPH_HAS_RUNTIME
template <> inline constexpr bool returns_cuda_error<cudaError_t> = true;
#endif

// Takes the error that the program's own copy of the CUDA runtime holds for this thread. The library cannot see it.
inline int32_t take_cuda_error() {
#ifdef CUDA_GRAPH_HAS_RUNTIME
    return cudaGetLastError();
#else
    return 0;
#endif
}

// The body of a cgr_addressed_work. It fails if `work` returns a status other than 0, or ignores a failed CUDA call.
template <class Work> auto foreign_body(Work &work) {
    return [&work](CUstream_st *stream, void *const *addresses) {
        using Parameters = ForeignParameters<Work &>;
        // It is no fault of this work, and would be taken for one.
        if (const int32_t earlier = take_cuda_error())
            cgr_warn(
                ("CUDA error " + std::to_string(earlier) + ", which nobody had taken, was cleared before foreign work")
                    .c_str());
        long long status = 0;
        if constexpr (std::is_void_v<decltype(Parameters::call(work, addresses, stream))>)
            Parameters::call(work, addresses, stream);
        else
            status = static_cast<long long>(Parameters::call(work, addresses, stream));
        const int32_t error = take_cuda_error();
        if (status != 0) {
            // A library's status says less than the CUDA error behind it, and a CUDA status more than a later one.
            constexpr bool is_cuda = returns_cuda_error<decltype(Parameters::call(work, addresses, stream))>;
            const int32_t own = status == int32_t(status) ? int32_t(status) : -1;
            throw Returned{error && !is_cuda ? error : own, CGR_CALLBACK_FAILED};
        }
        if (error) throw Returned{error, CGR_CUDA_FAILED};
    };
}

// The handle of one of the program's own __global__ functions. Each thread asks for it once.
template <class Signature> const Kernel<Signature> &own_kernel(int device, Signature *function) {
#ifdef CUDA_GRAPH_HAS_RUNTIME
    thread_local std::map<std::pair<const void *, int>, Kernel<Signature>> known;
    const std::pair key(reinterpret_cast<const void *>(function), device);
    if (const auto found = known.find(key); found != known.end()) return found->second;
    cudaKernel_t raw;
    if (const cudaError_t error = cudaGetKernel(&raw, key.first)) {
        cudaGetLastError();
        throw Error(CGR_CUDA_FAILED, std::string("cudaGetKernel failed: ") + cudaGetErrorString(error));
    }
    return known.emplace(key, Kernel<Signature>(output<cgr_kernel *>(cgr_kernel_wrap, device, raw))).first->second;
#else
    static_assert(!std::is_function_v<Signature>,
                  "compile with nvcc, or include <cuda_runtime.h> before cuda_graph.hpp");
    (void)device, (void)function;
#endif
}

}  // namespace detail

}  // namespace cuda_graph

#endif
