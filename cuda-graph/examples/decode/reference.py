"""Checks the logits that `decode --dump FOLDER` wrote against PyTorch, and times PyTorch.

On a GPU it decodes the same sequences, in the same buckets and with one wait for each
step, eagerly and under `torch.cuda.graph`. On the CPU it only checks. Needs torch and numpy.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

# Logits are of the order of 1, and two orders of summing in float32 differ far less than this.
TOLERANCE = 2e-4

# Issues one step, given the batch and the position.
Step = Callable[[int, int], object]


class Model:
    """A pre-norm transformer with learned positions, RMS norms and SwiGLU."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        config = json.loads((folder / "config.json").read_text())
        self.device = device
        self.heads: int = config["heads"]
        self.width: int = config["width"]
        self.lengths: list[int] = config["lengths"]
        self.context = max(self.lengths)

        def load(name: str, *shape: int) -> Tensor:
            values = np.fromfile(folder / f"{name}.f32", np.float32)
            return torch.from_numpy(values).reshape(shape).to(device)

        width, hidden, vocabulary = self.width, config["hidden"], config["vocabulary"]
        shapes = {
            "attention_norm": (width,),
            "qkv": (3 * width, width),
            "out": (width, width),
            "mlp_norm": (width,),
            "gate_up": (2 * hidden, width),
            "down": (width, hidden),
        }
        self.layers = [
            {name: load(f"{i}.{name}", *shape) for name, shape in shapes.items()}
            for i in range(config["layers"])
        ]
        self.words = load("words", vocabulary, width)
        self.places = load("places", self.context, width)
        self.norm = load("norm", width)
        self.head = load("head", vocabulary, width)
        self.dumped_logits = load("logits", sum(self.lengths), vocabulary)
        self.dumped_tokens = np.fromfile(folder / "tokens.u32", np.uint32).tolist()

        self.prompts = torch.tensor(config["prompts"], device=device)
        self.tokens = self.prompts.clone()
        sequences, size = len(self.lengths), width // self.heads
        self.host_tokens = torch.zeros(
            sequences, dtype=torch.int64, pin_memory=device.type == "cuda"
        )
        cache = (2, sequences, self.heads, self.context, size)
        self.caches = [torch.zeros(cache, device=device) for _ in self.layers]
        # Row p is 0 up to p, and minus infinity after it.
        square = (self.context, self.context)
        self.masks = torch.full(square, -torch.inf, device=device).triu(1)

    def live(self, position: int) -> int:
        """How many sequences still want a token."""
        return sum(length > position for length in self.lengths)

    def bucket(self, position: int) -> int:
        """That number, rounded up to a power of two."""
        return min(1 << (self.live(position) - 1).bit_length(), len(self.lengths))

    def rms_norm(self, x: Tensor, gain: Tensor) -> Tensor:
        """Normalises each row."""
        return F.rms_norm(x, [self.width], gain, 1e-5)

    def step(self, batch: int, position: int | Tensor) -> Tensor:
        """Replaces each token with the next, and returns the logits.

        A graph's shapes are fixed, so it gives the position as a tensor of one element,
        and attention masks the whole cache in place of slicing it.
        """
        if isinstance(position, int):
            place, mask, end = self.places[position], None, position + 1
        else:
            place = self.places.index_select(0, position)
            mask, end = self.masks.index_select(0, position), self.context
        x = F.embedding(self.tokens[:batch], self.words) + place
        for layer, cache in zip(self.layers, self.caches, strict=True):
            h = F.linear(self.rms_norm(x, layer["attention_norm"]), layer["qkv"])
            qkv = h.view(batch, 3, self.heads, 1, -1).transpose(0, 1)
            if isinstance(position, int):
                cache[:, :batch, :, position:end] = qkv[1:]
            else:
                cache[:, :batch].index_copy_(3, position, qkv[1:])
            keys, values = cache[:, :batch, :, :end]
            h = F.scaled_dot_product_attention(qkv[0], keys, values, mask)
            x.addmm_(h.reshape(batch, -1), layer["out"].T)
            h = F.linear(self.rms_norm(x, layer["mlp_norm"]), layer["gate_up"])
            gate, up = h.chunk(2, dim=1)
            x.addmm_(F.silu(gate) * up, layer["down"].T)
        logits = F.linear(self.rms_norm(x, self.norm), self.head)
        torch.argmax(logits, dim=1, out=self.tokens[:batch])
        self.host_tokens.copy_(self.tokens, non_blocking=True)
        return logits

    def generate(self, step: Step) -> list[int]:
        """Decodes every sequence, and returns the tokens, position by position."""
        stream = torch.cuda.current_stream() if self.device.type == "cuda" else None
        self.tokens.copy_(self.prompts)
        tokens: list[int] = []
        for position in range(self.context):
            step(self.bucket(position), position)
            if stream is not None:
                stream.synchronize()
            tokens += self.host_tokens.tolist()[: self.live(position)]
        return tokens


