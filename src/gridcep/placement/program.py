"""Builds a sparse mixed-integer program from arrays, and hands it to HiGHS."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gridcep.placement.network import Floats, Indices
from gridcep.placement.options import Budget

_OPTIONS = {
    "mip_rel_gap": 0.0,
    "mip_abs_gap": 1e-7,
    "mip_feasibility_tolerance": 1e-7,
}
# A start comes from annealing, on which HiGHS's own heuristics seldom improve.
_OPTIONS_WITH_START = {
    "mip_heuristic_run_feasibility_jump": False,
    "mip_heuristic_run_rins": False,
    "mip_heuristic_run_rens": False,
    "mip_heuristic_run_root_reduced_cost": False,
}


class Program:
    """Columns are not negative. Arguments broadcast against each other."""

    def __init__(self) -> None:
        self._width = self._height = 0
        self._columns: list[list[Any]] = []
        self._rows: list[list[Any]] = []
        self._entries: list[list[Any]] = []
        self._charges: list[list[Any]] = []

    def columns(self, count: int, *, upper: ArrayLike = np.inf, binary: bool = False) -> Indices:
        self._columns.append(_flat(1.0 if binary else upper, np.full(count, binary)))
        self._width += count
        return np.arange(self._width - count, self._width)

    def rows(self, lower: ArrayLike, upper: ArrayLike) -> Indices:
        self._rows.append(_flat(lower, upper))
        count = len(self._rows[-1][0])
        self._height += count
        return np.arange(self._height - count, self._height)

    def put(self, rows: ArrayLike, columns: ArrayLike, values: ArrayLike) -> None:
        """Adds to coefficients."""
        self._entries.append(_flat(rows, columns, values))

    def charge(self, columns: ArrayLike, values: ArrayLike) -> None:
        """Adds to the objective."""
        self._charges.append(_flat(columns, values))

    def minimise(
        self, budget: Budget, ones: Indices | None, branches: int | None
    ) -> tuple[Floats | None, float]:
        """The best values found, and a lower bound. `ones` are the binaries that are set in a solution."""
        import highspy

        solver = highspy.Highs()
        solver.setOptionValue("output_flag", False)
        binaries = self._load(solver)
        options = _OPTIONS | {"time_limit": budget.left} | ({} if ones is None else _OPTIONS_WITH_START)
        for name, value in (options | ({} if branches is None else {"mip_max_nodes": branches})).items():
            solver.setOptionValue(name, value)
        if ones is not None:
            solver.setSolution(len(binaries), binaries, np.isin(binaries, ones).astype(float))
        solver.run()
        status, info = solver.getModelStatus(), solver.getInfo()
        if status == highspy.HighsModelStatus.kInfeasible:
            return None, np.inf
        found = info.primal_solution_status == highspy.kSolutionStatusFeasible
        values = np.array(solver.getSolution().col_value) if found else None
        if status == highspy.HighsModelStatus.kOptimal:
            return values, info.objective_function_value
        return values, info.mip_dual_bound if info.valid and np.isfinite(info.mip_dual_bound) else -np.inf

    def _load(self, solver: Any) -> Any:
        """Gives the binary columns."""
        upper, binary = _joined(self._columns)
        solver.addVars(self._width, np.zeros(self._width), upper)
        charged, charges = _joined(self._charges)
        objective = np.bincount(charged, charges, self._width)
        solver.changeColsCost(self._width, np.arange(self._width, dtype=np.int32), objective)
        binaries = np.flatnonzero(binary).astype(np.int32)
        solver.changeColsIntegrality(len(binaries), binaries, np.ones(len(binaries), np.uint8))
        rows, columns, values = _joined(self._entries)
        cells, cell = np.unique(rows * self._width + columns, return_inverse=True)
        starts = np.searchsorted(cells, np.arange(self._height) * self._width).astype(np.int32)
        matrix = len(cells), starts, (cells % self._width).astype(np.int32), np.bincount(cell, values)
        solver.addRows(self._height, *_joined(self._rows), *matrix)
        return binaries


def _flat(*arrays: ArrayLike) -> list[Any]:
    return [array.ravel() for array in np.broadcast_arrays(*arrays)]


def _joined(parts: list[list[Any]]) -> list[Any]:
    return [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]
