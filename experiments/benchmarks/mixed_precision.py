"""Memory, traffic and time of a training step in float32 and in bfloat16.

    python experiments/benchmarks/mixed_precision.py llama --dim sequence=256
    python experiments/benchmarks/mixed_precision.py gpt --dim vocab=32000 --dim width=64 \
        --dtype float32

The second shows what the cross-entropy costs: its logits are far larger than everything else.
"""

import argparse
import tempfile

import pandas as pd

import shardtune

COLUMNS = [
    "origin",
    "status",
    "peak_bytes",
    "predicted_peak_bytes",
    "comm_bytes",
    "step_ms",
    "max_error",
    "precision_error",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--dim", action="append", default=[], metavar="NAME=SIZE")
    parser.add_argument("--dtype", action="append", choices=["float32", "bfloat16"])
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--trials", type=int, default=3)
    parser.add_argument("--optimizer", default="adamw")
    args = parser.parse_args()
    dims = {name: int(size) for name, size in (each.split("=") for each in args.dim)}
    options = {"dims": dims, "train": True, "optimizer": args.optimizer, "trials": args.trials}
    frames = {}
    for dtype in args.dtype or ("float32", "bfloat16"):
        with tempfile.TemporaryDirectory() as folder:
            run = shardtune.search(args.model, args.devices, out=folder, dtype=dtype, **options)
            frames[dtype] = run.results.reindex(columns=COLUMNS)
    print(pd.concat(frames).to_string())


if __name__ == "__main__":
    main()
