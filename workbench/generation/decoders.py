"""The sides of a generation. A step takes a cache and gives a new one, so any step can be run again."""

import copy
import inspect
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import numpy as np
import onnx

from workbench.compare.compare import runner_for
from workbench.errors import WorkbenchError
from workbench.formats.files import user_path
from workbench.formats.onnx.load import load
from workbench.generation.conventions import ENCODED, ENCODER_MASK, Ports, is_cross, slot_of, slots_read, slots_written
from workbench.graph.dtypes import Array, converted
from workbench.graph.graph import Graph
from workbench.graph.node import EMPTY
from workbench.limits import Limits
from workbench.ops.core.ort import Refused
from workbench.runners.dumps import raised
from workbench.runners.own_engine import GraphRunner, run_of, why_unfinished
from workbench.runners.runner import Run, Runner, paired_outputs
from workbench.runners.torch_module import ModuleRunner, is_module
from workbench.runtime.job import Job
from workbench.runtime.run import run_job
from workbench.text import names, quoted
from workbench.trace.trace import Trace

# What an exporter's folder may hold, the likeliest first.
_FILES = (
    ("decoder_model_merged.onnx",),
    ("decoder_model.onnx", "decoder_with_past_model.onnx"),
    ("model.onnx",),
    ("decoder_model.onnx",),
    ("decoder.onnx",),
)
_ENCODERS = ("encoder_model.onnx", "encoder.onnx")
_CACHE_KEYWORDS = ("cache", "cache_params", "past_key_values")  # By the version of transformers, and the model.


class Cache(NamedTuple):
    """`arrays` are by slot. A module keeps its `own` object as well."""

    arrays: Mapping[str, Array] = EMPTY
    own: Any = None


class Decoder(ABC):
    """With `whole`, each step runs on all the chunks so far, and reads no cache."""

    title: str
    whole = False

    @abstractmethod
    def advance(self, cache: Cache, chunks: Sequence[Array]) -> tuple[dict[str, Array], Cache]:
        """The results, with the logits first, and the next cache. Raises Refused if it cannot run."""

    @abstractmethod
    def record(self, cache: Cache, chunks: Sequence[Array], subject: Trace, outputs: Mapping[str, str]) -> Run:
        """That step with all its tensors. `outputs` are the subject's names for the results and slots to give."""

    def close(self) -> None:  # noqa: B027 (Most hold nothing.)
        """Frees files and sessions."""


class GraphDecoder(Decoder):
    """One graph, or one for the prompt and one for later steps. An `engine` is whatever else runs them."""

    def __init__(self, ports: Sequence[Ports], limits: Limits, engine: Any = None, *, uncached: bool = False) -> None:
        self.first, self.later, self.engine, self._limits = ports[0], ports[-1], engine, limits
        self.whole = uncached or not any(slot in self.first.writes for slot in self.later.reads)
        if unfed := [
            name
            for slot, name in self.later.reads.items()
            if not (slot in self.first.writes or name in self.later.given)
        ]:
            raise WorkbenchError(
                f"No output of {quoted(self.first.graph.name)} is known to feed {names(unfed)}. Name the pairs with "
                "state={input: output}. If another file takes the prompt, pass both as a pair, or pass their folder."
            )
        self._runners = {each: self._runner(each.graph) for each in ports}
        self.title = "itself without a cache" if uncached else self._runners[self.later].title

    def ports(self, chunks: Sequence[Array]) -> Ports:
        return self.first if self.whole or len(chunks) == 1 else self.later

    def feed(self, arrays: Mapping[str, Array], chunks: Sequence[Array]) -> dict[str, Any]:
        return self.ports(chunks).feed({} if self.whole else arrays, chunks, whole=self.whole)

    def advance(self, cache: Cache, chunks: Sequence[Array]) -> tuple[dict[str, Array], Cache]:
        ports, fed = self.ports(chunks), self.feed(cache.arrays, chunks)
        outputs = self._runners[ports].outputs(self._bound(self._runners[ports], ports.graph, fed))
        labels = paired_outputs(dict.fromkeys(ports.graph.outputs), outputs, ordered=True)
        outputs = {labels.get(name, name): array for name, array in outputs.items()}
        if missing := [name for name in ports.graph.outputs if name not in outputs]:
            raise Refused(f"does not give {names(missing)}")
        # The encoder's keys are made once. After that, a merged decoder gives placeholders for them.
        kept = {slot: array for slot, array in cache.arrays.items() if is_cross(slot) or slot not in ports.writes}
        return ports.results_in(outputs), Cache({slot: outputs[name] for slot, name in ports.writes.items()} | kept)

    def record(self, cache: Cache, chunks: Sequence[Array], subject: Trace, outputs: Mapping[str, str]) -> Run:
        ports, fed = self.ports(chunks), self.feed(cache.arrays, chunks)
        if self.engine is not None:
            with closing(self._runner(subject.graph)) as runner:
                return runner.record(self._bound(runner, subject.graph, fed), subject)
        run = run_of(trace := run_job(Job.of(ports.graph, fed, False, None, None, self._limits)))
        own = {"": ports.results[0], **{name: name for name in ports.results}, **ports.writes}
        run.title, run.outputs = self.title, {label: run.outputs[own[key]] for key, label in outputs.items()}
        run.doubts += [f"The reference {reason}" for reason in [why_unfinished(trace)] if reason]
        return run

    def close(self) -> None:
        for runner in self._runners.values():
            runner.close()

    def _runner(self, graph: Graph) -> Runner:
        return (
            GraphRunner(graph, graph, self._limits)
            if self.engine is None
            else runner_for(self.engine, graph, self._limits)
        )

    def _bound(self, runner: Runner, graph: Graph, fed: dict[str, Any]) -> Any:
        return runner.bind(graph, fed) if isinstance(runner, ModuleRunner) else fed


