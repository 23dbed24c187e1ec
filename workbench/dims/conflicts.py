"""Layouts that run and are probably wrong. A false alarm costs more than a miss, so each rule asks for evidence."""

from collections.abc import Iterator, Sequence

from workbench.dims.axes import AxisNames, Name, Place, layout, places
from workbench.dims.mismatches import baked_sizes
from workbench.findings import Finding
from workbench.graph.node import Node
from workbench.ops.core import registry
from workbench.ops.core.call import Unknown
from workbench.ops.core.links import Relation
from workbench.ops.reshaping import permutation
from workbench.text import axes_text, printable, quoted

_ROLES = {
    "N": ("n", "batch", "batch_size", "batchsize"),
    "C": ("c", "channel", "channels", "num_channels"),
    "D": ("depth",),
    "H": ("h", "height"),
    "W": ("w", "width"),
}
_ROLE_OF = {word: role for role, words in _ROLES.items() for word in words}

Clash = tuple[Place, Place]


def conflicts(names: AxisNames) -> Iterator[Finding]:
    if not names.shapes.graph.nested:
        yield from baked_sizes(names.shapes.graph, names.shapes.calls, names.shapes.info)
    reported: set[frozenset[str]] = set()  # One mistake is met again at every later node.
    for node in names.shapes.calls:
        if node.op == "Transpose":
            yield from _undone_transpose(names, node)
        elif names.names:
            rule = _against_layout if registry.find(node).channels_first else _between_operands
            for finding, culprits in rule(names, node):
                if (key := frozenset(f"{name.origin} {name.text}" for name in culprits)) not in reported:
                    reported.add(key)
                    yield finding


def _binding(names: AxisNames, place: Place) -> Name | None:
    name = names.names.get(place)
    return name if name and name.text and not name.label_only and names.size(place) != 1 else None


def _between_operands(names: AxisNames, node: Node) -> Iterator[tuple[Finding, list[Name]]]:
    clashes: dict[tuple[str, str], list[Clash]] = {}
    for link in names.links(node) if len(node.reads) > 1 else ():
        if link.relation is Relation.SAME:
            named = [place for place in places(node.reads, link.inputs) if _binding(names, place)]
            for other in named[1:]:
                if _meaning(names.names[other]) != _meaning(names.names[named[0]]):
                    clashes.setdefault((named[0][0], other[0]), []).append((named[0], other))
    for (first, second), pairs in clashes.items():
        pairs.sort()
        ours, theirs = ([names.names[pair[side]] for pair in pairs] for side in (0, 1))
        order = _order([_meaning(name) for name in theirs], [_meaning(name) for name in ours])
        # Exporters give one size several names, so names from a file that merely differ prove nothing.
        if order is None and not all(name.authority == "given" for name in (ours[0], theirs[0])):
            continue
        remedy = "If they are the same axis, give it one name."
        if len(names.of(first) or ()) != len(names.of(second) or ()):
            remedy = "Broadcasting aligns axes from the right, so look for a missing keepdims or Unsqueeze."
        if order is not None:
            theirs_fixed, ours_fixed = (_perm(names, pairs, side, order) for side in (1, 0))
            remedy = f"Transpose {quoted(second)} with perm={theirs_fixed}, or {quoted(first)} with perm={ours_fixed}."
        message = (
            f"{node.title} combines {quoted(first)} {axes_text(names.of(first) or ())} with {quoted(second)} "
            f"{axes_text(names.of(second) or ())}: {_sourced(ours[0])} meets {_sourced(theirs[0])}. {remedy}"
        )
        path = tuple(dict.fromkeys(tensor for place in pairs[0] for tensor in names.path_to(place)))
        yield Finding("axes", "warning", message + node.made_at, node.name, second, path=path), [*ours, *theirs]


def _perm(names: AxisNames, pairs: Sequence[Clash], side: int, order: Sequence[int]) -> list[int]:
    """The permutation of one operand that lines it up with the other. `order` does that for the second."""
    axes = [pair[side][1] for pair in pairs]
    perm = list(range(len(names.of(pairs[0][side][0]) or ())))
    for target, source in enumerate(order):
        if side:
            perm[axes[target]] = axes[source]
        else:
            perm[axes[source]] = axes[target]
    return perm


def _against_layout(names: AxisNames, node: Node) -> Iterator[tuple[Finding, list[Name]]]:
    tensor = node.inputs[0] if node.inputs else ""
    axes = names.of(tensor) or ()
    wanted = layout(len(axes))
    roles = [_ROLE_OF.get((text or "").lower()) for text in axes]
    misplaced = {
        axis: name
        for axis, role in enumerate(roles if wanted else ())
        if role and (name := _binding(names, (tensor, axis))) and min(axis, 2) != {"N": 0, "C": 1}.get(role, 2)
    }
    if not misplaced:
        return
    axis, name = next(iter(misplaced.items()))
    if name.authority == "operator" and _order(axes, wanted) is None:  # Mixing tokens with a Conv is done on purpose.
        return
    front = {role: roles.index(role) for role in ("N", "C") if role in roles}
    unclaimed = (index for index, role in enumerate(roles) if role is None)
    leading = [front[role] if role in front else next(unclaimed, None) for role in ("N", "C")]
    perm = [*leading, *(index for index in range(len(axes)) if index not in leading)]
    remedy = "" if None in leading else f" Transpose {quoted(tensor)} with perm={perm}."
    message = (
        f"{node.title} takes {axes_text(wanted)}, but {quoted(tensor)} is {axes_text(axes)}: on axis {axis}, "
        f"{_sourced(name)} meets {wanted[axis]} from {node.title}.{remedy}{node.made_at}"
    )
    path = tuple(names.path_to((tensor, axis)))
    yield Finding("axes", "warning", message, node.name, tensor, path=path), list(misplaced.values())


def _undone_transpose(names: AxisNames, node: Node) -> Iterator[Finding]:
    shapes = names.shapes
    first = shapes.graph.writer.get(node.inputs[0]) if node.inputs else None
    if first is None or first.op != "Transpose" or first in shapes.faults or node in shapes.faults:
        return
    try:
        before, after = permutation(shapes.calls[first]), permutation(shapes.calls[node])
    except Unknown:
        return
    if len(before) == len(after) and [before[axis] for axis in after] == list(range(len(after))):
        shared = len(shapes.graph.readers[node.inputs[0]]) > 1 or node.inputs[0] in shapes.graph.output_tensors
        message = (
            f"{node.title} undoes {first.title}, so {'it is' if shared else 'both are'} removable: "
            f"read {quoted(first.inputs[0])} directly.{node.made_at}"
        )
        yield Finding("axes", "info", message, node.name, node.inputs[0], path=(first.inputs[0], node.inputs[0]))


def _meaning(name: Name) -> str:
    return _ROLE_OF.get(name.text.lower(), name.text) if len(name.text) > 1 else name.text


def _sourced(name: Name) -> str:
    return f"{printable(name.text)} from {name.origin}"


def _order(have: Sequence[str | None], want: Sequence[str]) -> list[int] | None:
    """Where each wanted name is, if the two are the same names in another order."""
    if len(set(want)) != len(want) or len(have) != len(want) or set(have) != set(want):
        return None
    return [have.index(text) for text in want]
