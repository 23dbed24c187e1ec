"""A Dask cluster as the pool. This file is imported only when a client is given."""

import pickle
import uuid
from collections import deque
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any

import cloudpickle
import dask
import distributed

from workbench.errors import WorkbenchError
from workbench.scanning.examiner import Examiner
from workbench.scanning.samples import Sample, Samples, lost_partition
from workbench.scanning.workers import CHUNKS_AHEAD, Answer, CannotSend, Examined, Parcel, in_chunks


def on_a_cluster(samples: Samples, examiner: Examiner, client: Any) -> Examined:
    if client.status != "running" or client.asynchronous:
        raise WorkbenchError("The Dask client is closed or asynchronous. Open one with Client(address).")
    pool = _Cluster(client)
    try:
        client.register_plugin(_Delivery(Parcel.of(examiner)), name=pool.name)
        yield from _in_partitions(samples, examiner, pool) if samples.partitions else in_chunks(iter(samples), pool)
    except CancelledError as error:
        raise WorkbenchError("The cluster has cancelled the work, or can no longer be reached.") from error
    finally:
        with suppress(Exception):  # The cluster may be gone, and the outcomes so far still count.
            client.unregister_worker_plugin(pool.name)


class _Delivery(distributed.WorkerPlugin):  # type: ignore[misc]
    """Dask hands a plugin to each worker once, also to one that joins later or is started again."""

    def __init__(self, parcel: Parcel) -> None:
        self.parcel = parcel

    async def teardown(self, worker: Any) -> None:
        worker.loop.run_in_executor(None, self.parcel.close)  # It waits for the chunk that is running.


class _Cluster:
    crash: type[Exception] = distributed.KilledWorker

    def __init__(self, client: Any) -> None:
        self.client, self.name = client, f"workbench-scan-{uuid.uuid4().hex}"

    @property
    def size(self) -> int:
        return max(1, sum(self.client.nthreads().values()))

    def submit(self, chunk: list[Sample]) -> Any:
        # As bytes, since Dask looks through lists and dicts for tasks.
        return self.client.submit(_scan_chunk, self.name, cloudpickle.dumps(chunk), pure=False)


def _in_partitions(samples: Samples, examiner: Examiner, pool: _Cluster) -> Examined:
    """A bag's samples are made and read on the workers, and never come here."""
    pool.submit([]).result()
    waiting, out, position = deque(samples.partitions), deque[Any](), 0
    for number in range(len(samples.partitions)):
        while waiting and len(out) < CHUNKS_AHEAD * pool.size:
            out.append(pool.client.compute(dask.delayed(_scan_partition)(pool.name, waiting.popleft())))
        try:
            outcomes = out.popleft().result()[0]
        except (CancelledError, CannotSend):
            raise
        except Exception as error:  # It is the user's code.
            outcomes = [examiner(lost_partition(number, error))]
        samples.starts.append(position)
        position += len(outcomes)
        yield from ((None, outcome) for outcome in outcomes)


# The rest runs on a worker.


def _scan_chunk(name: str, chunk: bytes) -> Answer:
    return _scan_partition(name, pickle.loads(chunk))


def _scan_partition(name: str, items: Any) -> Answer:
    plugin = distributed.get_worker().plugins.get(name)
    if plugin is None:  # The scan has been interrupted, and nobody waits for this.
        return [], 0.0
    return plugin.parcel.examine(items)  # type: ignore[no-any-return]
