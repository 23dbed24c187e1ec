"""What the inputs and outputs of a decoder mean, by the names that Optimum and onnxruntime-genai give them."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from workbench.dims.dims import declaration
from workbench.errors import WorkbenchError
from workbench.graph.dtypes import Array, is_float
from workbench.graph.graph import Graph
from workbench.limits import Limits
from workbench.ops.core.call import differ
from workbench.runtime.inputs.sizing import Sizing, is_batch
from workbench.text import names, quoted, shape_text

ENCODED, ENCODER_MASK = "encoder_hidden_states", "encoder_attention_mask"
_TOKENS = ("input_ids", "decoder_input_ids")

# From the size of the batch, and how many tokens came before and how many there are now.
_COUNTED: dict[str, Callable[[int, int, int], Any]] = {
    name: rule
    for spellings, rule in {
        "attention_mask decoder_attention_mask": lambda batch, past, total: np.ones((batch, total)),
        "position_ids decoder_position_ids": lambda batch, past, total: np.tile(np.arange(past, total), (batch, 1)),
        "cache_position": lambda batch, past, total: np.arange(past, total),
        "use_cache_branch": lambda batch, past, total: past > 0,
        "past_sequence_length past_seq_len": lambda batch, past, total: past,
        "total_sequence_length total_seq_len": lambda batch, past, total: total,
        "seqlens_k": lambda batch, past, total: np.full(batch, total - 1),
    }.items()
    for name in spellings.split()
}
_PAST, _PRESENT = (re.compile(rf"{word}(_key_values)?([._].+|\d*)") for word in ("past", "present"))


def slot_of(layer: int | str, kind: str, *, crossed: bool) -> str:
    """The name by which all sides know the keys or the values of a layer."""
    return f"{layer}.{'encoder.' * crossed}{kind}"


def is_cross(slot: str) -> bool:
    """Whether it holds keys or values of the encoder's output, which stay the same from step to step."""
    return ".encoder." in slot


def slots_read(graph: Graph) -> dict[str, str]:
    return {slot: name for name in graph.inputs if (slot := _slot(_PAST, name))}


def slots_written(graph: Graph) -> dict[str, str]:
    return {slot: name for name in graph.outputs if (slot := _slot(_PRESENT, name))}


def needs_encoder(graph: Graph) -> list[str]:
    """The inputs that an encoder must fill."""
    crossed = [name for slot, name in slots_read(graph).items() if is_cross(slot) and slot not in slots_written(graph)]
    return [ENCODED] * (ENCODED in graph.inputs) + crossed


def is_chosen(logits: Array) -> bool:
    """Whether they are token ids, from a model that ends in an ArgMax."""
    return logits.dtype in (np.int32, np.int64)


def likeliest(logits: Array) -> Array:
    """The next token, as batch × 1."""
    return logits[:, -1:, 0].astype(np.int64) if is_chosen(logits) else logits[:, -1:].astype(float).argmax(-1)


def _slot(pattern: re.Pattern[str], name: str) -> str | None:
    if name in _COUNTED or not (match := pattern.fullmatch(name)):
        return None
    words = set(re.split(r"[._]", match[2])) - {"", "decoder", "self"}
    layers, kinds, crossed = (
        {word for word in words if word.isdigit()},
        words & {"key", "value"},
        words & {"encoder", "cross"},
    )
    if len(layers) == len(kinds) == 1 and words == layers | kinds | crossed:
        return slot_of(*layers, *kinds, crossed=bool(crossed))
    return f"past{match[2]}"


