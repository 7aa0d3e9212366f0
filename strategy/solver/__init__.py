"""Chooses one value per variable at least cost, under a limit on memory over time."""

from strategy.solver.problem import Memory, Problem, Solution
from strategy.solver.search import solve

__all__ = ["Memory", "Problem", "Solution", "solve"]
