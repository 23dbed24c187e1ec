"""What the benchmarks share: best-of-n timing, and Markdown tables that set a ratio beside its target."""

import gc
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

Work = Callable[[], object]


def best_of(work: Work, repeats: int = 5, *, clock: Callable[[], float] = time.process_time) -> float:
    """The shortest of several runs, in seconds of CPU time. Pass `clock=time.perf_counter` for wall time."""
    return best_of_each([work], repeats, clock=clock)[0]


def best_of_each(
    works: Sequence[Work], repeats: int = 5, *, clock: Callable[[], float] = time.process_time
) -> list[float]:
    """As `best_of` for several pieces of work. They take turns, so that a busy spell slows them all alike."""
    rounds = [[_once(work, clock) for work in works] for _ in range(repeats)]
    return [min(times) for times in zip(*rounds, strict=True)]


def _once(work: Work, clock: Callable[[], float]) -> float:
    gc.collect()
    start = clock()
    result = work()
    elapsed = clock() - start
    del result  # Freeing it is no part of the work.
    return elapsed


def seconds(value: float) -> str:
    """A duration to three digits, in the unit that suits it."""
    return f"{value:.3g} s" if value >= 0.9995 else f"{value * 1e3:.3g} ms"


def mebibytes(value: float) -> str:
    """A number of bytes, in whole MiB."""
    return f"{value / 2**20:,.0f} MiB"


@dataclass(frozen=True)
class Ratio:
    """One measurement of ours beside a peer's. `target` is the largest ratio allowed, or None to only report it."""

    work: str
    ours: float
    peer: str
    theirs: float
    target: float | None = None
    unit: Callable[[float], str] = seconds

    @property
    def ratio(self) -> float:
        return self.ours / self.theirs

    @property
    def verdict(self) -> str:
        if self.target is None:
            return ""
        return f"≤ {self.target:g}×: {'met' if self.ratio <= self.target else 'MISSED'}"


def print_ratios(title: str, rows: Iterable[Ratio]) -> None:
    """Print measurements beside their peers and targets."""
    cells = [(r.work, r.unit(r.ours), r.peer, r.unit(r.theirs), f"{r.ratio:.2f}×", r.verdict) for r in rows]
    print_table(title, ("Work", "Workbench", "Beside", "Theirs", "Ratio", "Target"), cells)


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table under a heading."""
    lines = [header, ["---"] * len(header), *rows]
    print(f"### {title}\n", *(f"| {' | '.join(map(str, line))} |" for line in lines), "", sep="\n", flush=True)
