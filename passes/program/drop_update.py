"""Takes the optimizer out of a lowered training step, for a loop that brings its own."""

from __future__ import annotations

from dataclasses import replace

from opgraph.build.rewrite import without_dead_code
from opgraph.ir.graph import Graph
from opgraph.ir.program import Program


def drop_update(program: Program, step: Graph) -> Program:
    """The gradients stay, as the probes. So does the state that the forward pass changes.

    `step` is the graph from which the program was lowered.
    """
    graph = program.graph
    updates = {n: v for n, v in graph.updates.items() if not step.is_state(step.updates[n].name)}
    graph = without_dead_code(replace(graph, updates=updates))
    arguments = {value.name: program.arguments[value.name] for value in graph.arguments}
    return replace(program, graph=graph, arguments=arguments)
