"""Whatever holds the samples, as a stream of them. One that cannot be read is a sample too, and says why."""

import inspect
import itertools
import os
import re
import sys
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from workbench.dims.dims import declaration
from workbench.errors import WorkbenchError
from workbench.formats.files import user_path
from workbench.formats.tensors import read_tensors
from workbench.graph.dtypes import converted
from workbench.graph.graph import Graph
from workbench.runners.dumps import raised, tensor_named
from workbench.runners.torch_module import is_module
from workbench.runtime.inputs.given import fed_inputs
from workbench.text import names, quoted

STORED = "stored"
"""The reference that stands for the outputs which each sample holds."""

_ENDINGS = (".npz", ".npy", ".pb")
_MOST_ERRORS_IN_A_ROW = 1000  # From an iterator, which might raise for ever.


@dataclass(frozen=True, slots=True, eq=False)
class Sample:
    """inputs: a copy, as a loader may use its memory again. stored: the results that it holds, if they are wanted.

    name: its file, if it has one. unused: what else it holds, such as a label. problem: why it cannot be read.
    """

    inputs: Any = None
    stored: Mapping[str, Any] | None = None
    name: str = ""
    unused: tuple[str, ...] = ()
    problem: str = ""

    @property
    def nbytes(self) -> int:
        return _bytes_in([self.inputs, self.stored])


class Reader:
    """Makes a Sample of one item of a data set."""

    def __init__(self, graph: Graph, reference: Any) -> None:
        self._graph, self._wants_stored = graph, isinstance(reference, str) and reference == STORED
        self._is_a_call = is_module(reference)
        self._declared = {name: declaration(graph, name) for name in graph.inputs}
        # An export may have lost an input that its reference still takes.
        self._theirs = reference.inputs if isinstance(reference, Graph) else ()
        self._most_arguments = len(graph.inputs)
        if self._is_a_call:
            parameters = inspect.signature(reference.forward).parameters.values()
            self._theirs = tuple(each.name for each in parameters if each.name != "labels")
            takes_any = any(each.kind is each.VAR_POSITIONAL for each in parameters)
            self._most_arguments = sys.maxsize if takes_any else max(len(graph.inputs), len(parameters))

    def __call__(self, item: Any) -> Sample:
        name = os.fsdecode(item) if isinstance(item, str | os.PathLike) else ""
        try:
            return replace(self._sample(self._file(user_path(item, "scan")) if name else item), name=name)
        except WorkbenchError as error:
            return Sample(name=name, problem=str(error))
        except Exception as error:  # An item may be anything, and may load its arrays only now.
            return Sample(name=name, problem=f"Reading it {raised(error)}.")

    def _file(self, path: Path) -> Any:
        held, outputs = read_tensors(path, self._declared), self._graph.outputs
        if isinstance(held, dict) and path.is_dir() and (path / "output_0.pb").exists():
            declared = {name: declaration(self._graph, name) for name in outputs}
            held |= read_tensors(path, declared, "output") if self._wants_stored else dict.fromkeys(outputs)
        return held

    def _sample(self, item: Any) -> Sample:
        graph, rest = self._graph, dict[str, Any]()
        if self._is_named_before_labels(item):
            item = {**{f"item {at}": value for at, value in enumerate(item) if at}, **item[0]}
        if isinstance(item, Mapping):
            named = {str(getattr(key, "name", key)): value for key, value in item.items()}
            rest = {key: value for key, value in named.items() if key not in graph.sources and key not in self._theirs}
            item = {key: value for key, value in named.items() if key not in rest}
            if self._is_a_call:  # Its arguments may have other names than the graph's inputs.
                item, rest = (item, rest) if item else (named, {})
            elif lack := self.lack(named):
                raise WorkbenchError(lack)
        elif self._has_labels(item):
            rest = {f"item {at}": value for at, value in enumerate(item) if at >= self._most_arguments}
            item = tuple(item[: self._most_arguments])
        if self._is_a_call:
            inputs = _copied(item)
        else:
            theirs = [key for key in item if key not in graph.sources] if isinstance(item, dict) else []
            more = {key: _copied(item.pop(key)) for key in theirs}
            inputs = fed_inputs(graph, item) | more
        if not self._wants_stored:
            return Sample(inputs, unused=tuple(rest))
        stored = {key: _copied(value) for key, value in rest.items() if tensor_named(graph, key)}
        return Sample(inputs, stored, unused=tuple(key for key in rest if key not in stored))

    def lack(self, held: Mapping[str, Any]) -> str:
        """A sentence on the inputs that a sample lacks, which is no fault of the model. Or nothing."""
        graph = self._graph
        missing = [n for n in graph.inputs if n not in held and (n in graph.readers or n in graph.output_tensors)]
        return f"It holds {names(held) or 'nothing'}, and lacks the input {names(missing)}." if missing else ""

    def _is_named_before_labels(self, item: Any) -> bool:
        """As a loader gives what a tokenizer returned, and then the labels. A module may also take a dict."""
        first = item[0] if isinstance(item, tuple | list) and item else None
        taken = self._theirs if self._is_a_call else self._declared
        return isinstance(first, Mapping) and any(name in first for name in taken)

    def _has_labels(self, item: Any) -> bool:
        """A loader gives the inputs and then the labels. The rows of one input are a list of arrays as well."""
        if not isinstance(item, tuple | list) or len(item) <= self._most_arguments or not self._declared:
            return False
        first = next(iter(self._declared.values()))
        if len(self._declared) > 1:
            return True
        if first.container is not None or not getattr(item[0], "ndim", 0):
            return False
        is_whole_input = first.shape is not None and item[0].ndim == len(first.shape)
        return is_whole_input or any(getattr(each, "shape", None) != item[0].shape for each in item)


