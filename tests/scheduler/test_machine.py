"""The scheduler on sizes alone: no tensor exists in this file."""

from collections import Counter
from itertools import pairwise

from hypothesis import given, settings

import workbench as wb
from tests.support.examples import diamond, running_sum
from tests.support.random_graphs import wirings_and_parts
from workbench.events import Delivered, Finished, Fired, Found, Stalled
from workbench.graph.graph import Graph
from workbench.graph.node import Node
from workbench.scheduler.announcing import Announcer
from workbench.scheduler.foresight import early_and_late, foreseen
from workbench.scheduler.stalls import Stall


def inferred(graph):
    dims = wb.infer_dims(graph)
    return {name: dims.shape(name) for name in (*graph.sources, *graph.writer)}


def play(graph, shapes, fed, after_each=lambda scheduler: None):
    scheduler = Announcer(graph, shapes, fed)
    events, firings = scheduler.started("forward", graph.nodes), []
    while firing := scheduler.next_firing():
        firings.append(firing)
        events += scheduler.fired(firing, [shapes.get(name) for name in firing.node.outputs], 0)
        after_each(scheduler)
    stall, now = Stall(scheduler, graph, graph.nodes, "forward", False), (len(firings), "forward")
    ending = Stalled(*now, stall.roots, stall.waiting) if stall.work_is_left else Finished(*now, len(firings))
    return scheduler, [*events, *(Found(*now, finding) for finding in stall.findings), ending], firings


def counters(scheduler, node):
    return [port.counter for port in scheduler.tasks[node].ports]


def literal(*rows):
    nodes = tuple(Node(name, "Op", tuple(reads.split()), (name,)) for name, reads in rows)
    return Graph(nodes=nodes, inputs=("x",), outputs=(rows[-1][0],))


def test_ties_go_to_the_order_of_the_file():
    _, _, firings = play(literal(("late", "b"), ("a", "x"), ("b", "x"), ("c", "x")), {}, {"x"})
    assert [firing.node.name for firing in firings] == ["a", "b", "late", "c"]


def test_fan_out_is_free_and_an_input_is_delivered_once():
    scheduler, events, _ = play(graph := literal(("a", "x"), ("b", "x")), {"x": (2, 3)}, {"x"})
    assert [str(event.output) for event in events if isinstance(event, Delivered)] == ['"x" P 6:1']
    assert [str(counters(scheduler, node)[0]) for node in graph.nodes] == ["C 6:1 + R 6:1 > P 6:1"] * 2


def test_an_empty_tensor_is_still_waited_for():
    _, events, firings = play(literal(("b", "a"), ("a", "x")), {"x": (0,), "a": (0,)}, {"x"})
    assert [firing.node.name for firing in firings] == ["a", "b"]
    assert [str(event.counters[0]) for event in events if isinstance(event, Fired)] == ["C 0:0 + R 0:1 ≤ P 0:1"] * 2


def test_early_and_late_steps_of_the_diamond():
    _, _, firings = play(diamond(), {}, {"x"})
    assert [firing.node.name for firing in firings] == ["a", "b", "c", "d", "add"]
    assert early_and_late(firings) == ([1, 2, 3, 2, 4], [1, 2, 3, 3, 4])


def test_counters_of_a_loop_grow_in_elements_and_tokens():
    graph = running_sum()
    scheduler, events, firings = play(graph, inferred(graph), graph.sources)
    assert Counter(firing.node.name for firing in firings) == {"state": 4, "pop": 3, "add": 3, "stack": 4}
    assert [str(e.counters[1]) for e in events if isinstance(e, Fired) and e.node == "add"] == [
        "C 0:0 + R 2:1 ≤ P 2:1",
        "C 2:1 + R 2:1 ≤ P 4:2",
        "C 4:2 + R 2:1 ≤ P 6:3",
    ]
    assert scheduler.channels["state.value"].totals == [2, 4, 6, 8]
    assert isinstance(events[-1], Finished)


def test_a_long_chain_and_a_wide_fan_out_need_no_recursion():
    names = ["x", *map(str, range(50_000))]
    chain = literal(*((name, before) for before, name in pairwise(names)))
    assert len(play(chain, {}, {"x"})[2]) == 50_000
    (finding,) = (event.finding for event in play(chain, {}, ())[1] if isinstance(event, Found))
    assert (finding.node, len(finding.waiting)) == ("0", 49_999)
    assert len(play(literal(("a", "x"), *((str(index), "a") for index in range(10_000))), {}, {"x"})[2]) == 10_001


def expected_firings(graph, shapes):
    """For a run that finishes, from the lengths of the loops alone."""
    lengths, firings = {}, {}
    for _ in graph.nodes:
        for node in graph.nodes:
            streams = [lengths[name] for name in node.inputs if name in lengths]
            if node.op == "Pop":
                firings[node.name] = lengths[node.outputs[0]] = shapes[node.inputs[0]][0]
            elif node.op == "Memorize":
                lengths[node.outputs[1]] = node.attributes["steps"]
                firings[node.name] = lengths[node.outputs[0]] = node.attributes["steps"] + 1
            elif node.op == "Stack":
                firings[node.name] = node.attributes["count"]
            else:
                firings[node.name] = min(streams, default=1)
                lengths |= dict.fromkeys(node.outputs if streams else (), firings[node.name])
    return +Counter(firings)


@settings(max_examples=400)
@given(wirings_and_parts())
def test_a_random_graph_finishes_or_stalls_at_a_true_root(graph):
    def c_never_passes_p(scheduler):
        for counter in (counter for node in graph.nodes for counter in counters(scheduler, node)):
            assert counter.consumed <= counter.produced
            assert counter.consumed_tokens <= counter.produced_tokens

    shapes, fed = inferred(graph), set(graph.sources) - set(graph.cuts)
    scheduler, events, firings = play(graph, shapes, fed, c_never_passes_p)
    assert all(counter.satisfied for event in events if isinstance(event, Fired) for counter in event.counters)
    findings = [event.finding for event in events if isinstance(event, Found)]
    if isinstance(events[-1], Finished):
        assert not findings
        assert Counter(firing.node.name for firing in firings) == expected_firings(graph, shapes)
        return
    assert isinstance(events[-1], Stalled)
    assert findings
    for (_, counter), finding in zip(events[-1].roots, findings, strict=False):
        writer = graph.writer.get(counter.tensor)
        if "unconsumed" in finding.message:
            assert counter.consumed_tokens < counter.produced_tokens
            continue
        assert not counter.satisfied
        if "cycle" in finding.message:
            assert counter.tensor in finding.path
        elif writer is None:
            assert counter.tensor not in fed
        else:
            assert scheduler.channels[counter.tensor].closed
    explained = {name for finding in findings for name in (finding.node, *finding.waiting)}
    assert explained >= set(events[-1].waiting)


@settings(max_examples=400)
@given(wirings_and_parts())
def test_an_order_that_is_foreseen_is_the_schedulers_own(graph):
    fed = set(graph.sources) - set(graph.cuts)
    _, events, firings = play(graph, inferred(graph), fed)
    goes_straight = isinstance(events[-1], Finished) and all(node.domain == "" for node in graph.nodes)
    assert foreseen(graph, fed) == (firings if goes_straight else None)
