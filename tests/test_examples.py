"""The examples, run as a user runs them."""

import random
import re

import pytest
import torch
import transformers
from ranks import ROOT, run_script

FINETUNE = ROOT / "examples" / "finetune_gpt2.py"
SIGNAL_RANK_1_IN_STEP_7 = f"""
    import itertools, os, runpy, signal, torch
    steps = itertools.count(1)

    def hook(module, *_):
        if type(module).__name__ == "GPT2LMHeadModel" and next(steps) == 7:
            signal.raise_signal(signal.SIGTERM)

    if os.environ["RANK"] == "1":
        torch.nn.modules.module.register_module_forward_hook(hook)
    runpy.run_path({str(FINETUNE)!r}, run_name="__main__")
"""


def test_digits_learns():
    done = run_script(ROOT / "examples" / "digits.py", 2)
    assert done.returncode == 0, done.stdout + done.stderr
    [accuracy] = re.findall(r"held-out accuracy (\S+)", done.stdout)
    assert float(accuracy) > 0.95
    assert done.stdout.count("100%") == 1


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """A text of shuffled words, and a GPT-2 with dropout that has one token a letter."""
    folder = tmp_path_factory.mktemp("inputs")
    letters = {letter: index for index, letter in enumerate("abcdefghijklmnopqrstuvwxyzĠ")}
    transformers.GPT2Tokenizer(vocab=letters, merges=[]).save_pretrained(folder / "model")
    config = transformers.GPT2Config(
        vocab_size=32,
        n_positions=16,
        n_embd=16,
        n_layer=1,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
    )
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder / "model")
    words = random.Random(0).choices(["push", "pull", "credit", "gradient"], k=500)
    (folder / "text.txt").write_text(" ".join(words))
    return folder


def arguments(inputs, output, text="text.txt"):
    flags = ["--model", inputs / "model", "--output", output, "--steps", 60]
    return [inputs / text, *flags, "--context", 16, "--lr", 0.01]


def test_finetuning_stopped_on_one_rank_resumes_to_the_same_bits(inputs, tmp_path):
    whole = run_script(FINETUNE, 2, args=arguments(inputs, tmp_path / "whole"))
    assert whole.returncode == 0, whole.stdout + whole.stderr
    first, last = map(float, re.search(r"loss (\S+) to (\S+)\.", whole.stdout).groups())
    assert last < first / 2

    broken = arguments(inputs, tmp_path / "broken")
    stopped = run_script(SIGNAL_RANK_1_IN_STEP_7, 2, args=broken)
    assert stopped.returncode == 0, stopped.stdout + stopped.stderr
    assert "Stopped after step 8." in stopped.stdout  # the vote of step 7 was over

    resumed = run_script(FINETUNE, 2, args=broken)
    assert resumed.returncode == 0, resumed.stdout + resumed.stderr
    assert "Resuming after step 8." in resumed.stdout
    weights = [(tmp_path / run / "model.safetensors").read_bytes() for run in ("whole", "broken")]
    assert weights[0] == weights[1]


@pytest.mark.parametrize(
    ("content", "complaint"), [(None, "No such file"), (b"push pull", "too short: it has 9 tokens")]
)
def test_finetuning_names_an_unusable_text(inputs, tmp_path, content, complaint):
    text = tmp_path / "mine.txt"
    if content:
        text.write_bytes(content)
    done = run_script(FINETUNE, None, args=arguments(inputs, tmp_path / "out", text))
    assert done.returncode == 1
    assert str(text) in done.stderr and complaint in done.stderr
    assert "Traceback" not in done.stderr
