"""How a peer talks to the benchmark: one line of JSON for each line that it is sent.

A peer first answers with what each of its variants computed, then times steps on request,
until it is sent an empty line.
"""

import json
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from itertools import takewhile
from typing import Any

LR, MOMENTUM = 0.01, 0.9
PREFIX = "answer: "


def answer(data: Any) -> None:
    """In one write: mpirun can hold back a newline that arrives on its own."""
    print(f"{PREFIX}{json.dumps(data)}\n", end="", flush=True)


def time_steps(step: Callable[[], Any], count: int) -> list[float]:
    seconds = []
    for _ in range(count):
        start = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - start)
    return seconds


def serve(
    variants: Mapping[str, Callable[[], Any]],
    requests: Iterable[str] = sys.stdin,
    reply: Callable[[Any], None] = answer,
) -> None:
    """Each variant is a function that takes a step, waits for it, and returns the loss."""
    reply({name: [float(step()) for _ in range(3)] for name, step in variants.items()})
    for line in takewhile(str.strip, requests):
        name, count = json.loads(line)
        reply(time_steps(variants[name], count))
