"""Hypothesis strategies for whole graphs."""

from dataclasses import replace

import numpy as np
from hypothesis import strategies as st

import workbench as wb


@st.composite
def wirings(draw, loops=True):
    """Graphs of 2-vectors with fan-out, loops of any lengths, and nodes in any order. Many of them stall."""
    b = wb.Builder()
    tensors = [b.input("x", (2,), "float64"), b.parameter("w", np.array([0.3, -0.7]))]
    length = draw(st.integers(0, 3))
    lengths = st.sampled_from([length] * 6 + [1, 2])
    open_loops = []

    def pick():
        return tensors[-1 - draw(st.integers(0, len(tensors) - 1))]

    for kind in draw(st.lists(st.integers(0, 5 if loops else 2), min_size=1, max_size=9)):
        if kind == 0:
            tensors.append(b.Tanh(pick()))
        elif kind in (1, 2):
            tensors.append(pick() + pick() if kind == 1 else pick() * pick())
        elif kind == 3:
            rows = draw(lengths)
            tensors.append(b.pop(b.parameter(f"rows{len(tensors)}", np.linspace(-1, 1, rows * 2).reshape(rows, 2))))
        elif kind == 4:
            open_loops.append(b.memorize(tensors[draw(st.integers(0, 1))], steps=draw(lengths)))
            tensors.append(open_loops[-1].feedback)
        else:
            tensors.append(b.ReduceSum(b.stack(pick(), count=max(draw(lengths), 1)), axes=0, keepdims=0))
    for state in open_loops:
        state.update(pick())
    graph = b.build(tensors[-1], pick())
    return replace(graph, nodes=tuple(draw(st.permutations(graph.nodes))))


@st.composite
def wirings_and_parts(draw):
    graph = draw(wirings())
    if draw(st.booleans()):
        return graph
    return graph.subgraph(draw(st.lists(st.sampled_from([node.name for node in graph.nodes]), min_size=1)))


@st.composite
def shape_changing_graphs(draw):
    """Valid graphs whose shapes change at every node, some through Shape → Gather → Concat → Reshape."""
    sizes = st.integers(1, 4)
    start = shape = tuple(draw(st.lists(sizes, min_size=1, max_size=4)))
    b = wb.Builder()
    x = b.input("x", [f"axis{index}" for index in range(len(shape))])
    for _ in range(draw(st.integers(1, 7))):
        probe, axis = np.zeros(shape), draw(st.integers(0, len(shape) - 1))
        match draw(st.integers(0, 9)):
            case 0:
                perm = draw(st.permutations(range(len(shape))))
                x, probe = b.Transpose(x, perm=perm), probe.transpose(perm)
            case 1:
                columns = draw(sizes)
                x, probe = x @ np.ones((shape[-1], columns), "f"), np.zeros((*shape[:-1], columns))
            case 2:
                x, probe = b.Concat(x, b.Relu(x), axis=axis), np.concatenate([probe, probe], axis)
            case 3:
                x, probe = b.ReduceMean(x, axes=axis), probe.sum(axis, keepdims=True)
            case 4:
                target = b.Concat(b.Unsqueeze(b.Gather(b.Shape(x), axis), [0]), [-1], axis=0)
                x, probe = b.Reshape(x, target), probe.reshape(shape[axis], -1)
            case 5:
                x, probe = b.Unsqueeze(x, [axis]), np.expand_dims(probe, axis)
            case 6:
                x, probe = b.Slice(x, [0], [99], [axis], [2]), probe[(slice(None),) * axis + (slice(None, None, 2),)]
            case 7:
                other = np.ones([draw(sizes) if size == 1 else 1 for size in shape], "f")
                x, probe = x + other, probe + other
            case 8:
                x, probe = b.Flatten(x, axis=axis), probe.reshape(int(np.prod(shape[:axis])), -1)
            case 9:
                x, probe = b.Expand(x, b.Concat([2], b.Shape(x), axis=0)), np.stack([probe, probe])
        shape = probe.shape
    return b.build(x), start
