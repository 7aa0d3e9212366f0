"""One profiled step, as spans on each device."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from opgraph.serialize import Json


class Span(NamedTuple):
    rank: int
    start_ms: float
    ms: float
    name: str
    op: str
    communicates: bool


def spans(timeline: Json) -> Iterator[Span]:
    """A device runs one node at a time, so each starts where the one before ended."""
    nodes = timeline["names"], timeline["ops"], timeline["communicates"]
    for rank, durations in enumerate(timeline["ms"]):
        for fields in zip(accumulate(durations, initial=0.0), durations, *nodes, strict=False):
            yield Span(rank, *fields)


def chrome_trace(timeline: Json) -> Json:
    devices = [
        {"ph": "M", "name": "thread_name", "pid": 0, "tid": rank, "args": {"name": f"rank {rank}"}}
        for rank in range(len(timeline["ms"]))
    ]
    events = [
        {
            "ph": "X",
            "name": span.op,
            "cat": "communication" if span.communicates else "compute",
            "pid": 0,
            "tid": span.rank,
            "ts": round(span.start_ms * 1e3, 2),
            "dur": round(span.ms * 1e3, 2),
            "args": {"node": span.name},
        }
        for span in spans(timeline)
    ]
    return {"displayTimeUnit": "ms", "traceEvents": devices + events}
