"""`wb.register`: a user's own operator, kernel or gradient rule."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError
from workbench.graph import dtypes as element_types
from workbench.graph.node import OWN_DOMAIN
from workbench.graph.schemas import first_opsets, user_operators
from workbench.ops.core import links, registry
from workbench.ops.core.backward import Backward
from workbench.ops.core.call import Call, Info, Mismatch
from workbench.ops.core.definition import GradientRule, Kernel, numpy_kernel
from workbench.text import listing, quoted

USER_DOMAIN = "custom"


def register(
    op: str,
    kernel: Callable[..., Any] | None = None,
    gradient: Callable[..., Any] | None = None,
    *,
    name: str = "user",
    domain: str | None = None,
    dtypes: Sequence[Any] | None = None,
    supports: Callable[..., str | None] | None = None,
    shape: Callable[..., Any] | None = None,
    outputs: int | None = None,
    elementwise: bool | None = None,
    stepwise: bool | None = None,
    saturating: bool | None = None,
    random: bool | None = None,
    domain_error: Callable[..., str | None] | None = None,
) -> None:
    """Add an operator, or give an existing one another kernel or gradient rule. Registering again replaces.

        wb.register("Cube", kernel=lambda x: x**3, gradient=lambda dy, x: dy * 3 * x**2)
        y = b.Cube(x)

    kernel(*inputs, **attributes): NumPy arrays in, an array or a tuple of arrays out. It is tried before the built-in
        kernel.
    gradient(dy, *inputs, **attributes): one gradient per input, as NumPy arrays (None for an input that has none).
        With several outputs, `dy` is a tuple.
    name: the kernel's name. Kernels with different names coexist, and the latest is tried first.
    domain: the operator's ONNX domain. Give it for a custom operator in a model file.
    dtypes: the dtypes of the first input that the kernel takes; all by default.
    supports(*inputs, **attributes): returns the reason why the kernel refuses, or None. Each input has `.shape` and
        `.dtype`.
    shape(*input_shapes, **attributes): the output's shape, or a list of shapes, so that it is known before the run.
        The outputs then have the first input's dtype.
    outputs: how many outputs a new operator has; one by default.
    elementwise: each element of the result comes from the same place in the broadcast inputs. NaN blame then follows
        single elements, and a memory plan may write the result over an input.
    stepwise: a rounding error in an input can move the result by a whole step, as in Floor.
    saturating: it is an activation that is flat at both ends, as Tanh is.
    random: two runs may give different results.
    domain_error(*numbers): for an elementwise operator, what is wrong with these inputs, such as "the logarithm of
        zero", or None. NaN blame quotes it.
    """
    if not isinstance(op, str) or not op:
        raise WorkbenchError(f"register takes the operator's name first, not {op!r}.")
    functions = {
        "kernel": kernel,
        "gradient": gradient,
        "supports": supports,
        "shape": shape,
        "domain_error": domain_error,
    }
    for role, function in functions.items():
        if function is not None and not callable(function):
            raise WorkbenchError(f"The {role} of {quoted(op)} must be a function, not {function!r}.")
    facts: dict[str, Any] = {
        "elementwise": elementwise,
        "broadcasts": elementwise,
        "in_place": elementwise,
        "stepwise": stepwise,
        "saturating": saturating,
        "family": "activation" if saturating else None,
        "random": random,
        "domain_error": domain_error,
    }
    facts = {fact: value for fact, value in facts.items() if value is not None}
    if kernel is None and (dtypes is not None or supports is not None or not (gradient or shape or facts)):
        raise WorkbenchError(f"Give {quoted(op)} a kernel, a gradient or a shape; dtypes and supports need a kernel.")
    key = _key(op, domain)
    operator = registry.overrides.get(key) or registry.built_in.get(key, registry.UNDEFINED)
    if kernel is not None:
        others = [existing for existing in operator.kernels if existing.name != name]
        kernels = (_kernel(kernel, name, dtypes, supports), *others)
        operator = replace(operator, kernels=kernels, foldable=False, in_place=False, hands_on=False, moves=None)
    if gradient is not None:
        operator = replace(operator, gradient=_gradient_rule(gradient))
    if shape is not None:
        operator = replace(operator, infer=_shape_rule(shape))
    if elementwise and operator.axes is None:
        operator = replace(operator, axes=links.broadcast)
    registry.overrides[key] = replace(operator, **facts)
    if op not in first_opsets():
        user_operators[op] = (key[0], outputs or user_operators.get(op, ("", 1))[1])


def unregister(op: str, *, domain: str | None = None) -> None:
    """Forget all that `register` added for an operator."""
    registry.overrides.pop(_key(op, domain), None)
    user_operators.pop(op, None)


def _key(op: str, domain: str | None) -> tuple[str, str]:
    if domain is None:
        domain = "" if op in first_opsets() else user_operators.get(op, (USER_DOMAIN, 1))[0]
    return "" if domain == "ai.onnx" else domain, op


def _kernel(
    function: Callable[..., Any], name: str, dtypes: Sequence[Any] | None, supports: Callable[..., str | None] | None
) -> Kernel:
    allowed = (
        None if dtypes is None else [element_types.parse(dtype) for dtype in np.atleast_1d(np.array(dtypes, object))]
    )

    def refusal(call: Call) -> str | None:
        if allowed is not None and call.info(0).dtype not in allowed:
            return f"it takes {listing(map(str, allowed))}, not {call.info(0).dtype}"
        answer: object = supports(*call.inputs, **call.attributes) if supports else None
        return "its `supports` says no" if answer is False else answer if isinstance(answer, str) else None

    def owned(*inputs: Any, **attributes: Any) -> Any:
        # Results are kept and made read-only, which must not reach an array that the user still holds.
        result = function(*inputs, **attributes)
        if result is None:
            raise TypeError("the kernel returned None, not an array")
        return tuple(map(np.array, result)) if isinstance(result, tuple) else np.array(result)

    return replace(numpy_kernel(owned, name=name, supports=refusal, any_dtype=True), merit="it was registered")


def _shape_rule(function: Callable[..., Any]) -> Callable[[Call], list[Info]]:
    def infer(call: Call) -> list[Info]:
        shapes = [call.sizes(index) if call.has(index) else None for index in range(len(call.inputs))]
        try:
            result = function(*shapes, **call.attributes)
            several = result if len(call.node.outputs) > 1 else [result]
            return [Info(tuple(map(int, sizes)), call.info(0).dtype) for sizes in several]
        except Exception as error:
            raise Mismatch(f"its shape function raised {type(error).__name__}: {error}") from error

    return infer


def _gradient_rule(function: Callable[..., Any]) -> GradientRule:
    def rule(g: Backward) -> Any:
        dys = [
            g.zeros(g.call.output_shape(index), g.outputs[index].dtype or element_types.FLOAT32) if dy is None else dy
            for index, dy in enumerate(g.dys)
        ]
        return g.own("UserGradient", *g.inputs, *dys, outputs=len(g.inputs), rule=function, forward=g.call)

    return rule


def _user_gradient(*values: Any, rule: Callable[..., Any], forward: Call) -> list[Any]:
    inputs, dys = values[: len(forward.inputs)], values[len(forward.inputs) :]
    result = rule(dys[0] if len(dys) == 1 else dys, *inputs, **forward.attributes)
    gradients = result if isinstance(result, tuple | list) else [result]
    if result is None or len(gradients) != len(inputs):
        given = 0 if result is None else len(gradients)
        raise TypeError(f"the gradient rule must return one gradient per input, so {len(inputs)}, and returned {given}")
    return [
        np.zeros_like(x) if gradient is None or x is None else _fitted(np.asarray(gradient), x, index)
        for index, (gradient, x) in enumerate(zip(gradients, inputs, strict=True))
    ]


def _fitted(gradient: Any, x: Any, index: int) -> Any:
    """Sums over the axes that `x` was broadcast along, as the driver does for the built-in rules."""
    padded = (1,) * (gradient.ndim - x.ndim) + x.shape
    if gradient.ndim < x.ndim or any(want not in (1, have) for want, have in zip(padded, gradient.shape, strict=True)):
        raise ValueError(f"the gradient rule gave shape {gradient.shape} for input {index}, which has shape {x.shape}")
    stretched = tuple(axis for axis, size in enumerate(padded) if size != gradient.shape[axis])
    return np.array(gradient.sum(stretched), x.dtype).reshape(x.shape)


registry.define(
    "UserGradient",
    "gradient",
    _user_gradient,
    domain=OWN_DOMAIN,
    any_dtype=True,
    foldable=False,
    infer=lambda call: [Info(call.info(i).shape, call.info(i).dtype) for i in range(len(call.node.outputs))],
)
