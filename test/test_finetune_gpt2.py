"""The GPT-2 example, on a small model in the published format and on the published distilgpt2."""

import json
import re
import shutil
import sys

import finetune_gpt2
import gpt2
import numpy as np
import pytest
import safetensors.numpy
import tokenizers
import tuning
from support import documented

from benchmarks.measure import device

CONFIG = {
    "model_type": "gpt2",
    "vocab_size": 256,
    "n_positions": 256,
    "n_embd": 32,
    "n_head": 8,
    "n_layer": 4,
    "layer_norm_epsilon": 1e-5,
    **dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.1),
}
TEXT = "One line saves memory.\n" * 40


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A random model over single bytes."""
    source, folder = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("small")
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.ByteLevelBPETokenizer({c: i for i, c in enumerate(alphabet)}, [])
    tokenizer.save(str(source / gpt2.TOKENIZER))
    (source / gpt2.CONFIG).write_text(json.dumps(CONFIG))
    model, rng = gpt2.GPT2(CONFIG), np.random.default_rng(0)
    for variable in model.weights:
        variable.assign_add(rng.normal(scale=0.1, size=variable.shape).astype("f4"))
    gpt2.save(model, str(source), folder)
    return folder


@pytest.fixture(autouse=True)
def memory_is_reserved_already(monkeypatch):
    monkeypatch.setattr(finetune_gpt2.counting, "reserve", device)


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "text.txt").write_text(TEXT)
    return path


def numbers(output, label):
    return [float(n) for n in re.findall(rf"{label}:? +([\d.]+)", output)]


def test_transformers_computes_the_same_from_the_saved_weights(small):
    import transformers

    # Its from_pretrained cannot walk a file opened by a recent safetensors.
    theirs = transformers.TFGPT2LMHeadModel(transformers.GPT2Config.from_pretrained(small))
    stored = safetensors.numpy.load_file(small / gpt2.WEIGHTS)
    transformers.modeling_tf_pytorch_utils.load_pytorch_state_dict_in_tf2_model(theirs, stored)
    ids = np.arange(40, dtype=np.int32).reshape(2, 20)
    np.testing.assert_allclose(gpt2.load(str(small))(ids), theirs(ids).logits, atol=1e-4)


@pytest.mark.slow
def test_the_published_weights_predict_english():
    name = "distilbert/distilgpt2"
    try:
        tokenizer = finetune_gpt2.read_tokenizer(name)
    except ValueError:
        pytest.skip("Hugging Face cannot be reached.")
    ids = tokenizer.encode("He was the first President of the United").ids
    assert tokenizer.decode([np.argmax(gpt2.load(name)(np.array([ids]))[0, -1])]) == " States"


@pytest.mark.slow
def test_it_learns_in_less_memory_with_the_plain_losses(small, text, tmp_path, monkeypatch, capsys):
    flags = ["--model", small, "--text", text, "--steps=6", "--learning-rate=0.01"]
    start = "python examples/finetune_gpt2.py --model distilbert/distilgpt2"
    done = documented(start, *flags, "--output", tmp_path / "tuned")
    before, after = numbers(done.stdout, "Loss (?:before|after)")
    assert after < 0.8 * before and "One line saves" in done.stdout and "6/6" in done.stderr
    assert numbers(done.stdout, "plain")[0] > 2 * numbers(done.stdout, "rewritten")[0]

    monkeypatch.chdir(tmp_path)
    shutil.copytree(small, "tuned-gpt2-1")
    monkeypatch.setattr(sys, "argv", ["", *map(str, flags), "--memory-budget=1"])
    finetune_gpt2.main()
    plain = numbers(capsys.readouterr().out, "Loss (?:before|after)")
    assert plain == pytest.approx([before, after], abs=2e-3)
    ids = np.arange(20)[None]
    ours, stock, first = (gpt2.load(str(path))(ids) for path in ("tuned", "tuned-gpt2-2", small))
    assert np.abs(ours - stock).max() < 0.01 * np.abs(ours - first).max()


@pytest.mark.slow
def test_it_trains_under_a_cap_that_plain_training_cannot_meet(small, text, tmp_path):
    flags = "--model", small, "--text", text, "--output", tmp_path, "--length=256", "--steps=1"
    start = "TF_CPU_BFC_MEM_LIMIT_IN_MB=4096 python examples/finetune_gpt2.py"
    output = documented(start, *flags, TF_CPU_BFC_MEM_LIMIT_IN_MB="36").stdout
    assert re.search(r"plain +out of memory", output) and numbers(output, "rewritten")[0] < 36


@pytest.mark.parametrize("encoded", [TEXT.encode("utf-8-sig"), TEXT.replace("\n", "\r\n").encode()])
def test_a_text_from_windows_reads_the_same(text, encoded):
    text.write_bytes(encoded)
    assert tuning.read_text(text) == TEXT


@pytest.mark.parametrize(
    ("files", "flags", "message"),
    [
        ({"text.txt": b" \n"}, [], "text.txt is empty"),
        ({"text.txt": b"Short."}, [], "has 6 tokens, and --length 256 needs 257"),
        ({"text.txt": TEXT.encode("utf-16")}, [], "not UTF-8"),
        ({}, ["--text=missing.txt"], "Cannot read missing.txt"),
        ({}, ["--length=257"], "at most 256 tokens"),
        ({}, ["--steps=0"], "at least 1"),
        ({}, ["--memory-budget=50"], "not a budget"),
        ({}, ["--model=no/such/model"], "'no/such/model' is not a folder.*distilgpt2"),
        ({}, ["--model=."], "has no config.json"),
        ({}, ["--output=model"], "already holds"),
        ({"model/config.json": b'{"model_type": "bert"}'}, [], "model_type='bert'"),
        ({"model/config.json": b'{"model_type": "gpt2"}'}, [], "lacks 'vocab_size'"),
        ({"model/config.json": b"<html>"}, [], "not JSON"),
        ({"model/config.json": b"[]"}, [], "model_type=None"),
        ({"model/tokenizer.json": b"{}"}, [], "not a tokenizer"),
        ({"model/model.safetensors": b"\0" * 20}, [], "cut off"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(
    small, text, tmp_path, monkeypatch, capsys, files, flags, message
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(small, "model")
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    monkeypatch.setattr(sys, "argv", ["", "--model=model", "--text=text.txt", *flags])
    with pytest.raises(SystemExit, match="2"):
        finetune_gpt2.main()
    assert re.search(message, capsys.readouterr().err)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "text.txt"]