class Ports:
    """One graph of a decoder. A *slot* is one tensor of the cache, and a *chunk* what one step adds to the sequence.

    reads, writes: slot → its input, and its output. results: the other outputs, with the logits first.
    """

    def __init__(self, graph: Graph, state: Mapping[str, str], given: Mapping[str, Array], limits: Limits) -> None:
        self.graph, self.given, self._limits = graph, given, limits
        self.reads = {slot: name for slot, name in slots_read(graph).items() if name not in state}
        self.reads |= {name: name for name in state if name in graph.inputs}
        self.writes = {slot: name for slot, name in slots_written(graph).items() if name not in state.values()}
        self.writes |= {slot: name for slot, name in state.items() if name in graph.outputs}
        # An RNN's state may be its only output.
        results = [name for name in graph.outputs if name not in self.writes.values()] or [*graph.outputs]
        self.results = sorted(results, key=lambda name: name != "logits")
        if changing := [name for name in given if name in graph.inputs and (name in _COUNTED or name in _TOKENS)]:
            raise WorkbenchError(f"{quoted(changing[0])} changes from step to step, so leave it out of inputs.")
        known = {*self.reads.values(), *given, *_COUNTED, *[ENCODER_MASK] * (ENCODED in given)}
        left = [name for name in graph.inputs if name not in known]
        left.sort(key=lambda name: name not in _TOKENS)
        if not (left and results):
            raise WorkbenchError(f"{quoted(graph.name)} has no input that is left for the prompt, or no output.")
        if left[1:]:
            is_plain = left[0] in _TOKENS
            raise WorkbenchError(
                f"It is not known what to feed to {names(left[is_plain:])} of {quoted(graph.name)}. Give a fixed value "
                "with inputs={name: array}, or name the output that is fed back with state={input: output}."
                + " One input is left for the prompt."
                * (not is_plain)
            )
        self.sequence = left[0]
        self.shape = declaration(graph, self.sequence).shape or (None, None)
        self.takes_floats = is_float(declaration(graph, self.sequence).dtype)

    @cached_property
    def time_axis(self) -> int:
        """The dynamic axis that is no batch. Of two that do not say what they are, the batch comes first."""
        rank = len(self.shape)
        others = [at for at, size in enumerate(self.shape) if not (isinstance(size, str) and is_batch(size))] or [0]
        dynamic = [at for at in others if not isinstance(self.shape[at], int)]
        candidates = dynamic or others
        is_time_first = re.search("seq|time|len|^t$", str(self.shape[0]).lower()) or len(others) < rank
        return candidates[len(candidates) > 1 and candidates[0] == 0 and not is_time_first]

    def feed(self, cache: Mapping[str, Array], chunks: Sequence[Array], *, whole: bool) -> dict[str, Any]:
        """For the last chunk, or with `whole` for all of them. Token ids come as batch × tokens."""
        axis = self.time_axis if self.takes_floats else 1
        new = np.concatenate(chunks, axis) if whole and len(chunks) > 1 else chunks[-1]
        total = sum(chunk.shape[axis] for chunk in chunks)
        batch, past = new.shape[not axis] if new.ndim > 1 else 1, total - new.shape[axis]
        if not self.takes_floats and self.time_axis == 0:
            new = new.T if len(self.shape) > 1 else new[0]
        fed = {name: rule(batch, past, total) for name, rule in _COUNTED.items() if name in self.graph.inputs}
        if ENCODED in self.given and ENCODER_MASK in self.graph.inputs:
            fed[ENCODER_MASK] = np.ones(self.given[ENCODED].shape[:2])
        fed = {name: self._as_declared(name, value) for name, value in fed.items()}
        fed |= {name: value for name, value in self.given.items() if name in self.graph.inputs}
        fed[self.sequence] = new
        for name, value in fed.items():
            self.check_size(name, value)
        for slot, name in self.reads.items():
            fed[name] = cache[slot] if slot in cache else fed[name] if name in fed else self._empty(name, batch)
        return {name: np.asarray(fed[name], declaration(self.graph, name).dtype) for name in self.graph.inputs}

    def results_in(self, outputs: Mapping[str, Array]) -> dict[str, Array]:
        results, first = {name: outputs[name] for name in self.results}, self.results[0]
        return results if self.takes_floats else results | {first: self._as_logits(results[first])}

    def _as_logits(self, result: Array) -> Array:
        """As batch × tokens × vocabulary. Tokens that the model has chosen itself have a last axis of 1."""
        if is_chosen(result) and (result.ndim <= len(self.shape) or result.shape[-1] != 1):
            result = result[..., None]
        if len(self.shape) == 1:
            return result.reshape(1, -1, result.shape[-1])
        if self.time_axis == 0 and result.ndim > 2:
            result = np.moveaxis(result, 0, -2)
        return result.reshape(len(result), -1, result.shape[-1]) if result.ndim > 1 else result.reshape(1, 1, -1)

    def _as_declared(self, name: str, value: Any) -> Array:
        """With the axes that the input has in front, such as the 3 of a vision model's positions."""
        shape, array = declaration(self.graph, name).shape, np.asarray(value)
        if shape is None or len(shape) == array.ndim:
            return array
        if "position" not in name and array.ndim > 1:
            raise WorkbenchError(
                f"The input {quoted(name)} is {shape_text(shape)}. Only a mask of batch × tokens is made."
            )
        if len(shape) < array.ndim:
            return np.asarray(array[0])
        front = [size if isinstance(size, int) else 1 for size in shape[: len(shape) - array.ndim]]
        return np.broadcast_to(array, (*front, *array.shape))

    def check_size(self, name: str, value: Array) -> None:
        """What does not fit here is no fault of the model."""
        shape = declaration(self.graph, name).shape
        if shape is not None and (len(shape) != value.ndim or any(map(differ, shape, value.shape))):
            is_prompt = name == self.sequence and not self.takes_floats and shape[self.time_axis] == 1
            raise WorkbenchError(
                f"The input {quoted(name)} of {quoted(self.graph.name)} is {shape_text(shape)}, and this generation "
                f"needs {shape_text(value.shape)}."
                + " Give a prompt of one token, and the rest as continuation=."
                * is_prompt
            )

    @cached_property
    def _sizing(self) -> Sizing:
        declared = {name: declaration(self.graph, name) for name in self.graph.inputs}
        return Sizing(
            self.graph, {name: each for name, each in declared.items() if each.shape is not None}, {}, self._limits, {}
        )

    def _empty(self, name: str, batch: int) -> Array:
        """Zeros. Of the axes whose size nothing in the model fixes, one is the batch, and one the tokens: none yet."""
        declared, sizes = declaration(self.graph, name), list[int]()
        for at, size in enumerate(declared.shape or ()):
            label: Any = size or (name, at)
            if isinstance(size, int) or (label not in self._sizing.chosen and (size is None or size.isidentifier())):
                sizes.append(self._sizing.infos[name].shape[at])  # type: ignore[arg-type, index]
            else:
                sizes.append(batch if is_batch(label) or (size and size == self.shape[not self.time_axis]) else 0)
        if declared.shape is None or sizes.count(0) > 1:
            raise WorkbenchError(
                f"The input {quoted(name)} is {shape_text(declared.shape)}, which does not tell its size at the start. "
                "Give its first value with inputs={name: array}."
            )
        return np.zeros(sizes, declared.dtype)
