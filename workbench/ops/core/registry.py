"""Looking up an operator's definition, and choosing among its kernels."""

from collections.abc import Callable
from typing import Any, TypeAlias

from workbench.events import Candidate
from workbench.graph.node import Node
from workbench.graph.wiring import CONTROL_OPS
from workbench.ops.core.call import Call
from workbench.ops.core.definition import Family, Kernel, Operator, Supports, numpy_kernel

Revision: TypeAlias = tuple[tuple[tuple[str, str], Operator], ...]

ANY_OP = "*"
UNDEFINED = Operator()

built_in: dict[tuple[str, str], Operator] = {}
"""(domain, operator) → its definition."""

overrides: dict[tuple[str, str], Operator] = {}
"""The definitions that `wb.register` made or extended."""


def define(
    op: str,
    family: Family,
    function: Callable[..., Any],
    *,
    domain: str = "",
    supports: Supports | None = None,
    widen: bool | None = None,
    any_dtype: bool | None = None,
    **parts: Any,
) -> None:
    """Add a built-in operator with one NumPy kernel. `parts` are the other fields of Operator.

    Unless told otherwise, a kernel that only moves elements takes any dtype as it is, and any other takes the ordinary
    dtypes and computes half precision in float32.
    """
    moves = parts.get("moves") is not None
    any_dtype = moves if any_dtype is None else any_dtype
    widen = not any_dtype if widen is None else widen
    kernel = numpy_kernel(function, supports=supports, any_dtype=any_dtype, widen=widen)
    built_in[domain, op] = Operator(family=family, kernels=(kernel,), **parts)


def find_built_in(node: Node) -> Operator:
    return built_in.get((node.domain, node.op)) or built_in.get((node.domain, ANY_OP), UNDEFINED)


def find(node: Node) -> Operator:
    return overrides.get((node.domain, node.op)) or find_built_in(node)


def revision() -> Revision:
    """Changes whenever the user registers something, for caches to key on."""
    return tuple(overrides.items())


def redefined_since(earlier: Revision, part: str) -> set[tuple[str, str]]:
    """The operators whose "kernels" or "gradient" is not what it was."""
    then = dict(earlier)

    def as_defined(key: tuple[str, str], added: dict[tuple[str, str], Operator]) -> Any:
        return getattr(added.get(key) or built_in.get(key, UNDEFINED), part)

    return {key for key in (*then, *overrides) if as_defined(key, then) != as_defined(key, overrides)}


def choose(call: Call, kernels: tuple[Kernel, ...]) -> tuple[Kernel | None, tuple[Candidate, ...]]:
    """The first kernel that does not refuse, and every kernel's answer."""
    chosen = None
    candidates = []
    for kernel in kernels:
        refusal = kernel.refusal(call)
        if refusal is None and chosen is None:
            chosen = kernel
        candidates.append(Candidate(kernel.name, refusal is None, refusal or kernel.merit))
    return chosen, tuple(candidates)


def runs_inside(node: Node) -> bool:
    """If, Loop, Scan and functions have no kernel: the engine runs their body, unless the user registers one."""
    return (node.calls_function or (node.op in CONTROL_OPS and not node.domain)) and not find(node).kernels
