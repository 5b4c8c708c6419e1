// What the parts of the C++ test program share. It is built for the simulator, or by nvcc for a GPU.
#ifndef CHECK_HPP
#define CHECK_HPP

#include <cuda_graph.hpp>

using namespace cuda_graph;
using Numbers = std::vector<uint32_t>;

// Each ends the program if it does not hold.
#define CHECK(...) check_that((__VA_ARGS__), #__VA_ARGS__, __FILE__, __LINE__)
#define FAILS(status, words, ...) CHECK(fails(status, words, [&] { __VA_ARGS__; }))

void check_that(bool holds, const char *text, const char *file, int line);
bool fails(cgr_status status, const char *words, const std::function<void()> &call);
bool has(const std::string &text, const char *words);
// The path of a module that lies beside basic.ptx.
std::string path_of(const char *name);
Module load(const char *name);

// Made anew for each test.
struct Rig {
    Stream stream;
    Pool pool;
    Module module = load("basic.ptx");
    // dst = dst * a + src + b
    Kernel<void(uint32_t *, const uint32_t *, uint32_t, uint32_t, uint32_t)> mix =
        module.kernel<void(uint32_t *, const uint32_t *, uint32_t, uint32_t, uint32_t)>("mix");
    Kernel<void(uint32_t *, uint32_t, uint32_t)> add =
        module.kernel<void(uint32_t *, uint32_t, uint32_t)>("add_scalar");

    Buffer<uint32_t> cell(uint32_t value) const { return pool.upload(stream, Numbers{value}); }
    uint32_t read(const Buffer<uint32_t> &buffer) const { return buffer.download(stream).at(0); }
    // Runs a step four times: at once, recorded, captured and managed.
    void in_every_mode(const std::function<void(Queue &)> &step) const;
};

// Foreign work that allocates: it copies through a temporary from cudaMallocAsync.
int32_t copy_through_a_temporary(CUstream_st *stream, uint32_t *target, const uint32_t *source);
// Foreign work that does not.
int32_t set_bytes(CUstream_st *stream, uint32_t *target, int byte);
// One element from cudaMalloc.
std::shared_ptr<uint32_t> foreign_cell();

struct Test {
    Test(const char *name, void (*run)(Rig &));
};
#define TEST(name)                              \
    static void name(Rig &);                    \
    static const Test name##_test(#name, name); \
    static void name([[maybe_unused]] Rig &rig)

#endif
