#!/usr/bin/env bash
# Runs a bundle made by `cargo xtask bundle`.
set -u
shopt -s nullglob

usage() {
    cat >&2 <<'END'
usage: run.sh [TASK] [ARGS...]     ARGS go to each program
  test      every test program, on the GPU (the default)
  sanitize  the same under compute-sanitizer, less the tests listed in beyond_sanitizer
  demo      the stencil example
  examples  every example
  reference the decode example, checked and timed against PyTorch; for candle, its models in PyTorch,
            whose times go into the file in ARGS for `bench --pytorch FILE`
  ranks     the NCCL examples on 2 and on 4 ranks, which share the first GPU
  bench     the benchmarks
  c         the C library, from C, from CUDA C++, and from PyTorch and CuPy
  matrix    the suite on three runtimes, other libraries on the oldest, and a consumer in three link modes
RUN_TIMEOUT is the limit for one program, in seconds (default 240).
END
    exit 2
}

here=$(cd "$(dirname "$0")" && pwd)
limit=${RUN_TIMEOUT:-240}
export CUDA_GRAPH_REQUIRE_GPU=1
unset CUDA_GRAPH_SIMULATE
# A test called `not_built` only stands in for those that the build could not compile.
all_tests=(--include-ignored --skip not_built --format terse)
beyond_sanitizer=(
    # These fault on purpose, or take long.
    faults_ soak_ scale::
    # It reports false faults in graphs with conditionals, those made in C too.
    condition a_switch_negates a_while_loop children_and_bodies device_loop graph::loops loops_body in_a_body
    # In some runs of this test it prints garbled reports that name no kernel.
    model::threads_share
    # Its own calls break a capture.
    no_library_call_breaks
    # It makes calls wait for the device, which these hold still.
    device::completion:: a_closure_that_blocks
    a_block_goes_to_another_stream_only_once_it_is_idle
    a_block_that_two_streams_used_is_reused_once_the_other_has_finished
    a_host_far_ahead_of_its_stream an_evicted_block_is_not_freed memory_freed_behind_a_held_stream
    it_shrinks_when_its_large_graph_goes growing_changes_no_graph
    a_destroyed_stream_finishes_its_work
    a_forgotten_guard_or_future_keeps_work_out_until_the_next_write_guard
    a_guard_does_not_wait_for_later_work_on_the_stream
    a_hand_over_does_not_wait_for_the_producers_later_work
    a_held_stream_holds_up_no_other a_pool_hands_out_its_least_busy
    a_kept_value_is_dropped_after_cuda_has_destroyed_the_exec
    a_launch_does_not_wait_for_its_readers_later_work
    a_launch_releases_nothing
    a_pending_future_is_a_guard_until_it_is_cancelled
    an_event_orders_streams_that_share_no_buffer
    closures_and_kept_values_go_with_the_last_launch
    only_views_that_overlap_are_ordered
    the_first_use_of_the_librarys_own_kernels
    trying_gives_nothing_until_the_work_is_done
    two_threads_both_wait_for_dropped_memory a_second_sleep_returns_only_when_the_memory_is_back
    unregister_waits_for_a_dropped_exec_while_another_thread_releases
    work_that_shares_nothing_or_only_reads_gets_no_wait
)
summary=()
failed=0

# run LABEL COMMAND...: carries on after a failure, and notes the outcome.
run() {
    local label=$1 start=$SECONDS verdict=ok status
    shift
    echo "==> $label" >&2
    timeout --kill-after=10 "$limit" "$@"
    status=$?
    case $status in
        0) ;;
        124) verdict="TIMED OUT" failed=1 ;;
        *) verdict="FAILED ($status)" failed=1 ;;
    esac
    summary+=("$(printf '%-13s %4d s  %s' "$verdict" $((SECONDS - start)) "$label")")
}

# start_ranks PROGRAM RANKS FILE: fails if any rank does.
start_ranks() {
    local rank status=0 processes=()
    for ((rank = 0; rank < $2; rank++)); do
        NCCL_HOSTID=rank$rank "$1" $rank "$2" "$3" &
        processes+=($!)
    done
    for process in "${processes[@]}"; do wait "$process" || status=1; done
    return $status
}

# unpack ARCHIVE FOLDER. Images for GPUs often lack xz, and have Python.
unpack() { python3 -W ignore -m tarfile --extract "$here/$1" "$2"; }

if [ -f "$here/programs.tar.xz" ] && [ ! -d "$here/tests" ]; then
    unpack programs.tar.xz "$here" || exit
fi

# A bundle of cuda-graph-candle links cuBLAS, and finds each model in a folder of that model's name.
if [ -d "$here/models" ]; then
    cd "$here/models" || exit
    export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}${CUDA_PATH:-/usr/local/cuda}/lib64
    all_tests+=(--skip downloaded_ --skip simulated_)
