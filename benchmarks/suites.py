"""The benchmarks of `gradients`. Each yields the rows of one table."""

from collections.abc import Iterator

from . import apart, candidates, models
from .candidates import Row, ours

REFERENCE = ("resnet-56x64", "gpt-12x8")
_OTHERS = (
    "unet nested-unet lstm ResNet50-128x16 DenseNet121-96x8 MobileNetV2-128x16 "
    "EfficientNetB0-128x8 VGG16-64x32"
)


def strategies(rounds: int) -> Iterator[Row]:
    """Every strategy and several budgets, beside the peers placed by hand.

    TensorFlow's peers draw dropout again, and so give wrong gradients on GPT. At the ResNet's
    floor, chunks change the last bit of its statistics, which the untrained network magnifies. In
    float64, that floor's gradients equal stock's to 1e-13.
    """
    return apart.each(_strategies, REFERENCE, rounds)


def _strategies(name: str, rounds: int) -> list[Row]:
    work = models.by_name(name)
    peer, blocks = candidates.best_by_hand(work)
    field = [
        candidates.plain(work),
        peer,
        candidates.by_hand(work, blocks, remat=True),
        ours('"memory"', work, checkpoints="memory"),
        ours('"speed"', work, checkpoints="speed"),
        candidates.marked(work, blocks),
        *(ours(f"budget {b}", work, memory_budget=b) for b in (0.75, 0.5, 0.35, 0.25, 0)),
        ours("budget of the peer's peak", work, memory_budget=peer.peak),
    ]
    return candidates.compare(name, field, work.model.variables, rounds)


def depth(rounds: int) -> Iterator[Row]:
    return apart.each(_depth, (f"resnet-{layers}x32" for layers in (32, 110, 326)), rounds)


def _depth(name: str, rounds: int) -> list[Row]:
    work = models.by_name(name)
    field = [candidates.plain(work), candidates.best_by_hand(work)[0], ours('"memory"', work)]
    if "326" in name:
        field.append(ours("budget 0.1", work, memory_budget=0.1))
    return candidates.compare(name, field, work.model.variables, rounds)


def deep_gpt(rounds: int) -> Iterator[Row]:
    work = models.by_name(name := "gpt-48x8")
    field = [candidates.plain(work), ours("budget 0.1", work, memory_budget=0.1)]
    yield from candidates.compare(name, field, work.model.variables, rounds)


def other_models(_: int) -> Iterator[Row]:
    """Memory alone, on models that are not chains of like blocks.

    The capitalised ones are from `keras.applications`, as image size x batch.

    The large errors are float32's. In ResNet50 and DenseNet121, one tensor's gradient is 0 but for
    rounding. The untrained MobileNetV2 and U-Net magnify the last bit that chunks change, and in
    float64 they equal stock's to 1e-13.
    """
    return apart.each(_other_model, _OTHERS.split(), 0)


def _other_model(name: str, rounds: int) -> list[Row]:
    work = models.by_name(name)
    field = [candidates.plain(work), ours('"memory"', work)]
    if name == "unet":
        field += [ours(f"budget {b}", work, memory_budget=b) for b in (0.75, 0.5, 0)]
    return candidates.compare(name, field, work.model.variables, rounds)
