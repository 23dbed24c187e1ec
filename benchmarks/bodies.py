"""A Loop that appends to a sequence, at 8,000 iterations beside 800. Linear time is a ratio of 10."""

import tempfile
import warnings
from pathlib import Path

import numpy as np

import workbench as wb
from benchmarks.timing import Ratio, Work, best_of, print_ratios
from tests.support.control import appending


def works(iterations: int, path: Path) -> dict[str, Work]:
    graph, inputs = wb.load(appending(iterations)), {"xs": np.ones((iterations, 2)), "w": np.ones(2)}
    trace = wb.run(graph, inputs, backward=True)
    if not trace.ok:
        raise SystemExit(f"A healthy model got a finding: {trace.findings[0]}")
    spoiled = inputs | {"w": np.full(2, np.nan)}
    return {
        "run": lambda: wb.run(graph, inputs),
        "run with a NaN in it": lambda: wb.run(graph, spoiled),
        "run and differentiate": lambda: wb.run(graph, inputs, backward=True),
        "save": lambda: trace.save(path),
        "open, and read the sequence": lambda: wb.open_trace(path).value("all"),
    }


def main() -> None:
    warnings.simplefilter("ignore", wb.WorkbenchWarning)
    with tempfile.TemporaryDirectory() as folder:
        short, long = (
            {name: best_of(work, repeats) for name, work in works(size, Path(folder, "loop.wbtrace")).items()}
            for size, repeats in ((800, 2), (8_000, 1))
        )
    rows = [Ratio(f"{name}, 8,000 iterations", long[name], "800 iterations", short[name], 15) for name in long]
    print_ratios("A loop that appends to a sequence", rows)


if __name__ == "__main__":
    main()
