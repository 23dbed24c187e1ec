"""Sizes for the dynamic axes of generated inputs. A file has only their names to go by, and what reads them."""

import ast
import math
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeAlias

from workbench.dims.dims import axis_sizes, declaration
from workbench.dims.inference import Inference
from workbench.dims.mismatches import Clue, origins
from workbench.dims.shapes import Shapes, too_large
from workbench.errors import WorkbenchError, is_whole
from workbench.findings import Finding
from workbench.graph.graph import Declaration, Graph, Shape, parsed_shape
from workbench.graph.node import Node
from workbench.graph.order import sources_of
from workbench.limits import Limits
from workbench.ops.core.call import Info, Mismatch
from workbench.runtime.program import program_of
from workbench.text import listing, names, printable, quoted

Axis: TypeAlias = str | tuple[str, int]
"""A dynamic axis: its name, or else its input and its position."""

_USUAL_SIZES = (8, 16, 32, 64, 224, 512, 3000)  # Images and sound need room for their strides. Whisper takes 3,000.
_PICTURE_SIZES = (28, 96, 128, 256, 299, 384, 640)  # Tried only to mend a mismatch.
_LONGEST_FORMULA = 200
_ARITHMETIC: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.FloorDiv: operator.floordiv,
}


def fitting_sizes(graph: Graph, wanted: Sequence[str], dims: Mapping[str, Any], limits: Limits) -> "Sizing":
    """`dims` binds dynamic axes by name, or gives an input its whole shape.

    A mismatch remains only if it is the model's: one that sizes of our choosing may have caused raises.
    """
    declared = {name: declaration(graph, name) for name in wanted}
    whole = {name: size for name, size in dims.items() if isinstance(size, tuple | list)}
    given = dict[Axis, int](axis_sizes(graph, {name: dims[name] for name in dims if name not in whole}).items())
    for name, sizes in whole.items():
        if name not in graph.inputs:
            raise WorkbenchError(f"The model has no input {quoted(str(name))}. Its inputs are {names(graph.inputs)}.")
        shape = parsed_shape(name, sizes)
        if name in declared:
            for label, fixed in zip(declared[name].shape or (), shape, strict=False):
                if isinstance(label, str) and isinstance(fixed, int):  # Other inputs may have that axis too.
                    given.setdefault(label, fixed)
            declared[name] = replace(declared[name], shape=shape)
    first = Sizing(graph, declared, given, limits, {})
    for usual in _USUAL_SIZES:
        for past in (usual, 0):  # Some decoders declare no room in their mask for a cache.
            tried = {axis: past if _is_past(axis) else usual for axis in first.chosen if not _customary_size(axis)}
            if (sizing := first.changed(tried)).fits:
                return sizing
    return _repaired(first)


def _repaired(sizing: "Sizing") -> "Sizing":
    """Goes from mismatch to mismatch, and changes the axes that each comes from until it is gone."""
    position = {node: at for at, node in enumerate(sizing.graph.nodes)}
    settled: set[Node] = set()
    while node := min(sizing.faults.keys() - settled, key=position.__getitem__, default=None):
        settled.add(node)
        axes = sizing.axes_behind(node)
        trials = map(sizing.changed, _other_sizes(sizing, node, axes))
        broken = sizing.faults.keys() - {node}
        mended = (t for t in trials if not t.too_large and t.faults.keys() & settled <= broken and t.reaches(node))
        if better := next(mended, None):
            sizing = better
        elif not all(map(is_batch, axes)):  # A dynamic batch that cannot be 1 is the model's fault.
            raise WorkbenchError(
                f"Could not generate inputs whose shapes fit. Feed them, or give their sizes with dims=. With "
                f"{sizing.described(axes)}: {sizing.faults[node].message}"
            )
    return sizing


