"""The example of a fine-tune stops on 2 ranks, and continues on 3 with the same losses."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

from tests.cluster.support import free_port

SCRIPT = Path(__file__).parents[2] / "examples" / "finetune" / "finetune.py"
STOP, END = 20, 25


def save_tiny_model(folder):
    """It has GPT-2's dropout, so every loss depends on the random state too."""
    tokenizer = transformers.ByT5Tokenizer()
    config = transformers.GPT2Config(vocab_size=len(tokenizer), n_embd=32, n_layer=2, n_head=4)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def losses(ranks):
    launch = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    launch += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    options = ["--model=tiny", f"--run=run{ranks}", f"--steps={END}", f"--checkpoint-every={STOP}"]
    command = [sys.executable, *launch, "--", SCRIPT, "train", *options]
    lines = subprocess.check_output(command, text=True).splitlines()
    steps = [json.loads(line) for line in lines if line.startswith("{")]
    return {each["step"]: each["loss"] for each in steps}


def test_it_continues_on_other_ranks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    save_tiny_model("tiny")
    for ranks in (2, 3):
        options = ["--model=tiny", f"--devices={ranks}", f"--run=run{ranks}", "--predict-only"]
        subprocess.run([sys.executable, SCRIPT, "search", *options], check=True)
    unbroken = losses(2)  # Its last checkpoint is that of step STOP.
    wanted = {step: unbroken[step] for step in range(STOP + 1, END + 1)}
    assert losses(3) == pytest.approx(wanted, abs=1e-4)
