"""How the planners grow from 1,000 nodes to 10,000, and how close the arena comes to its lower bound.

python -m benchmarks.planning
"""

import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

import workbench as wb
from benchmarks.timing import Ratio, Work, best_of_each, print_ratios
from tests.support import models
from workbench.text import byte_size

SMALL, LARGE = 1_000, 10_000
OPERATORS = ("Add", "Tanh", "Tile", "ReduceMean")
BACKENDS = [
    wb.Backend("cpu", costs={(op, "float32", b): {64: 2e-6, 4096: 9e-6} for op in OPERATORS for b in (False, True)}),
    wb.Backend("gpu", costs={(op, "float32"): {64: 3e-6, 4096: 4e-6} for op in OPERATORS}, latency=2e-6),
    wb.Backend("npu", costs={("Add", "float32"): {64: 1e-6}}, broadcasts=False, latency=1e-6, bandwidth=1e9),
]


def parents(draw: random.Random, task: int, reach: int) -> list[int]:
    """Two earlier tasks. A short reach makes the graph deep, and a long one makes it wide."""
    return [draw.randrange(max(task - reach, 0), task) for _ in range(2)]


def random_graph(nodes: int, reach: int) -> wb.Graph:
    """Sums and activations of tensors of many sizes."""
    draw, b = random.Random(0), wb.Builder()
    tensors = [(b.input("x", (1, 16)), 1)]
    for task in range(1, nodes + 1):
        (x, rows), (y, others) = (tensors[parent] for parent in parents(draw, task, reach))
        if draw.random() < 0.3:
            tensors.append((b.Tanh(x), rows))
        elif rows == 1 and draw.random() < 0.5:
            rows = draw.randint(2, 32)
            tensors.append((b.Tile(x, np.array([rows, 1])), rows))
        elif others in (1, rows):
            tensors.append((x + y, rows))
        else:
            tensors.append((b.ReduceMean(y, axes=0), 1))
    return b.build(*(tensor for tensor, _ in tensors[-nodes // 100 :]))


def heft(nodes: int, reach: int) -> Work:
    draw = random.Random(0)
    costs = {task: {backend: draw.uniform(1, 20) for backend in "abc"} for task in range(nodes)}
    transfers = {(one, task): draw.uniform(0, 20) for task in range(1, nodes) for one in parents(draw, task, reach)}
    return partial(wb.heft, costs, transfers)


def on_a_new_graph(planner: Callable[[wb.Graph], object]) -> Callable[[int, int], Work]:
    """A copy has nothing cached, so its shapes are inferred and it is run, as on a user's first call."""

    def prepare(nodes: int, reach: int) -> Work:
        graph = random_graph(nodes, reach)
        return lambda: planner(replace(graph))

    return prepare


def under_a_placement(nodes: int, reach: int) -> Work:
    graph = random_graph(nodes, reach)
    return partial(wb.plan_memory, graph, placement=wb.place(graph, BACKENDS))


PLANNERS = {
    "heft": heft,
    "place": on_a_new_graph(partial(wb.place, backends=BACKENDS)),
    "plan_memory": on_a_new_graph(wb.plan_memory),
    "plan_memory with backward": on_a_new_graph(partial(wb.plan_memory, backward=True)),
    "plan_memory under a placement": under_a_placement,
}


def growth() -> Iterator[Ratio]:
    for name, prepare in PLANNERS.items():
        for form, reach in (("deep", 4), ("wide", LARGE)):
            large, small = best_of_each([prepare(LARGE, reach), prepare(SMALL, reach)], repeats=3)
            yield Ratio(f"{name}, {LARGE:,} nodes, {form}", large, f"{SMALL:,} nodes", small, 20)


def growth_with_skips() -> Iterator[Ratio]:
    """A chain in which each node also reads a random earlier one, so that a backward pass keeps most tensors alive."""

    def prepare(nodes: int) -> Work:
        draw, b = random.Random(0), wb.Builder()
        tensors = [b.input("x", (4,))]
        for _ in range(nodes):
            tensors.append(tensors[-1] * draw.choice(tensors))
        graph = b.build(tensors[-1])
        return lambda: wb.plan_memory(replace(graph), backward=True)

    large, small = best_of_each([prepare(5_000), prepare(500)], repeats=3)
    yield Ratio("plan_memory with backward, 5,000 nodes, random skips", large, "500 nodes", small, 15)


def arenas() -> Iterator[Ratio]:
    for name, path, inputs in (
        ("ResNet-50, 1 image", models.resnet_path(), models.resnet_inputs()),
        ("MiniLM, 128 tokens", models.minilm_path(), models.minilm_inputs(tokens=128)),
    ):
        graph = wb.load(path)
        for passes, backward in (("forward", False), ("forward and backward", True)):
            plan = wb.plan_memory(graph, inputs, backward)
            yield Ratio(f"{name}, {passes}", plan.arena_bytes, "lower bound", plan.lower_bound, 1.1, byte_size)


if __name__ == "__main__":
    with threadpool_limits(1):
        print_ratios("Growth of the planners", [*growth(), *growth_with_skips()])
        print_ratios("Size of the arena", arenas())