class TransformersDecoder(Decoder):
    """It is given only the tokens, so it works out masks and positions by itself."""

    def __init__(self, module: Any, given: Mapping[str, Array], limits: Limits) -> None:
        self.title, self._module, self._limits = quoted(type(module).__name__), module, limits
        self._torch: Any = sys.modules["torch"]
        self._given = {name: given[name] for name in (ENCODED, ENCODER_MASK) if name in given}

    def advance(self, cache: Cache, chunks: Sequence[Array]) -> tuple[dict[str, Array], Cache]:
        with _evaluating(self._module):
            tensors = {name: _tensor(array, self._module) for name, array in self._given.items()}
            logits, own = self._call(_tensor(chunks[-1], self._module), copy.deepcopy(cache.own), tensors)
        return {"logits": _array(logits)}, Cache({slot: _array(each) for slot, each in _slots(own).items()}, own)

    def record(self, cache: Cache, chunks: Sequence[Array], subject: Trace, outputs: Mapping[str, str]) -> Run:
        def forward(tokens: Any, **tensors: Any) -> dict[str, Any]:
            swapped = {id(old): tensors[slot] for slot, old in _slots(cache.own).items()}
            logits, own = self._call(tokens, copy.deepcopy(cache.own, swapped), tensors)
            return {label: {"": logits, **_slots(own)}[key] for key, label in outputs.items()}

        with _evaluating(self._module):
            stand_in = copy.copy(self._module)  # It has the same parts under the same names, and takes plain tensors.
            stand_in.forward = forward
            runner = ModuleRunner(stand_in, self._limits)
            return runner.record(runner.bind(None, {"tokens": chunks[-1], **self._given, **cache.arrays}), subject)

    def _call(self, tokens: Any, cache: Any, tensors: Mapping[str, Any]) -> tuple[Any, Any]:
        keywords = {"input_ids": tokens}
        if self._module.config.is_encoder_decoder:
            keywords = {"decoder_input_ids": tokens, "encoder_outputs": (tensors[ENCODED],)}
            keywords |= {"attention_mask": tensors[ENCODER_MASK]} if ENCODER_MASK in tensors else {}
        else:
            keywords |= {name: tensors[name] for name in self._given}
        parameters = inspect.signature(self._module.forward).parameters
        word = next((word for word in _CACHE_KEYWORDS if word in parameters), _CACHE_KEYWORDS[-1])
        try:
            result = self._module.forward(**keywords, **{word: cache}, use_cache=True, return_dict=True)
        except Exception as error:  # It is the user's code.
            raise Refused(raised(error)) from error
        cache = next((value for key, value in result.items() if key in _CACHE_KEYWORDS), None)
        if "logits" not in result or cache is None:
            raise Refused("gives no logits or no cache. Load it with its head, as AutoModelForCausalLM does")
        return result["logits"], cache