fi

task=${1:-test}
[ $# -eq 0 ] || shift
case $task in
    test)
        for program in "$here"/tests/*; do run "${program##*/}" "$program" "${all_tests[@]}" "$@"; done
        ;;
    sanitize)
        PATH=$PATH:${CUDA_PATH:-/usr/local/cuda}/bin
        command -v compute-sanitizer >/dev/null ||
            { echo "run.sh: compute-sanitizer is not on PATH, so nothing was checked" >&2; exit 1; }
        # A block that the library caches would hide a use after free.
        export CUDA_GRAPH_FREE_LIST=0 CUDA_GRAPH_NO_CONDITIONALS=1
        for name in "${beyond_sanitizer[@]}"; do all_tests+=(--skip "$name"); done
        for program in "$here"/tests/*; do
            run "${program##*/}" compute-sanitizer --error-exitcode 99 --report-api-errors no \
                --require-cuda-init no "$program" "${all_tests[@]}" "$@"
        done
        ;;
    demo)
        run stencil "$here/examples/stencil" "$@"
        ;;
    reference)
        if [ -d "$here/models" ]; then
            run reference.py python3 "$here/reference.py" "$@"
        else
            dump=$(mktemp -d) || exit
            trap 'rm -rf "$dump"' EXIT
            run decode "$here/examples/decode" --dump "$dump" "$@"
            run reference.py python3 "$here/reference.py" "$dump"
        fi
        ;;
    examples | bench)
        for program in "$here/$task"/*; do
            # Its model is too large to bundle.
            case ${program##*/} in generate | fixed_shapes) made_up=(--seeded) ;; *) made_up=() ;; esac
            run "${program##*/}" "$program" "${made_up[@]}" "$@"
            [ "${program##*/}" != cublas ] || run "cublas, checked" env CUDA_GRAPH_CHECK=1 "$program" "$@"
        done
        ;;
    ranks)
        # Each rank claims a host of its own, so NCCL takes ranks on one GPU, and links them by sockets on loopback.
        export NCCL_SOCKET_IFNAME=lo NCCL_NET=Socket NCCL_IB_DISABLE=1 NCCL_P2P_DISABLE=1 NCCL_SHM_DISABLE=1 \
            NCCL_RAS_ENABLE=0 CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES:-0}
        ids=$(mktemp -d) || exit
        trap 'rm -rf "$ids"' EXIT
        export -f start_ranks
        for program in nccl collectives; do
            for ranks in 2 4; do
                run "$program, $ranks ranks" bash -c 'start_ranks "$@"' - "$here/examples/$program" $ranks "$ids/$program$ranks"
            done
        done
        ;;
    c)
        export LD_LIBRARY_PATH=$here/c${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
        for program in "$here"/c/bin/*; do run "${program##*/}" "$program" "$here/c/basic.ptx"; done
        for source in "$here"/c/*.cu; do
            run "nvcc ${source##*/}" "${CUDA_PATH:-/usr/local/cuda}/bin/nvcc" -std=c++17 -arch=native "$source" \
                -o "${source%.cu}" -I "$here/c/include" -L "$here/c" -l:libcuda_graph.so.1 -lcublas -lcufft -lcusolver
            run "${source##*/}" "${source%.cu}"
        done
        for script in "$here"/c/*.py; do
            run "${script##*/}" python3 "$script" "$here/c/libcuda_graph.so.1" "$here/c/basic.ptx"
        done
        ;;
    matrix)
        [ -f "$here/matrix.tar.xz" ] ||
            { echo "run.sh: this bundle was made without --matrix" >&2; exit 1; }
        rows=$(mktemp -d) || exit
        trap 'rm -rf "$rows"' EXIT
        unpack matrix.tar.xz "$rows" || exit
        for row in "$rows"/*; do
            in_row=(env -u CUDA_GRAPH_RUNTIME "LD_LIBRARY_PATH=$row/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}")
            for program in "$row"/tests/*; do
                run "${row##*/} ${program##*/}" "${in_row[@]}" "$program" "${all_tests[@]}" "$@"
            done
            [ -d "$row/examples" ] || continue
            # With a copy of this script, the row is a bundle of its own.
            cp "$0" "$row/run.sh"
            for part in examples ranks; do run "${row##*/} $part" "${in_row[@]}" bash "$row/run.sh" $part; done
        done
        ;;
    *) usage ;;
esac

[ ${#summary[@]} -gt 0 ] || { echo "run.sh: this bundle holds nothing for $task" >&2; exit 1; }
printf '%s\n' "" "==> Summary of $task" "${summary[@]}" >&2
exit $failed
