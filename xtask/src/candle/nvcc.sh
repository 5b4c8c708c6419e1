#!/usr/bin/env bash
# Stands in for nvcc while candle's kernels are built, and leaves out those that nothing here runs,
# which take most of the time. KERNELS says which are needed:
#   simulated  those that have twins on the simulator
#   gpu        all but the matrix products for quantized types other than Q4_K and Q6_K
set -euo pipefail

arguments=()
for argument in "$@"; do
    name=$(basename -- "$argument")
    case $KERNELS:$name in
    gpu:mmq_instance_q[46]_k.cu) ;;
    simulated:affine.cu | simulated:binary.cu | simulated:fill.cu | simulated:unary.cu) ;;
    gpu:mmq_instance_*.cu | simulated:*.cu)
        # The same name, since nvcc names its output after it.
        stand_in=$(dirname "$0")/left_out/$name
        mkdir -p "$(dirname "$stand_in")"
        # candle's Rust code names each launcher, so the linker needs them all.
        case $KERNELS:$name in
        gpu:*) grep -ohE 'launch_mmq_gguf_\w+' "$argument" ;;
        simulated:moe_gguf.cu) sed -n 's/.*pub fn \(\w*\).*/\1/p' src/ffi.rs ;;
        esac | sort -u | sed 's/.*/extern "C" void &() { __builtin_trap(); }/' >"$stand_in"
        argument=$stand_in
        ;;
    esac
    arguments+=("$argument")
done
exec "$REAL_NVCC" "${arguments[@]}"
