"""The order in which each stage runs the sections of its micro-batches."""

from __future__ import annotations

from opgraph.ir.graph import Section
from opgraph.ir.job import Action
from strategy.plan import Rewrites


def schedule(rewrites: Rewrites) -> tuple[tuple[Action, ...], ...]:
    """The actions of each stage."""
    if rewrites.micro_batches == 1:
        return ((Action(),),)
    repeated = (
        Action(section, micro_batch)
        for micro_batch in range(rewrites.micro_batches)
        for section in (Section.FORWARD, Section.BACKWARD)
    )
    return ((Action(Section.SETUP), *repeated, Action(Section.FINISH)),)
