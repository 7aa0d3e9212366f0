"""Matches the devices' profiles of a step with the nodes and weights of the program they ran."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from opgraph.ir.program import Program
from opgraph.ops.collectives import COMMUNICATION, STAGE_RECEIVE
from opgraph.ops.fused import FUSED
from opgraph.serialize import Json
from runtime.execution.protocol import StepProfile


def node_seconds(program: Program, profiles: Sequence[StepProfile]) -> list[float]:
    """Each node's seconds on the slowest device.

    For communication the fastest device that runs the node counts instead: it arrived last, so it
    did not wait. The time of a receive from another stage is all waiting, and does not count.
    """
    seconds = np.array([profile.node_seconds for profile in profiles])
    seconds[:, [node.op is STAGE_RECEIVE for node in program.graph.nodes]] = 0
    slowest = seconds.max(axis=0)
    communicates = [node.op in COMMUNICATION for node in program.graph.nodes]
    return np.where(communicates, np.where(seconds, seconds, slowest).min(axis=0), slowest).tolist()


def stored_bytes(names: Collection[str], profiles: Sequence[StepProfile]) -> int:
    """The bytes of these weights, on the device that holds the most."""
    return max(sum(profile.weight_bytes.get(name, 0) for name in names) for profile in profiles)


def timeline_of(program: Program, profiles: Sequence[StepProfile]) -> Json:
    """Each device's milliseconds in each node of the final program, in a typical step."""
    nodes = program.graph.nodes
    busy = [i for i in range(len(nodes)) if any(p.node_seconds[i] for p in profiles)]
    return {
        "names": [nodes[i].origin.planned or nodes[i].name for i in busy],
        "ops": [
            nodes[i].attrs.get("kernel") if nodes[i].op is FUSED else nodes[i].op.name for i in busy
        ],
        "communicates": [nodes[i].op in COMMUNICATION for i in busy],
        "ms": [[round(p.node_seconds[i] * 1e3, 5) for i in busy] for p in profiles],
    }
