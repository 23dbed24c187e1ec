"""A run of a module that stays in step with a run of its graph, so that only a real difference can part them.

Two correct runs drift apart: they draw other random numbers, rounding errors grow, and an operand within rounding of a
kink falls on either side of it. So each result of PyTorch's is looked up among the graph's tensors, by its values. If
one is the same up to rounding, it is the result's *twin*, and PyTorch goes on with the twin's values.
"""

import sys
import traceback
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from workbench.graph.code_lines import source_line
from workbench.graph.dtypes import Array, is_float
from workbench.pytorch.example import as_array, tensors_in
from workbench.pytorch.exporting import PYTORCH

_SAMPLES = 32
_SHAKE = 2  # In units of the last place.
_DRAWS = frozenset({"bernoulli", "rand", "randn", "randint", "randperm", "normal", "uniform", "multinomial"})


def tolerance(dtype: Any) -> float:
    """What counts as rounding, as a share of a tensor's largest value. ONNX keeps every attribute in float32."""
    if not (dtype.is_floating_point or dtype.is_complex):
        return 0
    return {torch.float64: 1e-6, torch.float16: 4e-3, torch.bfloat16: 3e-2}.get(dtype, 1e-4)


def gaps(ours: Array, theirs: Array) -> Array:
    """How far apart each pair of elements is: 0 for two NaNs, and infinitely far for one."""
    if not is_float(theirs.dtype):
        return np.where(ours == theirs, 0, np.inf)
    ours = ours.astype(theirs.dtype, copy=False)
    gap: Array = np.abs(ours - theirs)
    if not np.isfinite(gap.max(initial=0)):
        same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
        gap = np.where(same, 0, np.where(np.isnan(gap), np.inf, gap))
    return gap


def size_of(array: Array) -> float:
    """The largest magnitude, leaving out the huge numbers that stand for a mask."""
    sizes = np.abs(array) if is_float(array.dtype) else np.zeros(())
    largest = sizes.max(initial=0)
    return float(largest if largest < 1e30 else sizes.max(initial=0, where=sizes < 1e30))


class Twins:
    """Tensors of the graph's run, to be found by their values. A few elements rule out most of them."""

    def __init__(self, tensors: Mapping[str, Array]) -> None:
        self._tensors = tensors
        self._names: dict[int, list[str]] = {}
        for name, array in tensors.items():
            self._names.setdefault(array.size, []).append(name)
        self._samples = {
            size: np.stack([_sample(tensors[name]) for name in names]) for size, names in self._names.items() if size
        }

    def of(self, result: Any, found: set[str]) -> Array | None:
        """The closest twin, in the result's shape. Adds the names of all to `found`."""
        if result.numel() not in self._samples or result.is_complex() or result.layout != torch.strided:
            return None
        theirs = as_array(result)
        allowed, closest, least = tolerance(result.dtype) * size_of(theirs), None, np.inf
        near = gaps(self._samples[theirs.size], _sample(theirs)).max(1) <= allowed
        for index in np.flatnonzero(near):
            name = self._names[theirs.size][index]
            ours = self._tensors[name].reshape(theirs.shape)
            if (gap := gaps(ours, theirs).max()) <= allowed:
                found.add(name)
                if gap < least:
                    closest, least = ours, gap
        return closest


def _sample(array: Array) -> Array:
    positions = np.random.default_rng(0).integers(array.size, size=_SAMPLES)
    return array.flat[positions].astype(np.float64)


class Stray(NamedTuple):
    """A result with no twin, and the lines that were running, innermost first, as (file, line number)."""

    size: int
    lines: list[tuple[str, int]]

    def is_from(self, source: str | None) -> bool:
        return any(f"{source}:".startswith(f"{source_line(file, line, '')}:") for file, line in self.lines)


