"""Linear and integer programs on HiGHS, which is imported only when one is needed."""

import math
from dataclasses import dataclass

import numpy as np

from opgraph.deadline import check_deadline, seconds_left

# HiGHS looks at its time limit only between stages, which last longer the more columns there are.
LAG_PER_COLUMN = 2e-5


@dataclass(frozen=True)
class Answer:
    """`finished` means that `values` are optimal or, if there are none, that none exist."""

    finished: bool
    values: np.ndarray | None
    duals: np.ndarray
    bound: float


class LinearProgram:
    """Minimises `costs @ x` over `0 <= x <= upper`. The first `integers` columns are whole."""

    def __init__(self, costs: np.ndarray, upper: np.ndarray, integers: int = 0) -> None:
        import highspy

        self._highs = highs = highspy.Highs()
        self._integers = integers
        highs.setOptionValue("output_flag", False)
        highs.setOptionValue("mip_rel_gap", 0.0)
        # Our programs have tight relaxations and come with a start, so this only takes time.
        highs.setOptionValue("mip_heuristic_run_feasibility_jump", False)
        highs.addVars(len(costs), np.zeros(len(costs)), upper.astype(float))
        highs.changeColsCost(len(costs), _indices(len(costs)), costs)
        highs.changeColsIntegrality(integers, _indices(integers), np.ones(integers, np.uint8))

    def at_most(self, coefficients: np.ndarray, most: float) -> None:
        """Add a row. Columns beyond the end of `coefficients` are not in it."""
        columns = np.flatnonzero(coefficients).astype(np.int32)
        self._highs.addRow(-math.inf, most, len(columns), columns, coefficients[columns])

    def equal(
        self, rows: np.ndarray, columns: np.ndarray, values: np.ndarray, totals: np.ndarray
    ) -> None:
        """Add one equation per total, with the coefficient `values[i]` at a row and a column."""
        order = np.argsort(rows, kind="stable")
        starts = np.searchsorted(rows[order], np.arange(len(totals))).astype(np.int32)
        indices = columns[order].astype(np.int32)
        self._highs.addRows(len(totals), totals, totals, len(order), starts, indices, values[order])

    def solve(
        self, seconds: float = math.inf, nodes: int | None = None, start: np.ndarray | None = None
    ) -> Answer:
        """`nodes` bounds the branching. `start` gives known good values of the whole columns."""
        from highspy import HighsModelStatus as Status
        from highspy import kSolutionStatusFeasible

        highs = self._highs
        seconds -= LAG_PER_COLUMN * highs.getNumCol()
        if seconds <= 0:
            return Answer(finished=False, values=None, duals=np.zeros(0), bound=-math.inf)
        highs.setOptionValue("time_limit", min(seconds, max(seconds_left(), 0.0)))
        if nodes is not None:
            highs.setOptionValue("mip_max_nodes", nodes)
        if start is not None:
            highs.setSolution(len(start), _indices(len(start)), start)
        highs.run()
        check_deadline()
        solution, info = highs.getSolution(), highs.getInfo()
        found = info.primal_solution_status == kSolutionStatusFeasible
        return Answer(
            finished=highs.getModelStatus() in (Status.kOptimal, Status.kInfeasible),
            values=np.array(solution.col_value) if found else None,
            duals=np.array(solution.row_dual),
            bound=info.mip_dual_bound if self._integers else info.objective_function_value,
        )


def _indices(count: int) -> np.ndarray:
    return np.arange(count, dtype=np.int32)
