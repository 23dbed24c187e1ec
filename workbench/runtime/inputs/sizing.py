"""Sizes to try for the dynamic axes of generated inputs. A file has only their names to go by, and what reads them."""

import ast
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from workbench.dims.dims import declaration
from workbench.errors import WorkbenchError
from workbench.graph.graph import Declaration, Graph, Shape
from workbench.ops.core.call import Info
from workbench.text import quoted

_SIZES_TRIED = (8, 16, 32, 64, 224, 512, 3000)  # Images and sound need room for their strides. Whisper takes 3,000.
_LONGEST_FORMULA = 200
_ARITHMETIC: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.FloorDiv: operator.floordiv,
}


class Sizing(NamedTuple):
    infos: dict[str, Info]
    tokens: int  # The length of the token sequence, or 0 if there is none.
    past: int  # How many earlier tokens the key and value caches hold.


def sizings(
    graph: Graph, wanted: Sequence[str], given: Mapping[str, int], shapes: Mapping[str, Shape]
) -> Iterator[Sizing]:
    """Smallest first. Some decoders declare no room in their mask for a cache, so an empty one is tried too."""
    declared, given, tried = {name: declaration(graph, name) for name in wanted}, dict(given), []
    for name in filter(declared.__contains__, shapes):
        for label, fixed in zip(declared[name].shape or (), shapes[name], strict=False):
            if isinstance(label, str) and isinstance(fixed, int):  # Other inputs may have that axis too.
                given.setdefault(label, fixed)
        declared[name] = replace(declared[name], shape=shapes[name])
    for size in _SIZES_TRIED:
        for past in (size, 0):
            if (sizing := _Sizer(graph, declared, given, size, past).sizing()) not in tried:
                tried.append(sizing)
                yield sizing


class _Sizer:
    def __init__(
        self, graph: Graph, wanted: Mapping[str, Declaration], given: Mapping[str, int], usual: int, past: int
    ) -> None:
        self._graph = graph
        self._declared = wanted
        self._sizes = dict(given)
        self._usual = usual
        self._past = past
        for name in wanted:
            shape = self._shape(name)
            for axis, size in self._sizes_that_weights_fix(name, len(shape)):
                if isinstance(label := shape[axis], str):
                    self._sizes.setdefault(label, size)
        labels = [label for name in wanted for label in self._shape(name) if isinstance(label, str)]
        caches = [label for label in labels if _is_past(label) and label.isidentifier()]
        self._past = self._named(caches[0]) if caches else 0
        ids = [name for name, d in self._declared.items() if d.dtype and d.dtype.kind == "i" and "mask" not in name]
        self._tokens = 0
        self._tokens = next((self._size(name, 1) for name in ids if len(self._shape(name)) == 2), 0)

    def sizing(self) -> Sizing:
        infos = {
            name: Info(tuple(self._size(name, axis) for axis in range(len(self._shape(name)))), declared.dtype)
            for name, declared in self._declared.items()
        }
        return Sizing(infos, self._tokens, self._past)

    def _shape(self, name: str) -> Shape:
        declared = self._declared[name]
        if declared.container is not None or declared.dtype is None:
            what = "declares no dtype" if declared.container is None else "is a sequence or a map"
            raise WorkbenchError(f"The input {quoted(name)} {what}, so it cannot be generated. Feed it.")
        if declared.shape is None:
            raise WorkbenchError(
                f"The input {quoted(name)} declares no shape. Feed it, or pass dims={{{quoted(name)}: (1, 3, ...)}}."
            )
        return declared.shape

    def _sizes_that_weights_fix(self, name: str, rank: int) -> Iterator[tuple[int, int]]:
        """(axis, size), where the input goes straight into a Conv or a MatMul."""
        for node in self._graph.readers.get(name, ()):
            if len(node.inputs) > 1 and node.inputs[0] == name and node.inputs[1] in self._graph.weights:
                weight, groups = self._graph.weights[node.inputs[1]].shape, node.attributes.get("group", 1)
                if node.op == "Conv" and len(weight) == rank > 2 and isinstance(groups, int) and groups > 0:
                    yield 1, weight[1] * groups
                elif node.op == "MatMul" and len(weight) == 2 and rank:
                    yield rank - 1, weight[0]

    def _size(self, name: str, axis: int) -> int:
        shape = self._shape(name)
        label = shape[axis]
        if isinstance(label, int):
            return label
        if label is None:
            usual = 1 if axis == 0 and len(shape) > 1 else self._usual
            return dict(self._sizes_that_weights_fix(name, len(shape))).get(axis, usual)
        # A decoder's mask covers the cache and the new tokens, though Optimum calls that "past_sequence_length + 1".
        if label not in self._sizes and self._tokens and ("total" in label or (_is_past(label) and "+" in label)):
            return self._past + self._tokens
        return self._named(label)

    def _named(self, label: str) -> int:
        if label in self._sizes:
            return self._sizes[label]
        if not label.isidentifier() and len(label) <= _LONGEST_FORMULA:
            try:
                return max(0, self._formula(ast.parse(label, mode="eval").body))
            except (SyntaxError, ValueError, ZeroDivisionError):  # It is only a name with odd characters.
                pass
        lower = label.lower()
        if "batch" in lower or lower in ("n", "b"):
            return 1
        return self._past if _is_past(label) else 3 if "channel" in lower else self._usual

    def _formula(self, term: Any) -> int:
        """Exporters name an axis that follows from others by a formula, such as "2*height"."""
        if isinstance(term, ast.Name):
            return self._named(term.id)
        if isinstance(term, ast.Constant) and type(term.value) is int:
            return term.value
        if isinstance(term, ast.BinOp) and type(term.op) in _ARITHMETIC:
            return _ARITHMETIC[type(term.op)](self._formula(term.left), self._formula(term.right))
        raise ValueError


def _is_past(label: str) -> bool:
    return "past" in label.lower()
