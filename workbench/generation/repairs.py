"""Finds the node of a wrong position, mask or rotary table by experiment: which small change mends the step?

Such tensors follow from sizes alone, and another model works them out in its own way, so there is nothing to compare
them with. But they go wrong in few ways, and only a change at the fault, or on its path, gives the reference's results.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from workbench.compare.comparison import Comparison
from workbench.compare.isolation import facts
from workbench.generation.uncached import carried_by, is_reshaping
from workbench.graph.dtypes import Array, float_limits, is_float
from workbench.graph.iterations import Address
from workbench.graph.order import reachable
from workbench.runners.runner import Run, Step
from workbench.text import names

_MOST_TRIALS = 120  # Each runs the step once.
_TAKE_A_SHAPE = ("Reshape", "Expand", "Squeeze", "Unsqueeze", "Tile")
_ROWS_TO_FIT = 4
_OFF_THE_WAVE = 1e-3

Edits = Mapping[Address, Array]


class _Repair(NamedTuple):
    edits: Edits
    words: str


def narrowed(
    comparison: Comparison, run: Run, carriers: Collection[str], past: int, total: int, mends: Callable[[Edits], bool]
) -> Comparison:
    """`carriers` are the inputs that hold the tokens and the cache, and `past` of the `total` tokens came before."""
    blamed, carried = {comparison.culprit, *comparison.suspects}, carried_by(run, carriers)
    others = carried | run.stored

    def makers(step: Step) -> list[Step]:
        reads = () if facts(step).shape_only == (0,) else step.reads[: 1 if step.op in _TAKE_A_SHAPE else None]
        return [run.maker[read] for read in reads if read in run.maker and read not in others]

    behind = sorted(reachable((step for step in run.steps if _name(step) in blamed), makers), key=run.order.__getitem__)
    tables = {at: _continued(run.value(at), total) for step in behind for at in _tables_of(step) if at not in carried}
    broken = {at: found for at, found in tables.items() if found}
    if broken and mends({at: table for at, (table, _) in broken.items()}):
        words = (
            f"The waves of {names(at.name for at in broken)} break at position {min(row for _, row in broken.values())}"
        )
        readers = [step for step in behind if not broken.keys().isdisjoint(step.reads)]
        return _blaming(comparison, readers, f"{words}. Continuing them")

    steps = [step for step in behind if carried.isdisjoint(step.writes)]
    trials = ((step, repair) for step in reversed(steps) for repair in _shifts(run, step, past))
    mended: dict[Step, _Repair] = {}
    for step, repair in islice(trials, _MOST_TRIALS):
        if step not in mended and mends(repair.edits):
            mended[step] = repair
    if not mended:
        return comparison
    # Any tensor on the fault's path can be mended. The path begins where the right value is lost, or where it forks.
    last = culprit = next(iter(mended))
    while not (is_lost := _reads_the_right_value(run, culprit, mended[culprit])):
        earlier = [step for step in dict.fromkeys(makers(culprit)) if step in mended]
        if len(earlier) != 1:
            break
        culprit = earlier[0]
    before = [] if is_lost else [step for step in reachable(makers(culprit), makers) if not _only_reads(run, step)]
    # The same change would make up for a reader that takes the right values in a wrong way.
    readers = [step for step in run.readers.get(last.writes[0], ()) if _name(step) in blamed]
    return _blaming(comparison, [culprit, *sorted(before, key=run.order.__getitem__), *readers], mended[culprit].words)


def _shifts(run: Run, step: Step, past: int) -> Iterator[_Repair]:
    """Of a count or of positions, by the length of the cache or by one. Of a mask, by one key."""
    address, value = step.writes[0], run.value(step.writes[0])
    if not isinstance(value, np.ndarray) or not value.size:
        return
    if value.dtype in (np.int32, np.int64):
        for amount in filter(None, dict.fromkeys([past, -past, 1, -1])):
            words = f"{'Adding' if amount > 0 else 'Subtracting'} {abs(amount)}"
            words += ", the length of the cache," * (abs(amount) == past)
            yield _Repair({address: np.asarray(value + amount)}, f"{words} {'to' if amount > 0 else 'from'} its result")
    elif value.ndim and len(np.unique(value)) == 2:
        seen = np.concatenate([value[..., :1], value[..., :-1]], -1)
        seen[..., 0] = value.reshape(-1, value.shape[-1])[-1, 0]  # As the last query has it, since the first saw none.
        yield _Repair({address: seen}, "Letting each token see one more key")
        yield _Repair({address: np.concatenate([value[..., 1:], value[..., -1:]], -1)}, "Hiding one more key")


def _tables_of(step: Step) -> tuple[Address, ...]:
    """The operands that may have a row for each position."""
    if step.op == "Gather":
        return step.reads[:1]
    return step.reads[1:] if step.op in ("RotaryEmbedding", "GroupQueryAttention") else ()


def _continued(table: Array, rows: int) -> tuple[Array, int] | None:
    """Each column of a rotary table is a sine wave, so two rows give the next. If one stops being so, it is mended.

    Also gives the first row that was wrong.
    """
    if not is_float(table.dtype) or table.ndim != 2 or min(rows, len(table)) <= _ROWS_TO_FIT:
        return None
    waves = table[:rows].astype(float)
    middle, around = waves[1 : _ROWS_TO_FIT - 1], waves[: _ROWS_TO_FIT - 2] + waves[2:_ROWS_TO_FIT]
    factor = (middle * around).sum(0) / np.maximum(np.square(middle).sum(0), np.finfo(float).tiny)
    errors = np.abs(factor * waves[1:-1] - waves[:-2] - waves[2:]).max(1)
    wrong = np.flatnonzero(errors > max(_OFF_THE_WAVE, 8 * float(float_limits(table.dtype).eps))) + 2
    if not wrong.size or wrong[0] < _ROWS_TO_FIT:
        return None
    for row in range(wrong[0], len(waves)):
        waves[row] = factor * waves[row - 1] - waves[row - 2]
    return np.concatenate([waves.astype(table.dtype), table[rows:]]), int(wrong[0])


def _reads_the_right_value(run: Run, step: Step, repair: _Repair) -> bool:
    right = repair.edits[step.writes[0]]
    operands = (read for read in step.reads if read not in run.stored and run.shape(read) == right.shape)
    return any(np.array_equal(run.value(read), right) for read in operands)


def _only_reads(run: Run, step: Step) -> bool:
    """Whether it hands on a size or a value as it is."""
    return bool(facts(step).shape_only) or is_reshaping(run, step)


def _name(step: Step) -> str:
    return step.node.name if step.node else ""


def _blaming(comparison: Comparison, steps: list[Step], change: str) -> Comparison:
    culprit = steps[0].node
    assert culprit is not None
    suspects = tuple(dict.fromkeys(_name(step) for step in steps if _name(step) != culprit.name))
    return replace(
        comparison,
        culprit=culprit.name,
        suspects=suspects,
        module=None,
        source=None,
        _blame=f"the culprit is {culprit.title}",
        _causes=(f"{change} mends the step.{culprit.made_at}",),
    )
