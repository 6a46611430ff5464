"""Fine-tunes GPT-2 on a text file, and compares a training step with a plain one."""

import argparse
import itertools
import statistics
import time
from pathlib import Path
from typing import Any

import counting  # isort: skip

import gpt2
import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from tokenizers import Tokenizer
from tqdm import trange

import memory_saving_gradients as msg

Ids = NDArray[np.int32]

PROMPT_WORDS, SAMPLE_TOKENS = 6, 32
SCORED_WINDOWS = 4


def parse_arguments() -> tuple[argparse.ArgumentParser, argparse.Namespace]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--text", type=Path, required=True, help="a UTF-8 text file")
    add("--model", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder")
    add("--steps", type=int, default=20, help="training steps")
    add("--batch-size", type=int, default=2, help="windows of text in a step")
    add("--length", type=int, default=256, help="tokens in a window")
    add("--learning-rate", type=float, default=5e-5, help="Adam's")
    add("--memory-budget", help='such as 0.3 or "2GiB"; 1 is plain; without it, the lowest peak')
    add("--output", type=Path, help="a folder for the tuned model; without it, a new tuned-gpt2-N")
    options = parser.parse_args()
    if min(options.steps, options.batch_size, options.length) < 1:
        parser.error("--steps, --batch-size and --length must be at least 1")
    if not 0 < options.learning_rate < 1:
        parser.error("--learning-rate must lie between 0 and 1")
    return parser, options


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}. Pass a text file.") from error
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 at byte {error.start}. Save it as UTF-8.") from error
    if not text.strip():
        raise ValueError(f"{path} is empty. Pass a file with the text to train on.")
    return text


def read_tokenizer(source: str) -> Tokenizer:
    path = gpt2.fetch(source, gpt2.TOKENIZER)
    try:
        return Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises no narrower kind.
        raise ValueError(f"{path} is not a tokenizer ({error}). Download it again.") from error


def check_length(length: int, ids: Ids, positions: int) -> None:
    if length > positions:
        raise ValueError(f"This model reads at most {positions} tokens. Lower --length.")
    if len(ids) <= length:
        raise ValueError(
            f"The text is too short: it has {len(ids)} tokens, and --length {length} needs "
            f"{length + 1}. Pass a longer text, or lower --length."
        )


def output_folder(given: Path | None) -> Path:
    """Made before training, so that a bad path costs no work."""
    numbered = (Path(f"tuned-gpt2-{number}") for number in itertools.count(1))
    folder = given or next(path for path in numbered if not any(path.glob("*")))
    if taken := [file for file in gpt2.FILES if (folder / file).exists()]:
        raise ValueError(f"{folder} already holds a {taken[0]}. Pass another --output.")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def windows(ids: Ids, starts: Any, length: int) -> tuple[Ids, Ids]:
    """Runs of tokens, and their successors."""
    rows = ids[np.add.outer(starts, np.arange(length + 1))]
    return rows[:, :-1], rows[:, 1:]


def sample(model: gpt2.GPT2, tokenizer: Tokenizer, text: str) -> str:
    """Continues the text's first words, drawing each token from the 40 likeliest."""
    spec, reach = tf.TensorSpec((1, None), tf.int32), model.positions.shape[0]
    last_logits = tf.function(lambda ids: model(ids)[0, -1], input_signature=[spec])
    prompt = " ".join(text.split()[:PROMPT_WORDS])
    ids, rng = tokenizer.encode(prompt[:80]).ids, np.random.default_rng(0)
    for _ in range(SAMPLE_TOKENS):
        logits = last_logits([ids[-reach:]]).numpy()
        likeliest = np.argsort(logits)[-40:]
        ids.append(int(likeliest[np.argmax(logits[likeliest] + rng.gumbel(size=len(likeliest)))]))
    return str(tokenizer.decode(ids))


def measured_step(
    model: gpt2.GPT2, batch: tuple[Ids, Ids], device: str
) -> tuple[float, int, float]:
    """Trains on a batch. Returns the loss, the working memory and the seconds."""
    model.reset_metrics()
    peak, start = counting.meter(device), time.perf_counter()
    loss = float(model.train_on_batch(*batch))
    return loss, peak(), time.perf_counter() - start


def summary(name: str, steps: list[tuple[float, int, float]]) -> str:
    """Leaves out the first step, which traces the graph and makes the optimizer's state."""
    _, peaks, seconds = zip(*steps[1:], strict=True)
    return f"{name:<12}{max(peaks) / 2**20:>10.1f} MiB{statistics.median(seconds):>10.2f} s"


def fine_tune(options: argparse.Namespace) -> None:
    text, config = read_text(options.text), gpt2.read_config(options.model)
    tokenizer, length = read_tokenizer(options.model), options.length
    ids = np.array(tokenizer.encode(text).ids, np.int32)
    check_length(length, ids, config.get("n_positions", length))

    device, rng = counting.reserve(), np.random.default_rng(0)
    keras.utils.set_random_seed(0)
    model = gpt2.load(options.model)
    model.compile(
        keras.optimizers.Adam(options.learning_rate),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    )
    msg.enable(model, memory_budget=options.memory_budget)
    folder = output_folder(options.output)

    def train() -> tuple[float, int, float]:
        starts = rng.integers(len(ids) - length, size=options.batch_size)
        return measured_step(model, windows(ids, starts, length), device)

    scored = windows(ids, np.linspace(0, len(ids) - length - 1, SCORED_WINDOWS, dtype=int), length)
    print(f"Loss before: {model.evaluate(*scored, batch_size=1, verbose=0):.4f}", flush=True)
    steps = []
    for _ in (bar := trange(options.steps, desc="training")):
        steps.append(train())
        bar.set_postfix(loss=f"{steps[-1][0]:.4f}")
    gpt2.save(model, options.model, folder)
    print(f"Loss after: {model.evaluate(*scored, batch_size=1, verbose=0):.4f}")
    print(f"Saved in {folder}. Pass that as --model to go on from it.")
    print(f"Sample: {sample(model, tokenizer, text)!r}\n")

    # The model is saved, so the steps below are free to change it.
    print(f"{'gradients':<12}{'peak memory':>14}{'step time':>12}")
    print(summary("rewritten", steps if steps[1:] else [*steps, train()]), flush=True)
    msg.disable(model)
    try:
        print(summary("plain", [train() for _ in range(3)]))
    except tf.errors.ResourceExhaustedError:
        print(f"{'plain':<12}{'out of memory':>14}")


def main() -> None:
    parser, options = parse_arguments()
    try:
        fine_tune(options)
    except (OSError, ValueError) as error:
        parser.exit(2, f"{error}\n")
    except tf.errors.ResourceExhaustedError:
        parser.exit(1, "Out of memory. Lower --memory-budget, --batch-size or --length.\n")


if __name__ == "__main__":
    main()
