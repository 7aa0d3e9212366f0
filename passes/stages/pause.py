"""Cuts a training job in two, so that it can wait between its forward and its backward pass.

That serves a loss which is computed outside the graph. Its cotangents are inputs of the step, and
are known only once the caller has seen the outputs.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from opgraph.ir.graph import Phase
from opgraph.ir.job import Job
from opgraph.training.step import is_input_gradient

SAVED = "saved/"
"""The first half gives each value that the second reads as an output, under this prefix."""


def paused(job: Job, late: Collection[str]) -> tuple[Job, Job] | None:
    """The job up to its outputs, and the rest, which also reads the inputs named in `late`.

    None for a job with micro-batches or stages, in which forward and backward passes alternate.
    """
    if len(job.stages) > 1 or job.micro_batches > 1:
        return None
    program, graph = job.program, job.program.graph
    gradients = {name: v for name, v in graph.outputs.items() if is_input_gradient(name)}
    outputs = {name: v for name, v in graph.outputs.items() if name not in gradients}
    needed = set(graph.needed_for([*outputs.values(), *graph.updates.values()]))
    unknown, first, second = set(late), [], []
    for node in graph.nodes:
        waits = any(value.name in unknown for value in node.inputs)
        if waits and node in needed:
            return None
        if node in needed or (node.origin.phase == Phase.FORWARD and not waits):
            first.append(node)
        else:
            second.append(node)
            unknown.update(value.name for value in node.outputs)
    read = [*(v for node in second for v in node.inputs), *graph.gradients.values()]
    saved = {v.name: v for v in (*read, *gradients.values()) if v.name not in unknown}
    cotangents = tuple(value for value in graph.inputs if value.name in late)
    forward = replace(
        graph,
        inputs=tuple(value for value in graph.inputs if value.name not in late),
        nodes=tuple(first),
        outputs=outputs | {SAVED + name: value for name, value in saved.items()},
        gradients={},
    )
    backward = replace(
        graph,
        inputs=(*saved.values(), *cotangents),
        weights={},
        nodes=tuple(second),
        outputs=gradients,
        updates={},
    )
    return Job.of(replace(program, graph=forward)), Job.of(replace(program, graph=backward))
