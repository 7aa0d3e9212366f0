"""Searches and collectives on the two hosts of `hosts.py`.

    python experiments/benchmarks/two_hosts.py gloo [--devices 4]
    python experiments/benchmarks/two_hosts.py pipeline [--rate 200mbit] [--dim width=256 ...]
    python experiments/benchmarks/two_hosts.py traffic [--rate 20mbit]

`gloo` times collectives across the link beside Gloo. `pipeline` searches a training step of `gpt`
on a limited link, and times the winner beside one device and the best plan without stages.
`traffic` counts the bytes that the plans of an `mlp` send, on a fast link and on a limited one.
"""

import argparse
import json
import os
import subprocess
import sys
from functools import partial

import numpy as np
from collectives import OPS, load
from harness import PEERS, in_turns, plan_timer, stored_plan
from hosts import ADDRESS, Hosts, bytes_crossed, start_hosts

import shardtune
from runtime.group import summarize
from shardtune.training.devices import start_group

MLP = {"batch": 4096, "width": 64, "hidden": 4096}
GPT = {"batch": 16, "sequence": 128, "width": 256, "heads": 4, "layers": 4, "vocab": 2048}
KIB = (4, 32, 256, 1024, 4096, 32768)
_CHATTER_MB = 0.5
"""Well above what Ray itself sends during a step."""
_PIPELINE_GAIN = 1.4


def crossing_per_step(run: shardtune.Run, trial: int) -> float:
    """Of the steps alone, without placing the inputs."""
    shape = MLP["batch"], MLP["width"]
    run.execute({name: np.ones(shape, np.float32) for name in ("x", "labels")}, trial)
    before = bytes_crossed()
    run._sessions.idle.group.time(2)
    return (bytes_crossed() - before) / 2


def describe(run: shardtune.Run) -> None:
    assert set(run.results["status"]) == {"ok"}, run.results["error"].dropna().tolist()
    hardware = json.loads((run.path / "run.json").read_text())["hardware"]
    assert hardware["hosts"] == 2
    print(f"The link was calibrated as {hardware['between_hosts']}. Best: trial {run.best.trial}")


def traffic(hosts: Hosts, trials: int, rate: str) -> None:
    best = {}
    for link in ("full speed", rate):
        if link == rate:
            hosts.limit(rate)
        options = {"dims": MLP, "train": True, "trials": trials, "address": ADDRESS}
        with shardtune.search("mlp", 4, out=hosts.scratch / link, **options) as run:
            results = run.results[["origin", "mesh", "stages", "step_ms", "predicted_ms"]].copy()
            results["crossing_MB"] = [crossing_per_step(run, t) / 1e6 for t in results.index]
            best[link] = results["crossing_MB"][run.best.trial]
            print(f"\nAt {link}\n{results.round(2).to_string()}", flush=True)
            describe(run)
    if best[rate] > best["full speed"] - _CHATTER_MB:
        sys.exit("the slow link did not lead to a plan that sends less")


def pipeline(hosts: Hosts, trials: int, rate: str, dims: dict[str, int]) -> None:
    hosts.limit(rate)
    options = {"dims": dims, "train": True, "trials": trials, "address": ADDRESS}
    columns = ["origin", "mesh", "stages", "schedule", "micro_batches", "passes"]
    plans = {}
    for name, stages in (("the search's best", None), ("the best without stages", 1)):
        with shardtune.search("gpt", 2, out=hosts.scratch / name, stages=stages, **options) as run:
            results = run.results[[*columns, "step_ms", "predicted_ms", "idle_ms"]]
            print(f"\nFor {name}\n{results.round(1).to_string()}", flush=True)
            describe(run)
            plans[name] = stored_plan(run.path)
    [single] = results.index[results["origin"] == "single"]
    plans["one device"] = stored_plan(run.path, single)
    with start_group(2, ADDRESS, "auto") as group:
        seconds = in_turns({name: plan_timer(group, plan) for name, plan in plans.items()}, 3, 2)
    best, *others = seconds.values()
    for name, each in seconds.items():
        print(f"{name:24}{each * 1e3:7.0f} ms, {each / best:.2f} times the first")
    if not plans["the search's best"].rewrites.is_pipelined or min(others) < _PIPELINE_GAIN * best:
        sys.exit(f"the search found no pipeline that is {_PIPELINE_GAIN} times as fast")


def gloo(hosts: Hosts, devices: int, python: str) -> bool:
    """Whether no collective took longer than Gloo's."""
    peers, store = [], hosts.scratch / f"store-{devices}"
    for rank in range(devices):
        host = rank * 2 // devices
        command = hosts.on(host, [python, "-Wignore", PEERS / "with_gloo.py", rank, devices, store])
        variables = os.environ | {"GLOO_SOCKET_IFNAME": f"link{host}"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        peers.append(subprocess.Popen(command, env=variables, text=True, **pipes))

    def theirs(*request: object) -> list[float]:
        for peer in peers:
            print(json.dumps(request), file=peer.stdin, flush=True)
        return np.max([json.loads(peer.stdout.readline()) for peer in peers], axis=0).tolist()

    theirs(os.SCHED_OTHER, "AllReduce", 4, 1)
    ratios = []
    with start_group(devices, ADDRESS, "auto") as group:
        assert len(set(group.pool.hosts)) == 2
        for op, kib in ((op, kib) for op in OPS for kib in KIB):
            total = devices * (devices + 1) / 2
            assert load(group, op, kib * 256) == (total / devices if op == "AllGather" else total)
            timers = {
                "ours": lambda count: summarize(group.time(count)).steps,
                "default": partial(theirs, os.SCHED_OTHER, op, kib * 256),
                "batch": partial(theirs, os.SCHED_BATCH, op, kib * 256),
            }
            ours, *variants = in_turns(timers, 4, int(np.clip(16384 // kib, 2, 30))).values()
            ratios.append(ours / (peer := min(variants)))
            times = f"{ours * 1e3:7.3f} ms, Gloo {peer * 1e3:7.3f} ms, ratio {ratios[-1]:.2f}"
            print(f"{devices} devices, {op:14}{kib:6} KiB: {times}", flush=True)
    for each in peers:
        each.communicate()
    return max(ratios) <= 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["gloo", "pipeline", "traffic"])
    parser.add_argument("--devices", type=int, default=2, help="for gloo, on both hosts together")
    parser.add_argument("--trials", type=int, default=6)
    parser.add_argument("--rate", help="of the limited link, as tc takes it")
    parser.add_argument("--dim", action="append", default=[], help="of gpt, as NAME=SIZE")
    parser.add_argument("--peer-python", default=sys.executable, help="a Python that has torch")
    options = parser.parse_args()
    if options.part == "gloo":
        if not gloo(start_hosts(options.devices // 2), options.devices, options.peer_python):
            sys.exit("a collective took longer than Gloo's")
    elif options.part == "pipeline":
        dims = {name: int(size) for name, size in (each.split("=") for each in options.dim)}
        pipeline(start_hosts(1), options.trials, options.rate or "200mbit", GPT | dims)
    else:
        traffic(start_hosts(2), options.trials, options.rate or "20mbit")


if __name__ == "__main__":
    main()
