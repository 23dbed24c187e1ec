"""Pop, Memorize and Stack. The scheduler decides when they fire; their kernels only hand values on.

Their gradient rules see the loop unrolled: a Pop with one output per slice, and a Stack with one input per firing.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from workbench.graph.node import OWN_DOMAIN
from workbench.graph.regions import ASSEMBLE
from workbench.ops.core import links
from workbench.ops.core.backward import Backward
from workbench.ops.core.call import Call, Info, Mismatch, differ
from workbench.ops.core.links import Link
from workbench.ops.core.registry import define
from workbench.text import shape_text


def _loop_node(op: str, function: Any, **parts: Any) -> None:
    define(op, "loop", function, domain=OWN_DOMAIN, any_dtype=True, foldable=False, **parts)


def _pop_info(call: Call) -> list[Info]:
    if not call.shape():
        raise Mismatch("a scalar has no first axis to loop over", call.whole(0))
    return [Info(call.shape()[1:], call.dtype())]


def _pop_gradient(g: Backward) -> Any:
    rows = {str(row): dy for row, dy in enumerate(g.dys) if dy is not None}
    return g.own(ASSEMBLE, *rows.values(), shape=g.call.sizes(), regions=list(rows))


_loop_node(
    "Pop",
    lambda x, row: x[row, ...],
    infer=_pop_info,
    axes=lambda call: links.surviving(range(1, call.rank()), range(call.rank() - 1)),
    gradient=_pop_gradient,
    hands_on=True,
    guard=True,
)


def _check_memorize(call: Call) -> None:
    init, update = call.info(0), call.info(1)
    if init.dtype and update.dtype and init.dtype != update.dtype:
        raise Mismatch(f"it starts as {init.dtype}, but its update is {update.dtype}", remedy="Cast the update.")
    if call.rank(0) != call.rank(1) or any(map(differ, call.shape(0), call.shape(1))):
        raise Mismatch(
            f"it starts as {shape_text(init.shape)}, but its update is {shape_text(update.shape)}",
            call.whole(1),
            remedy="A loop's state must keep its shape.",
        )


def _memorize_axes(call: Call) -> Iterator[Link]:
    for axis in range(call.rank()):
        yield Link(((0, axis), (1, axis)) if call.rank(1) == call.rank() else ((0, axis),), ((0, axis), (1, axis)))


def _memorize_gradient(g: Backward) -> Any:
    value, feedback = g.dys
    return feedback if value is None else value if feedback is None else value + feedback


_loop_node(
    "Memorize",
    lambda init, update, steps: (update, update) if init is None else (init, init),
    check=_check_memorize,
    infer=lambda call: [Info(call.info(0).shape, call.info(0).dtype)] * 2,
    axes=_memorize_axes,
    gradient=_memorize_gradient,
    elementwise=True,
    hands_on=True,
)
_loop_node(
    "Stack",
    lambda *collected, count: np.stack(collected),
    infer=lambda call: [Info((call.attributes["count"], *call.shape()), call.dtype())],
    axes=lambda call: links.surviving(range(call.rank()), range(1, call.rank() + 1)),
    gradient=lambda g: [g.Gather(g.dy, index) for index in range(len(g.inputs))],
)
