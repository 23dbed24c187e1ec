"""Differences that are no fault of a node. They are looked into only when a tensor is out of tolerance."""

import numpy as np

from workbench.compare import tolerance as rules
from workbench.compare.difference import measure, same_elements, typical
from workbench.compare.isolation import Isolation
from workbench.compare.reference import Reference
from workbench.diagnosis.nonfinite.origins import step_of
from workbench.graph.dtypes import Array, DType, float_limits
from workbench.graph.loops import Value
from workbench.graph.nesting import bodies_of
from workbench.graph.node import Node
from workbench.graph.order import reachable
from workbench.ops.core import registry
from workbench.ops.randomness import may_draw
from workbench.scheduler.state import Firing
from workbench.trace.recording import Recording
from workbench.trace.trace import Trace

_ATTEMPTS = 4
_HOPELESS = 1000  # An error this many times the slack will not be covered by another attempt.
_MOST_TIES = 0.02
_AGAINST_ONE = frozenset(
    {"Sigmoid", "Tanh", "Erf", "Gelu", "Elu", "Selu", "Celu", "Softplus", "Mish", "Sin", "Cos", "Log", "LogSoftmax"}
    | {"SoftmaxCrossEntropyLoss"}
)
"""Runtimes compute these to within a rounding error of 1, however small the result."""


def draws_random_numbers(recording: Recording, firing: Firing) -> bool:
    """Whether it did in this run: a Dropout may be switched off, and a branch not taken."""
    node = recording.plan.graph.by_name.get(firing.node.origin or "", firing.node)
    if not may_draw(node):
        return False
    if bodies_of(node):
        written = [value for value in firing.writes if value and len(recording.written_at(value[0])) > value[1]]
        runs = recording.inside.get(step_of(recording, written[0]), ()) if written else ()
        return any(draws_random_numbers(run, inner) for run in runs for inner in run.firings if inner)
    if node.op == "Dropout":
        training_mode = node.inputs[2]
        return bool(recording.load((training_mode, len(recording.written_at(training_mode)) - 1)).any())
    return True


def within_rounding(
    isolation: Isolation, firing: Firing, value: Value, expected: Array, grain: DType | None, tolerance: float
) -> bool:
    """Whether the error is no more than rounding makes of these operands, as when large terms cancel."""
    actual, node = isolation.value(value), firing.node
    if actual.shape != expected.shape:
        return False
    if grain is None:  # A value half way between two steps may go to either.
        steps = np.abs(actual.astype(np.float64) - expected) if rules.quantises(node) else np.array(np.inf)
        return bool(steps.max() <= 1 and steps.mean() <= _MOST_TIES)
    if grain == rules.QUANTISED:
        return False
    narrow, slack = rules.is_narrow(grain), np.zeros(actual.shape)
    floor = 4 * rules.epsilon(np.dtype(np.float32) if narrow else grain) * (node.op in _AGAINST_ONE)
    if not node.reads:  # A converter moves a tiny constant to zero, or to the nearest number above.
        floor = 2 * float(float_limits(grain).smallest_subnormal)
    for attempt in range(_ATTEMPTS):
        if (noise := rounding_noise(isolation, firing, value, grain, attempt)) is None:
            return False
        slack = np.maximum(slack, noise + floor)
        left = measure(actual, expected, narrowed=narrow, slack=slack)
        if left.relative <= tolerance:
            return True
        if left.max_absolute > _HOPELESS * slack.max() and actual.size > _HOPELESS:
            break
    return False


def rounding_noise(isolation: Isolation, firing: Firing, value: Value, grain: DType, attempt: int = 0) -> Array | None:
    """How far rounding may have moved each element of a value, or None if that cannot be tried."""
    actual, nudged = isolation.value(value), isolation.nudged(firing, value, grain, attempt)
    if getattr(nudged, "shape", None) != actual.shape:
        return None
    with np.errstate(all="ignore"):
        wide = nudged.astype(np.complex128 if actual.dtype.kind == "c" else float)
        noise = np.asarray(np.nan_to_num(np.abs(wide - actual), posinf=0))
    # The median, so that the jump of a few elements at a tie does not excuse the others.
    usual = np.median(noise[actual != 0]) if actual.any() else typical(np.ravel(noise))
    # Sums round once per term, and are kept in float32 even for narrower types.
    return np.asarray((4 if rules.is_narrow(grain) else 32) * np.maximum(noise, usual))


def overwriter(trace: Trace, reference: Reference, value: Value, tolerance: float) -> Node | None:
    """The later node whose result the reference holds under this value's name, if there is one."""
    program, held = trace.plan.full_graph, np.ravel(reference.counterparts[value].load())
    if (own := np.ravel(trace.value(*value))).size != held.size:
        return None

    def shares_memory(name: str) -> bool:
        other = reference.counterparts.get((name, value[1]))
        if other is not None:
            return same_elements(other.load(), held)
        return trace.iterations(name) > value[1] and np.size(trace.value(name, value[1])) == held.size

    def followers(name: str) -> list[str]:
        written = (node.outputs[0] for node in program.readers.get(name, ()) if node.outputs and node.outputs[0])
        return [name for name in written if name in program.writer and shares_memory(name)]

    for name in reachable(followers(value[0]), followers):
        node = program.writer[name]
        if registry.find(node).moves or node.op in ("Identity", "Cast") or not trace.iterations(name):
            continue  # Its result would be the same if nothing had been overwritten.
        ours = np.ravel(trace.value(name, value[1]))
        if measure(ours, own).relative <= tolerance:  # So would that of a Dropout, or of adding an epsilon.
            continue
        if (name, value[1]) in reference.counterparts or measure(ours, held).relative <= tolerance:
            return program.by_name.get(node.origin or "", node)
    return None


def shares_its_gradient(trace: Trace, reference: Reference, gradient: Value, later: Node) -> bool:
    """To PyTorch, an overwritten tensor and the result of `later` are one object, which has the result's gradient."""
    backward = trace.plan.backward
    assert backward is not None
    name = backward.gradients.get((later.outputs[0], backward.primals[gradient[0]][1]), "")
    other = reference.counterparts.get((name, 0))
    held = reference.counterparts[gradient].load()
    return other is not None and same_elements(other.load(), held)
