"""The processor time of whole predicted searches, beside another checkout's and each other.

    python experiments/benchmarks/scale/planning_scale.py [--old CHECKOUT] [--only REGEX]

The old search is stopped once it has taken so long that the target is met, so its time is then a
lower bound. That keeps the whole benchmark to about eight minutes.
"""

import argparse
import json
import os
import re
import resource
import subprocess
import sys
import tempfile
from math import ceil
from pathlib import Path

CHECKOUT = Path(__file__).parents[3]
_TRAINING = "--train --optimizer adamw --dtype bfloat16 --predict-only"
_LLAMA = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14_336}
_LLAMA |= {"num_attention_heads": 32, "num_hidden_layers": 32, "vocab_size": 128_256}
_QWEN = {"model_type": "qwen3", "hidden_size": 5120, "intermediate_size": 25_600, "head_dim": 128}
_QWEN |= {"num_attention_heads": 64, "num_hidden_layers": 64, "vocab_size": 151_936}
_DENSE = {"8b": _LLAMA, "32b": _QWEN, "8b-deep": _LLAMA | {"num_hidden_layers": 320}}
CONFIGS = {name: sizes | {"num_key_value_heads": 8} for name, sizes in _DENSE.items()}
CONFIGS["deepseek-v3"] = {"model_type": "deepseek_v3"}  # The class has its sizes as defaults.
_HF_8B = "--cluster h100:1x8 --dim batch=128 --dim sequence=8192"
_LARGEST = "llama3-405b --cluster h100:2048x8"
AGAINST_OLD = {
    "llama3-8b --cluster h100:8x8": 0.2,
    _LARGEST: 0.15,
    f"hf:8b {_HF_8B}": 0.3,
    "hf:32b --cluster h100:4x8 --dim batch=256 --dim sequence=4096": 0.3,
}
"""Each search, with the most that it may take of the old one's time."""
_ROOM = "--memory-limit 711GiB"
"""A model of ten times the layers gets ten times the memory, so that the searches are alike."""
_DEEPSEEK = "hf:deepseek-v3 --cluster h100:128x8 --dim batch=8192 --dim sequence=4096"
AGAINST_OWN = {
    "llama3-8b --cluster h100:8x8": (f"llama3-8b --cluster h100:8x8 --dim layers=320 {_ROOM}", 1.5),
    f"hf:8b {_HF_8B}": (f"hf:8b-deep {_HF_8B} {_ROOM}", 1.5),
    _LARGEST: (_DEEPSEEK, 2),
}
"""For some searches, another one and the most that it may take of their time."""


def seconds_of(search: str, checkout: Path, folder: Path, most: float = 3600) -> tuple[float, bool]:
    """User and system time, and whether the search was stopped at `most`."""

    def limit() -> None:
        resource.setrlimit(resource.RLIMIT_CPU, (ceil(most), ceil(most)))

    out = tempfile.mkdtemp(dir=folder)
    command = [sys.executable, "-m", "shardtune", "search", *f"{search} {_TRAINING}".split()]
    environment = os.environ | {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1"}
    before = os.times()
    ended = subprocess.run(
        [*command, "--out", out], cwd=folder, env=environment, preexec_fn=limit, capture_output=True
    )
    if ended.returncode > 0:
        sys.exit(f"{search} failed in {checkout}:\n{ended.stderr.decode()}")
    after = os.times()
    spent = after.children_user - before.children_user
    return spent + after.children_system - before.children_system, ended.returncode < 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--old", type=Path, help="a checkout of the release to compare with")
    parser.add_argument("--only", default="", help="a regular expression for the searches")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for model, config in CONFIGS.items():
            (folder / model).mkdir()
            shared = {"max_position_embeddings": 131_072}
            (folder / model / "config.json").write_text(json.dumps(config | shared))
        for search, target in AGAINST_OLD.items():
            if not re.search(arguments.only, search):
                continue
            own, _ = seconds_of(search, CHECKOUT, folder)
            print(f"{search}: {own:.1f} s", flush=True)
            if arguments.old:
                old, is_cut = seconds_of(
                    search, arguments.old.absolute(), folder, 1.02 * own / target
                )
                ratio = f"{'at most ' if is_cut else ''}{own / old:.2f}"
                print(f"    {ratio} of the old {old:.0f} s (target {target})", flush=True)
            if search in AGAINST_OWN:
                other, target = AGAINST_OWN[search]
                took, _ = seconds_of(other, CHECKOUT, folder)
                print(
                    f"    {other}: {took:.1f} s, or {took / own:.2f} (target {target})", flush=True
                )


if __name__ == "__main__":
    main()
