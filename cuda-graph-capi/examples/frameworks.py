"""Imports a step of CuPy and one of PyTorch, both of which allocate, and checks each graph against the eager step.

usage: frameworks.py PATH/libcuda_graph.so.1
"""

import ctypes
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import POINTER, byref, c_char_p, c_int32, c_size_t, c_void_p

# PyTorch's own allocator would hand a graph's temporaries to later tensors. This must come before its import.
os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "backend:cudaMallocAsync"

import cupy  # type: ignore[import-not-found,unused-ignore]
import torch  # type: ignore[import-not-found,unused-ignore]

OPTION_SAME_WORK = 12
ROUNDS = 20

Handle, Output = c_void_p, POINTER(c_void_p)
Work = ctypes.CFUNCTYPE(c_int32, c_void_p, c_void_p, c_void_p)
PARAMETERS: dict[str, list[type]] = {
    "exec_create": [Handle, Output],
    "exec_destroy": [Handle],
    "exec_launch": [Handle, Handle],
    "graph_destroy": [Handle],
    "graph_import": [
        c_int32,
        Handle,
        c_void_p,
        c_void_p,
        c_size_t,
        Work,
        c_void_p,
        Output,
    ],
    "options_create": [Output],
    "options_destroy": [Handle],
    "options_set": [Handle, c_int32, c_size_t],
    "options_set_stream": [Handle, Handle],
    "stream_destroy": [Handle],
    "stream_synchronize": [Handle],
    "stream_wrap": [c_void_p, Output],
}

lib = ctypes.CDLL(sys.argv[1])
lib.cgr_error_message.restype = c_char_p


def call(name: str, *args: object) -> None:
    function = ctypes.CFUNCTYPE(c_int32, *PARAMETERS[name])((f"cgr_{name}", lib))
    if function(*args) != 0:
        raise RuntimeError(f"cgr_{name}: {lib.cgr_error_message().decode()}")


@contextmanager
def handle(kind: str, maker: str, *args: object) -> Iterator[c_void_p]:
    made = c_void_p()
    call(f"{kind}_{maker}", *args, byref(made))
    try:
        yield made
    finally:
        call(f"{kind}_destroy", made)


def import_and_launch(step: Callable[[], None], raw_stream: int) -> None:
    """`step` works on the stream `raw_stream`, and leaves its results in arrays that exist already."""
    raised: list[BaseException] = []

    def work(_stream: int, _addresses: int, _user: int) -> int:
        try:
            step()
        except BaseException as error:  # noqa: BLE001
            raised.append(error)
            return -1
        return 0

    with (
        handle("stream", "wrap", raw_stream) as stream,
        handle("options", "create") as options,
    ):
        call("options_set", options, OPTION_SAME_WORK, 1)
        call("options_set_stream", options, stream)
        try:
            with (
                handle(
                    "graph", "import", 0, options, None, None, 0, Work(work), None
                ) as graph,
                handle("exec", "create", graph) as launchable,
            ):
                call("exec_launch", launchable, stream)
                call("stream_synchronize", stream)
        except RuntimeError as error:
            raise error from next(iter(raised), None)


def import_cupy(step: Callable[[], None]) -> None:
    def uncached() -> None:
        with cupy.cuda.using_allocator(cupy.cuda.malloc_async):
            step()

    import_and_launch(uncached, cupy.cuda.get_current_stream().ptr)


def import_pytorch(step: Callable[[], None]) -> None:
    # The library sees only whole allocations, and not what a caching allocator does inside them.
    if torch.cuda.get_allocator_backend() != "cudaMallocAsync":
        raise RuntimeError(
            "a replay would overwrite later tensors; set PYTORCH_CUDA_ALLOC_CONF=backend:cudaMallocAsync"
        )
    import_and_launch(step, torch.cuda.current_stream().cuda_stream)


def check_cupy() -> None:
    x, y = cupy.ones((256, 256), cupy.float32), cupy.zeros((256, 256), cupy.float32)

    def step() -> None:
        centred = x - x.mean(axis=1, keepdims=True)
        y[...] = cupy.tanh(centred) * 2 + cupy.sqrt((centred.T * centred.T).sum(axis=0))

    # The first call compiles its kernels.
    step()
    for _ in range(ROUNDS):
        x[...] = cupy.random.random(x.shape, cupy.float32)
        import_cupy(step)
        replayed = y.copy()
        step()
        assert bool((replayed == y).all())
    print(f"CuPy {cupy.__version__}: {ROUNDS} imports equal the eager results")


def check_pytorch(name: str, model: torch.nn.Module, shape: tuple[int, ...]) -> None:
    model, x = model.cuda(), torch.randn(shape, device="cuda")
    # The first call allocates cuBLAS's workspace for this stream.
    y = model(x)

    def step() -> None:
        y.copy_(model(x))

    for _ in range(ROUNDS):
        x.normal_()
        import_pytorch(step)
        assert torch.equal(y, model(x))
    print(
        f"PyTorch {torch.__version__}, {name}: {ROUNDS} imports equal the eager results"
    )


if __name__ == "__main__":
    with cupy.cuda.Stream():
        check_cupy()
    with torch.cuda.stream(torch.cuda.Stream()), torch.no_grad():
        nn = torch.nn
        check_pytorch(
            "two linear layers",
            nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 64)),
            (32, 256),
        )
        check_pytorch(
            "two convolutions",
            nn.Sequential(
                nn.Conv2d(16, 32, 3, padding=1),
                nn.ReLU(),
                nn.Conv2d(32, 32, 3, padding=1),
            ),
            (8, 16, 32, 32),
        )
