"""Whether a name that two graphs share means the same tensor in both."""

import re
from collections.abc import Mapping, Sequence

from workbench.compare.folding import has_folded
from workbench.compare.likeness import close
from workbench.compare.rows import Match
from workbench.compare.sides import Side

NUMBERED = re.compile(r"(^|_)\d+(_output_\d+)?$")


def without_coincidences(ours: Side, theirs: Side, shared: Sequence[str]) -> list[str]:
    """If `val_7` is stored or a float on one side only, no `val_N` says anything."""

    def series(name: str) -> str | None:
        return name.rstrip("0123456789") if NUMBERED.search(name) else None

    def is_dynamic(side: Side, name: str) -> bool:
        return getattr(side.graph.writer.get(name), "op", "") == "DynamicQuantizeLinear"

    def clashes(name: str) -> bool:
        is_float_on_one_side = ours.is_float(name) != theirs.is_float(name)
        both_ran = ours.value(name) is not None and theirs.value(name) is not None
        is_recast = any(getattr(side.graph.writer.get(name), "op", "") == "Cast" for side in (ours, theirs))
        return (name in ours.stored) != (name in theirs.stored) or (both_ran and is_float_on_one_side and not is_recast)

    broken = {series(name) for name in shared if clashes(name)}
    return [
        name
        for name in shared
        if not (series(name) is not None and (series(name) in broken or _is_another_constant(ours, theirs, name)))
        and is_dynamic(ours, name) == is_dynamic(theirs, name)  # Its scale is not the one that calibration gave.
    ]


def _is_another_constant(ours: Side, theirs: Side, name: str) -> bool:
    """With no scope in its name, only its value tells. If that is wrong, the node that reads it will show it."""
    return "/" not in name and not ours.graph.writer[name].reads and not close(ours.value(name), theirs.value(name))


def names_have_shifted(ours: Side, theirs: Side, pairs: Mapping[str, tuple[str, Match]], shared: set[str]) -> bool:
    """Whether structure pairs a tensor with another than its namesake."""
    for name, (other, how) in pairs.items():
        if name in ours.stored or not ours.is_float(name):
            continue
        if has_folded(ours.graph, name, theirs.graph, other) or has_folded(theirs.graph, other, ours.graph, name):
            continue
        # An Identity where the other side computes is a node that was changed, and no sign of a shift.
        if name in shared and theirs.root(other) != theirs.root(name):
            if how != "conversion" or theirs.root(name) != name:
                return True
        elif other in shared and how == "structure" and ours.root(other) != ours.root(name):
            return True
    return False
