"""Seeded one-node models for every operator, in every version since opset 7, with random mixes of attributes.

A recipe takes a `Draw` and gives operands and keywords. A keyword becomes an attribute or an input, whichever the
version has under that name, and is dropped if it has neither.
"""

import functools
import os
import zlib
from typing import NamedTuple

import numpy as np
import onnx

from workbench.graph.dtypes import to_onnx
from workbench.graph.schemas import find_schema

OLDEST = 7
EFFORT = int(os.environ.get("WORKBENCH_TEST_EFFORT", "1"))  # Raise it to draw so many times more cases.
RECIPES = {}


def recipe(ops, function=None):
    """Registers a recipe for the operators that `ops` names, by call or as a decorator."""
    if function is None:
        return functools.partial(recipe, ops)
    RECIPES.update(dict.fromkeys(ops.split(), function))
    return function


class Draw:
    def __init__(self, op, opset, seed, dtype, rounded_to):
        self.op, self.opset, self.dtype, self.rounded_to = op, opset, dtype, rounded_to
        self.random = np.random.default_rng([zlib.crc32(op.encode()), opset, seed])

    def int(self, low, high):
        """From low to high, both included."""
        return int(self.random.integers(low, high + 1))

    def ints(self, count, low, high):
        return [self.int(low, high) for _ in range(count)]

    def pick(self, *options):
        return options[self.int(0, len(options) - 1)]

    def maybe(self, value):
        return self.pick(value, None)

    def since(self, opset, *options):
        return options if self.opset >= opset else ()

    def flag(self):
        return self.pick(None, 0, 1, 1)

    def shape(self, least=1, most=4):
        return self.ints(self.int(least, most), 1, 4)

    def stretched(self, shape):
        """A shape that broadcasts to this one."""
        return [self.pick(size, size, 1) for size in shape[self.int(0, len(shape)) :]]

    def axis(self, rank):
        return self.int(-rank if self.opset >= 11 else 0, rank - 1)

    def axes(self, rank):
        chosen = self.random.permutation(rank)[: self.int(1, rank)]
        return [int(axis) - self.pick(0, *self.since(11, rank)) for axis in chosen]

    def normal(self, *shape):
        return np.asarray(
            self.random.standard_normal(shape) * (4 if self.dtype == np.int32 else 1), self.rounded_to
        ).astype(self.dtype)

    def uniform(self, low, high, *shape):
        return np.asarray(self.random.uniform(low, high, shape), self.rounded_to).astype(self.dtype)

    def integers(self, low, high, *shape, dtype=np.int64):
        return np.asarray(self.random.integers(low, high + 1, shape), dtype)

    def bools(self, *shape):
        return self.integers(0, 1, *shape, dtype=bool)

    def tensor(self, least=1, most=4):
        return self.normal(*self.shape(least, most))


class Case(NamedTuple):
    label: str
    model: onnx.ModelProto
    inputs: dict  # The operands. What a keyword gave is a constant of the model.
    valid: bool  # Whether this version takes the dtypes of the operands.


@functools.cache
def _history():
    history = {}
    for schema in onnx.defs.get_all_schemas_with_history():
        if not schema.domain and not schema.deprecated:
            history.setdefault(schema.name, set()).add(max(OLDEST, schema.since_version))
    history["GroupNormalization"].add(18)  # Withdrawn, but files have it.
    return history


def versions(op):
    return sorted(_history()[op])


def draws(op, opset, dtype=np.float32, rounded_to=None):
    """Cases of one version: more of them for an operator that has more attributes to mix."""
    schema = find_schema(op, opset)
    choices = len(schema.onnx.attributes) + len(schema.inputs) - 1
    for seed in range(max(1, EFFORT * min(choices, 8) if opset == versions(op)[-1] else EFFORT * min(choices, 2))):
        drawn = RECIPES[op](Draw(op, opset, seed, dtype, rounded_to or dtype))
        drawn = drawn if isinstance(drawn, tuple) else (drawn,)
        operands, keywords = (drawn[:-1], drawn[-1]) if isinstance(drawn[-1], dict) else (drawn, {})
        yield one_node(op, opset, *operands, **keywords)


def one_node(op, opset, /, *operands, outputs=1, domain="", **keywords):
    schema = find_schema(op, opset, domain)
    names = {index: f"x{index}" for index, operand in enumerate(operands) if operand is not None}
    inputs = {name: np.asarray(operands[index]) for index, name in names.items()}
    attributes, constants = {}, []
    for name, value in keywords.items():
        if value is not None and name in schema.onnx.attributes:
            is_tensor = schema.onnx.attributes[name].type.name == "TENSOR"
            attributes[name] = onnx.numpy_helper.from_array(value) if is_tensor else np.asarray(value).tolist()
        elif value is not None and schema.position(name) is not None:
            names[schema.position(name)] = name
            constants.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    written = [f"y{index}" for index in range(min(outputs, schema.onnx.max_output))]
    read = [names.get(index, "") for index in range(max(names, default=-1) + 1)]
    node = onnx.helper.make_node(op, read, written, "node", domain=domain, **attributes)
    declared = [onnx.helper.make_tensor_value_info(name, to_onnx(x.dtype), x.shape) for name, x in inputs.items()]
    graph = onnx.helper.make_graph([node], op, declared, [onnx.ValueInfoProto(name=y) for y in written], constants)
    model = onnx.helper.make_model(
        graph,
        opset_imports=[onnx.helper.make_opsetid(*entry) for entry in {"": 17, domain: opset}.items()],
        ir_version=10,
    )
    given = {name: np.asarray(value).tolist() for name, value in keywords.items() if name in (*attributes, *read)}
    valid = all(inputs[name].dtype in schema.input(at).dtypes for at, name in enumerate(read) if name in inputs)
    return Case(f"{op}-{opset} {[x.shape for x in inputs.values()]} {given} → {len(written)}", model, inputs, valid)
