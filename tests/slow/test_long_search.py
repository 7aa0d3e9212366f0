"""A long search leaks neither memory nor open files, in the driver or the devices."""

import subprocess
import sys

import pandas as pd
import psutil

TRIALS = 500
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


def test_memory_and_open_files_stay_flat(tmp_path):
    options = f"--devices 2 --dim width=32 --dim hidden=64 --sampler random --trials {TRIALS}"
    command = [sys.executable, "-m", "shardtune", "search", "mlp", *options.split()]
    samples = []
    with subprocess.Popen([*command, "--out", tmp_path], stderr=subprocess.PIPE, text=True) as run:
        for line in run.stderr:
            if not line.startswith("trial "):
                print(line, end="", file=sys.stderr)
            elif len(samples) < TRIALS - 1:  # After the last trial, the devices are ending.
                samples.append(usage(psutil.Process(run.pid)))
    assert run.returncode == 0 and len(samples) == TRIALS - 1
    frame = pd.DataFrame(samples)
    fifths = frame.groupby(frame.index * 5 // TRIALS).median()
    for name, early in fifths.iloc[1].items():
        limit = early * _GROWTH if "MiB" in name else early + _MORE_FILES
        assert 0 < fifths[name].iloc[-1] <= limit, fifths
