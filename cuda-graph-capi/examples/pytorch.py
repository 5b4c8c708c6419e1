"""Runs a kernel and a PyTorch operation as one managed graph, on PyTorch's tensors and stream.

usage: pytorch.py PATH/libcuda_graph.so.1 PATH/basic.ptx
"""

import ctypes
import sys
import traceback
from collections.abc import Callable
from ctypes import byref, c_float, c_int32, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path

import torch  # type: ignore[import-not-found,unused-ignore]

READ, WRITE = 1, 2
BUILT, PATCHED = 1, 3
N = 1 << 16

lib = ctypes.CDLL(sys.argv[1])
lib.cgr_error_message.restype = ctypes.c_char_p
held: dict[int, torch.Tensor] = {}
release = ctypes.CFUNCTYPE(None, c_void_p)(held.__delitem__)


def call(name: str, *args: object) -> None:
    """A plain int goes as a C int, so pointers and sizes need their ctypes type."""
    if getattr(lib, f"cgr_{name}")(*args) != 0:
        raise RuntimeError(f"cgr_{name}: {lib.cgr_error_message().decode()}")


def create(name: str, *args: object) -> c_void_p:
    handle = c_void_p()
    call(name, *args, byref(handle))
    return handle


def callback(body: Callable[[c_void_p], None]) -> object:
    """A cgr_work or cgr_foreign_work. ctypes alone would turn an exception into any result."""

    def guarded(target: int, _user: int) -> int:
        try:
            body(c_void_p(target))
        except BaseException:  # noqa: BLE001
            traceback.print_exc()
            return 1
        return 0

    return ctypes.CFUNCTYPE(c_int32, c_void_p, c_void_p)(guarded)


def wrap(tensor: torch.Tensor) -> c_void_p:
    """The library keeps the tensor alive for as long as a graph or a launch uses it."""
    held[id(tensor)] = tensor
    address, size = c_void_p(tensor.data_ptr()), c_size_t(tensor.nbytes)
    return create("buffer_wrap", 0, address, size, release, c_void_p(id(tensor)))


def main() -> None:
    x, y = torch.randn(N, device="cuda"), torch.randn(N, device="cuda").tanh_()
    expected = y.clone()
    ptx = Path(sys.argv[2]).read_bytes()
    module = create("module_load", 0, ptx, c_size_t(len(ptx)))
    axpy = create("module_kernel", module, b"axpy")
    stream = create("stream_wrap", c_void_p(torch.cuda.current_stream().cuda_stream))
    manager = create("manager_create", 0, c_size_t(8))
    x_buffer, y_buffer = wrap(x), wrap(y)
    alpha, outcome = c_float(), c_int32()

    @callback
    def tanh(raw_stream: c_void_p) -> None:
        # In place, since PyTorch's allocator does not know that it is being captured.
        with torch.cuda.stream(torch.cuda.ExternalStream(raw_stream.value)):
            y.tanh_()

    @callback
    def step(queue: c_void_p) -> None:
        call("arg_buffer", queue, y_buffer, WRITE)
        call("arg_buffer", queue, x_buffer, READ)
        call("arg_value", queue, byref(alpha), c_size_t(4))
        call("arg_value", queue, byref(c_uint32(N)), c_size_t(4))
        call("launch", queue, axpy, N // 256, 1, 1, 256, 1, 1, 0)
        call("use_buffer", queue, y_buffer, WRITE)
        call("foreign", queue, c_uint64(1), tanh, None)

    for i in range(20):
        # PyTorch's own work needs no wait, as it is on the same stream.
        x.normal_()
        alpha.value = (i + 1) / 16
        key = b"step", c_size_t(4)
        call("manager_run", manager, *key, stream, step, None, byref(outcome))
        expected.add_(x, alpha=alpha.value).tanh_()
        torch.testing.assert_close(y, expected)
        assert outcome.value == (PATCHED if i else BUILT), outcome

    call("buffer_destroy", x_buffer)
    call("buffer_destroy", y_buffer)
    call("collect", 0)
    assert len(held) == 2, "the graph keeps its tensors"
    call("manager_destroy", manager)
    call("kernel_destroy", axpy)
    call("module_destroy", module)
    call("stream_synchronize", stream)
    call("stream_destroy", stream)
    call("collect", 0)
    assert not held, "the tensors are released with the graph"
    print(f"20 steps gave the answer of PyTorch {torch.__version__}")


if __name__ == "__main__":
    with torch.cuda.stream(torch.cuda.Stream()):
        main()
