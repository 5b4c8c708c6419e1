"""Runs a kernel and a PyTorch operation as one managed graph, on PyTorch's tensors and stream.

usage: pytorch.py PATH/libcuda_graph.so.1 PATH/basic.ptx

It shows three things that any such binding needs:

- Declare each function's argument types, or ctypes cuts addresses and sizes to 32 bits.
- Wrap a tensor's storage once, and make each view a slice of that, so that the library sees where
  views overlap. Refuse a tensor that is not contiguous.
- PyTorch operations inside cgr_foreign must not allocate, since its allocator does not know of the
  capture. Use `out=`, or work in place.
"""

import ctypes
import itertools
import sys
import traceback
from collections.abc import Callable
from ctypes import (
    POINTER,
    byref,
    c_char_p,
    c_float,
    c_int32,
    c_size_t,
    c_uint32,
    c_uint64,
    c_void_p,
)
from pathlib import Path

import torch  # type: ignore[import-not-found,unused-ignore]

READ, WRITE = 1, 2
BUILT, PATCHED = 1, 3
N = 1 << 16

Handle, Output = c_void_p, POINTER(c_void_p)
Destructor = ctypes.CFUNCTYPE(None, c_void_p)
Work = ctypes.CFUNCTYPE(c_int32, c_void_p, c_void_p)

# Without these, ctypes would pass a Python int as a C int, and cut an address or a size short.
PARAMETERS: dict[str, list[type]] = {
    "arg_buffer": [Handle, Handle, c_int32],
    "arg_value": [Handle, c_void_p, c_size_t],
    "buffer_destroy": [Handle],
    "buffer_slice": [Handle, c_size_t, c_size_t, Output],
    "buffer_wrap": [c_int32, c_void_p, c_size_t, Destructor, c_void_p, Output],
    "collect": [c_int32],
    "foreign": [Handle, c_uint64, Work, c_void_p],
    "kernel_destroy": [Handle],
    "launch": [Handle, Handle, *[c_uint32] * 7],
    "manager_create": [c_int32, c_size_t, Output],
    "manager_destroy": [Handle],
    "manager_run": [
        Handle,
        c_char_p,
        c_size_t,
        Handle,
        Work,
        c_void_p,
        POINTER(c_int32),
    ],
    "module_destroy": [Handle],
    "module_kernel": [Handle, c_char_p, Output],
    "module_load": [c_int32, c_char_p, c_size_t, Output],
    "stream_destroy": [Handle],
    "stream_synchronize": [Handle],
    "stream_wrap": [c_void_p, Output],
    "use_buffer": [Handle, Handle, c_int32],
}

lib = ctypes.CDLL(sys.argv[1])
lib.cgr_error_message.restype = c_char_p
functions = {
    name: ctypes.CFUNCTYPE(c_int32, *types)((f"cgr_{name}", lib))
    for name, types in PARAMETERS.items()
}

# The storages that the library still uses, under the numbers that it gives back when it has done.
held: dict[int, torch.UntypedStorage] = {}
numbers = itertools.count(1)
release = Destructor(held.__delitem__)


def call(name: str, *args: object) -> None:
    if functions[name](*args) != 0:
        raise RuntimeError(f"cgr_{name}: {lib.cgr_error_message().decode()}")


def create(name: str, *args: object) -> c_void_p:
    handle = c_void_p()
    call(name, *args, byref(handle))
    return handle


def callback(body: Callable[[int], None]) -> object:
    """A cgr_work or cgr_foreign_work. ctypes alone would turn an exception into any result."""

    def guarded(target: int, _user: int) -> int:
        try:
            body(target)
        except BaseException:  # noqa: BLE001
            traceback.print_exc()
            return 1
        return 0

    return Work(guarded)


class Buffers:
    """Tensors as buffers. Views of one storage are slices of one buffer, so the library sees where they overlap."""

    def __init__(self) -> None:
        self.wholes: dict[int, c_void_p] = {}
        self.slices: list[c_void_p] = []

    def of(self, tensor: torch.Tensor) -> c_void_p:
        if not tensor.is_cuda or not tensor.is_contiguous():
            raise ValueError(
                "the tensor must be contiguous and on a GPU, since a buffer is one run of its bytes"
            )
        storage = tensor.untyped_storage()
        address = storage.data_ptr()
        if address not in self.wholes:
            held[number := next(numbers)] = storage
            self.wholes[address] = create(
                "buffer_wrap",
                tensor.device.index,
                address,
                storage.nbytes(),
                release,
                number,
            )
        offset = tensor.storage_offset() * tensor.element_size()
        self.slices.append(
            create("buffer_slice", self.wholes[address], offset, tensor.nbytes)
        )
        return self.slices[-1]

    def close(self) -> None:
        """Graphs and running work still keep alive the storages that they use."""
        for buffer in [*self.slices, *self.wholes.values()]:
            call("buffer_destroy", buffer)
        self.slices, self.wholes = [], {}


def main() -> None:
    state = torch.randn(2, N, device="cuda").tanh_()
    x, y = state
    expected = y.clone()
    ptx = Path(sys.argv[2]).read_bytes()
    module = create("module_load", 0, ptx, len(ptx))
    axpy = create("module_kernel", module, b"axpy")
    stream = create("stream_wrap", torch.cuda.current_stream().cuda_stream)
    manager = create("manager_create", 0, 8)
    buffers = Buffers()
    x_buffer, y_buffer, state_buffer = buffers.of(x), buffers.of(y), buffers.of(state)
    alpha, outcome = c_float(), c_int32()
    try:
        buffers.of(state.T)
    except ValueError as error:
        print(f"a transposed tensor is refused: {error}")
    else:
        raise AssertionError("a transposed tensor was accepted")

    @callback
    def tanh(raw_stream: int) -> None:
        # In place, since PyTorch's allocator does not know that it is being captured.
        with torch.cuda.stream(torch.cuda.ExternalStream(raw_stream)):
            state.tanh_()

    @callback
    def step(queue: int) -> None:
        call("arg_buffer", queue, y_buffer, WRITE)
        call("arg_buffer", queue, x_buffer, READ)
        call("arg_value", queue, byref(alpha), 4)
        call("arg_value", queue, byref(c_uint32(N)), 4)
        call("launch", queue, axpy, N // 256, 1, 1, 256, 1, 1, 0)
        # This follows the kernel because `state` overlaps the two views.
        call("use_buffer", queue, state_buffer, WRITE)
        call("foreign", queue, 1, tanh, None)

    for i in range(20):
        # PyTorch's own work needs no wait, as it is on the same stream.
        x.normal_()
        alpha.value = (i + 1) / 16
        expected.add_(x, alpha=alpha.value).tanh_()
        call("manager_run", manager, b"step", 4, stream, step, None, byref(outcome))
        torch.testing.assert_close(y, expected)
        assert outcome.value == (PATCHED if i else BUILT), outcome

    buffers.close()
    call("collect", 0)
    assert len(held) == 1, "the graph keeps the one storage of its tensors"
    call("manager_destroy", manager)
    call("kernel_destroy", axpy)
    call("module_destroy", module)
    call("stream_synchronize", stream)
    call("stream_destroy", stream)
    call("collect", 0)
    assert not held, "the storage is released with the graph"
    print(f"20 steps gave the answer of PyTorch {torch.__version__}")


if __name__ == "__main__":
    with torch.cuda.stream(torch.cuda.Stream()):
        main()
