"""Two ways to start a script of the manual, and the tiny model that stands in for the Hub's."""

import io
import os
import runpy
import subprocess
import sys
from contextlib import chdir, redirect_stdout
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from tokenizers import ByteLevelBPETokenizer

from tests.cluster.support import free_port
from tests.manual.blocks import ROOT
from tests.support import simulated_gpu
from tests.support.frameworks import as_under_torchrun

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_END = "<|endoftext|>"


def make_stand_in():
    """A folder that has the model's name, and a cache of the Hub that leads to it."""
    inner = ByteLevelBPETokenizer()
    inner.train_from_iterator(["The square is"], 270, special_tokens=[_END], show_progress=False)
    special = dict.fromkeys(("eos_token", "pad_token"), _END)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special)
    tokenizer.save_pretrained(MODEL)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    sizes |= {"vocab_size": len(tokenizer), "num_hidden_layers": 1, "tie_word_embeddings": True}
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).save_pretrained(MODEL)
    cached, commit = Path("hub", f"models--{MODEL.replace('/', '--')}"), "0" * 40
    for folder in ("refs", "snapshots"):
        (cached / folder).mkdir(parents=True)
    (cached / "refs/main").write_text(commit)
    (cached / "snapshots" / commit).symlink_to(Path(MODEL).absolute())


def _as_a_rank(folder, script, *arguments):
    with (
        chdir(folder),
        as_under_torchrun(folder / "cache"),
        mock.patch.multiple(
            dist, init_process_group=mock.Mock(), destroy_process_group=mock.Mock()
        ),
        mock.patch.object(sys, "argv", [script, *arguments]),
        redirect_stdout(io.StringIO()) as printed,
    ):
        runpy.run_path(script, run_name="__main__")
    return printed.getvalue()


def on_shared_ranks(ranks, count, *program):
    """The ranks have done their imports and have a process group, which saves most of the time."""
    printed = ranks.run(count, _as_a_rank, Path.cwd(), *program)
    assert all(isinstance(each, str) for each in printed), printed
    return "".join(printed)


def under_torchrun(count, *program, on_simulated_gpus=False):
    launch = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}"]
    launch += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    variables = os.environ | dict.fromkeys(("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE"), "1")
    variables |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo")
    variables |= {"HF_HOME": str(Path.cwd()), "HF_HUB_CACHE": str(Path("hub").absolute())}
    if on_simulated_gpus:
        simulated_gpu.build()
        variables["PYTHONPATH"] = str(ROOT)
        launch += ["-m", "tests.support.simulated_gpu"]
    done = subprocess.run([*launch, *program], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    assert "The run is in" in done.stderr
    return done.stdout