def check(model: Model, masked: bool) -> bool:
    """Compares every logit and every token with the dump, for one form of the step."""
    rows: list[Tensor] = []

    def step(batch: int, position: int) -> None:
        at = torch.tensor([position], device=model.device) if masked else position
        rows.append(model.step(batch, at)[: model.live(position)])

    for cache in model.caches:
        cache.zero_()
    same_tokens = model.generate(step) == model.dumped_tokens
    worst = (torch.cat(rows) - model.dumped_logits).abs().max().item()
    print(
        f"{'masked' if masked else 'sliced'} cache: {model.dumped_logits.numel()} logits"
        f" differ by at most {worst:.1e} (limit {TOLERANCE:.0e}),"
        f" and the tokens {'are the same' if same_tokens else 'DIFFER'}"
    )
    return same_tokens and worst <= TOLERANCE


def capture(model: Model) -> Step:
    """Captures a graph for each bucket. The graphs advance the position themselves."""
    at = torch.zeros(1, dtype=torch.int64, device=model.device)
    graphs: dict[int, torch.cuda.CUDAGraph] = {}
    side = torch.cuda.Stream()
    for batch in {model.bucket(position) for position in range(model.context)}:
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):
                model.step(batch, at)
        torch.cuda.current_stream().wait_stream(side)
        graphs[batch] = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graphs[batch], stream=side):
            model.step(batch, at)
            at.add_(1)

    def replay(batch: int, position: int) -> None:
        if position == 0:
            at.zero_()
        graphs[batch].replay()

    return replay


def measure(name: str, model: Model, step: Step) -> bool:
    """Prints the median of five runs, after one to warm up. Says if the tokens were right."""
    times, right = [], True
    for _ in range(6):
        start = time.perf_counter()
        tokens = model.generate(step)
        times.append(time.perf_counter() - start)
        right &= tokens == model.dumped_tokens
    seconds = statistics.median(times[1:])
    print(
        f"{name:<24}{seconds * 1e3:9.3f} ms {len(tokens) / seconds:7.0f} tokens/s"
        f"  {'the same tokens' if right else 'DIFFERENT tokens'}"
    )
    return right


def main() -> int:
    """Returns 0 if PyTorch agrees with the dump."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="what `decode --dump` wrote")
    parser.add_argument("--cpu", action="store_true", help="check only, on the CPU")
    args = parser.parse_args()
    on_gpu = not args.cpu and torch.cuda.is_available()
    where = torch.cuda.get_device_name() if on_gpu else "the CPU, so with no timings"
    print(f"PyTorch {torch.__version__} on {where}")

    torch.set_grad_enabled(False)
    torch.set_float32_matmul_precision("highest")  # No TF32.
    try:
        model = Model(args.folder, torch.device("cuda" if on_gpu else "cpu"))
    except (OSError, KeyError, ValueError, RuntimeError) as error:
        parser.error(f"cannot load the dump in {args.folder}: {error}")
    results = [check(model, masked=False), check(model, masked=True)]
    if on_gpu:
        results.append(measure("PyTorch, eager", model, model.step))
        results.append(measure("torch.cuda.graph", model, capture(model)))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
