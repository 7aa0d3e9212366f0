"""Checks that a fine-tune which stops on 2 ranks continues on 3 with the losses of an unbroken run.

    python tests/slow/test_finetune_resume.py [options of finetune.py]

It fine-tunes distilgpt2, with dropout on, for 20 steps and 5 more.
"""

import json
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

SCRIPT = Path(__file__).with_name("finetune.py")
STOP, END = 20, 25
TOLERANCE = 1e-4


def losses(folder: Path, ranks: int, steps: int) -> dict[int, float]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    launch += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    options = [f"--run=run{ranks}", f"--steps={steps}", f"--checkpoint-every={STOP}"]
    command = [sys.executable, *launch, "--", SCRIPT, "train", *options, *sys.argv[1:]]
    lines = subprocess.check_output(command, cwd=folder, text=True).splitlines()
    steps_taken = [json.loads(line) for line in lines if line.startswith("{")]
    return {each["step"]: each["loss"] for each in steps_taken}


def main() -> int:
    folder = Path(tempfile.mkdtemp(prefix="shardtune-resume-"))
    try:
        for ranks in (2, 3):
            options = [f"--devices={ranks}", f"--run=run{ranks}", "--predict-only", *sys.argv[1:]]
            subprocess.run([sys.executable, SCRIPT, "search", *options], cwd=folder, check=True)
        unbroken = losses(folder, 2, END)  # its last checkpoint is that of step STOP
        continued = losses(folder, 3, END)
    finally:
        shutil.rmtree(folder)
    for step, loss in unbroken.items():
        beside = f"{continued[step]:.6f} on 3 ranks" if step in continued else ""
        print(f"step {step:2}  {loss:.6f}  {beside}")
    worst = max(abs(continued[step] - unbroken[step]) for step in range(STOP + 1, END + 1))
    print(f"The largest difference is {worst:.1e}.")
    return int(min(continued) != STOP + 1 or not worst <= TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
