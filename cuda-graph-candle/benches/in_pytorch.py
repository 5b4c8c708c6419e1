"""Times the candle benchmark's two models in PyTorch: eager, as a CUDA graph, and compiled.

The shapes and types are the same. The weights are random, which does not change the time. A call is timed as in
the candle benchmark, from input tensors to an output tensor of its own, with the GPU done.

Given a file's name, it writes the compiled times there, for the candle benchmark's `--pytorch`.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

Call = Callable[..., Tensor]

WARM_UP_ROUNDS = 20
ROUNDS = 300
CAPACITY = 256


def by_head(x: Tensor, head_size: int) -> Tensor:
    return x.unflatten(-1, (-1, head_size)).transpose(1, 2)


class EncoderLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query, self.key, self.value, self.output = (
            nn.Linear(384, 384) for _ in range(4)
        )
        self.up, self.down = nn.Linear(384, 1536), nn.Linear(1536, 384)
        self.attention_norm, self.mlp_norm = nn.LayerNorm(384), nn.LayerNorm(384)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        heads = [
            by_head(project(x), 32) for project in (self.query, self.key, self.value)
        ]
        mixed = functional.scaled_dot_product_attention(*heads, attn_mask=mask)
        x = self.attention_norm(x + self.output(mixed.transpose(1, 2).flatten(2)))
        return self.mlp_norm(x + self.down(functional.gelu(self.up(x))))


class MiniLm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.positions, self.types = (
            nn.Embedding(rows, 384) for rows in (30522, 512, 2)
        )
        self.norm = nn.LayerNorm(384)
        self.layers = nn.ModuleList(EncoderLayer() for _ in range(6))

    def forward(self, ids: Tensor, types: Tensor, mask: Tensor) -> Tensor:
        x = self.norm(
            self.words(ids) + self.types(types) + self.positions.weight[: ids.shape[1]]
        )
        bias = (1.0 - mask[:, None, None, :].float()) * torch.finfo(torch.float32).min
        for layer in self.layers:
            x = layer(x, bias)
        return x


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, dim=-1)
    return torch.cat((low * cos - high * sin, high * cos + low * sin), dim=-1)


class DecoderLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query, self.key, self.value, self.output = (
            nn.Linear(576, to, bias=False) for to in (576, 192, 192, 576)
        )
        self.gate, self.up = (nn.Linear(576, 1536, bias=False) for _ in range(2))
        self.down = nn.Linear(1536, 576, bias=False)
        self.attention_norm, self.mlp_norm = nn.RMSNorm(576), nn.RMSNorm(576)
        self.keys, self.values = (
            nn.Buffer(torch.zeros(1, 3, CAPACITY, 64)) for _ in range(2)
        )

    def forward(
        self, x: Tensor, position: Tensor, rotation: list[Tensor], mask: Tensor
    ) -> Tensor:
        normed = self.attention_norm(x)
        queries = rotate(by_head(self.query(normed), 64), *rotation)
        self.keys.index_copy_(
            2, position, rotate(by_head(self.key(normed), 64), *rotation)
        )
        self.values.index_copy_(2, position, by_head(self.value(normed), 64))
        # The heads that share a key head are stacked as rows, as in the candle model.
        stacked = queries.reshape(1, 3, 3, 64)
        mixed = functional.scaled_dot_product_attention(
            stacked, self.keys, self.values, attn_mask=mask
        )
        x = x + self.output(mixed.reshape(1, 1, 576))
        normed = self.mlp_norm(x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


class Decoder(nn.Module):
    """One step of a model in SmolLM2-135M's shape."""

    def __init__(self) -> None:
        super().__init__()
        self.words, self.norm = nn.Embedding(49152, 576), nn.RMSNorm(576)
        self.layers = nn.ModuleList(DecoderLayer() for _ in range(30))
        angles = torch.arange(CAPACITY)[:, None] * 1e5 ** -(torch.arange(32) / 32)
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())
        self.places = nn.Buffer(torch.arange(CAPACITY))

    def forward(self, token: Tensor, position: Tensor) -> Tensor:
        x, rotation = self.words(token), [self.cos[position], self.sin[position]]
        mask = torch.where(self.places <= position, 0.0, -torch.inf).to(x.dtype)[
            None, None, None
        ]
        for layer in self.layers:
            x = layer(x, position, rotation, mask)
        return functional.linear(self.norm(x[:, -1]), self.words.weight).float()


def as_graph(model: Call, inputs: list[Tensor]) -> Call:
    fixed, graph = [tensor.clone() for tensor in inputs], torch.cuda.CUDAGraph()
    for _ in range(3):
        model(*fixed)
    with torch.cuda.graph(graph):
        output = model(*fixed)

    def call(*given: Tensor) -> Tensor:
        for target, source in zip(fixed, given, strict=True):
            target.copy_(source)
        graph.replay()
        return output.clone()

    return call


def median_microseconds(call: Call, inputs: list[Tensor]) -> float:
    times = []
    for _ in range(WARM_UP_ROUNDS + ROUNDS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        call(*inputs)
        torch.cuda.synchronize()
        times.append(1e6 * (time.perf_counter() - start))
    return statistics.median(times[WARM_UP_ROUNDS:])


def report(name: str, model: Call, inputs: list[Tensor]) -> float:
    """Prints a model's times, and returns the compiled one."""
    # The compiled kernels are captured like the others, so that neither way pays for Python.
    ways = [
        model,
        as_graph(model, inputs),
        as_graph(torch.compile(model, dynamic=False, fullgraph=True), inputs),
    ]
    expected = model(*inputs)
    for way in ways[1:]:
        if not (way(*inputs) - expected).norm() <= 0.1 * expected.norm():
            raise SystemExit(f"{name}: the results differ")
    times = [median_microseconds(way, inputs) for way in ways]
    print(f"{name:<16}" + "".join(f"{one:>10.0f}" for one in times), flush=True)
    return times[-1]


@torch.no_grad()
def main() -> None:
    torch.manual_seed(1)
    print(
        f"# {torch.cuda.get_device_name()}, PyTorch {torch.__version__}; microseconds"
    )
    print(f"{'model':<16}{'eager':>10}{'graph':>10}{'compiled':>10}")
    minilm, compiled = MiniLm().cuda(), {}
    for name, shape in (("encoder", (1, 16)), ("encoder_8x64", (8, 64))):
        ids = torch.randint(1000, 4000, shape, device="cuda")
        inputs = [ids, torch.zeros_like(ids), torch.ones_like(ids)]
        compiled[name] = report(name, minilm, inputs)
    token, position = (
        torch.tensor([[17]], device="cuda"),
        torch.tensor([CAPACITY // 2], device="cuda"),
    )
    decoder = Decoder().cuda().bfloat16()
    compiled["decoder"] = report("decoder", decoder, [token, position])
    for path in sys.argv[1:]:
        Path(path).write_text(json.dumps(compiled))


if __name__ == "__main__":
    main()