class Samples:
    """The stream. `total` is None if it is not known ahead. `notes` are sentences on how the reading went."""

    def __init__(self, given: Any, read: Reader) -> None:
        self.read, self.notes = read, list[str]()
        self.partitions: Sequence[Any] = ()  # Of a Dask bag,
        self.starts: list[int] = []  # and the position at which each begins, as far as that is known.
        self._listed: Any = None
        self._stream: Any = None
        self.total: int | None = None
        if isinstance(given, str | os.PathLike):
            self._listed = sample_paths(user_path(given, "scan"))
        elif "dask.bag" in sys.modules and isinstance(given, sys.modules["dask.bag"].Bag):
            self.partitions = given.to_delayed()
        elif isinstance(given, Mapping):
            raise WorkbenchError("scan takes many samples, and a dict is the inputs of one. Pass a list of dicts.")
        elif isinstance(given, list | tuple):
            self._listed = tuple(given)
        elif hasattr(given, "__getitem__") and _length(given) is not None and not _is_made_to_iterate(given):
            self._listed = given
        elif isinstance(given, Iterable) and getattr(given, "ndim", None) != 0:
            self._stream = given
        else:
            raise WorkbenchError(
                f"samples is a list, a generator, a loader, a folder or a Dask bag, not {type(given).__name__}."
            )
        self.total = _length(self._stream if self._listed is None else self._listed)

    @property
    def is_read_once(self) -> bool:
        """A loader may shuffle, so a second pass is no way back to a sample."""
        return self._stream is not None

    @property
    def may_change(self) -> bool:
        """Whether the user's code makes each sample when it is asked for, perhaps with a random crop."""
        return not isinstance(self._listed, tuple | np.ndarray)

    def __iter__(self) -> Iterator[Sample]:
        if self.is_read_once:
            yield from self._streamed()
        elif self._listed is not None:
            yield from map(self.again, range(len(self._listed)))
        position = 0
        for number in range(len(self.partitions)):
            self.starts.append(position)
            for sample in self._partition(number):
                position += 1
                yield sample

    def again(self, position: int) -> Sample:
        if self.partitions:
            number = bisect_right(self.starts, position) - 1
            samples = itertools.islice(self._partition(number), position - self.starts[number], None)
            return next(samples, Sample(problem="The bag no longer holds it."))
        try:
            item = self._listed[position]
        except Exception as error:  # It is the user's code.
            return Sample(problem=f"Reading it {raised(error)}.")
        return self.read(item)

    def name(self, position: int) -> str:
        item = self._listed[position] if isinstance(self._listed, tuple) else None
        return os.fsdecode(item) if isinstance(item, str | os.PathLike) else ""

    def _partition(self, number: int) -> Iterator[Sample]:
        try:
            items = list(self.partitions[number].compute())
        except Exception as error:  # It is the user's code.
            return iter([lost_partition(number, error)])
        return map(self.read, items)

    def _streamed(self) -> Iterator[Sample]:
        """A loader goes on after an error. A generator cannot."""
        items, errors = iter(self._stream), 0
        while errors < _MOST_ERRORS_IN_A_ROW:
            try:
                item = next(items)
            except StopIteration:
                self.notes += ["The samples ended with an error, so there may have been more."] * bool(errors)
                return
            except Exception as error:  # It is the user's code.
                errors += 1
                yield Sample(problem=f"Reading it {raised(error)}.")
            else:
                errors = 0
                yield self.read(item)
        self.notes.append(f"No more samples were asked for after {errors:,} errors in a row.")


