"""PyTorch's side of the `card` suite: the same models, as its users would write them."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from statistics import median
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from . import pytorch
from .sharing import Found

Call = Callable[..., Any]
# A model, and its loss given the way in which blocks are called.
Built = tuple[Any, Callable[[Call], Any]]

_TOKENS_IN_A_CHUNK = 1024


def _plainly(block: Call, *args: Any) -> Any:
    return block(*args)


def _in_turn(model: Any, inputs: Any, labels: Any) -> Built:
    """For a stem, blocks and a head. A lean language model takes its loss in chunks."""

    def summed(hidden: Any, own: Any) -> Any:
        return functional.cross_entropy(model[2](hidden).float(), own, reduction="sum")

    def loss(call: Call) -> Any:
        x = model[0](inputs)
        for block in model[1]:
            x = call(block, x)
        if labels.dim() == 1:
            return summed(x, labels) / len(labels)
        rows = labels.numel() if call is _plainly else _TOKENS_IN_A_CHUNK
        chunks = zip(x.flatten(0, 1).split(rows), labels.flatten().split(rows), strict=True)
        return sum(call(summed, *chunk) for chunk in chunks) / labels.numel()

    return model, loss


def _normalised(given: int, width: int, size: int, stride: int = 1) -> list[Any]:
    return [nn.Conv2d(given, width, size, stride, size // 2), nn.BatchNorm2d(width)]


class Bottleneck(nn.Module):
    def __init__(self, given: int, width: int) -> None:
        super().__init__()
        stride, inner = 2 if 2 * given == width else 1, width // 4
        self.body = nn.Sequential(
            *(*_normalised(given, inner, 1, stride), nn.ReLU(True)),
            *(*_normalised(inner, inner, 3), nn.ReLU(True)),
            *_normalised(inner, width, 1),
        )
        self.skip = nn.Sequential(*(_normalised(given, width, 1, stride) if given < width else ()))

    def forward(self, x: Any) -> Any:
        return torch.relu(self.body(x) + self.skip(x))


def resnet50(batch: int = 64) -> Built:
    widths = [64] + [256] * 3 + [512] * 4 + [1024] * 6 + [2048] * 3
    model = nn.Sequential(
        nn.Sequential(*_normalised(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)),
        nn.Sequential(*map(Bottleneck, widths, widths[1:])),
        nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2048, 10)),
    ).to(memory_format=torch.channels_last)
    return _in_turn(model, torch.randn(batch, 3, 224, 224), torch.randint(10, (batch,)))


def lstm(batch: int = 256) -> Built:
    model = nn.ModuleList([nn.LSTM(16, 256, batch_first=True), nn.Linear(256, 10)])
    x, labels = torch.randn(batch, 1000, 16), torch.randint(10, (batch,))
    return model, lambda _: functional.cross_entropy(model[1](model[0](x)[0][:, -1]), labels)


def unet(side: int, rank: int) -> Built:
    """As `images.unet`, with batch normalisation in three dimensions."""
    convolve, enlarge, pool = (
        getattr(nn, f"{name}{rank}d") for name in ("Conv", "ConvTranspose", "MaxPool")
    )
    widths = [16 * (rank - 1) << level for level in range(4)]

    def block(given: int, width: int) -> Any:
        parts = []
        for channels in (given, width):
            parts.append(convolve(channels, width, 3, padding=1, bias=rank == 2))
            parts += [nn.BatchNorm3d(width), nn.ReLU(True)] if rank == 3 else [nn.ReLU(True)]
        return nn.Sequential(*parts)

    down = nn.ModuleList(block(*pair) for pair in pairwise([1, *widths]))
    up = nn.ModuleList(block(2 * width, width) for width in widths[-2::-1])
    larger = nn.ModuleList(enlarge(2 * width, width, 2, 2) for width in widths[-2::-1])
    model = nn.ModuleList([down, up, larger, convolve(widths[0], 10, 1)])
    model.to(memory_format=torch.channels_last if rank == 2 else torch.channels_last_3d)
    image, labels = torch.randn(1, 1, *[side] * rank), torch.randint(10, (1, *[side] * rank))

    def loss(call: Call) -> Any:
        skips = [call(down[0], image)]
        for own in down[1:]:
            skips.append(call(own, pool(2)(skips[-1])))
        x = skips.pop()
        for own, first in zip(up, larger, strict=True):
            x = call(own, torch.cat([skips.pop(), first(x)], 1))
        return functional.cross_entropy(model[3](x), labels)

    return model, loss


class LlamaBlock(nn.Module):
    """Of Llama 3.2 1B, frozen but for factors of rank 8 beside its queries and values."""

    def __init__(self, turns: Any) -> None:
        super().__init__()
        linear = partial(nn.Linear, bias=False)
        self.turns, self.norms = turns, nn.ModuleList(nn.RMSNorm(2048) for _ in range(2))
        self.project = nn.ModuleList(linear(2048, width) for width in (2048, 512, 512))
        self.output, self.down = linear(2048, 2048), linear(8192, 2048)
        self.gate, self.up = linear(2048, 8192), linear(2048, 8192)
        self.requires_grad_(False)
        self.lora = nn.ModuleList(nn.Sequential(linear(2048, 8), linear(8, n)) for n in (2048, 512))

    def _rotated(self, x: Any) -> Any:
        first, second = x.chunk(2, -1)
        return x * self.turns[0] + torch.cat([-second, first], -1) * self.turns[1]

    def forward(self, x: Any) -> Any:
        normal = self.norms[0](x)
        q, k, v = (project(normal) for project in self.project)
        parts = q + self.lora[0](normal), k, v + self.lora[1](normal)
        q, k, v = (part.unflatten(-1, (-1, 64)).transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(
            self._rotated(q), self._rotated(k), v, is_causal=True, enable_gqa=True
        )
        x = x + self.output(mixed.transpose(1, 2).flatten(2))
        normal = self.norms[1](x)
        return x + self.down(functional.silu(self.gate(normal)) * self.up(normal))


def llama(length: int, depth: int = 16, words: int = 128256) -> Built:
    angles = torch.outer(torch.arange(length), 5e5 ** -(torch.arange(64) % 32 / 32))
    turns = angles.cos().bfloat16(), angles.sin().bfloat16()
    table, head = nn.Embedding(words, 2048), nn.Linear(2048, words, bias=False)
    table.weight = head.weight
    last = nn.Sequential(nn.RMSNorm(2048), head).requires_grad_(False)
    model = nn.Sequential(table, nn.Sequential(*(LlamaBlock(turns) for _ in range(depth))), last)
    return _in_turn(model.bfloat16(), *torch.randint(words, (2, 1, length)))


MODELS: dict[str, Callable[[], Built]] = {
    "resnet-56x512": lambda: _in_turn(*pytorch.resnet(512)),
    "resnet50-bfloat16": resnet50,
    "gpt2-small": lambda: _in_turn(*pytorch.gpt(12, 4, 1024, 50304, 768, 12)),
    "lm-4": lambda: _in_turn(*pytorch.gpt(4, 1, 4096, 32768)),
    "lstm-256": lstm,
    "unet-2d-2048": partial(unet, 2048, 2),
    "unet-3d-128": partial(unet, 128, 3),
    "unet-3d-256": partial(unet, 256, 3),
    "llama-2048": partial(llama, 2048),
    "llama-16384": partial(llama, 16384),
}
_MIXED = ("resnet50-bfloat16", "gpt2-small")


def trainer(built: Built, is_lean: bool, is_mixed: bool) -> Callable[[], Any]:
    """A training step on the default device, which returns its loss."""
    model, loss = built
    adam = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 1e-5, fused=True)
    call = partial(checkpoint, use_reentrant=False) if is_lean else _plainly

    def train() -> Any:
        with torch.autocast(torch.get_default_device().type, torch.bfloat16, is_mixed):
            value = loss(call)
        value.backward()
        adam.step()
        adam.zero_grad()
        return value.detach()

    return train


def step(name: str, is_lean: bool, rounds: int) -> Iterator[Found]:
    torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
    torch.set_default_device("cuda")
    train, start = trainer(MODELS[name](), is_lean, name in _MIXED), time.process_time()

    def waited_for() -> None:
        train()
        torch.cuda.synchronize()

    waited_for()
    seconds = time.process_time() - start
    torch.cuda.empty_cache()  # What cuDNN's trials took.
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    for _ in range(3):
        waited_for()
    yield {"MiB": (torch.cuda.max_memory_allocated() - held) >> 20, "first step s": round(seconds)}
    yield {"ms": round(1e3 * median(pytorch.seconds(waited_for) for _ in range(rounds)), 1)}
