"""Runs examples/finetune/lora_with_trl.py with `parallelize`, and as stock under DDP and FSDP2.

    python experiments/benchmarks/trainer_speed.py [--model NAME] [--steps N] [--rounds N]

Each contender is a whole launch on 2 CPU ranks of one thread, in float32, and they take turns.
The start is the time from the built trainer to the end of its first step, less one steady step. A
step's time is the median of the later ones, and all contenders see the same batches. The peers run
without activation checkpointing and without a search for unused parameters, which is faster.
Trainer has FSDP2 only on GPUs, so here `fully_shard` is applied to each layer by hand.
"""

import argparse
import json
import os
import runpy
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest import mock

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "examples" / "finetune" / "lora_with_trl.py"


def with_fsdp2(trainer: Any) -> None:
    from torch.distributed.fsdp import fully_shard

    for layer in trainer.model.get_base_model().base_model.layers:
        fully_shard(layer, reshard_after_forward=False)
    trainer.model._is_accelerate_prepared = True


def on_each_rank(contender: str, result: Path) -> None:
    import transformers

    import shardtune

    prepare = {"ddp": lambda trainer: None, "fsdp2": with_fsdp2}.get(
        contender, shardtune.parallelize
    )
    times: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            times.append(time.perf_counter())

    def in_place_of_parallelize(trainer: Any) -> None:
        trainer.add_callback(Clock())
        trainer.save_model = lambda: None
        times.append(time.perf_counter())
        prepare(trainer)

    with mock.patch.object(shardtune, "parallelize", in_place_of_parallelize):
        log = runpy.run_path(str(SCRIPT))["trainer"].state.log_history
    if os.environ["RANK"] == "0":
        first, *steps = (end - start for start, end in pairwise(times))
        rows = [entry for entry in log if "loss" in entry]
        tokens = [new["num_tokens"] - old["num_tokens"] for old, new in pairwise(rows)]
        step = statistics.median(steps)
        rate = statistics.median(
            count / seconds for count, seconds in zip(tokens, steps, strict=True)
        )
        figures = {"start": first - step, "step": step, "rate": rate, "loss": rows[-1]["loss"]}
        result.write_text(json.dumps(figures))


def launch(contender: str, options: argparse.Namespace, cache: Path) -> dict[str, float]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    result = cache / "result.json"
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    script = [f"--model={options.model}", f"--text={ROOT / 'docs/reference/parallelize.md'}"]
    script += [
        f"--max_steps={options.steps}",
        "--per_device_train_batch_size=2",
        "--max_length=128",
    ]
    script += ["--use_cpu", "--bf16=false", "--activation_checkpointing=false", "--logging_steps=1"]
    script += ["--ddp_find_unused_parameters=false"]
    script += ["--save_strategy=no", f"--output_dir={cache / 'out'}", "--disable_tqdm=true"]
    variables = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "XDG_CACHE_HOME": str(cache)}
    variables |= {"CONTENDER": contender, "RESULT": str(result), "HF_HUB_DISABLE_TELEMETRY": "1"}
    variables["HF_HOME"] = os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
    command = [sys.executable, *torchrun, f"--master-port={port}", "--", __file__, *script]
    subprocess.run(command, env=os.environ | variables, check=True, stdout=subprocess.DEVNULL)
    return json.loads(result.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    runs: dict[str, list[dict[str, float]]] = {}
    for _ in range(options.rounds):
        with tempfile.TemporaryDirectory() as cache:
            for contender in ("first start", "ddp", "later start", "fsdp2"):
                runs.setdefault(contender, []).append(launch(contender, options, Path(cache)))
    medians = {
        name: {key: statistics.median(run[key] for run in each) for key in each[0]}
        for name, each in runs.items()
    }
    peer = max((medians["ddp"], medians["fsdp2"]), key=lambda figures: figures["rate"])
    print("contender     start, s  added steps  tokens/s  time over the faster peer's  last loss")
    for name, x in medians.items():
        added = (x["start"] - peer["start"]) / peer["step"]
        print(
            f"{name:12} {x['start']:9.1f} {added:12.1f} {x['rate']:9.1f} "
            f"{peer['rate'] / x['rate']:28.2f} {x['loss']:10.4f}"
        )


if __name__ == "__main__":
    if "CONTENDER" in os.environ:
        on_each_rank(os.environ["CONTENDER"], Path(os.environ["RESULT"]))
    else:
        main()
