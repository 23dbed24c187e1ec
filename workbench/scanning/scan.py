"""`wb.scan`: checking the call, and gathering the outcomes as they come."""

import math
import sys
from contextlib import closing
from numbers import Real
from typing import Any

from workbench.compare.compare import opened_side
from workbench.display import in_notebook
from workbench.errors import WorkbenchError, is_whole
from workbench.formats.onnx.load import GraphOrPath, as_graph
from workbench.graph.checks import unloaded_weight
from workbench.graph.graph import Graph
from workbench.graph.nesting import checked_extent
from workbench.limits import DEFAULT_LIMITS, Limits
from workbench.runners.dumps import raised
from workbench.runners.runtimes import RUNTIMES, is_session
from workbench.scanning.examiner import STORED_TITLE, Examiner
from workbench.scanning.samples import STORED, Samples
from workbench.scanning.tally import Scan
from workbench.text import names


def scan(
    graph: GraphOrPath,
    samples: Any,
    reference: Any = None,
    client: Any = None,
    *,
    tolerance: float | None = None,
    workers: int | None = None,
    progress: bool = True,
    limits: Limits = DEFAULT_LIMITS,
) -> Scan:
    """Run a model over many samples, find those on which it fails, and group them by the node at fault.

    graph: a graph, or the path of a model.
    samples: a list, a generator, a PyTorch DataLoader, a Dask bag, or a folder of tensor files or `test_data_set`
        folders. Each sample is inputs as `wb.run` takes them. They are read as they are needed.
    reference: with None, a sample fails if its `wb.run` is not ok. Otherwise it also fails if `wb.compare` finds a
        difference from this model, module, runtime, session or function, or from the outputs "stored" in the sample.
    client: a `dask.distributed.Client`, to run on its cluster.
    tolerance: as in `wb.compare`.
    workers: how many processes of this machine to use. By default a long scan takes one for each core.
    progress: whether to show a progress bar.

    Neither a fault nor an unreadable sample raises, and an interrupt returns what is done. See `.ok` and `.causes`.
    """
    from tqdm.auto import tqdm  # It would load the widgets with `import workbench`.

    graph = as_graph(graph, "scan")
    _check(graph, reference, client, tolerance, workers, limits)
    is_stored = isinstance(reference, str) and reference == STORED
    with closing(
        Examiner(graph, reference if is_stored else _opened(reference, limits), tolerance, limits)
    ) as examiner:
        title = None if reference is None else STORED_TITLE if is_stored else examiner.runner.title
        stream = Samples(samples, examiner.read)
        result = Scan(examiner, stream, title)
        hidden = True if not progress else False if in_notebook() else None  # None hides it unless this is a terminal.
        bar = tqdm(total=stream.total, desc="Scanning", unit="sample", disable=hidden, leave=in_notebook())
        try:
            with bar, closing(_examined(stream, examiner, client, workers)) as examined:
                for sample, outcome in examined:
                    result._add(sample, outcome)
                    if outcome.status == "fails":
                        bar.set_postfix_str(f"{result._failures:,} failing", refresh=False)
                    bar.update()
        except KeyboardInterrupt:
            result.interrupted, result.stopped = True, "It was interrupted."
        except Exception as error:  # A cluster that goes away must not take the outcomes so far with it.
            if not len(result.errors):
                raise
            result.stopped = str(error) if isinstance(error, WorkbenchError) else f"It {raised(error)}."
    return result


def _examined(samples: Samples, examiner: Examiner, client: Any, workers: int | None) -> Any:
    """Neither pool is loaded with `import workbench`, and Dask is an extra."""
    if client is None:
        from workbench.scanning.workers import on_this_machine

        return on_this_machine(samples, examiner, workers)
    from workbench.scanning.cluster import on_a_cluster

    return on_a_cluster(samples, examiner, client)


def _check(graph: Graph, reference: Any, client: Any, tolerance: Any, workers: Any, limits: Any) -> None:
    checked_extent(graph)
    if lost := [name for name in graph.unreadable if name in graph.readers]:
        raise WorkbenchError(str(unloaded_weight(graph, lost[0], None)))
    if not isinstance(limits, Limits):
        raise WorkbenchError(f"limits takes a wb.Limits, not {limits!r}.")
    if tolerance is not None and not (isinstance(tolerance, Real) and 0 <= float(tolerance) < math.inf):
        raise WorkbenchError(f"tolerance must be a finite number, 0 or more, not {tolerance!r}.")
    if tolerance is not None and reference is None:
        raise WorkbenchError("A tolerance is for comparing, so give a reference too.")
    if workers is not None and (not is_whole(workers) or workers < 1):
        raise WorkbenchError(f"workers is a whole number, 1 or more, not {workers!r}.")
    if client is None:
        return
    if "distributed" not in sys.modules or not isinstance(client, sys.modules["distributed"].Client):
        raise WorkbenchError(f"client takes a dask.distributed.Client, not {type(client).__name__}.")
    if workers is not None:
        raise WorkbenchError("workers counts processes of this machine, and a cluster has its own. Give only one.")
    if is_session(reference):
        raise WorkbenchError('A session cannot be sent to a cluster. Pass "onnxruntime", and each worker opens one.')


def _opened(reference: Any, limits: Limits) -> Any:
    reference = opened_side(reference, limits)
    is_runtime = (isinstance(reference, str) and reference in RUNTIMES) or is_session(reference)
    if reference is None or is_runtime or isinstance(reference, Graph) or callable(reference):
        return reference
    raise WorkbenchError(
        f"The reference of a scan has to run each sample: a model, a PyTorch module, a session, a function, or one of "
        f'{names(RUNTIMES)}. To compare with the outputs that each sample holds, pass "{STORED}".'
    )
