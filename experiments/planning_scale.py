"""How long the solver's plan takes for a training step of Llama-3 8B's shape, on absent hardware.

    python experiments/planning_scale.py

Times count from the start of the command, so they include its imports and its two baselines.
After the plan it writes its report.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CLUSTER = Path(__file__).parent / "clusters" / "h100-8x8.toml"
SHAPE = {
    "sequence": 4096,
    "width": 4096,
    "heads": 32,
    "kv_heads": 8,
    "hidden": 14336,
    "vocab": 128256,
}


def plan(layers: int, hosts: int, folder: Path) -> None:
    cluster = folder / "cluster.toml"
    cluster.write_text(re.sub(r"(?m)^hosts = \d+", f"hosts = {hosts}", CLUSTER.read_text()))
    sizes = {**SHAPE, "batch": hosts * 8, "layers": layers}
    command = [sys.executable, "-m", "shardtune", "search", "llama", "--train", "--trials", "3"]
    command += [f"--dim={name}={size}" for name, size in sizes.items()]
    command += ["--optimizer=adamw", "--dtype=bfloat16", "--predict-only", f"--cluster={cluster}"]
    # Deeper models get memory in proportion, so that the problem stays the same.
    command += [f"--memory-limit={80 * layers / 32}GB", f"--out={folder / 'run'}"]
    start = time.perf_counter()
    search = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    log = {line: time.perf_counter() - start for line in search.stderr}
    _, status, usage = os.wait4(search.pid, 0)
    assert status == 0, "".join(log)
    [planned] = [moment for line, moment in log.items() if "solver): predicted" in line]
    seconds, peak = time.perf_counter() - start, usage.ru_maxrss / 1e6
    print(
        f"{layers} layers, {hosts * 8} devices: the plan after {planned:.1f} s, "
        f"the whole command {seconds:.1f} s and {peak:.2f} GB",
        flush=True,
    )


if __name__ == "__main__":
    for layers, hosts in ((32, 8), (32, 128), (320, 8)):
        with tempfile.TemporaryDirectory() as scratch:
            plan(layers, hosts, Path(scratch))
