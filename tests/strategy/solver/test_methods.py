"""Each method on its own. In `solve`, a later method would hide the faults of an earlier one."""

import numpy as np
import pytest

from strategy.solver import Problem, solve
from strategy.solver.clock import Clock, Expired
from strategy.solver.cost_graph import CostGraph
from strategy.solver.elimination import eliminate, find_order
from strategy.solver.messages import Messages
from strategy.solver.neighbourhoods import Neighbourhoods
from strategy.solver.peeling import Peeling
from strategy.solver.presolve import presolve
from strategy.solver.prices import PriceSearch
from strategy.solver.progress import Progress
from strategy.solver.usage import Usage

SEEDS = range(150)


def close(value):
    return pytest.approx(value, rel=1e-9, abs=0)


def exactly(graph):
    order = find_order(graph.links, graph.sizes, 10**6, np.random.default_rng(0))
    return eliminate(
        graph, [v for v, size in enumerate(graph.sizes) if size == 1] + order.variables
    )


def test_elimination_and_peeling_reach_the_optimum(problems):
    for seed in SEEDS:
        problem = problems.small(seed, limited=False)
        graph, optimum = CostGraph.of(problem), problems.enumerate(problem)[0].min()
        peeling = Peeling(graph)
        assert graph.cost(exactly(graph)) == close(optimum), seed
        assert graph.cost(peeling.expand(exactly(peeling.core))) == close(optimum), seed


def test_an_order_holds_variables_to_keep_its_tables_small(problems):
    graph = CostGraph.of(problems.tangled(0, count=100, size=5))
    order = find_order(graph.links, graph.sizes, 125, np.random.default_rng(0))
    assert sorted(order.variables + order.fixed) == list(range(100))
    assert 0 < len(order.fixed) < 50
    assert order.work <= 125 * len(order.variables)


def test_presolve_keeps_every_allowed_solution(problems):
    for seed in SEEDS:
        problem = problems.small(seed, limited=False)
        costs, _ = problems.enumerate(problem)
        kept = np.zeros(0)
        if reduced := presolve(CostGraph.of(problem), Clock(None)):
            edges = [(a, b, table.values) for a, b, table in reduced.inner.edges()]
            kept, _ = problems.enumerate(Problem(reduced.inner.costs, edges))
        assert np.sort(kept[kept < np.inf]) == close(np.sort(costs[costs < np.inf])), seed


def test_presolve_merges_variables_that_must_follow_each_other():
    shift = np.where(np.roll(np.eye(3), 1, axis=1), 0, np.inf)
    problem = Problem([np.arange(3.0)] * 50, [(v, v + 1, shift) for v in range(49)])
    assert presolve(CostGraph.of(problem), Clock(None)).inner.sizes == [1, 3]


def test_every_sweep_gives_a_true_bound(problems):
    loose = 0
    for seed in range(30):
        problem = problems.tangled(seed, count=7, size=3, degree=4)
        optimum = problems.enumerate(problem)[0].min()
        messages = Messages(CostGraph.of(problem))
        bounds = [messages.sweep() for _ in range(40)]
        assert 0.9 * optimum < bounds[-1] <= max(bounds) <= optimum * (1 + 1e-9), seed
        loose += bounds[-1] < optimum * 0.999
    assert loose


def test_prices_give_a_true_bound(problems):
    raised = 0
    for seed in SEEDS:
        problem = problems.small(seed, limited=True)
        costs, peaks = problems.enumerate(problem)
        optimum = costs[peaks <= problem.memory.limit].min(initial=np.inf)
        if optimum < np.inf:
            graph = CostGraph.of(problem)
            reduced = presolve(graph, Clock(None))
            progress = Progress(reduced.inner, Usage.of(problem.memory, graph).through(reduced))
            search = PriceSearch(progress, np.random.default_rng(0))
            search.try_prices(search.prices, 16, 0, Clock(None))
            search.converge(30, 16, 1e-4, Clock(None))
            search.balance(5, 16, 1e-4, Clock(None))
            assert progress.bound <= optimum * (1 + 1e-9), seed
            raised += progress.bound > costs.min() * 1.001
    assert raised > 10


def test_neighbourhoods_improve_a_poor_solution(problems):
    graph = CostGraph.of(problems.tangled(0, count=150, size=4, degree=1))
    progress = Progress(graph, Usage.none(graph))
    neighbourhoods = Neighbourhoods(progress, np.random.default_rng(0))
    for _ in range(3):
        neighbourhoods.improve([], Clock(None))
    assert progress.best.cost == pytest.approx(graph.cost(exactly(graph)), rel=0.02)


def test_presolve_stops_when_time_is_up_and_the_solver_still_answers():
    table = np.array([[0.0, np.inf], [1.0, 0.0]])
    problem = Problem([np.array([2.0, 1.0])] * 3000, [(n, n + 1, table) for n in range(2999)])
    with pytest.raises(Expired):
        presolve(CostGraph.of(problem), Clock(0))
    solution = solve(problem, timeout=0)
    assert len(solution.choices) == 3000 and solution.lower_bound <= solve(problem).cost
