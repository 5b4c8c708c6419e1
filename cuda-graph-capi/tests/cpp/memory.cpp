#include <array>
#include <atomic>
#include <thread>

#include "check.hpp"

static_assert(!std::is_copy_constructible_v<Buffer<float>> && std::is_nothrow_move_constructible_v<Exec>);

TEST(a_moved_object_gives_an_error_and_its_successor_works) {
    auto first = rig.cell(7);
    const auto second = std::move(first);
    FAILS(CGR_INVALID_ARGUMENT, "cgr_buffer is null", rig.read(first));
    CHECK(rig.read(second) == 7 && second && !first && !Exec());
    const Buffer<const uint32_t> read_only = rig.cell(8);
    CHECK(read_only.download(rig.stream) == Numbers{8});
    FAILS(CGR_INVALID_ARGUMENT, "no buffer has", rig.pool.alloc<double>(rig.stream, SIZE_MAX / 4));
}

TEST(a_wrapped_buffers_owner_lives_as_long_as_its_graph) {
    auto memory = foreign_cell();
    auto result = rig.cell(0);
    std::optional<Exec> exec;
    {
        auto wrapped = Buffer<uint32_t>::wrap(0, memory.get(), 1, memory);
        exec = Graph::record(0, [&](Queue &q) {
            q.fill(wrapped, 1u);
            q.launch(rig.add, {1, 1}, wrapped, 4, 1);
            q.copy(result, wrapped);
        }).instantiate();
    }
    collect();
    CHECK(memory.use_count() == 2);
    exec->launch(rig.stream);
    exec.reset();
    rig.stream.synchronize();
    collect();
    CHECK(memory.use_count() == 1 && rig.read(result) == 5);
}

template <class T> static void check_fill(Rig &rig, T first, T second) {
    auto buffer = rig.pool.alloc<T>(rig.stream, 5);
    rig.in_every_mode([&](Queue &q) {
        q.fill(buffer, first);
        q.fill(buffer.slice(1, 3), second);
    });
    CHECK(buffer.download(rig.stream) == std::vector<T>{first, second, second, second, first});
}

TEST(a_fill_takes_elements_of_any_size) {
    check_fill<uint16_t>(rig, 0x102, 0x304);
    check_fill<double>(rig, 0.1, -3);
    check_fill<std::array<char, 3>>(rig, {1, 2, 3}, {4, 5, 6});
    check_fill<std::array<int, 25>>(rig, {1, 2}, {3, 4, 5});
}

TEST(a_copy_to_pinned_memory_is_a_download_that_the_host_waits_for) {
    const auto slow_fill = rig.module.kernel<void(uint32_t *, uint32_t, uint32_t, uint32_t)>("slow_fill");
    PinnedBuffer<uint32_t> host(0, 1);
    auto x = rig.cell(0);
    Stream other;
    rig.stream.run([&](Queue &q) { q.launch(slow_fill, {1, 1}, x, 42, 1, 5); });
    other.run([&](Queue &q) { q.copy(host, x); });
    CHECK(host.read()[0] == 42 && host.is_ready());
    host.write()[0] = 43;
    other.run([&](Queue &q) { q.copy(x, host); });
    CHECK(rig.read(x) == 43);
}

TEST(polling_a_pinned_buffer_does_not_disturb_another_threads_work) {
    const auto values = std::make_shared<Numbers>(1024);
    auto host = PinnedBuffer<uint32_t>::pin(0, values->data(), values->size(), values);
    const auto source = rig.pool.upload(rig.stream, Numbers(1024, 9));
    std::atomic<bool> is_done{false};
    std::thread poller([&] {
        while (!is_done) host.is_ready(CGR_WRITE), std::this_thread::yield();
    });
    for (int i = 0; i < 300; i++) rig.stream.run([&](Queue &q) { q.copy(host, source); });
    is_done = true;
    poller.join();
    CHECK(host.read() == values->data() && values->back() == 9);
}

TEST(a_buffer_grows_and_sleeps_under_its_graph) {
    constexpr uint32_t LONG = 1 << 20;
    GrowingBuffer<uint32_t> cache(rig.pool, size_t{1} << 28);
    cache.grow_to(1);
    Node node{};
    auto exec = Graph::record(0, [&](Queue &q) { node = q.launch(rig.add, {8, 256}, cache, 1, 1); }).instantiate();
    cache.grow_to(LONG);
    rig.stream.run([&](Queue &q) { q.fill(cache, 10); });
    exec.set_arg<uint32_t>(node, 2, LONG);
    cache.sleep(true);
    FAILS(CGR_ASLEEP, "asleep", exec.launch(rig.stream));
    cache.wake();
    exec.launch(rig.stream);
    CHECK(cache.size() == LONG && rig.read(cache.slice(LONG - 1, 1)) == 11);
    FAILS(CGR_INVALID_ARGUMENT, "out of bounds", cache.slice(LONG, 1));
}

TEST(graphs_share_an_arena_that_can_sleep) {
    constexpr size_t COUNT = 1 << 20;
    const Arena arena(rig.pool);
    Options shared;
    shared.arena(arena);
    auto total = rig.cell(0);
    auto step = [&](Queue &q) {
        auto temporary = q.scratch<uint32_t>(COUNT);
        q.fill(temporary.slice(0, 1), 3);
        q.launch(rig.mix, {1, 1}, total, temporary, 1, 0, 1);
    };
    const auto first = Graph::record(0, step, shared).instantiate();
    const size_t bytes = arena.bytes();
    const auto second = Graph::capture(rig.stream, step, shared).instantiate();
    const Manager manager(0, 4, shared);
    manager.run("step", rig.stream, step);
    CHECK(bytes >= 4 * COUNT && arena.bytes() == bytes && manager.stat(CGR_MANAGER_SCRATCH_BYTES) >= 4 * COUNT);
    arena.sleep();
    FAILS(CGR_ASLEEP, "asleep", first.launch(rig.stream));
    arena.wake();
    first.launch(rig.stream);
    second.launch(rig.stream);
    CHECK(rig.read(total) == 9);
    FAILS(CGR_INVALID_ARGUMENT, "has no address", Graph::record(0, [](Queue &q) { q.scratch<int>(1).data(); }));
}
