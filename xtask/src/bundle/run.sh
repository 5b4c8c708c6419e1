#!/usr/bin/env bash
# Runs a bundle made by `cargo xtask bundle`.
set -u
shopt -s nullglob

usage() {
    cat >&2 <<'END'
usage: run.sh [TASK] [ARGS...]     ARGS go to each program
  test      every test program, on the GPU (the default)
  sanitize  the same under compute-sanitizer, less the soaks and the tests that fault on purpose
  demo      the stencil example
  examples  every example
  reference the decode example, checked and timed against PyTorch
  bench     the benchmarks
  c         the C library, from C, from CUDA C++ and from PyTorch
  matrix    the suite on three runtimes, and a consumer in three link modes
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

if [ -f "$here/programs.tar.gz" ] && [ ! -d "$here/tests" ]; then
    tar -xzf "$here/programs.tar.gz" -C "$here" || exit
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
        export CUDA_GRAPH_FREE_LIST=0
        for program in "$here"/tests/*; do
            run "${program##*/}" compute-sanitizer --error-exitcode 99 --report-api-errors no \
                --require-cuda-init no "$program" "${all_tests[@]}" --skip faults_ --skip soak_ "$@"
        done
        ;;
    demo)
        run stencil "$here/examples/stencil" "$@"
        ;;
    reference)
        dump=$(mktemp -d) || exit
        trap 'rm -rf "$dump"' EXIT
        run decode "$here/examples/decode" --dump "$dump" "$@"
        run reference.py python3 "$here/reference.py" "$dump"
        ;;
    examples | bench)
        for program in "$here/$task"/*; do run "${program##*/}" "$program" "$@"; done
        ;;
    c)
        export LD_LIBRARY_PATH=$here/c${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
        for program in "$here"/c/bin/*; do run "${program##*/}" "$program" "$here/c/basic.ptx"; done
        for script in "$here"/c/*.py; do
            run "${script##*/}" python3 "$script" "$here/c/libcuda_graph.so.1" "$here/c/basic.ptx"
        done
        ;;
    matrix)
        [ -f "$here/matrix.tar.gz" ] ||
            { echo "run.sh: this bundle was made without --matrix" >&2; exit 1; }
        rows=$(mktemp -d) || exit
        trap 'rm -rf "$rows"' EXIT
        tar -xzf "$here/matrix.tar.gz" -C "$rows" || exit
        for program in "$rows"/*/tests/*; do
            row=${program%/tests/*}
            run "${row##*/} ${program##*/}" env -u CUDA_GRAPH_RUNTIME \
                "LD_LIBRARY_PATH=$row/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}" \
                "$program" "${all_tests[@]}" "$@"
        done
        ;;
    *) usage ;;
esac

[ ${#summary[@]} -gt 0 ] || { echo "run.sh: this bundle holds nothing for $task" >&2; exit 1; }
printf '%s\n' "" "==> Summary of $task" "${summary[@]}" >&2
exit $failed
