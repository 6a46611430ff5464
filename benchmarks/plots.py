"""The pictures in the docs, drawn from the benchmarks' rows."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

Rows = list[dict[str, Any]]


def depth(rows: Rows, path: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    panels = ("MiB", "working memory (MiB)"), ("step s", "step time (s)")
    for ax, (column, label) in zip(figure.subplots(1, 2), panels, strict=True):
        for name in ("plain", "tf.recompute_grad", '"memory"'):
            own = [row for row in rows if row["gradients"].startswith(name)]
            depths = [int(row["model"].split("-")[1].split("x")[0]) for row in own]
            ax.plot(depths, [row[column] for row in own], "o-", label=name)
        ax.set(xlabel="ResNet depth, at batch 32", ylabel=label, ylim=0)
        ax.legend()
    figure.savefig(path, dpi=100)


def length(rows: Rows, path: Path) -> None:
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    ax = figure.subplots()
    for name in dict.fromkeys(row["gradients"] for row in rows):
        own = [row for row in rows if row["gradients"] == name]
        ax.loglog([row["length"] for row in own], [row["MiB"] for row in own], "o-", label=name)
    lengths = sorted({row["length"] for row in rows})
    ax.set_xticks(lengths, map(str, lengths))
    ax.set_xticks([], minor=True)
    ax.set(xlabel="tokens in the sequence", ylabel="working memory (MiB)")
    ax.legend()
    figure.savefig(path, dpi=100)


def frontier(tensorflow: Rows, pytorch: Rows, path: Path) -> None:
    figure = Figure(figsize=(10, 4.5), layout="constrained")
    series = [
        ("memory_budget", tensorflow, ("plain", "budget"), "o-"),
        ('"memory"', tensorflow, ('"memory"',), "D"),
        ('"speed"', tensorflow, ('"speed"',), "s"),
        ("tf.recompute_grad", tensorflow, ("tf.recompute_grad",), "X"),
        ("keras.remat", tensorflow, ("keras.remat",), "P"),
        ("PyTorch budget, with its backend's cost", pytorch, ("budget",), "^--"),
        ("PyTorch checkpoint", pytorch, ("checkpoint",), "v"),
    ]
    names = list(dict.fromkeys(row["model"] for row in tensorflow))
    for ax, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        for label, rows, prefixes, style in series:
            own = [r for r in rows if r["model"] == name and r["gradients"].startswith(prefixes)]
            if points := sorted((1 / row["less by"], row["time"]) for row in own):
                ax.plot(*zip(*points, strict=True), style, label=label)
        ax.set(title=name, xlabel="peak, as a share of the framework's plain step", xlim=0)
        ax.set(ylabel="time over the plain step's")
    figure.legend(*ax.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=100)
