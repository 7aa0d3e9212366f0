"""Checks that a long search leaks neither memory nor open files, in the driver or the devices.

python tests/slow/test_long_search.py --trials 500
"""

import argparse
import subprocess
import sys
import tempfile

import pandas as pd
import psutil

_GROWTH = 1.15
"""How much more memory the last fifth of the trials may hold than the second."""
_MORE_FILES = 4


def usage(driver: psutil.Process) -> dict[str, float]:
    devices = [
        p
        for p in driver.children(recursive=True)
        if "DeviceActor" in p.name() + "".join(p.cmdline()[:1])
    ]
    return {
        "driver MiB": driver.memory_info().rss / 2**20,
        "driver files": driver.num_fds(),
        "devices MiB": sum(p.memory_info().rss for p in devices) / 2**20,
        "devices files": sum(p.num_fds() for p in devices),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=500)
    trials = parser.parse_args().trials
    samples = []
    with tempfile.TemporaryDirectory() as out:
        options = f"--devices 2 --dim width=32 --dim hidden=64 --sampler random --trials {trials}"
        command = [sys.executable, "-m", "shardtune", "search", "mlp", *options.split()]
        with subprocess.Popen(
            [*command, "--out", out], stderr=subprocess.PIPE, text=True
        ) as search:
            for line in search.stderr:
                if not line.startswith("trial "):
                    print(line, end="", file=sys.stderr)
                elif len(samples) < trials - 1:  # after the last, the devices are ending
                    samples.append(usage(psutil.Process(search.pid)))
    if search.returncode or len(samples) < trials - 1:
        sys.exit("the search did not finish")
    frame = pd.DataFrame(samples)
    fifths = frame.groupby((frame.index * 5 // trials + 1) * trials // 5).median()
    print(fifths.rename_axis("up to trial").round(1).to_string())
    early, late = fifths.iloc[1], fifths.iloc[-1]
    limits = {n: v * _GROWTH if "MiB" in n else v + _MORE_FILES for n, v in early.items()}
    if growing := [name for name, limit in limits.items() if not 0 < late[name] <= limit]:
        sys.exit(f"not flat: {', '.join(growing)}")


if __name__ == "__main__":
    main()
