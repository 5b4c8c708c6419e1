// Part of cuda_graph.hpp: typed buffers, pools and arenas.
#ifndef CUDA_GRAPH_MEMORY_HPP
#define CUDA_GRAPH_MEMORY_HPP

#include <cstddef>
#include <type_traits>
#include <vector>

#include "core.hpp"

namespace cuda_graph {

namespace detail {

template <class T> size_t bytes_of(size_t count) {
    static_assert(std::is_trivially_copyable_v<T>, "a buffer's elements must be trivially copyable");
    if (count > SIZE_MAX / sizeof(T))
        throw Error(CGR_INVALID_ARGUMENT, "no buffer has " + std::to_string(count) + " elements");
    return count * sizeof(T);
}

}  // namespace detail

// An array that work can use. Work can only read one that is const, or whose elements are.
template <class T> class Buffer : public detail::Handle<cgr_buffer, cgr_buffer_destroy> {
  public:
    using Element = T;
    using Handle::Handle;
    Buffer() = default;
    // A Buffer<float> can be moved into a Buffer<const float>.
    template <class U, class = std::enable_if_t<std::is_same_v<const U, T> && !std::is_const_v<U>>>
    Buffer(Buffer<U> &&other) noexcept : Handle(other.release()) {}

    // Wraps device memory of your own. `owner`, such as a smart pointer, lives for as long as anything uses it.
    template <class Owner = std::nullptr_t> static Buffer wrap(int device, T *data, size_t count, Owner owner = {}) {
        const size_t bytes = detail::bytes_of<T>(count);
        void *address = const_cast<std::remove_const_t<T> *>(data);
        // With no owner there is no destructor, which makes each use check that the memory is still allocated.
        if constexpr (std::is_null_pointer_v<Owner>)
            return Buffer(create(cgr_buffer_wrap, device, address, bytes, nullptr, nullptr));
        else
            return Buffer(
                create(cgr_buffer_wrap, device, address, bytes, detail::destroy<Owner>, new Owner(std::move(owner))));
    }

    size_t size() const { return detail::output<size_t>(cgr_buffer_size, get()) / sizeof(T); }
    // Captured work that holds this address counts as writing the buffer, unless it declares the buffer. A graph's
    // scratch has no address.
    T *data() const { return static_cast<T *>(detail::output<void *>(cgr_buffer_address, get())); }
    // Names the whole buffer, for pictures and error messages.
    void set_name(const std::string &name) { check(cgr_buffer_set_name(get(), name.c_str())); }

    // Some of its elements. Work on parts that do not overlap can run at once.
    Buffer slice(size_t first, size_t count) { return Buffer(part(first, count)); }
    Buffer<const T> slice(size_t first, size_t count) const { return Buffer<const T>(part(first, count)); }

    // Waits for `stream` and for whatever writes the buffer, and copies it to the host.
    std::vector<std::remove_const_t<T>> download(const Stream &stream) const {
        std::vector<std::remove_const_t<T>> values(size());
        download_into(stream, values.data(), values.size());
        return values;
    }

    // The same into memory of your own. `count` must be the buffer's size.
    void download_into(const Stream &stream, std::remove_const_t<T> *values, size_t count) const {
        check(cgr_buffer_download(get(), stream.get(), values, detail::bytes_of<T>(count)));
    }

  private:
    cgr_buffer *part(size_t first, size_t count) const {
        return create(cgr_buffer_slice, get(), detail::bytes_of<T>(first), detail::bytes_of<T>(count));
    }
};

namespace detail {

// A buffer that the host can use too.
template <class T> class HostBuffer : public Buffer<T> {
  public:
    // Each waits for the work that conflicts with it. Use the pointer only until such work is next issued.
    const T *read() const { return after_waiting(CGR_READ); }
    T *write() { return after_waiting(CGR_WRITE); }
    // Whether read(), or with CGR_WRITE write(), would return at once.
    bool is_ready(cgr_access access = CGR_READ) const {
        return output<int32_t>(cgr_buffer_is_ready, this->get(), access) != 0;
    }

  protected:
    HostBuffer() = default;
    explicit HostBuffer(cgr_buffer *handle) : Buffer<T>(handle) {}

  private:
    T *after_waiting(cgr_access access) const {
        check(cgr_buffer_wait(this->get(), access));
        return this->data();
    }
};

}  // namespace detail

// Host memory that the device can reach. A copy to it is a download that does not block.
template <class T> class PinnedBuffer : public detail::HostBuffer<T> {
  public:
    PinnedBuffer() = default;
    // Its elements start as zeros.
    PinnedBuffer(int device, size_t count)
        : PinnedBuffer(Buffer<T>::create(cgr_buffer_alloc_pinned, device, detail::bytes_of<T>(count))) {}

    // Pins host memory of your own where it lies. `owner` lives for as long as anything uses it.
    template <class Owner = std::nullptr_t>
    static PinnedBuffer pin(int device, T *data, size_t count, Owner owner = {}) {
        const size_t bytes = detail::bytes_of<T>(count);
        return PinnedBuffer(Buffer<T>::create(cgr_buffer_pin, device, data, bytes, detail::destroy<Owner>,
                                              new Owner(std::move(owner))));
    }

  private:
    explicit PinnedBuffer(cgr_buffer *handle) : detail::HostBuffer<T>(handle) {}
};

// Memory whose pages move to whichever of the host and the device touches them.
template <class T> class ManagedBuffer : public detail::HostBuffer<T> {
  public:
    ManagedBuffer() = default;
    // Its contents are unspecified.
    ManagedBuffer(int device, size_t count)
        : detail::HostBuffer<T>(Buffer<T>::create(cgr_buffer_alloc_managed, device, detail::bytes_of<T>(count))) {}

    // Each moves its pages, after the work that writes them.
    void prefetch_to_device(const Stream &stream) const { check(cgr_buffer_prefetch(this->get(), stream.get(), 0)); }
    void prefetch_to_host(const Stream &stream) const { check(cgr_buffer_prefetch(this->get(), stream.get(), 1)); }
};

// Stream-ordered device memory, which is kept for reuse.
class Pool : public detail::Handle<cgr_pool, cgr_pool_destroy> {
  public:
    using Handle::Handle;
    explicit Pool(int device = 0, size_t limit = SIZE_MAX) : Handle(create(cgr_pool_create, device, limit)) {}

