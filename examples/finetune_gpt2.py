"""Fine-tunes GPT-2 on a text file, and compares a training step with a plain one."""

import argparse
import statistics
import time
from pathlib import Path

import counting  # isort: skip

import gpt2
import keras
import numpy as np
import tensorflow as tf
import tuning
from tokenizers import Tokenizer
from tqdm import trange
from tuning import Ids

import memory_saving_gradients as msg

PROMPT_WORDS, SAMPLE_TOKENS = 6, 32


def make_parser() -> argparse.ArgumentParser:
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
    return parser


def read_tokenizer(source: str) -> Tokenizer:
    path = gpt2.fetch(source, gpt2.TOKENIZER)
    try:
        return Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises no narrower kind.
        raise ValueError(f"{path} is not a tokenizer ({error}). Download it again.") from error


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
    text, config = tuning.read_text(options.text), gpt2.read_config(options.model)
    tokenizer, length = read_tokenizer(options.model), options.length
    ids = np.array(tokenizer.encode(text).ids, np.int32)
    if length > (positions := config.get("n_positions", length)):
        raise ValueError(f"This model reads at most {positions} tokens. Lower --length.")
    tuning.check_length(length, ids)

    device, rng = counting.reserve(), np.random.default_rng(0)
    keras.utils.set_random_seed(0)
    model = gpt2.load(options.model)
    model.compile(
        keras.optimizers.Adam(options.learning_rate),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    )
    msg.enable(model, memory_budget=options.memory_budget)
    folder = tuning.output_folder(options.output, "tuned-gpt2", gpt2.FILES)

    def train() -> tuple[float, int, float]:
        starts = rng.integers(len(ids) - length, size=options.batch_size)
        return measured_step(model, tuning.windows(ids, starts, length), device)

    scored = tuning.scored_windows(ids, length)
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
    tuning.run(make_parser(), fine_tune, "--memory-budget, --batch-size or --length")


if __name__ == "__main__":
    main()
