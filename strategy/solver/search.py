"""Bounded variable elimination, with a price on memory."""

import heapq
import math
import time

import numpy as np

from strategy.solver.problem import Problem, Solution

MAX_TABLE = 300_000


def solve(problem: Problem, *, timeout: float | None = None, seed: int = 0) -> Solution:
    """Return the best choices found, with a lower bound on the cost of any that are feasible."""
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    rng = np.random.default_rng(seed)
    memory = problem.memory
    choices = [int(np.argmin(cost)) for cost in problem.costs]
    bound = sum(float(c.min()) for c in problem.costs)
    bound += sum(float(table.min()) for _, _, table in problem.edges)

    def attempt(price: float) -> Solution:
        nonlocal choices, bound
        costs = list(problem.costs)
        if memory and price:
            costs = [c + price * u for c, u in zip(costs, memory.usages, strict=True)]
        exact = False
        for _ in range(3):
            choices, exact = _eliminate(costs, problem, choices, rng)
            if exact or time.monotonic() > deadline:
                break
        cost = sum(float(c[i]) for c, i in zip(problem.costs, choices, strict=True))
        cost += sum(float(table[choices[a], choices[b]]) for a, b, table in problem.edges)
        if exact and not price:
            bound = cost
        peak = 0
        if memory and choices:
            steps = np.zeros(max(map(max, memory.intervals)) + 1, np.int64)
            for (start, end), u, i in zip(memory.intervals, memory.usages, choices, strict=True):
                if start < end:
                    steps[start] += int(u[i])
                    steps[end] -= int(u[i])
            peak = int(steps.cumsum().max())
        fits = not memory or peak <= memory.limit
        return Solution(tuple(choices), cost, bound, peak, fits and cost < math.inf)

    found = [attempt(0.0)]
    if memory and not found[0].feasible:
        low, high = (max(found[0].cost, 1e-9) / max(found[0].peak, 1) * f for f in (1e-4, 1e6))
        while high > 1.2 * low and time.monotonic() < deadline:
            price = math.sqrt(low * high)
            found.append(attempt(price))
            low, high = (low, price) if found[-1].feasible else (price, high)
    return min(found, key=lambda s: (not s.feasible, s.cost if s.feasible else s.peak))


def _eliminate(
    costs: list[np.ndarray], problem: Problem, current: list[int], rng: np.random.Generator
) -> tuple[list[int], bool]:
    """Minimise exactly over all variables but a few, which keep their `current` choice."""
    logs = [math.log(len(cost)) for cost in costs]
    near: list[set[int]] = [set() for _ in costs]
    for a, b, _ in problem.edges:
        if a != b and logs[a] and logs[b]:
            near[a].add(b)
            near[b].add(a)
    weight = [logs[v] + sum(logs[u] for u in near[v]) for v in range(len(costs))]
    heap = sorted((w, v) for v, w in enumerate(weight) if logs[v])
    rank: dict[int, int] = {}
    held: set[int] = set()
    while heap:
        w, v = heapq.heappop(heap)
        if v in rank or v in held or w != weight[v]:
            continue
        if w > math.log(MAX_TABLE) and near[v]:
            heapq.heappush(heap, (w, v))
            v = max([v, *sorted(near[v])], key=lambda u: len(near[u]) * rng.uniform(0.3, 1))
            held.add(v)
        else:
            rank[v] = len(rank)
        for u in near[v]:
            fill = set() if v in held else near[v] - near[u] - {u}
            near[u] |= fill
            near[u].remove(v)
            weight[u] += sum(logs[x] for x in fill) - logs[v]
            heapq.heappush(heap, (weight[u], u))

    buckets: dict[int, list[tuple[list[int], np.ndarray]]] = {v: [([v], costs[v])] for v in rank}
    for a, b, table in problem.edges:
        if a in rank and b in rank and a != b:
            scope = sorted((a, b), key=rank.__getitem__)
            buckets[scope[0]].append((scope, table if scope[0] == a else table.T))
        elif a in rank:
            buckets[a].append(([a], table.diagonal() if a == b else table[:, current[b]]))
        elif b in rank:
            buckets[b].append(([b], table[current[a]]))
    for v in rank:
        scope = sorted({u for s, _ in buckets[v] for u in s}, key=rank.__getitem__)
        joint: np.ndarray = np.zeros(())
        for s, table in buckets[v]:
            joint = joint + table.reshape([len(costs[u]) if u in s else 1 for u in scope])
        if len(scope) > 1:
            buckets[scope[1]].append((scope[1:], joint.min(axis=0)))
    choices = list(current)
    for v in reversed(rank):
        rows = [table.T[tuple(choices[u] for u in s[:0:-1])] for s, table in buckets[v]]
        choices[v] = int(np.argmin(sum(rows)))
    return choices, not held
