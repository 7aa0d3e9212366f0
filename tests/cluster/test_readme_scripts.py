"""The README's PyTorch scripts run word for word under torchrun.

Folders with the models' names stand in for the Hugging Face Hub. They hold tiny models, and a
byte-level tokenizer like GPT-2's that is trained here.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from tokenizers import ByteLevelBPETokenizer

from tests.cluster.support import free_port
from tests.support import simulated_gpu

README = (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8")
LINES = [line for line in README.splitlines() if len(line.split()) > 3][:21]
END = "<|endoftext|>"


def run_script(words, name, make_model, on_simulated_gpus=False):
    inner = ByteLevelBPETokenizer()
    inner.train_from_iterator(LINES, 300, special_tokens=[END], show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token=END)
    tokenizer.save_pretrained(name)
    make_model(len(tokenizer)).save_pretrained(name)
    Path("train.txt").write_text("\n".join(LINES), encoding="utf-8")
    [script] = [each for each in re.findall(r"```python\n(.*?)```", README, re.S) if words in each]
    Path("train.py").write_text(script, encoding="utf-8")
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    offline = dict.fromkeys(
        ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"), "1"
    )
    variables = os.environ | offline | {"GLOO_SOCKET_IFNAME": "lo", "HF_HOME": str(Path.cwd())}
    variables["NCCL_SOCKET_IFNAME"] = "lo"
    if on_simulated_gpus:
        simulated_gpu.build()
        variables["PYTHONPATH"] = str(Path(__file__).parents[2])
        launch += ["-m"]
    program = ["tests.support.simulated_gpu", "train.py"] if on_simulated_gpus else ["train.py"]
    command = [sys.executable, *launch, f"--master-port={free_port()}", *program]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-4000:]
    assert "shardtune: " in done.stderr


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("on_simulated_gpus", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_own_loop_trains_a_model_that_transformers_loads(on_simulated_gpus):
    def gpt2(words):
        sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=words, **sizes))

    run_script("DistributedSampler", "distilbert/distilgpt2", gpt2, on_simulated_gpus)
    load = transformers.AutoModelForCausalLM.from_pretrained
    before, after = (load(folder).state_dict() for folder in ("distilbert/distilgpt2", "tuned"))
    for name, old in before.items():  # Three steps of AdamW move a weight by up to its rate each.
        assert 0 < (after[name] - old).abs().max() < 4 * 5e-5, name


def test_the_trainer_writes_an_adapter_that_peft_loads():
    def llama(words):
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=words, num_hidden_layers=1, **sizes)
        return transformers.LlamaForCausalLM(config)

    run_script("SFTTrainer", "HuggingFaceTB/SmolLM2-135M-Instruct", llama)
    model = peft.AutoPeftModelForCausalLM.from_pretrained("adapter")
    learned = [x for name, x in model.named_parameters() if "lora_B" in name]
    assert learned and all(torch.count_nonzero(x) for x in learned)