class Shadow(TorchDispatchMode):  # type: ignore[misc]
    """While it is on, every operator of PyTorch passes through it. It serves one forward and backward pass.

    draws: the graph's random numbers, in order, which PyTorch gets in place of its own.
    rankings: the indices from the graph's TopK nodes. PyTorch follows them where it may: among equal values.
    shake: a seed. Each result with no twin is then made from operands that are a rounding error off. How far that
        moves an output tells how much of a difference rounding can explain.
    """

    supports_higher_order_operators = True

    def __init__(
        self,
        values: Twins,
        gradients: Twins,
        draws: Sequence[Array],
        rankings: Sequence[Array],
        shake: int | None = None,
    ) -> None:
        super().__init__()
        self.twinned: set[str] = set()  # The graph's tensors that are the twin of a result.
        self.added_to: set[str] = set()  # Those whose twin is only a part of a gradient, and the whole has none.
        self._backward = False
        self.strays: dict[bool, list[Stray]] = {False: [], True: []}  # By whether the pass is the backward one.
        self._drew_alone = False
        self._twins = {False: values, True: gradients}
        self._draws, self._rankings = list(draws), rankings
        self._shaker = None if shake is None else torch.Generator().manual_seed(shake)

    @property
    def drew_alike(self) -> bool:
        return not self._drew_alone and not self._draws

    def turn_backward(self, seeds: Iterable[Any]) -> None:
        self._backward = True
        for seed in seeds:  # No operator makes them, and they are twins all the same.
            self._twins[True].of(seed, self.twinned)

    def __torch_dispatch__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, state = kwargs or {}, torch.get_rng_state()
        results = call(*args, **kwargs)
        is_operator = isinstance(call, torch._ops.OpOverload)  # Else it is control flow, as `torch.cond`.
        name = call.overloadpacket.__name__.removesuffix("_like").rstrip("_") if is_operator else ""
        if name in _DRAWS:
            self._draw(results)
        elif not torch.equal(state, torch.get_rng_state()):
            self._drew_alone = True
        elif name in ("topk", "sort") and not kwargs.get("stable"):
            self._rank(args[0], *results)
        if not is_operator or "empty" in name:
            return results
        twins, strays = self._twins[self._backward], []
        for position, result in enumerate(tensors_in(results)):
            twin = None if self._backward and self._shaker else twins.of(result, self.twinned)
            if twin is None:
                strays.append((position, result))
                self.strays[self._backward].append(Stray(result.numel(), _running_lines()))
            elif result.is_floating_point() and not call.is_view and not self._backward:  # Backward has no kinks.
                _adopt(result, twin, elementwise=torch.Tag.pointwise in call.tags)
        if self._backward and name == "add" and strays and not self._shaker:
            for part in tensors_in(args):
                twins.of(part, self.added_to)
        if self._shaker and not call.is_view and name not in _DRAWS and not self._drew_alone:
            self._shake(call, args, kwargs, [each for each in strays if each[1].is_floating_point()])
        return results

    def _draw(self, result: Any) -> None:
        index = next((index for index, drawn in enumerate(self._draws) if drawn.size == result.numel()), None)
        if index is None:
            self._drew_alone = True
        else:
            _overwrite(result, _like(result, self._draws.pop(index)))

    def _rank(self, operand: Any, values: Any, indices: Any) -> None:
        for ranking in (torch.tensor(each).to(indices) for each in self._rankings if each.shape == indices.shape):
            for axis in range(operand.ndim):
                with suppress(RuntimeError):  # It is another node's, or another axis's.
                    if torch.equal(operand.gather(axis, ranking), values):
                        _overwrite(indices, ranking)
                        return

    def _shake(self, call: Any, args: Any, kwargs: Any, results: Iterable[tuple[int, Any]]) -> None:
        def shaken(tensor: Any) -> Any:
            if not tensor.is_floating_point() or tensor.layout != torch.strided:
                return tensor
            noise = torch.empty(tensor.shape).uniform_(-_SHAKE, _SHAKE, generator=self._shaker).to(tensor.device)
            return torch.addcmul(tensor, tensor, noise.to(tensor.dtype), value=torch.finfo(tensor.dtype).eps)

        others = None
        for position, result in results:
            if call._schema.is_mutable:  # Its operand is gone.
                other = shaken(result)
            else:
                others = others or tensors_in(call(*pytree.tree_map_only(torch.Tensor, shaken, args), **kwargs))
                other = others[position]
            if other.shape == result.shape and result.layout == torch.strided:
                _overwrite(result, torch.where(other.isfinite() & result.isfinite(), other, result))


def _adopt(result: Any, twin: Array, *, elementwise: bool) -> None:
    """An elementwise result keeps the elements that are far from the twin's: `x` may pass for a twin of `x + 1e-8`."""
    ours = _like(result, twin)
    if elementwise:
        ours = torch.where((ours - result).abs() <= tolerance(result.dtype) * result.abs(), ours, result)
    _overwrite(result, ours)


def _like(result: Any, array: Array) -> Any:
    wide = array.astype(np.float64 if array.itemsize == 8 else np.float32) if is_float(array.dtype) else array.copy()
    return torch.from_numpy(np.asarray(wide)).reshape(result.shape).to(result)


def _overwrite(result: Any, values: Any) -> None:
    result.data.copy_(values)  # Through `data`, autograd does not count it as a change.


def _running_lines() -> list[tuple[str, int]]:
    """From the operator's caller out to the code of this package that started the pass."""
    lines = []
    for frame, line in traceback.walk_stack(sys._getframe(2)):
        if frame.f_globals.get("__package__") == __package__:
            break
        lines.append((frame.f_code.co_filename, line))
    return lines


def own_code(strays: Iterable[Stray]) -> list[tuple[str, int]]:
    """The innermost line outside PyTorch of each. In a backward pass, that is a hook or a custom `backward`."""
    outside = ([line for line in stray.lines if not line[0].startswith(PYTORCH)] for stray in strays)
    return list(dict.fromkeys(lines[0] for lines in outside if lines))