    // Its contents are unspecified.
    template <class T> Buffer<T> alloc(const Stream &stream, size_t count) const {
        return Buffer<T>(
            detail::output<cgr_buffer *>(cgr_buffer_alloc, get(), stream.get(), detail::bytes_of<T>(count)));
    }
    template <class T> Buffer<T> upload(const Stream &stream, const std::vector<T> &values) const;

    uint64_t stat(cgr_pool_figure figure) const { return detail::output<uint64_t>(cgr_pool_stat, get(), figure); }
    void trim() const { check(cgr_pool_trim(get())); }
};

// Device memory that grows without moving, so that graphs which use it need not be recorded again.
template <class T> class GrowingBuffer : public Buffer<T> {
  public:
    GrowingBuffer() = default;
    // It starts empty. The capacity costs only addresses.
    GrowingBuffer(const Pool &pool, size_t capacity)
        : Buffer<T>(Buffer<T>::create(cgr_buffer_reserve, pool.get(), detail::bytes_of<T>(capacity))) {}

    void grow_to(size_t count) { check(cgr_buffer_grow(this->get(), detail::bytes_of<T>(count))); }
    // Gives its memory back to the device until wake().
    void sleep(bool keep_contents) { check(cgr_buffer_sleep(this->get(), keep_contents)); }
    void wake() { check(cgr_buffer_wake(this->get())); }
};

// Memory for the scratch of several graphs, which then take turns.
class Arena : public detail::Handle<cgr_arena, cgr_arena_destroy> {
  public:
    using Handle::Handle;
    Arena() = default;
    explicit Arena(const Pool &pool) : Handle(create(cgr_arena_create, pool.get())) {}

    size_t bytes() const { return detail::output<size_t>(cgr_arena_size, get()); }
    // Gives its memory back to the device until wake().
    void sleep() const { check(cgr_arena_sleep(get())); }
    void wake() const { check(cgr_arena_wake(get())); }
};

// A buffer where a `T *` is expected. It is read if T is const, and otherwise written, so then it must not be const.
template <class T> struct BufferArg {
    static constexpr cgr_access access = std::is_const_v<T> ? CGR_READ : CGR_WRITE;
    const cgr_buffer *handle;

    // A pointer to a base class would convert too, and then step by the wrong size.
    template <class U>
    using IfFits =
        std::enable_if_t<std::is_convertible_v<U *, T *> && (std::is_void_v<T> || std::is_same_v<const U, const T>),
                         int>;
    template <class U, IfFits<U> = 0> BufferArg(Buffer<U> &buffer) : handle(buffer.get()) {}
    template <class U, IfFits<U> = 0> BufferArg(Buffer<U> &&buffer) : handle(buffer.get()) {}
    template <class U, IfFits<const U> = 0> BufferArg(const Buffer<U> &buffer) : handle(buffer.get()) {}
};

namespace detail {

template <class B> using ElementOf = std::remove_const_t<typename std::remove_reference_t<B>::Element>;

template <class B> const cgr_buffer *writable(B &&buffer) { return BufferArg<ElementOf<B>>(buffer).handle; }

}  // namespace detail

}  // namespace cuda_graph

#endif
