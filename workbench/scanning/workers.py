"""Sharing the samples out: to nobody while the job is small, and then in chunks to a pool, which is loky's or Dask's.

Outcomes are taken in the order of the samples, so each is counted once, however often a pool has had to compute it.
"""

import itertools
import pickle
import signal
import tempfile
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from typing import Any, Protocol, TypeAlias

import cloudpickle
import loky
import psutil

from workbench.errors import WorkbenchError
from workbench.graph.graph import Graph
from workbench.ops.core import registry
from workbench.runners.dumps import raised
from workbench.runtime.program import program_of
from workbench.scanning.examiner import Examiner, Outcome
from workbench.scanning.samples import Sample, Samples
from workbench.scanning.screen import PASSES_BEFORE_A_PROOF

Examined: TypeAlias = Iterator[tuple[Sample | None, Outcome]]
Answer: TypeAlias = tuple[list[Outcome], float]
"""The outcomes of a chunk, and the seconds that they took."""

CHUNKS_AHEAD = 3  # For each worker, so that none waits while the oldest chunk is still out.
_SECONDS_BEFORE_A_POOL = 2.0  # About what it takes to start one.
_CHUNK_SECONDS = 0.2
_CHUNK_BYTES = 2**20
_MOST_CRASHES = 10  # Each costs the start of a worker.
_WORKER_BYTES, _COPIES_OF_THE_MODEL = 300 * 2**20, 5  # Roughly, with a runtime's sessions.
_THREAD_COUNTS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")

_one_chunk_at_a_time = threading.Lock()  # A worker's threads share the registry of operators, and the reference.


class CannotSend(WorkbenchError):
    """The model, its operators or the reference do not reach a worker."""


class Parcel:
    """An examiner with the user's operators, as it goes to each worker once."""

    def __init__(self, content: bytes) -> None:
        self.content = content

    @staticmethod
    def of(examiner: Examiner) -> "Parcel":
        graphs = [each for each in (examiner.graph, examiner.reference) if isinstance(each, Graph)]
        operators = {key: operator for graph in graphs for key, operator in program_of(graph).registered.items()}
        try:
            return Parcel(cloudpickle.dumps((examiner, operators), protocol=5))
        except Exception as error:  # An object refuses in any way that it likes.
            raise CannotSend(
                f"The reference or a registered operator cannot be sent to a worker: pickling {raised(error)}."
            ) from error

    @cached_property
    def _opened(self) -> tuple[Examiner, dict[Any, Any]]:
        try:
            return pickle.loads(self.content)  # type: ignore[no-any-return]
        except Exception as error:
            raise CannotSend(
                f"A worker cannot open the model: it {raised(error)}. It needs the same packages as this process."
            ) from error

    def examine(self, items: Iterable[Any]) -> Answer:
        """On a worker. The items of a bag have not been read yet."""
        with _one_chunk_at_a_time:
            (examiner, operators), started = self._opened, time.perf_counter()
            with _registered(operators):
                outcomes = [examiner(item if isinstance(item, Sample) else examiner.read(item)) for item in items]
            return outcomes, time.perf_counter() - started

    def close(self) -> None:
        with _one_chunk_at_a_time:
            if opened := vars(self).pop("_opened", None):
                opened[0].close()


@contextmanager
def _registered(operators: dict[Any, Any]) -> Iterator[None]:
    """Only meanwhile, since a cluster's worker serves other scans too."""
    before = dict(registry.overrides)
    registry.overrides.update(operators)
    try:
        yield
    finally:
        registry.overrides.update(before)
        for key in operators.keys() - before.keys():
            del registry.overrides[key]


class Pool(Protocol):
    crash: type[Exception]
    """What a future raises if its worker has died."""

    @property
    def size(self) -> int: ...

    def submit(self, chunk: list[Sample]) -> Any:
        """A future of the Answer."""


