"""Chooses one value per variable at least cost, under a limit on memory over time.

Start with `problem.py`, and then `search.py`, which takes these steps:

1. Presolve drops the choices that cannot fit, or that no neighbour allows.
2. The minimiser ignores memory. Elimination and message passing give a solution and a bound.
3. Memory gets a price wherever it runs out, and the minimiser runs again, 10 to 20 times.
4. An integer program combines the solutions at the best prices into one that fits.
5. If there is time, random regions are solved again as integer programs.

With too little time for the prices, a solution fits but may be far from the bound. Where most pairs
are forbidden, the quick pass may find no allowed solution, and then returns an infinite cost.
Arithmetic is float64, so costs and peaks are exact up to 2^53.
"""

from strategy.solver.problem import Memory, Problem, Solution
from strategy.solver.search import solve

__all__ = ["Memory", "Problem", "Solution", "solve"]
