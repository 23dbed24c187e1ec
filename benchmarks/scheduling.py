"""What an order costs beside a run in the file's order, and a debugger's step inside a body beside one outside."""

import cProfile
import random
from collections.abc import Callable
from functools import partial

import numpy as np
import onnx.parser

import workbench as wb
from benchmarks.timing import Ratio, best_of_each, print_ratios
from workbench.scheduler.orders import POLICIES

HEADER = '<ir_version: 10, opset_import: ["" : 18, "f" : 1]>'
INPUTS = {"t0": np.ones(4, np.float32)}
SIZES = 5_000, 50_000
N_LOG_N = 12.7  # From the one size to the other.
STEPS = 1_000


def nodes(size: int) -> str:
    """Each reads two earlier tensors from anywhere, so that hundreds are ready at once."""
    draw = random.Random(0).randrange
    return " ".join(f"t{at} = Max(t{draw(at)}, t{draw(at)})" for at in range(1, size + 1))


def flat(size: int) -> wb.Graph:
    return wb.load(onnx.parser.parse_model(f"{HEADER} g (float[4] t0) => (t{size}) {{ {nodes(size)} }}"))


def wrapped(size: int) -> wb.Graph:
    function = f'<domain: "f", opset_import: ["" : 18]> all (t0) => (t{size}) {{ {nodes(size)} }}'
    return wb.load(onnx.parser.parse_model(f"{HEADER} g (float[4] t0) => (y) {{ y = f.all(t0) }} {function}"))


def stepping(debugger: wb.Debugger) -> None:
    for _ in range(STEPS):
        debugger.step()


def step_inside(size: int) -> Ratio:
    inside, outside = wb.debug(wrapped(size), INPUTS), wb.debug(flat(size), INPUTS)
    inside.step_into()
    times = best_of_each([partial(stepping, inside), partial(stepping, outside)], 4)
    return Ratio(f"{STEPS:,} steps in a body of {size:,} nodes", times[0], "the same outside", times[1], 1.1)


def calls(work: Callable[[], object]) -> int:
    """Unlike time, it does not depend on how much of the graph fits in the processor's caches."""
    profile = cProfile.Profile()
    profile.runcall(work)
    return sum(entry.callcount for entry in profile.getstats())


def main() -> None:
    graphs = [flat(size) for size in SIZES]
    listed = [wb.run(graph, INPUTS, order="depth-first").order() for graph in graphs]
    orders = {**{policy: (policy, policy) for policy in POLICIES}, "a list": listed}
    rows = []
    for name, both in orders.items():
        runs = [partial(wb.run, graph, INPUTS, order=order) for graph, order in zip(graphs, both, strict=True)]
        small, large = best_of_each(runs, 3)
        rows.append(Ratio(f"{name}, 50,000 nodes", large, "5,000 nodes", small, N_LOG_N))
        small, large = map(calls, runs)
        rows.append(Ratio("its function calls", large, "5,000 nodes", small, N_LOG_N, "{:,}".format))
    print_ratios("A run in each order", rows)
    print_ratios("The debugger", map(step_inside, SIZES))


if __name__ == "__main__":
    main()
