"""Times a CNN on one large image, on two devices beside one, in turns.

    python experiments/benchmarks/large_image.py [--pixels 512] [--trials 6]

The CNN is the small U-Net of `onnx_exports.py`. With one image there is no batch to split.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from harness import benchmarking, in_turns, plan_timer, stored_plan

import shardtune
from experiments.accuracy.onnx_exports import UNet
from shardtune.training.devices import start_group


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pixels", type=int, default=512)
    parser.add_argument("--trials", type=int, default=6)
    arguments = parser.parse_args()
    inputs = {"pixel_values": torch.randn(1, 3, arguments.pixels, arguments.pixels)}
    with benchmarking(), tempfile.TemporaryDirectory() as folder:
        model, out = Path(folder, "unet.onnx"), Path(folder, "run")
        torch.onnx.export(UNet().eval(), (), model, kwargs=inputs, verbose=False)
        run = shardtune.search(model, 2, out=out, trials=arguments.trials)
        print(run.results[["origin", "status", "step_ms", "comm_bytes", "all_to_all_v"]])
        plans = {"one device": stored_plan(out, 0), "best": stored_plan(out)}
        with start_group(2, None, "auto") as group:
            timers = {name: plan_timer(group, plan) for name, plan in plans.items()}
            one, two = in_turns(timers, rounds=6, steps=3).values()
    print(f"one device {one * 1e3:.0f} ms, two {two * 1e3:.0f} ms: {one / two:.2f} times as fast")


if __name__ == "__main__":
    main()
