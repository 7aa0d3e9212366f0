import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pytest

from strategy.solver import Memory, Problem, Solution, search, solve


def with_memory(problem, share):
    """Random usages over random spans, and a limit this far from the least peak to the greatest."""
    rng = np.random.default_rng(0)
    usages = [rng.integers(1, 1000, len(costs)) for costs in problem.costs]
    intervals = [(v, v + int(rng.integers(1, len(usages)))) for v in range(len(usages))]
    least, most = (
        max(
            sum(pick(u) for u, (a, b) in zip(usages, intervals, strict=True) if a <= moment < b)
            for moment in range(len(usages))
        )
        for pick in (min, max)
    )
    return replace(problem, memory=Memory(usages, intervals, int(least + share * (most - least))))


@pytest.mark.parametrize("timeout", [None, 10])
@pytest.mark.parametrize("limited", [False, True])
def test_small_problems_equal_enumeration(problems, limited, timeout):
    kinds = set()
    for seed in range(400):
        problem = problems.small(seed, limited)
        costs, peaks = problems.enumerate(problem)
        allowed = np.isfinite(costs)
        feasible = allowed & (peaks <= (problem.memory.limit if limited else 0))
        solution = solve(problem, timeout=timeout)
        (cost,), (peak,) = problems.measure(problem, solution.choices)
        assert (solution.cost, solution.peak) == (pytest.approx(cost, rel=1e-12, abs=0), peak), seed
        assert solution.feasible is bool(feasible.any()), seed
        if feasible.any():
            kinds.add("free" if costs[feasible].min() == costs.min() else "bound by memory")
            optimum = costs[feasible].min()
            assert cost == pytest.approx(optimum, rel=1e-9, abs=0), seed
            assert optimum * (1 - 1e-6) <= solution.lower_bound <= optimum * (1 + 1e-9), seed
        elif allowed.any():
            kinds.add("too large")
            assert cost < np.inf, seed
            assert peak == pytest.approx(peaks[allowed].min(), rel=1e-9), seed
        else:
            kinds.add("forbidden")
    assert len(kinds) == (4 if limited else 2)


def test_an_empty_problem_is_solved():
    assert solve(Problem([], [], Memory([], [], 0))) == Solution((), 0, 0, 0, True)


def test_intervals_are_half_open():
    costs, usages = [np.array([0.0, 1.0])] * 2, [np.array([10, 1])] * 2
    assert solve(Problem(costs, [], Memory(usages, [(0, 5), (5, 9)], 11))).cost == 0
    assert solve(Problem(costs, [], Memory(usages, [(0, 6), (5, 9)], 11))).cost == 1


def test_when_nothing_fits_the_least_peak_is_reached_at_the_least_cost():
    costs, usages = [np.array([0.0, 1.0])] * 2, [np.array([10, 5]), np.array([4, 1])]
    solution = solve(Problem(costs, [], Memory(usages, [(0, 1), (1, 2)], 2)))
    assert (solution.choices, solution.peak, solution.feasible) == ((1, 0), 5, False)


def test_a_planted_optimum_is_found_among_ties():
    """Any one choice made by all variables costs nothing on edges, so no local move gets there."""
    rng = np.random.default_rng(0)
    count, size = 600, 30
    table = 1e-3 * (1 - np.eye(size))
    edges = [(v, v + gap, table) for gap in (1, 2, 7, 40) for v in range(count - gap)]
    costs = [rng.random(size) * 1e-4 for _ in range(count)]
    solution = solve(Problem(costs, edges))
    assert solution.choices == (np.sum(costs, axis=0).argmin(),) * count
    assert solution.lower_bound == pytest.approx(solution.cost)


def test_equal_layers_are_split_between_two_shardings():
    """All layers change over at the same price, yet only 30% of them need to."""
    count = 2000
    table = 0.5 * (1 - np.eye(2))
    edges = [(v, v + gap, table) for gap in (1, 2, 3) for v in range(count - gap)]
    memory = Memory([np.array([2, 1])] * count, [(0, 1)] * count, int(1.7 * count))
    solution = solve(Problem([np.array([1.0, 2.0])] * count, edges, memory))
    optimum = 1.3 * count + 6 * 0.5
    assert solution.feasible
    assert solution.lower_bound <= optimum <= solution.cost <= 1.01 * optimum


def test_every_one_of_many_separate_peaks_is_kept_within_the_limit():
    peaks, each = 60, 40
    rng = np.random.default_rng(0)
    penalties = rng.uniform(1, 2, (peaks, each))
    intervals = [(peak, peak + 1) for peak in range(peaks) for _ in range(each)]
    costs = [np.array([0, penalty, 100]) for penalty in penalties.ravel()]
    memory = Memory([np.array([3, 2, 1])] * len(costs), intervals, 2 * each + each // 2)
    solution = solve(Problem(costs, [], memory))
    optimum = np.sort(penalties)[:, : each // 2].sum()
    assert solution.feasible
    assert solution.lower_bound <= optimum * (1 + 1e-9)
    assert solution.cost <= 1.05 * optimum


@pytest.mark.parametrize("seed", range(5))
def test_without_the_last_resort_the_answer_is_near_and_the_bound_true(problems, seed, monkeypatch):
    monkeypatch.setattr(search, "WHOLE_ENTRIES", 0)
    problem = with_memory(problems.tangled(seed, count=9, size=4), share=0.2)
    costs, peaks = problems.enumerate(problem)
    optimum = costs[peaks <= problem.memory.limit].min()
    quick = solve(problem)
    assert quick.feasible
    assert costs.min() < quick.lower_bound <= optimum * (1 + 1e-9)
    assert quick.cost <= 1.15 * optimum


def test_with_time_it_goes_on_to_a_proof_and_then_stops(problems, monkeypatch):
    monkeypatch.setattr(search, "WHOLE_ENTRIES", 0)
    problem = with_memory(problems.tangled(0, count=9, size=4), share=0.2)
    costs, peaks = problems.enumerate(problem)
    optimum = costs[peaks <= problem.memory.limit].min()
    assert solve(problem).lower_bound < 0.999 * optimum
    start = time.monotonic()
    solution = solve(problem, timeout=60)
    assert time.monotonic() - start < 10
    assert (solution.lower_bound, solution.cost) == pytest.approx((optimum, optimum))


def test_without_a_timeout_the_clock_has_no_say(problems, monkeypatch):
    problem = with_memory(problems.tangled(0, count=60, size=6), share=0.2)
    first = solve(problem, seed=3)
    ticks = iter(range(0, 10**12, 1000))
    monkeypatch.setattr(time, "monotonic", lambda: next(ticks))
    assert solve(problem, seed=3) == first


@pytest.mark.parametrize("timeout", [0, 0.2, 1.5])
def test_the_timeout_holds_and_the_answer_fits(problems, timeout):
    problem = with_memory(problems.tangled(0, count=400, size=12), share=0.2)
    start = time.monotonic()
    solution = solve(problem, timeout=timeout)
    assert time.monotonic() - start < timeout + 0.5
    (cost,), (peak,) = problems.measure(problem, solution.choices)
    assert solution.feasible
    assert peak <= problem.memory.limit
    assert 0 < solution.lower_bound < solution.cost == pytest.approx(cost)


def test_importing_the_solver_loads_no_other_solver():
    code = "import sys, strategy.solver; sys.exit(bool({'highspy', 'scipy'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True)
