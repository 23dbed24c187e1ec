"""Writing nodes as Python expressions. The Builder and the gradient rules both work this way."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any, NoReturn

import numpy as np
import onnx

from workbench.errors import WorkbenchError
from workbench.graph import dtypes
from workbench.graph.dtypes import Array, DType
from workbench.graph.names import Namespace
from workbench.graph.node import OWN_DOMAIN, Node
from workbench.graph.regions import VIEW, region_text
from workbench.graph.schemas import Formal, Schema, find_schema, first_opsets, user_operators
from workbench.text import listing, quoted, suggestion

DEFAULT_OPSET = 23


def _operator(op: str, reflected: bool = False) -> Callable[["Tensor", Any], "Tensor"]:
    def method(self: "Tensor", other: Any) -> "Tensor":
        result: Tensor = self.emitter.op(op, *((other, self) if reflected else (self, other)))
        return result

    return method


class Tensor:
    """A tensor of a graph that is being built. `.name` is its name; + - * / @ ** [] and comparisons add nodes."""

    __array_ufunc__ = None  # So that `array @ tensor` comes here, and not to NumPy.
    __iter__ = None  # Python would index it for ever, as its length is not known.

    def __init__(self, emitter: "Emitter", name: str, dtype: DType | None) -> None:
        self.emitter = emitter
        self.name = name
        self.dtype = dtype

    __add__, __radd__ = _operator("Add"), _operator("Add", reflected=True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", reflected=True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", reflected=True)
    __matmul__, __rmatmul__ = _operator("MatMul"), _operator("MatMul", reflected=True)
    __pow__, __rpow__ = _operator("Pow"), _operator("Pow", reflected=True)
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterOrEqual")
    __lt__, __le__ = _operator("Less"), _operator("LessOrEqual")

    def __neg__(self) -> "Tensor":
        result: Tensor = self.emitter.op("Neg", self)
        return result

    def __getitem__(self, key: Any) -> "Tensor":
        result: Tensor = self.emitter.op(VIEW, self, domain=OWN_DOMAIN, region=region_text(key))
        return result

    def __setitem__(self, key: Any, value: Any) -> None:
        raise WorkbenchError(
            f"{quoted(self.name)} cannot be changed. Write slices into a buffer: b.buffer(name, shape)."
        )

    def __bool__(self) -> NoReturn:
        raise WorkbenchError(f"{quoted(self.name)} has no value until the graph runs. Choose with Where, not with if.")

    def __repr__(self) -> str:
        return f"<Tensor {quoted(self.name)}>"

    def _prepare_to_be_read(self) -> None:
        """A buffer joins its writes here."""


class Emitter:
    """Collects nodes and constants. Every ONNX operator is a method: `emitter.Relu(x)`."""

    def __init__(self, opset: int = DEFAULT_OPSET) -> None:
        self._opset = opset
        self._nodes: list[Node] = []
        self._constants: dict[str, Array] = {}
        self._names = Namespace()

    def __getattr__(self, op: str) -> Callable[..., Any]:
        if op not in first_opsets() and op not in user_operators:
            hint = suggestion(op, [*first_opsets(), *user_operators])
            raise AttributeError(f"{quoted(op)} is no ONNX operator, and none that wb.register added.{hint}")
        method = partial(self.op, op)
        if schema := find_schema(op, self._opset):
            inputs = ", ".join(formal.name for formal in schema.inputs)
            keywords = "".join(f", {name}=..." for name in schema.onnx.attributes)
            method.__doc__ = f"{op}({inputs}{keywords})\n{schema.onnx.doc}"
        return method

    def __dir__(self) -> Iterator[str]:
        yield from (*super().__dir__(), *first_opsets(), *user_operators)

    def op(
        self,
        op: str,
        /,
        *inputs: Any,
        name: str | None = None,
        outputs: int | Sequence[str] | None = None,
        domain: str | None = None,
        **attributes: Any,
    ) -> Any:
        """Add a node of any operator and return its output, or a tuple of its outputs.

        Inputs may be tensors, arrays, numbers or None (left out). Keywords are attributes, or inputs by their ONNX
        name. `outputs` gives the number of outputs, or their names.
        """
        usual_domain, usual_outputs = user_operators.get(op, ("", 1))
        domain = usual_domain if domain is None else domain
        opset = 1 if domain else max(self._opset, first_opsets().get(op, 1))
        schema = find_schema(op, opset, domain)
        given = _with_keyword_inputs(op, schema, inputs, attributes)
        operands = self._operands(op, schema, given)
        attributes = {key: _attribute(schema, key, value) for key, value in attributes.items() if value is not None}
        if outputs is None:
            outputs = self._output_count(schema, operands, attributes) if schema else usual_outputs
        name = self._claim(name, op)
        if isinstance(outputs, int):
            written = (name,) if outputs == 1 else tuple(self._names.fresh(f"{name}.{i}") for i in range(outputs))
        else:
            written = tuple(output if output in ("", name) else self._claim(output, op) for output in outputs)
        read = tuple("" if operand is None else operand.name for operand in operands)
        self._nodes.append(Node(name, op, read, written, MappingProxyType(attributes), domain, opset, self._source()))
        results = tuple(
            Tensor(self, output, _output_dtype(schema, index, operands, attributes))
            for index, output in enumerate(written)
        )
        return results[0] if len(results) == 1 else results

    def constant(self, value: Any, dtype: Any = None, name: str | None = None) -> Tensor:
        """Add a tensor with a fixed value. Unlike a parameter, it gets no gradient unless `wrt` names it."""
        array = dtypes.converted(value, None if dtype is None else dtypes.parse(dtype), "A constant")
        name = self._claim(name, "const")
        self._constants[name] = array
        return Tensor(self, name, array.dtype)

    def _source(self) -> str | None:
        return None

    def _claim(self, name: str | None, stem: str) -> str:
        if name is None:
            return self._names.numbered(stem)
        if not isinstance(name, str) or not name:
            raise WorkbenchError(f"A name must be a string that is not empty, not {name!r}.")
        if name in self._names.taken:
            raise WorkbenchError(f"The name {quoted(name)} is taken. Choose another, or start from a new Builder.")
        return self._names.fresh(name)

    def _own(self, tensor: Any) -> Tensor:
        if not isinstance(tensor, Tensor):
            raise WorkbenchError(f"Expected a tensor of this Builder, not {type(tensor).__name__}.")
        if tensor.emitter is not self:
            raise WorkbenchError(f"{quoted(tensor.name)} belongs to another Builder.")
        tensor._prepare_to_be_read()
        return tensor

    def _operands(self, op: str, schema: Schema | None, given: Sequence[Any]) -> list[Tensor | None]:
        formals = [schema.input(index) if schema else None for index in range(len(given))]
        bound = {
            formal.type_name: value.dtype
            for formal, value in zip(formals[::-1], given[::-1], strict=True)
            if formal and isinstance(value, Tensor)
        }
        beside = next((value.dtype for value in given if isinstance(value, Tensor)), None)
        operands: list[Tensor | None] = []
        for formal, value in zip(formals, given, strict=True):
            if value is None or isinstance(value, Tensor):
                operands.append(None if value is None else self._own(value))
                continue
            dtype = bound.get(formal.type_name) if formal else None
            if dtype is None:
                dtype = _literal_dtype(formal, value, beside)
            operands.append(self.constant(dtypes.converted(value, dtype, f"The constant given to {op}")))
            if formal:
                bound[formal.type_name] = self._constants[operands[-1].name].dtype  # type: ignore[union-attr]
        return operands

    def _output_count(self, schema: Schema, operands: Sequence[Tensor | None], attributes: dict[str, Any]) -> int:
        if schema.onnx.name != "Split":
            return max(1, int(schema.onnx.min_output))
        sizes = self._constants.get(operands[1].name) if len(operands) > 1 and operands[1] is not None else None
        parts = attributes.get("num_outputs") or len(attributes.get("split", ()) if sizes is None else sizes)
        if not parts:
            raise WorkbenchError("Split needs to know its parts: pass split=[...], num_outputs=n or outputs=n.")
        return int(parts)


def _with_keyword_inputs(op: str, schema: Schema | None, inputs: Sequence[Any], keywords: dict[str, Any]) -> list[Any]:
    """Moves keywords that name inputs out of `keywords`, so that `axes=[1]` works in every opset."""
    given = list(inputs)
    if schema is None:
        return given
    if schema.variadic and len(given) == 1 and isinstance(given[0], list | tuple):
        given = list(given[0]) if any(isinstance(item, Tensor) for item in given[0]) else given
    known = schema.onnx.attributes
    for key in [key for key in keywords if key not in known]:
        position = schema.position(key)
        if position is None:
            takes = listing([*known, *(formal.name for formal in schema.inputs)], most=20)
            raise WorkbenchError(f"{op} has no attribute or input {quoted(key)}. It takes {takes}.")
        given += [None] * (position + 1 - len(given))
        if given[position] is not None:
            raise WorkbenchError(f"{op} was given its input {quoted(key)} twice.")
        value = keywords.pop(key)
        given[position] = [value] if key == "axes" and isinstance(value, int) else value
    while given and given[-1] is None:
        given.pop()
    return given


def _literal_dtype(formal: Formal | None, value: Any, beside: DType | None) -> DType | None:
    """The dtype of a constant that no other operand decides; None keeps its own."""
    allowed = formal.dtypes if formal else ()
    if len(allowed) == 1:
        return allowed[0]
    if hasattr(value, "dtype"):
        return None
    takes_floats = not allowed or any(map(dtypes.is_float, allowed))
    return beside if takes_floats and dtypes.is_float(beside) and not isinstance(value, bool) else None


def _attribute(schema: Schema | None, name: str, value: Any) -> Any:
    formal = schema.onnx.attributes.get(name) if schema else None
    kind = formal.type.name if formal else ""
    if kind == "TENSOR":
        if isinstance(value, onnx.TensorProto):
            value = onnx.numpy_helper.to_array(value)
        array = dtypes.converted(value, None, f"The attribute {quoted(name)}")
        return array.reshape(1) if schema and schema.onnx.name == "ConstantOfShape" and array.size == 1 else array
    if name in ("to", "dtype") and kind == "INT" and not isinstance(value, int):
        return dtypes.to_onnx(dtypes.parse(value))
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and kind):
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        return tuple(item.item() if isinstance(item, np.generic) else item for item in value)
    if isinstance(value, np.ndarray):
        return dtypes.converted(value, None, f"The attribute {quoted(name)}")
    value = int(value) if isinstance(value, bool) else value
    return (value,) if kind in ("INTS", "FLOATS") else value


def _output_dtype(
    schema: Schema | None, index: int, operands: Sequence[Tensor | None], attributes: dict[str, Any]
) -> DType | None:
    """A good guess, used only to give a dtype to the numbers written beside this tensor."""
    first = next((operand.dtype for operand in operands if operand is not None), None)
    if schema is None:
        return first
    formal = schema.outputs[min(index, len(schema.outputs) - 1)]
    for position, operand in enumerate(operands):
        if operand is not None and (other := schema.input(position)) and other.type_name == formal.type_name:
            return operand.dtype
    if len(formal.dtypes) == 1:
        return formal.dtypes[0]
    if element_type := attributes.get("to") or attributes.get("dtype"):
        return dtypes.from_onnx(element_type)
    if isinstance(value := attributes.get("value"), np.ndarray):
        return dtypes.parse(value.dtype)
    if "value_int" in attributes or "value_ints" in attributes:
        return dtypes.INT64
    return dtypes.FLOAT32 if dtypes.FLOAT32 in formal.dtypes else None
