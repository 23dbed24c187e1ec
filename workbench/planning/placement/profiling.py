"""Asking the real backends what they run, and timing them."""

from collections.abc import Mapping
from statistics import fmean

from workbench.errors import WorkbenchError
from workbench.ops.core.ort import Refused, has_onnxruntime
from workbench.planning.placement.backend import NUMPY, ONNXRUNTIME, REAL, TRAITS, Backend, CostKey, Demand
from workbench.planning.placement.sessions import Sessions
from workbench.planning.workload import Work, Workload
from workbench.text import names, quoted

_REPEATS = 3


def available() -> tuple[str, ...]:
    return REAL if has_onnxruntime() else (NUMPY,)


def require_real(name: object) -> str:
    if name not in REAL:
        raise WorkbenchError(
            f"{quoted(str(name))} cannot be measured: the real backends are {names(REAL)}. "
            "Describe another with wb.Backend, or read a cost table with wb.CostTable.load."
        )
    if name not in available():
        raise WorkbenchError("onnxruntime cannot be measured, since it is not installed: pip install onnxruntime")
    return str(name)


class Profiler:
    """Tries each firing on the operands that it had in the plain run."""

    def __init__(self, workload: Workload, demands: Mapping[Work, Demand]) -> None:
        self._workload = workload
        self._demands = demands
        self._sessions = Sessions(workload.plan)
        self._trials: dict[tuple[str, Work], float | str] = {}

    def refusal(self, backend: str, work: Work) -> str | None:
        if (backend, work) not in self._trials:
            self._trials[backend, work] = self._try(backend, work)
        trial = self._trials[backend, work]
        return trial if isinstance(trial, str) else None

    def measure(self, described: Backend) -> Backend:
        """Each firing counts with its best time. Those of one kind and size share the mean, which keeps their sum."""
        backend = described.name
        samples: dict[CostKey, dict[int, list[float]]] = {}
        for work, demand in self._demands.items():
            if self.refusal(backend, work) is None:
                trials = [self._trials[backend, work], *(self._try(backend, work) for _ in range(_REPEATS - 1))]
                best = min(trial for trial in trials if not isinstance(trial, str))
                samples.setdefault(demand.key, {}).setdefault(demand.bytes, []).append(best)
        costs = {key: {size: fmean(times) for size, times in sizes.items()} for key, sizes in samples.items()}
        return Backend(backend, costs=costs, measured=True, **{trait: getattr(described, trait) for trait in TRAITS})

    def _try(self, backend: str, work: Work) -> float | str:
        operands = self._workload.operands(work)
        if backend == ONNXRUNTIME:
            try:
                return self._sessions.run(work.node, operands)[1]
            except Refused as refused:
                return str(refused)
        outcome = self._workload.execute(work, operands)
        # A plain run falls back on onnxruntime, which is the other backend.
        candidates = [candidate for candidate in outcome.candidates or () if candidate.kernel != ONNXRUNTIME]
        if not any(candidate.matches for candidate in candidates):
            return (
                ", ".join(f"{candidate.kernel}: {candidate.reason}" for candidate in candidates) or "it has no kernel"
            )
        return "its kernel fails on these operands" if outcome.results is None else outcome.seconds
