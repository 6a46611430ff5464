"""The Llama example, on a small model from a config. `run_all_tests.sh` installs KerasHub."""

import os
import re
import sys
from pathlib import Path

import pytest
from support import ROOT, manual_command, needs_numpy_2, python

PACKAGES = Path(sys.prefix, "llm")
pytestmark = [
    pytest.mark.skipif(not PACKAGES.exists(), reason="KerasHub is not installed."),
    needs_numpy_2,
]
PATH = os.pathsep.join(map(str, (PACKAGES, ROOT / "examples", ROOT, ROOT / "test")))

# One process does it all, since each would have to import KerasHub.
BEFORE = """
import contextlib, runpy, sys
import counting, keras_hub, numpy as np, tokenizers
alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
special = ["<|begin_of_text|>", "<|end_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
vocabulary = {token: number for number, token in enumerate([*alphabet, "ne", *special])}
keras_hub.models.Llama3Tokenizer(vocabulary, ["n e"]).save_to_preset("small")
keras_hub.models.Llama3Backbone(4096, 2, 4, 32, 64, 2).save_to_preset("small")

def run(*flags, documented=DOCUMENTED):
    sys.argv = ["", *documented, "--model=small", "--text=text.txt", "--steps=4", "--length=1024", "--learning-rate=0.02", *flags]
    with contextlib.suppress(SystemExit):
        runpy.run_module("finetune_llama", run_name="__main__")
"""


@pytest.mark.slow
def test_it_learns_in_less_memory_saves_what_kerashub_loads_and_names_mistakes(tmp_path):
    (tmp_path / "text.txt").write_text("One line saves memory.\n" * 80)
    runs = """
run()
run("--model=tuned-llama-1", "--lora-rank=2", documented=CAPPED)
model = keras_hub.models.CausalLM.from_preset("tuned-llama-2")
print("Loaded:", type(model).__name__)
for mistake in ("--length=9999", "--model=.", "--output=small", "--device-memory=0.5", "--lora-rank=-1"):
    run(mistake)
"""
    command = manual_command("python examples/finetune_llama.py")
    capped = manual_command("TF_CPU_BFC_MEM_LIMIT_IN_MB=3072 python examples/finetune_llama.py")
    flags = f"DOCUMENTED, CAPPED = {command.split()[2:]}, {capped.split()[3:]}"
    # Without the cap itself: each run reserves all of it, which a process can do only once.
    done = python("-c", flags + BEFORE + runs, cwd=tmp_path, fresh=True, PYTHONPATH=PATH)
    before, after, loaded, last = map(float, re.findall(r"Loss \w+: ([\d.]+)", done.stdout))
    assert last < loaded == after < 0.8 * before and "Loaded: Llama3CausalLM" in done.stdout
    ours, plain = map(float, re.findall(r"Measured peak: ([\d.]+)", done.stdout))
    assert plain > 3 * ours and "4/4" in done.stdout and "ops chunked" in done.stdout
    for message in ("too short", "cannot load '.'", "already holds", "not a size", "0 or more"):
        assert message in done.stderr
    assert not (tmp_path / "tuned-llama-3").exists()
