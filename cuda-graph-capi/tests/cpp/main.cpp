// Tests the installed library through cuda_graph.hpp. Its argument is the path of basic.ptx, beside the other modules.
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "check.hpp"

#ifdef SIMULATOR
extern "C" {
void cgr_simulator_start();
void *cgr_simulator_malloc(size_t bytes);
int32_t cgr_simulator_free(void *address);
size_t cgr_simulator_complaints();
size_t cgr_simulator_complaints_after_warm_up();
int32_t cgr_simulator_memset(void *address, int32_t value, size_t bytes, CUstream_st *on);
int32_t cgr_simulator_copy_through_a_temporary(void *target, const void *source, size_t bytes, CUstream_st *on);
}

int32_t copy_through_a_temporary(CUstream_st *stream, uint32_t *target, const uint32_t *source) {
    return cgr_simulator_copy_through_a_temporary(target, source, sizeof *target, stream);
}

int32_t set_bytes(CUstream_st *stream, uint32_t *target, int byte) {
    return cgr_simulator_memset(target, byte, sizeof *target, stream);
}

std::shared_ptr<uint32_t> foreign_cell() {
    return {static_cast<uint32_t *>(cgr_simulator_malloc(sizeof(uint32_t))), cgr_simulator_free};
}
#else
int32_t copy_through_a_temporary(CUstream_st *stream, uint32_t *target, const uint32_t *source) {
    void *temporary = nullptr;
    cudaMallocAsync(&temporary, sizeof *target, stream);
    cudaMemcpyAsync(temporary, source, sizeof *target, cudaMemcpyDefault, stream);
    cudaMemcpyAsync(target, temporary, sizeof *target, cudaMemcpyDefault, stream);
    return cudaFreeAsync(temporary, stream);
}

int32_t set_bytes(CUstream_st *stream, uint32_t *target, int byte) {
    return cudaMemsetAsync(target, byte, sizeof *target, stream);
}

std::shared_ptr<uint32_t> foreign_cell() {
    void *memory = nullptr;
    cudaMalloc(&memory, sizeof(uint32_t));
    return {static_cast<uint32_t *>(memory), cudaFree};
}
#endif

static std::filesystem::path modules;

static std::vector<std::pair<const char *, void (*)(Rig &)>> &tests() {
    static std::vector<std::pair<const char *, void (*)(Rig &)>> all;
    return all;
}

Test::Test(const char *name, void (*run)(Rig &)) { tests().emplace_back(name, run); }

void check_that(bool holds, const char *text, const char *file, int line) {
    if (holds) return;
    std::fprintf(stderr, "%s:%d: FAILED: %s\n", file, line, text);
    std::exit(1);
}

bool has(const std::string &text, const char *words) { return text.find(words) != std::string::npos; }

bool fails(cgr_status status, const char *words, const std::function<void()> &call) {
    try {
        call();
    } catch (const Error &error) {
        if (error.status() == status && has(error.what(), words)) return true;
        std::fprintf(stderr, "it failed with status %d: %s\n", error.status(), error.what());
    }
    return false;
}

std::string path_of(const char *name) { return modules / name; }

Module load(const char *name) {
    std::ostringstream image;
    image << std::ifstream(path_of(name)).rdbuf();
    return Module(0, image.str());
}

void Rig::in_every_mode(const std::function<void(Queue &)> &step) const {
    stream.run(step);
    Graph::record(0, step).instantiate().launch(stream);
    Graph::capture(stream, step).instantiate().launch(stream);
    Manager(0, 1).run("step", stream, step);
}

static void run_on_a_new_rig(void (*run)(Rig &)) {
    Rig rig;
    run(rig);
    rig.stream.synchronize();
    collect();
    CHECK(rig.pool.stat(CGR_POOL_IN_USE) == 0);
}

int main(int argc, char **argv) try {
    if (argc != 2) throw std::runtime_error("the argument is the path of basic.ptx");
    modules = std::filesystem::path(argv[1]).parent_path();
#ifdef SIMULATOR
    cgr_simulator_start();
#endif
    for (const auto &[name, run] : tests()) {
        std::fprintf(stderr, "%s\n", name);
        run_on_a_new_rig(run);
#ifdef SIMULATOR
        CHECK(cgr_simulator_complaints_after_warm_up() == 0);
        run_on_a_new_rig(run);
        CHECK(cgr_simulator_complaints() == 0);
#endif
    }
    std::printf("%zu C++ tests passed\n", tests().size());
} catch (const std::exception &error) {
    std::fprintf(stderr, "FAILED: %s\n", error.what());
    return 1;
}
