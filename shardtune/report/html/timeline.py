"""One profiled step, as spans on each device."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from opgraph.ir.graph import Section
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


def _schedule_events(stages: Sequence[Json]) -> list[Json]:
    """A second process, with a row for each stage and an event for each action."""
    if not any(Section(action[0]).is_repeated for stage in stages for action in stage["actions"]):
        return []
    titles = "node times, summed over micro-batches", "the schedule, replayed with those times"
    events: list[Json] = [
        {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": title}}
        for pid, title in enumerate(titles)
    ]
    for number, stage in enumerate(stages):
        place = {"pid": 1, "tid": number}
        events.append(
            {"ph": "M", "name": "thread_name", "args": {"name": f"stage {number}"}} | place
        )
        for section, micro_batch, chunk, start, end in stage["actions"]:
            name = f"{section} {micro_batch}" if Section(section).is_repeated else section
            times = {"ts": round(start * 1e3, 2), "dur": round((end - start) * 1e3, 2)}
            events.append({"ph": "X", "name": name, "args": {"chunk": chunk}} | place | times)
    return events


def chrome_trace(timeline: Json, stages: Sequence[Json] = ()) -> Json:
    """`stages` are those of the step's outline."""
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
    return {"displayTimeUnit": "ms", "traceEvents": devices + events + _schedule_events(stages)}