def _other_sizes(sizing: "Sizing", node: Node, axes: Sequence[Axis]) -> Iterator[dict[Axis, int]]:
    """A size that the node sees, one that makes its operands equally large, or a usual one."""
    operands = [info for info in map(sizing.shapes.info, node.reads) if info.shape is not None]
    spelt = [tuple(info.value.flat) for info in operands if info.value is not None and info.value.dtype == "int64"]
    every: list[Any] = [*(info.shape or () for info in operands), *spelt]
    shapes = [[int(size) for size in shape if is_whole(size) and size > 0] for shape in every]
    seen = list(dict.fromkeys(size for shape in shapes for size in shape))
    totals = set(map(math.prod, shapes))
    together = [axis for axis in axes if not is_batch(axis)]
    for group in [*([together] if len(together) > 1 else []), *([axis] for axis in axes)]:
        now = sizing.chosen[group[0]]
        scaled = sorted({round(now * (want / have) ** (1 / len(group))) for want in totals for have in totals})
        sizes = [size for size in (*seen, *scaled, *_USUAL_SIZES, *_PICTURE_SIZES) if size > 1]
        for size in dict.fromkeys([*sizes, 1]):  # 1 comes last, as it broadcasts with anything.
            yield dict.fromkeys(group, size)


class Sizing:
    """One choice of sizes.

    infos: input → its shape and dtype.
    chosen: the sizes that are made up, as neither the user nor the model gave them.
    tokens: the length of the token sequence, or 0 if there is none.
    past: how many earlier tokens the key and value caches hold.
    """

    def __init__(
        self,
        graph: Graph,
        declared: Mapping[str, Declaration],
        given: Mapping[Axis, int],
        limits: Limits,
        preferred: Mapping[Axis, int],
    ) -> None:
        self.graph, self.limits = graph, limits
        self._declared, self._given, self._preferred = declared, dict(given), preferred
        self.chosen: dict[Axis, int] = {}
        for name in declared:
            shape = self._shape(name)
            for at, size in self._sizes_that_readers_fix(name, len(shape)):
                self._given.setdefault(label if isinstance(label := shape[at], str) else self._unnamed(name, at), size)
        labels = [label for name in declared for label in self._shape(name) if isinstance(label, str)]
        self.past = next((self._named(label) for label in labels if _is_past(label) and label.isidentifier()), 0)
        ids = [name for name, d in declared.items() if d.dtype and d.dtype.kind == "i" and "mask" not in name]
        self.tokens = 0
        self.tokens = next((self._size(name, 1) for name in ids if len(self._shape(name)) == 2), 0)
        self.infos = {
            name: Info(tuple(self._size(name, at) for at in range(len(self._shape(name)))), declared[name].dtype)
            for name in declared
        }

    def changed(self, sizes: Mapping[Axis, int]) -> "Sizing":
        sizes = {**self.chosen, **sizes}
        return self if sizes == self.chosen else Sizing(self.graph, self._declared, self._given, self.limits, sizes)

    @cached_property
    def shapes(self) -> Shapes:
        return program_of(self.graph).executor(self.infos, self.limits).plan.shapes

    @cached_property
    def faults(self) -> dict[Node, Finding]:
        inner = {self.graph.by_name[str(fault.node)]: fault for fault in reversed(self.shapes.inner_faults)}
        return inner | self.shapes.faults

    @property
    def too_large(self) -> bool:
        return any(too_large(info, self.limits) for info in self.infos.values())

    @property
    def fits(self) -> bool:
        return not (self.too_large or self.faults)

    def reaches(self, node: Node) -> bool:
        """Whether no new mismatch before a node hides the node's own."""
        return not any(node.name in fault.waiting for fault in self.faults.values())

    def axes_behind(self, node: Node) -> list[Axis]:
        """The chosen axes that the numbers of a node's mismatch come from, or may come from."""
        unbound = self._unbound
        if node in unbound.faults or any(fault.node == node.name for fault in unbound.inner_faults):
            return []
        # With no trail to follow, as for a fault inside a function, any axis before the node may be the cause.
        ends: list[Clue] | None = [] if node in self.shapes.faults else None
        try:
            Inference()(node, self.shapes.calls[node].inputs)
        except Mismatch as mismatch:
            ends = origins(self.graph, self.shapes.calls, self.shapes.calls[node], mismatch) or None
        lost = [clue.tensor for clue in ends or () if clue.about == "axis" and clue.tensor in self.graph.writer]
        behind = sources_of(self.graph, node.reads if ends is None else lost)
        found = (
            axis
            for name in self.infos
            for at in range(len(self._shape(name)))
            if name in behind or Clue(name, "axis", at) in (ends or ())
            for axis in self._axes_at(name, at)
        )
        # A batch that had to suit a constant would hide a size that was baked in at export.
        is_baked = any(clue.about == "element" for clue in ends or ())
        return [axis for axis in dict.fromkeys(found) if not (is_baked and is_batch(axis))]

    def described(self, axes: Sequence[Axis]) -> str:
        titles = (
            printable(axis) if isinstance(axis, str) else f"axis {max(axis[1], 0)} of {quoted(axis[0])}"
            for axis in axes
        )
        return listing((f"{title} = {self.chosen[axis]}" for title, axis in zip(titles, axes, strict=True)), most=6)

    @cached_property
    def _unbound(self) -> Shapes:
        """What holds whatever sizes we choose."""
        infos = {name: Info(self._shape(name), declared.dtype) for name, declared in self._declared.items()}
        return program_of(self.graph).executor(infos, self.limits).plan.shapes

    def _axes_at(self, name: str, at: int) -> list[Axis]:
        """The chosen axes that one size of an input follows from."""
        label = self._shape(name)[at]
        parts = [label, *re.findall(r"\w+", label)] if isinstance(label, str) else [self._unnamed(name, at)]
        return [axis for axis in parts if axis in self.chosen]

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

    def _sizes_that_readers_fix(self, name: str, rank: int) -> Iterator[tuple[int, int]]:
        """(axis, size), where the input goes straight into a layer with weights, or is an attention's cache."""
        for node in self.graph.readers.get(name, ()):
            if len(node.inputs) > 1 and node.inputs[0] == name and node.inputs[1] in self.graph.weights:
                weight, groups = self.graph.weights[node.inputs[1]].shape, node.attributes.get("group", 1)
                if node.op == "Conv" and len(weight) == rank > 2 and isinstance(groups, int) and groups > 0:
                    yield 1, weight[1] * groups
                elif node.op == "MatMul" and len(weight) == 2 and rank:
                    yield rank - 1, weight[0]
            elif node.op == "GroupQueryAttention" and name in node.inputs[3:5] and rank == 4:
                heads, shared = (node.attributes.get(key) for key in ("num_heads", "kv_num_heads"))
                width = (self._unbound.info(node.inputs[0]).shape or (None,))[-1]
                if isinstance(heads, int) and isinstance(shared, int) and min(heads, shared) > 0:
                    yield 1, shared
                    if isinstance(width, int):  # With no key of its own, the query holds the keys and values too.
                        yield 3, width // (heads if node.inputs[1] else heads + 2 * shared)

    def _size(self, name: str, at: int) -> int:
        shape = self._shape(name)
        label = shape[at]
        if isinstance(label, int):
            return label
        if label is None:
            return self._choose(self._unnamed(name, at))
        # A decoder's mask covers the cache and the new tokens, though Optimum calls that "past_sequence_length + 1".
        if label not in self._given and self.tokens and ("total" in label or (_is_past(label) and "+" in label)):
            return self.past + self.tokens
        return self._named(label)

    def _named(self, label: str) -> int:
        if label not in self._given and not label.isidentifier() and len(label) <= _LONGEST_FORMULA:
            try:
                return max(0, self._formula(ast.parse(label, mode="eval").body))
            except (SyntaxError, ValueError, ZeroDivisionError):  # It is only a name with odd characters.
                pass
        return self._choose(label)

    def _choose(self, axis: Axis) -> int:
        if axis in self._given:
            return self._given[axis]
        return self.chosen.setdefault(axis, self._preferred.get(axis, _customary_size(axis) or _USUAL_SIZES[0]))

    def _unnamed(self, name: str, at: int) -> Axis:
        """The only axis of a vector is its last, and so no batch."""
        return name, at if len(self._shape(name)) > 1 else -1

    def _formula(self, term: Any) -> int:
        """Exporters name an axis that follows from others by a formula, such as "2*height"."""
        if isinstance(term, ast.Name):
            return self._named(term.id)
        if isinstance(term, ast.Constant) and type(term.value) is int:
            return term.value
        if isinstance(term, ast.BinOp) and type(term.op) in _ARITHMETIC:
            return _ARITHMETIC[type(term.op)](self._formula(term.left), self._formula(term.right))
        raise ValueError


def is_batch(axis: Axis) -> bool:
    return axis[1] == 0 if isinstance(axis, tuple) else "batch" in axis.lower() or axis.lower() in ("n", "b")


def _is_past(axis: Axis) -> bool:
    return isinstance(axis, str) and "past" in axis.lower()


def _customary_size(axis: Axis) -> int | None:
    return 1 if is_batch(axis) else 3 if isinstance(axis, str) and "channel" in axis.lower() else None