def is_transformers(thing: Any) -> bool:
    return is_module(thing) and hasattr(getattr(thing, "config", None), "is_encoder_decoder")


def graphs_of(model: Any) -> list[Graph] | None:
    """A model as one graph, or as those for the prompt and for later steps. None if it is no model."""
    if isinstance(model, tuple | list) and len(model) == 2:
        parts = [graphs_of(part) or [] for part in model]
        return [*parts[0], *parts[1]] if len(parts[0]) == len(parts[1]) == 1 else None
    if isinstance(model, str | os.PathLike) and (folder := user_path(model, "compare_generation")).is_dir():
        files = next((files for files in _FILES if all((folder / file).is_file() for file in files)), None)
        if files is None:
            raise WorkbenchError(
                f"{quoted(str(model))} holds none of {names(dict.fromkeys(files[0] for files in _FILES))}."
            )
        return [load(folder / file) for file in files]
    if isinstance(model, str | os.PathLike | bytes | onnx.ModelProto):
        return [load(model)]
    return [model] if isinstance(model, Graph) else None


def encoded(subject: Graph, reference: Any, given: Mapping[str, Array], limits: Limits) -> tuple[dict[str, Array], str]:
    """What the decoders are given, from the inputs of an encoder, and which encoder that was.

    It is the one beside the subject's file, or else the module's.
    """
    mask = {ENCODER_MASK: given["attention_mask"]} if "attention_mask" in given else {}
    beside = (file.with_name(name) for file in subject.files[:1] for name in _ENCODERS)
    if given and (file := next((file for file in beside if file.is_file()), None)):
        encoder = load(file)
        if len(given) == len(encoder.inputs) == 1:  # Exporters differ on its name.
            given = dict(zip(encoder.inputs, given.values(), strict=True))
        elif "input_ids" in given and "attention_mask" in encoder.inputs:
            given = {"attention_mask": np.ones_like(given["input_ids"]), **given}
        try:
            outputs = GraphRunner(encoder, encoder, limits).outputs(given)
        except Refused as refused:
            raise WorkbenchError(f"{quoted(file.name)} {refused}.") from refused
        reads, writes = slots_read(subject), slots_written(encoder)
        states = next((array for name, array in outputs.items() if name not in writes.values()), None)
        keys = {name: outputs[writes[slot]] for slot, name in reads.items() if slot in writes and is_cross(slot)}
        return ({} if states is None else {ENCODED: states}) | keys | mask, quoted(file.name)
    if not (given and ENCODED in subject.inputs and is_transformers(reference) and reference.config.is_encoder_decoder):
        raise WorkbenchError(
            f"The decoder needs an encoder's output: pass inputs={{{quoted(ENCODED)}: array}}. Or pass the encoder's "
            f"inputs, with {' or '.join(_ENCODERS)} beside the subject's file."
        )
    with _evaluating(reference):
        try:
            states = reference.get_encoder()(**{name: _tensor(each, reference) for name, each in given.items()})[0]
        except Exception as error:  # It is the user's code.
            raise WorkbenchError(f"Given {names(given)}, the module's encoder {raised(error)}.") from error
    return {ENCODED: _array(states), **mask}, "the module's encoder"


@contextmanager
def _evaluating(module: Any) -> Iterator[None]:
    modes = {each: each.training for each in module.modules()}
    module.eval()
    try:
        with sys.modules["torch"].no_grad():
            yield
    finally:
        for each, mode in modes.items():
            each.training = mode


def _slots(cache: Any) -> dict[str, Any]:
    parts = getattr(cache, "self_attention_cache", cache), getattr(cache, "cross_attention_cache", None)
    return {
        slot_of(at, kind, crossed=bool(crossed)): tensor
        for crossed, part in enumerate(parts)
        for at, layer in enumerate(getattr(part, "layers", ()))
        for kind in ("key", "value")
        if hasattr(tensor := getattr(layer, f"{kind}s", None), "shape")
    }


def _tensor(array: Array, module: Any) -> Any:
    tensor = sys.modules["torch"].tensor(array.astype("float32") if array.dtype.kind == "V" else array)
    return tensor.to(module.device, module.dtype if tensor.is_floating_point() else None)


def _array(tensor: Any) -> Array:
    return converted(tensor, None, "The module's result")
