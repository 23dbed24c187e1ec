"""A live PyTorch module as a runner. It runs eagerly and is never exported, while each operator's result is noted."""

import copy
import inspect
import itertools
import linecache
import sys
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import is_dataclass, replace
from enum import Enum
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError
from workbench.graph.code_lines import source_line
from workbench.graph.dtypes import converted
from workbench.graph.graph import Graph
from workbench.graph.iterations import Address
from workbench.limits import Limits
from workbench.ops.core.ort import Refused
from workbench.runners.dumps import raised
from workbench.runners.runner import Caller, Run, Runner, Step, at_top, paired_outputs
from workbench.text import printable, quoted
from workbench.trace.store import Store
from workbench.trace.trace import Trace

_COPIES = frozenset({"clone", "_unsafe_view", "copy_", "_to_copy"})  # They compute nothing, and yet are no views.


def is_module(thing: object) -> bool:
    return "torch" in sys.modules and isinstance(thing, sys.modules["torch"].nn.Module)


class ModuleRunner(Runner):
    """Call `bind` first, to say how the module is called."""

    def __init__(self, module: Any, limits: Limits) -> None:
        self.title, self._module, self._limits = quoted(type(module).__name__), module, limits
        self._torch: Any = sys.modules["torch"]
        self._tree = self._torch.utils._pytree
        self._call: Any = None  # The arguments and keywords, with an _Input in place of each tensor.

    def bind(self, graph: Graph | None, given: Any) -> Any:
        """Learns the call from the user's inputs, or else from the graph's. Gives those inputs as the graph takes them.

        The call may have more than the graph: exporters drop flags, and tensors that nothing reads.
        """
        wanted = graph.inputs if graph else ()
        if given is None or isinstance(given, str | Path):
            self._call = self._placed({name: _Input(name) for name in wanted})
            self.by_position = wanted if self._call[0] else ()
            return given
        if isinstance(given, Mapping):
            given = {name: self._as_array(value, name in wanted) for name, value in given.items()}
            call = self._placed(
                given if not given.keys() <= set(wanted) else {n: given[n] for n in wanted if n in given}
            )
        else:
            is_several = isinstance(given, tuple) or (isinstance(given, list) and all(map(_is_tensor, given)))
            call = tuple(given) if is_several else (self._as_array(given, True),), {}
        leaves, layout = self._tree.tree_flatten_with_path(call)
        parameters = list(self._parameters())
        has_numbers = sum(_is_tensor(leaf) for _, leaf in leaves) < len(wanted)  # The older exporter makes them inputs.
        is_input = [_is_tensor(leaf) or (has_numbers and isinstance(leaf, int | float)) for _, leaf in leaves]
        found = list(itertools.compress(leaves, is_input))
        own = [_argument_name(path, parameters) for path, _ in found]
        if isinstance(given, Mapping) and not call[1]:
            own = [name for name in wanted if name in given] if given.keys() <= set(wanted) else list(given)
        labels = own if set(own) >= set(wanted) else [*wanted, *own[len(wanted) :]]
        self.by_position = wanted if labels is not own or (isinstance(given, Mapping) and not call[1]) else ()
        inputs = {label: leaf for label, (_, leaf) in zip(labels, found, strict=False)}
        slots = iter(map(_Input, labels))
        self._call = layout.unflatten(
            [next(slots) if taken else leaf for (_, leaf), taken in zip(leaves, is_input, strict=True)]
        )
        return inputs

    def outputs(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        with self._borrowed(), self._torch.no_grad():
            return {name: _array(tensor) for name, tensor in self._called(self._tensors(inputs, False)).items()}

    def record(self, inputs: Mapping[str, Any], subject: Trace | None) -> Run:
        torch, backward = self._torch, subject and subject.plan.backward
        run = Run(title=self.title, absent="no tensor of the module was matched to it")
        recorder = _Recorder(torch, run, Store(self._limits))
        try:
            delivered = self.outputs(inputs)
            with self._borrowed(), torch.set_grad_enabled(bool(backward)):
                tensors = self._tensors(inputs, bool(backward))
                run.inputs = {name: recorder.add(tensor, name) for name, tensor in tensors.items()}
                with recorder.watching(self._module):
                    results = self._called(tensors)
                ours = {name: subject.outputs.get(name) for name in subject.graph.outputs} if subject else delivered
                labels = paired_outputs(ours, delivered, ordered=True)
                results = {labels.get(name, name): tensor for name, tensor in results.items()}
                paired = {id(tensor) for label, tensor in results.items() if label in ours}  # One may come twice.
                results = {label: each for label, each in results.items() if label in ours or id(each) not in paired}
                run.outputs = {label: recorder.address(tensor) for label, tensor in results.items()}
                run.further = [label for label in results if label not in ours]
                run.delivered = {labels.get(name, name): array for name, array in delivered.items()}
                if subject and backward:
                    tensor_of = dict(zip(subject.graph.output_tensors, map(results.get, ours), strict=True))
                    recorder.differentiate(
                        [(tensor_of.get(name), seed) for name, seed in backward.seed_values().items()]
                    )
        except Refused as refused:
            return Run(title=self.title, doubts=[f"The module {refused}."])
        line = next((line for address, line in recorder.numbers_read if line and address not in run.stored), None)
        if line and subject and not any(node.op in ("If", "Loop") for node in subject.graph.nodes):
            run.notes.append(f"An export may bake in the number that Python reads at {printable(line)}")
        run.may_have_drawn = any(step.draws for step in run.steps)
        if any(step.draws or ("batch_norm" in step.op and self._module.training) for step in run.steps):
            run.notes += ["The module is in training mode. For inference, call its eval()."] * self._module.training
        return run

    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        with suppress(TypeError, ValueError):
            return inspect.signature(self._module.forward).parameters
        return {}

    def _placed(self, named: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """As keywords if `forward` takes them so, and else in their order."""
        parameters = self._parameters()
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        if named.keys() <= parameters.keys() or (takes_any and next(iter(parameters)) in named):
            return (), {name: named[name] for name in (*parameters, *named) if name in named}  # In the export's order.
        return tuple(named.values()), {}

    def _as_array(self, value: Any, is_input: bool) -> Any:
        """Lists of numbers are tensors to `wb.run`."""
        is_numbers = isinstance(value, list | int | float) and not any(map(_is_tensor, self._tree.tree_leaves(value)))
        return converted(value, None, "An input") if is_input and is_numbers else value

    def _tensors(self, inputs: Mapping[str, Any], with_gradients: bool) -> dict[str, Any]:
        torch, tensors = self._torch, {}
        like = next((each for each in self._module.parameters() if each.is_floating_point()), None)
        for name, value in inputs.items():
            array = converted(value, None, f"The input {quoted(name)}")
            tensor = torch.tensor(array.astype(np.float32) if array.dtype.kind == "V" else array)
            if like is not None:
                tensor = tensor.to(like.device, like.dtype if tensor.is_floating_point() else None)
            tensors[name] = tensor.requires_grad_(with_gradients and tensor.is_floating_point())
        return tensors

    def _called(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        def filled(leaf: Any) -> Any:
            if not isinstance(leaf, _Input):
                return leaf
            return tensors[leaf].clone() if tensors[leaf].requires_grad else tensors[leaf]  # It may be written over.

        try:
            arguments, keywords = self._tree.tree_map(filled, self._call)
            returned = self._module(*arguments, **keywords)
        except Exception as error:  # It is the user's code.
            raise Refused(raised(error)) from error
        is_opaque = is_dataclass(returned) and not isinstance(returned, Mapping)
        leaves = self._tree.tree_flatten_with_path(getattr(returned, "__dict__", {}) if is_opaque else returned)[0]
        return {_path_name(path) or "result": leaf for path, leaf in leaves if self._torch.is_tensor(leaf)}

    @contextmanager
    def _borrowed(self) -> Iterator[None]:
        """Whatever the module does to its weights, its attributes or the random generator is undone."""
        torch, module = self._torch, self._module
        with ExitStack() as undo:
            undo.enter_context(torch.inference_mode(False))
            undo.enter_context(torch.random.fork_rng())
            # The fused path of TransformerEncoder shows nothing of its insides, and no exporter takes it.
            undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
            torch.backends.mha.set_fastpath_enabled(False)
            helpers = (each for part in module.modules() for each in vars(part).values() if _is_plain_object(each))
            for attributes in map(vars, (*module.modules(), *helpers)):
                for held in (attributes, *attributes.values()):
                    if type(held) in (dict, OrderedDict, list):
                        undo.callback(_refill, held, copy.copy(held))
            plain = [value for each in module.modules() for value in vars(each).values() if torch.is_tensor(value)]
            for tensor in (*module.parameters(), *module.buffers(), *plain):
                undo.callback(setattr, tensor, "data", tensor.data)
                tensor.data = tensor.data.clone()
            yield


class _Input(str):
    """The place of an input in the module's call."""


class _Recorder:
    """Fills a Run with the operators that PyTorch dispatches."""

    def __init__(self, torch: Any, run: Run, store: Store) -> None:
        self._torch, self._run, self._store = torch, run, store
        self._latest: dict[int, tuple[Any, Address]] = {}  # By id. It holds the tensor, so that the id stays its own.
        self._modules: list[tuple[str, str | None]] = []  # Those that are running, each with the line of its call.
        self._weight_memory: set[int] = set()
        self._sharing: dict[int, set[int]] = {}  # Memory → the ids of the tensors that look at it.
        self._written_over: dict[int, list[Step]] = {}  # By id: the steps that have since changed it through another.
        self.numbers_read: list[tuple[Address, str | None]] = []  # As by `if` or `item()`, each with its line.
        self._leaves = torch.utils._pytree.tree_leaves

    def add(self, tensor: Any, name: str) -> Address:
        address = at_top(f"{name} #{len(self._run.tensors)}" if at_top(name) in self._run.tensors else name)
        self._latest[id(tensor)], array = (tensor, address), None
        with suppress(WorkbenchError, RuntimeError, TypeError):  # NumPy has no sparse or nested tensors.
            self._sharing.setdefault(memory := tensor.untyped_storage().data_ptr(), set()).add(id(tensor))
            is_shared = memory in self._weight_memory and tensor.dtype.itemsize > 2
            array = tensor.detach().cpu().numpy() if is_shared else _array(tensor)
        self._run.tensors[address] = self._store.keep(array)
        self._store.make_room()
        return address

    def address(self, tensor: Any, name: str = "constant") -> Address:
        """A tensor that no operator has made is a weight."""
        if id(tensor) not in self._latest:
            self._run.weights.add(self.add(tensor, name))
        if writers := self._written_over.pop(id(tensor), None):
            reads, last = (self._latest[id(tensor)][1], *(step.writes[0] for step in writers)), writers[-1]
            self._run.steps.append(
                replace(last, reads=reads, writes=(self.add(tensor, last.writes[0].name),), moves=False)
            )
        return self._latest[id(tensor)][1]

    @contextmanager
    def watching(self, module: Any) -> Iterator[None]:
        from torch.nn.attention import SDPBackend, sdpa_kernel
        from torch.utils._python_dispatch import TorchDispatchMode

        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            self._weight_memory.add(tensor.untyped_storage().data_ptr())
            self.address(tensor, name)
        for name, each in module.named_modules():  # The hooks go when the module is put back as it was.
            if not isinstance(each, self._torch.jit.ScriptModule):
                each.register_forward_pre_hook(lambda *_, name=name: self._modules.append((name, _users_line())))
                each.register_forward_hook(lambda *_: self._modules.pop() and None, always_call=True)
        dispatch = {"__torch_dispatch__": lambda _, op, types, args=(), kwargs=None: self._note(op, args, kwargs or {})}
        with sdpa_kernel(SDPBackend.MATH), type("Noting", (TorchDispatchMode,), dispatch)():  # Attention step by step.
            yield

    def differentiate(self, seeds: list[tuple[Any, Any]]) -> None:
        torch, run = self._torch, self._run
        seeds = [(tensor, seed) for tensor, seed in seeds if tensor is not None and tensor.requires_grad]
        current = (each for key, each in self._latest.items() if key not in self._written_over)
        wanted = [(tensor, address) for tensor, address in current if tensor.requires_grad]
        if not seeds:
            return
        given = [torch.tensor(np.asarray(seed, float)).to(tensor).expand_as(tensor) for tensor, seed in seeds]
        try:
            found = torch.autograd.grad(
                [each for each, _ in seeds], [each for each, _ in wanted], given, allow_unused=True
            )
        except Exception as error:  # It may be the user's code.
            raise Refused(f"{raised(error)}, in its backward pass") from error
        for (tensor, address), gradient in zip(wanted, found, strict=True):
            if gradient is not None or address not in run.maker:
                gradient = torch.zeros_like(tensor) if gradient is None else gradient.to_dense()
                run.gradients[address] = self.add(gradient, f"the gradient of {address.name}")

    def _note(self, operator: Any, arguments: Any, keywords: Any) -> Any:
        torch, op = self._torch, operator.__name__.partition(".")[0]
        operands = [leaf for leaf in self._leaves((arguments, keywords)) if torch.is_tensor(leaf)]
        reads = tuple(map(self.address, operands))
        returned = operator(*arguments, **keywords)
        results = [leaf for leaf in self._leaves(returned) if torch.is_tensor(leaf)]
        lines = [*(line for _, line in self._modules[1:]), _users_line()]
        callers = tuple(Caller(name, line) for (name, _), line in zip(self._modules, lines, strict=False))
        name = f"{callers[-1].module} {op}".lstrip() if callers else op
        writes = tuple(self.add(result, name) for result in results)
        moves = getattr(operator, "is_view", False) or op in _COPIES
        draws = torch.Tag.nondeterministic_seeded in operator.tags and "attention" not in op
        if op == "_local_scalar_dense":
            self.numbers_read.append((reads[0], _users_line()))
        if writes:
            self._run.steps.append(Step(op, reads, writes, moves, draws, callers=callers))
        if writes and operator._schema.is_mutable and torch.Tag.inplace_view not in operator.tags:
            with suppress(RuntimeError):  # A sparse tensor has no memory to share.
                for other in self._sharing.get(results[0].untyped_storage().data_ptr(), set()) - {id(results[0])}:
                    self._written_over.setdefault(other, []).append(self._run.steps[-1])
        return returned


def _users_line() -> str | None:
    """The innermost line outside PyTorch, of the code that the module is running."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not ModuleRunner._called.__code__:
        if not frame.f_globals.get("__name__", "").startswith(("torch.", "workbench.")):
            file, line = frame.f_code.co_filename, frame.f_lineno
            return source_line(file, line, linecache.getline(file, line).strip())
        frame = frame.f_back
    return None


def _is_plain_object(thing: Any) -> bool:
    """Such as a counter or a cache that a module keeps."""
    return hasattr(thing, "__dict__") and not (callable(thing) or inspect.ismodule(thing) or isinstance(thing, Enum))


def _refill(held: Any, content: Any) -> None:
    held.clear()
    (held.update if isinstance(held, dict) else held.extend)(content)


def _array(tensor: Any) -> Any:
    return converted(tensor, None, "The module's result")


def _is_tensor(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")


def _path_name(path: Any) -> str:
    """For the place of a leaf in nested tuples and dicts."""
    return ".".join(str(entry).strip("[]'.") for entry in path)


def _argument_name(path: Any, parameters: list[str]) -> str:
    is_keyword, first, *rest = _path_name(path).split(".")
    return ".".join([parameters[int(first)] if is_keyword == "0" and int(first) < len(parameters) else first, *rest])
