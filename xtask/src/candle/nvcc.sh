#!/usr/bin/env bash
# Stands in for nvcc while candle's kernels are built, and compiles an empty file in place of those
# that nothing here runs. They are the quantized, sorting and mixture-of-experts kernels, which take
# most of the time. With SKIP_ALL_KERNELS=1 every kernel is left out, which is enough to type-check.
set -euo pipefail

arguments=()
for argument in "$@"; do
    case $argument in
    *moe*.cu | *mmq*.cu | *mmvq*.cu | *quantized.cu | *sort.cu) skip=1 ;;
    *.cu) skip=${SKIP_ALL_KERNELS:-} ;;
    *) skip= ;;
    esac
    if [ -n "$skip" ]; then
        # The same name, since nvcc names its output after it.
        argument=$(dirname "$0")/empty/$(basename "$argument")
        mkdir -p "$(dirname "$argument")"
        : >"$argument"
    fi
    arguments+=("$argument")
done
exec "$REAL_NVCC" "${arguments[@]}"