def lost_partition(number: int, error: Exception) -> Sample:
    """It counts as one sample, since nobody knows how many it has."""
    return Sample(name=f"partition {number}", problem=f"Computing it {raised(error)}.")


def sample_paths(*paths: Path) -> tuple[str, ...]:
    """The tensor files and data set folders under each path, with 2 before 10. One that is named twice counts once."""
    found = {os.path.abspath(name): name for path in paths for name in _samples_under(path)}  # noqa: PTH100
    return tuple(found.values())


def _samples_under(path: Path) -> list[str]:
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists can raise.)
        raise WorkbenchError(f"There is no file or folder {quoted(str(path))}.")
    if not path.is_dir():
        return [str(path)]
    found, seen = list[str](), set[str]()
    # A folder that cannot be listed counts as a sample, which then proves unreadable.
    tree = os.walk(path, onerror=lambda error: found.append(error.filename), followlinks=True)
    for parent, folders, files in tree:
        if (real := os.path.realpath(parent)) in seen:  # Links may lead in a circle.
            folders.clear()
            continue
        seen.add(real)
        folders[:] = [name for name in sorted(folders) if not name.startswith((".", "__MACOSX"))]
        chosen = [name for name in files if name.lower().endswith(_ENDINGS) and not name.startswith(".")]
        is_named_so = re.fullmatch(r"test_data_set_?\d+", Path(parent).name)
        if is_named_so or "input_0.pb" in files:  # It is one sample, and does not hide the others that lie in it.
            own = r".*\.(pb|npy)" if is_named_so else r"(in|out)put_\d+\.pb"
            others = [name for name in chosen if not re.fullmatch(own, name)]
            if others != chosen or not others:
                found.append(parent)
            chosen = others
        found += [str(Path(parent, name)) for name in chosen]
    if not found:
        raise WorkbenchError(f"The folder {quoted(str(path))} holds no .npz, .npy or .pb file, and no test_data_set.")
    return sorted(found, key=lambda name: (re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name), name))


def _is_made_to_iterate(given: Any) -> bool:
    """Sequences, arrays and PyTorch's plain data sets go by position. Its iterable ones only inherit `__getitem__`.

    A pandas Series has a type like an array, and goes by its labels.
    """
    is_array = hasattr(given, "dtype") and not hasattr(given, "keys")
    return isinstance(given, Iterable) and not (isinstance(given, Sequence) or is_array)


def _length(given: Any) -> int | None:
    try:
        return len(given)
    except TypeError:  # A PyTorch loader has `__len__` even if its data set has none.
        return None


def _copied(value: Any) -> Any:
    """With arrays for tensors. A slice of a PyTorch tensor would be sent to a worker with all that it was cut from."""
    if isinstance(value, Mapping):
        return {key: _copied(each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    if isinstance(value, np.ndarray):
        return value.copy()
    return converted(value, None, "A tensor") if hasattr(value, "detach") else value


def _bytes_in(value: Any) -> int:
    if isinstance(value, dict | list | tuple):
        return sys.getsizeof(value) + sum(map(_bytes_in, value.values() if isinstance(value, dict) else value))
    return max(sys.getsizeof(value), getattr(value, "nbytes", 0))