def on_this_machine(samples: Samples, examiner: Examiner, workers: int | None) -> Examined:
    """With no number of workers, a pool is started once the samples so far show that it will pay."""
    stream, spent = iter(samples), 0.0
    for done, sample in enumerate(stream if workers in (None, 1) else (), 1):
        started = time.perf_counter()
        outcome = examiner(sample)
        spent += time.perf_counter() - started if done > PASSES_BEFORE_A_PROOF else 0  # These also open sessions.
        yield sample, outcome
        ahead = spent if samples.total is None else spent / done * (samples.total - done) / 2
        if workers is None and min(ahead, 4 * spent) > _SECONDS_BEFORE_A_POOL:
            break
    if (following := next(stream, None)) is None:
        return
    stream = itertools.chain([following], stream)
    try:
        parcel = Parcel.of(examiner)
        if (size := workers or _workers_that_fit(parcel)) > 1:
            with closing(_Processes(parcel, size)) as pool:
                yield from in_chunks(stream, pool)
    except CannotSend as error:
        if workers:
            raise
        samples.notes.append(f"It ran in one process. {error}")
    yield from ((sample, examiner(sample)) for sample in stream)


def in_chunks(samples: Iterator[Sample], pool: Pool) -> Examined:
    """Only a few chunks are out at a time, so the samples are read no faster than they are used."""
    pool.submit([]).result()  # If the model does not arrive, that shows before a sample is taken.
    out: deque[tuple[list[Sample], Any]] = deque()
    length, crashes = 1, 0
    while True:
        for _ in range(CHUNKS_AHEAD * pool.size - len(out)):
            if chunk := _chunk(samples, length):
                out.append((chunk, pool.submit(chunk)))
        if not out:
            return
        chunk, future = out.popleft()
        try:
            outcomes, seconds = future.result()
        except pool.crash:
            for sample in chunk:  # One by one, to tell a sample that kills its worker from those that went with it.
                try:
                    yield sample, pool.submit([sample]).result()[0][0]
                except pool.crash:
                    yield sample, Outcome("inconclusive", message="Its worker died while it ran.", name=sample.name)
                    if (crashes := crashes + 1) == _MOST_CRASHES:
                        raise WorkbenchError(f"{crashes} samples have killed their workers.") from None
        else:
            length = max(1, min(2 * len(chunk), int(_CHUNK_SECONDS * len(chunk) / (seconds or 1e-9))))
            yield from zip(chunk, outcomes, strict=True)


def _chunk(samples: Iterator[Sample], length: int) -> list[Sample]:
    chunk, size = [], 0
    for sample in itertools.islice(samples, length):
        chunk.append(sample)
        if (size := size + sample.nbytes) >= _CHUNK_BYTES:
            break
    return chunk


def _workers_that_fit(parcel: Parcel) -> int:
    each = _WORKER_BYTES + _COPIES_OF_THE_MODEL * len(parcel.content)
    return int(min(loky.cpu_count(), psutil.virtual_memory().available // each))


class _Processes:
    """Unlike those of `multiprocessing`, loky's workers do not run the user's script again as they start."""

    crash: type[Exception] = loky.BrokenProcessPool

    def __init__(self, parcel: Parcel, size: int) -> None:
        self._parcel, self.size = parcel, size
        self._folder = tempfile.TemporaryDirectory(prefix="workbench-")  # A worker that is killed clears nothing up.
        self._executor = self._started()

    def _started(self) -> Any:
        threads = dict.fromkeys(_THREAD_COUNTS, str(max(1, loky.cpu_count() // self.size)))
        environment = {**threads, "TMPDIR": self._folder.name}
        # A worker starts only once the one before has read its arguments. In this order, it reads before it imports.
        return loky.ProcessPoolExecutor(
            self.size,
            initializer=lambda content, receive: receive(content),
            initargs=(self._parcel.content, _receive),
            env=environment,
        )

    def submit(self, chunk: list[Sample]) -> Any:
        try:
            return self._executor.submit(_examine, chunk)
        except self.crash:  # The death of one worker ends the whole pool.
            self._executor.shutdown(kill_workers=True)
            self._executor = self._started()
            return self._executor.submit(_examine, chunk)

    def close(self) -> None:
        self._executor.shutdown(kill_workers=True)
        self._folder.cleanup()


# The rest runs in one of loky's workers.

_received: list[Parcel] = []


def _receive(content: bytes) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # An interrupt is for the parent to act on.
    # It would replace a worker that has grown by 300 MB, which one trace can do.
    loky.process_executor._MAX_MEMORY_LEAK_SIZE = float("inf")
    _received.append(Parcel(content))


def _examine(chunk: list[Sample]) -> Answer:
    return _received[0].examine(chunk)
