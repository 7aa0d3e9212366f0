"""Searches and trains models of several GB, and watches the memory of every process.

    python experiments/benchmarks/scale/large_models.py memory --gigabytes 1.6
    python experiments/benchmarks/scale/large_models.py capped --gigabytes 3.2 --cap 2.5
        [--kind safetensors]

`memory` searches a tiny model for the processes' idle size, then one of a tenth of the size, then
the full one. `capped` puts a `ulimit -d` below the weights on every process. It searches, trains
and saves, and then searches with a broken collective. The models are wide and the batch is tiny, so
that nearly all memory is weights. It needs Linux.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import psutil
from onnx import helper

import shardtune
from opgraph.ir.graph import Graph
from opgraph.ir.sources import Seeded, blocks_of
from opgraph.ops.collectives import ALL_REDUCE, REDUCE_SCATTER
from shardtune.cli import main as command_line
from shardtune.common.files import bytes_in, write_atomically
from shardtune.storage.checkpoints.safetensors_file import encoded
from shardtune.trials import loop

DEVICES, BATCH, LAYERS = 4, 4, 12
GB = 1e9


def write_onnx(folder: Path, weight_bytes: float) -> str:
    """A chain of square products, with external data."""
    width = round((weight_bytes / 4 / LAYERS) ** 0.5 / 8) * 8
    size, nodes, weights, x = 4 * width * width, [], [], "x"
    with (folder / "model.data").open("wb") as file:
        for layer in range(LAYERS):
            tensor = onnx.TensorProto(name=f"w{layer}", dims=(width, width), data_type=1)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            place = {"location": "model.data", "offset": layer * size, "length": size}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            values = blocks_of(Seeded(tensor.name, width**-0.5), (width, width))
            file.writelines(map(bytes_in, values))
            weights.append(tensor)
            nodes.append(helper.make_node("MatMul", [x, tensor.name], [f"h{layer}"]))
            nodes.append(helper.make_node("Tanh", [f"h{layer}"], [x := f"y{layer}"]))
    ends = ([helper.make_tensor_value_info(name, 1, (BATCH, width))] for name in ("x", x))
    graph = helper.make_graph(nodes, "chain", *ends, weights)
    onnx.save(helper.make_model(graph), folder / "model.onnx")
    x, labels = np.random.default_rng(0).standard_normal((2, BATCH, width), np.float32)
    np.savez(folder / "batch.npz", x=x, labels=labels)
    return f"{folder / 'model.onnx'} --loss mse"


def write_safetensors(folder: Path, weight_bytes: float) -> str:
    """A Llama of two layers, as a Hugging Face folder with a file for each tensor."""
    import torch
    import transformers

    width = max(1, round((weight_bytes / 4 / 32) ** 0.5 / 128)) * 128
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=2,
        num_attention_heads=8,
    )
    config.save_pretrained(folder / "model")
    with torch.device("meta"):
        tensors = transformers.LlamaForCausalLM(config).state_dict()
    files = {name: f"model-{number:05}.safetensors" for number, name in enumerate(tensors)}
    for name, file in files.items():
        shape = tuple(tensors[name].shape)
        values = blocks_of(Seeded(name, width**-0.5, float(len(shape) == 1)), shape)
        chunks = encoded({name: (np.dtype("float32"), shape)}, {name: values}.__getitem__)
        write_atomically(folder / "model" / file, chunks)
    (folder / "model/model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    tokens = np.random.default_rng(0).integers(0, 256, (1, BATCH))
    np.savez(folder / "batch.npz", input_ids=tokens, labels=tokens)
    return f"hf:{folder / 'model'}"


class Sample(NamedTuple):
    time: float
    driver: int
    """Its anonymous memory."""
    largest: int
    """That of the largest process."""
    together: int
    """The anonymous and shared memory of all processes. Shared pages count for each."""


def memory_of(pid: int) -> tuple[int, int]:
    """Anonymous and shared bytes. Mapped files are left out: the system drops them when it must."""
    with suppress(OSError, KeyError):
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
        fields = dict(line.split(":", 1) for line in lines)
        return int(fields["RssAnon"][:-2]) << 10, int(fields["RssShmem"][:-2]) << 10
    return 0, 0


def samples_of(driver: subprocess.Popen) -> Iterator[Sample]:
    pids, due = [driver.pid], 0.0
    while driver.poll() is None:
        if time.time() > due:
            with suppress(psutil.Error):
                pids[1:] = [each.pid for each in psutil.Process(driver.pid).children(True)]
            due = time.time() + 1
        sizes = list(map(memory_of, pids))
        yield Sample(time.time(), sizes[0][0], max(sizes)[0], sum(map(sum, sizes)))
        time.sleep(0.04)


def watch(words: str, cap: float = 0, broken: bool = False) -> list[Sample]:
    """Run a shardtune command. The cap holds for each process that it starts, too."""

    def set_cap() -> None:
        resource.setrlimit(resource.RLIMIT_DATA, (int(cap), int(cap)))

    start = [__file__, "broken"] if broken else ["-m", "shardtune"]
    command = [sys.executable, *start, *words.split()]
    driver = subprocess.Popen(
        command, stdout=subprocess.DEVNULL, preexec_fn=(cap and set_cap) or None
    )
    samples = list(samples_of(driver))
    assert broken or driver.returncode == 0, f"exit status {driver.returncode}"
    driver_peak, largest = (
        max(getattr(x, name) for x in samples) for name in ("driver", "largest")
    )
    print(
        f"{words.split()[0]}: driver {driver_peak / GB:.2f} GB, largest process "
        f"{largest / GB:.2f} GB, together {max(x.together for x in samples) / GB:.2f} GB",
        flush=True,
    )
    return samples


def search(model: str, folder: Path, out: str, **options: Any) -> list[Sample]:
    words = f"search {model} --devices {DEVICES} --train --trials 3 --inputs {folder}/batch.npz"
    return watch(f"{words} --out {folder / out}", **options)


def memory(write: Any, weight_bytes: float) -> None:
    idle = drivers = None
    for size in (1e6, weight_bytes / 10, weight_bytes):
        with tempfile.TemporaryDirectory() as name:
            print(f"{size / GB:.3f} GB of weights", flush=True)
            samples = search(write(Path(name), size), Path(name), "run")
            results = shardtune.load(Path(name, "run")).results
        drivers = [*(drivers or []), max(each.driver for each in samples)]
        if idle is None:
            idle = max(each.together for each in samples)
            continue
        began = 0.0
        for row in results.itertuples():
            ended = datetime.fromisoformat(str(row.finished_at)).timestamp()
            if row.status == "ok":
                during = [each.together for each in samples if began < each.time <= ended]
                # Devices hold the previous plan until they load this one.
                peak = max(during[np.argmin(during[: len(during) // 2 + 1]) :])
                predicted = row.predicted_peak_bytes * (1 if row.origin == "single" else DEVICES)
                print(
                    f"  {row.origin}: {(peak - idle) / GB:.2f} GB above idle, "
                    f"{(peak - idle) / predicted:.2f} of the predicted peaks"
                )
            began = ended
    assert drivers
    print(f"the driver takes {drivers[2] / weight_bytes:.2f} of the weights,", end=" ")
    print(f"and {drivers[2] / drivers[1]:.2f} of what it takes for a tenth of them")


def capped(write: Any, weight_bytes: float, cap: float) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = write(folder, weight_bytes)
        stored = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
        print(f"{stored / GB:.2f} GB of weights, and a cap of {cap / GB:.2f} GB", flush=True)
        search(model, folder, "run", cap=cap)
        saved = folder / ("trained.onnx" if write is write_onnx else "trained.safetensors")
        files = f"--inputs {folder}/batch.npz --outputs {folder}/losses.npz --save-model {saved}"
        watch(f"run {folder}/run {files} --steps 3 --checkpoint {folder}/checkpoint", cap)
        losses = np.load(folder / "losses.npz")["losses"]
        written = sum(file.stat().st_size for file in folder.glob("trained*"))
        print(f"losses {losses}, saved {written / GB:.2f} GB", flush=True)
        assert losses[2] < losses[1] < losses[0] and written > 0.99 * stored
        search(model, folder, "broken", cap=cap, broken=True)
        good, bad = (shardtune.load(folder / out).results for out in ("run", "broken"))
        for results in (good, bad):
            print(results[["origin", "status", "max_error", "error"]].to_string())
        assert good["status"].iloc[-1] == "ok" and bad["status"].iloc[-1] == "mismatch"


def with_a_broken_collective() -> None:
    """The command line, but in each plan the first sum between devices takes a maximum instead."""
    measure = loop.measure

    def measure_broken(group: Any, candidate: Any, *others: Any) -> Any:
        nodes = candidate.program.graph.nodes
        sums = [node.name for node in nodes if node.op in (ALL_REDUCE, REDUCE_SCATTER)]

        def broken(graph: Graph) -> Graph:
            changed = (
                replace(n, attrs={**n.attrs, "reduction": "max"}) if n.name in sums[:1] else n
                for n in graph.nodes
            )
            return replace(graph, nodes=tuple(changed))

        return measure(group, replace(candidate, job=candidate.job.map_graphs(broken)), *others)

    loop.measure = measure_broken
    command_line()


def main() -> None:
    if sys.argv[1:2] == ["broken"]:
        del sys.argv[1]
        return with_a_broken_collective()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=("memory", "capped"))
    parser.add_argument("--gigabytes", type=float, required=True)
    parser.add_argument("--cap", type=float, default=2.5, help="GB for each process")
    parser.add_argument("--kind", choices=("onnx", "safetensors"), default="onnx")
    options = parser.parse_args()
    write = write_onnx if options.kind == "onnx" else write_safetensors
    if options.experiment == "memory":
        return memory(write, options.gigabytes * GB)
    return capped(write, options.gigabytes * GB, options.cap * GB)


if __name__ == "__main__":
    main()
