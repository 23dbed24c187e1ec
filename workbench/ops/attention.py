"""Attention and rotary position embeddings."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from workbench.graph.dtypes import Array
from workbench.ops.core import links
from workbench.ops.core.adjoints import by_kernel
from workbench.ops.core.broadcasting import check_stretches
from workbench.ops.core.call import Call, Mismatch, filled_up
from workbench.ops.core.layouts import Layout, check_choice, check_layout, layout_links
from workbench.ops.core.registry import define
from workbench.ops.rearranging import pad
from workbench.ops.reduction import largest, sum_to, total
from workbench.ops.softmax import softmax
from workbench.ops.special import pieces
from workbench.text import shape_text


def heads_apart(x: Array, heads: int) -> Array:
    """batch × heads × sequence × head size, from that or from batch × sequence × hidden."""
    return x if x.ndim == 4 else x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def heads_as(x: Array, rank: int) -> Array:
    return x if rank == 4 else x.swapaxes(1, 2).reshape(len(x), x.shape[2], x.shape[1] * x.shape[3])


def _part(x: Array, piece: Sequence[slice]) -> Array:
    """The view of x that a piece sees, if x broadcasts along its axes of size 1."""
    return x[tuple(slice(None) if size == 1 else cut for size, cut in zip(x.shape, piece, strict=False))]


class Attending:
    """The operands, as batch × key heads × the query heads that share one × sequence × size.

    The scores grow with queries × keys, so they exist for one piece of the queries at a time.
    """

    def __init__(self, *operands: Any, **attributes: Any) -> None:
        q, k, v, mask, past_key, past_value, self.lengths = filled_up(operands, 7)
        self.attributes, self.rank = attributes, q.ndim
        k, v = (heads_apart(x, attributes.get("kv_num_heads", 0)) for x in (k, v))
        self.past, self.key_heads = 0 if past_key is None else past_key.shape[2], k.shape[1]
        self.k = self.grouped(k if past_key is None else np.concatenate((past_key, k), 2))
        self.v = self.grouped(v if past_value is None else np.concatenate((past_value, v), 2))
        self.q = self.grouped(heads_apart(q, attributes.get("q_num_heads", 0)))
        self.mask = None if mask is None else self.grouped(mask.reshape((1,) * (4 - mask.ndim) + mask.shape))
        self.keys = self.k.shape[3]
        self.scale = attributes.get("scale", 1 / math.sqrt(max(1, self.q.shape[4])))
        self.cap = max(0.0, attributes.get("softcap", 0.0))
        self.shown = attributes.get("qk_matmul_output_mode", 0)

    def grouped(self, x: Array) -> Array:
        groups = min(self.key_heads, x.shape[1])
        return x.reshape(len(x), groups, x.shape[1] // max(1, groups), *x.shape[2:])

    def pieces(self) -> Iterator[tuple[tuple[slice, ...], Array, Array, list[Array]]]:
        """Each with its keys, its values, and its scores: raw, capped, biased, and as weights."""
        for piece in pieces(self.q.shape[:4], self.keys):
            k, v = self.k[piece[:2]], self.v[piece[:2]]
            raw = (self.q[piece] * self.scale) @ k.mT
            capped = self.cap * np.tanh(raw / self.cap) if self.cap else raw
            bias = self._bias(piece)
            biased = capped if bias is None else capped + bias
            weights = softmax(biased)
            if bias is not None and (blind := largest(bias, (-1,)) == -np.inf).any():
                weights = np.where(blind, 0, weights)  # A query that may see no key gives zeros.
            yield piece, k, v, [raw, capped, biased, weights]

    def _bias(self, piece: tuple[slice, ...]) -> Any:
        queries, keys, dtype = self.q.shape[3], np.arange(self.keys), self.q.dtype.type
        ends: Any = self.past + queries if self.lengths is None else self.lengths[piece[0]].reshape(-1, 1, 1, 1, 1)
        own = np.arange(queries)[piece[3], None] + ends - queries  # Each query's place among the keys.
        conditions = [] if self.lengths is None else [keys < ends]
        if self.attributes.get("is_causal"):
            conditions.append(keys <= own)
        if (left := self.attributes.get("left_window_size", -1)) >= 0:
            conditions.append(keys >= own - left)
        if (right := self.attributes.get("right_window_size", -1)) >= 0:
            conditions.append(keys <= own + right)
        bias = None
        if self.mask is not None:
            mask = _part(self.mask, piece)
            bias = np.where(mask, dtype(0), dtype(-np.inf)) if mask.dtype == bool else mask.astype(dtype, copy=False)
            if self.attributes.get("pads_mask", 1):
                bias = pad(bias, (0, self.keys - bias.shape[-1]), -np.inf, (-1,))
        for allowed in conditions:
            bias = np.where(allowed, dtype(0) if bias is None else bias, dtype(-np.inf))
        return bias


def ungrouped(x: Array) -> Array:
    return x.reshape(len(x), x.shape[1] * x.shape[2], *x.shape[3:])


def _attention(*operands: Any, call: Call, **attributes: Any) -> Any:
    run, shows = Attending(*operands, **attributes), any(call.node.outputs[3:])
    y, shown = (np.empty((*run.q.shape[:4], size), run.q.dtype) for size in (run.v.shape[4], run.keys * shows))
    for piece, _, v, stages in run.pieces():
        y[piece] = stages[3] @ v
        if shows:
            shown[piece] = stages[run.shown]
    return heads_as(ungrouped(y), run.rank), *map(ungrouped, (run.k, run.v, shown))


def attention_gradient(dys: Sequence[Any], *operands: Any, **attributes: Any) -> list[Any]:
    run = Attending(*operands, **attributes)
    heads = run.q.shape[1] * run.q.shape[2]
    dy, d_keys, d_values, d_shown = (None if d is None else run.grouped(heads_apart(d, heads)) for d in dys)
    dq, dk, dv = (np.zeros(x.shape, x.dtype) for x in (run.q, run.k, run.v))
    d_mask = None if run.mask is None else np.zeros(run.mask.shape, run.q.dtype)
    dy = np.zeros((*run.q.shape[:4], run.v.shape[4]), run.q.dtype) if dy is None else dy
    for piece, k, v, (_, capped, _, weights) in run.pieces():
        direct = [d_shown[piece] if d_shown is not None and stage == run.shown else 0 for stage in range(4)]
        d_weights = dy[piece] @ v.mT + direct[3]
        d_biased = weights * (d_weights - total(d_weights * weights, (-1,))) + direct[2]
        d_raw = ((d_biased + direct[1]) * (1 - (capped / run.cap) ** 2 if run.cap else 1) + direct[0]) * run.scale
        dq[piece] = d_raw @ k
        dk[piece[:2]] += total(d_raw.mT @ run.q[piece], (2,))
        dv[piece[:2]] += total(weights.mT @ dy[piece], (2,))
        if d_mask is not None:
            part = _part(d_mask, piece)
            part += sum_to(d_biased[..., : part.shape[-1]] if attributes.get("pads_mask", 1) else d_biased, part.shape)
    dk, dv = (ungrouped(d if direct is None else d + direct) for d, direct in ((dk, d_keys), (dv, d_values)))
    new = [heads_as(d, run.rank) for d in (ungrouped(dq), dk[:, :, run.past :], dv[:, :, run.past :])]
    d_mask = None if d_mask is None else d_mask.reshape(operands[3].shape)
    return [*new, d_mask, dk[:, :, : run.past], dv[:, :, : run.past]]


def _attention_layout(call: Call) -> Layout:
    past = {4: ("batch", "key heads", "past", "head size"), 5: ("batch", "key heads", "past", "value size")}
    if call.rank() == 3:
        q, kv = ("batch", "queries", None), ("batch", "keys", None)
        return Layout(
            {0: q, 1: kv, 2: kv, **past, 6: ("batch",)}, [q, ("batch",), ("batch",), ("batch", None, "queries")]
        )
    queries, keys = ("batch", "heads", "queries"), ("batch", "key heads", "keys")
    return Layout(
        {0: (*queries, "head size"), 1: (*keys, "head size"), 2: (*keys, "value size"), **past, 6: ("batch",)},
        [(*queries, "value size"), (*keys[:2], None, "head size"), (*keys[:2], None, "value size"), queries],
    )


def _head_count(call: Call, index: int, attribute: str) -> tuple[int, int]:
    """The heads of an operand, and their size."""
    shape = call.sizes(index)
    if len(shape) == 4:
        return shape[1], shape[3]
    heads = call.argument(attribute, 0)
    if heads < 1 or shape[2] % heads:
        raise Mismatch(f"{shape_text(shape)} does not divide into {attribute}={heads} heads", call.suspect(index, 2))
    return heads, shape[2] // heads


def _check_attention(call: Call) -> None:
    check_layout(call, _attention_layout(call))
    if call.has(4) != call.has(5):
        raise Mismatch("it needs both past_key and past_value, or neither")
    check_choice(call, "qk_matmul_output_mode", 0, 1, 2, 3)
    heads, size = _head_count(call, 0, "q_num_heads")
    key_heads, key_size = _head_count(call, 1, "kv_num_heads")
    if size != key_size or heads % key_heads:
        text = f"{heads} query heads of size {size} cannot share {key_heads} key heads of size {key_size}"
        raise Mismatch(text, call.whole(0), call.whole(1))
    if call.has(3):
        keys = call.sizes(1)[-2] + (call.sizes(4)[2] if call.has(4) else 0)
        keys = min((keys, *call.sizes(3)[-1:])) if call.argument("pads_mask", 1) else keys
        check_stretches(call, 3, (call.sizes()[0], heads, call.sizes()[-2], keys), "the mask")


define(
    "Attention",
    "layer",
    _attention,
    check=_check_attention,
    axes=lambda call: layout_links(call, _attention_layout(call)),
    gradient=by_kernel("Attention", attention_gradient, *range(6)),
)


def _pairs(x: Array, half: int, interleaved: int) -> tuple[Array, Array]:
    """Views of the two coordinates of each pair that is rotated."""
    return (
        (x[..., : 2 * half : 2], x[..., 1 : 2 * half : 2]) if interleaved else (x[..., :half], x[..., half : 2 * half])
    )


def rotate(
    x: Array,
    cos: Array,
    sin: Array,
    position_ids: Array | None = None,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Array:
    cos, sin = ((table if position_ids is None else table[position_ids])[:, None] for table in (cos, sin))
    result = x.copy()
    first, second = _pairs(heads_apart(result, num_heads), cos.shape[-1], interleaved)
    first[...], second[...] = cos * first - sin * second, sin * first + cos * second
    return result


def rotate_gradient(dys: Any, x: Array, cos: Array, sin: Array, position_ids: Any = None, **attributes: int) -> Any:
    heads, interleaved = attributes.get("num_heads", 0), attributes.get("interleaved", 0)
    (a, b), (da, db) = (_pairs(heads_apart(array, heads), cos.shape[-1], interleaved) for array in (x, dys[0]))
    gradients = [rotate(dys[0], cos, -sin, position_ids, **attributes)]
    for per_token in ((da * a + db * b).sum(1), (db * a - da * b).sum(1)):
        if position_ids is None:
            gradients.append(sum_to(per_token, cos.shape))
        else:
            gradients.append(np.zeros_like(cos))
            np.add.at(gradients[-1], position_ids, sum_to(per_token, (*position_ids.shape, cos.shape[-1])))
    return gradients


def _check_rotary(call: Call) -> None:
    x = ("batch", None, "sequence", None) if call.rank() == 4 else ("batch", "sequence", None)
    check_layout(call, Layout({0: x}))
    size = _head_count(call, 0, "num_heads")[1]
    rotated = call.argument("rotary_embedding_dim") or size
    if rotated % 2 or rotated > size:
        raise Mismatch(f"it cannot rotate {rotated} elements in pairs, in a head of {size}", call.suspect(0, -1))
    table = ("positions", rotated // 2) if call.has(3) else ("batch", "sequence", rotated // 2)
    check_layout(call, Layout({0: x, 1: table, 2: table, 3: ("batch", "sequence")}, stretches=True))


define(
    "RotaryEmbedding",
    "layer",
    rotate,
    check=_check_rotary,
    axes=links.unchanged,
    gradient=by_kernel("RotaryEmbedding", rotate_gradient, 0, 1, 2),
)
