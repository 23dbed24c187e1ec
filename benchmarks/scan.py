"""`wb.scan` on short MiniLM inputs: its time for a sample, the gain from a second worker, and its peak memory.

The memory rows take MiniLM up to the end of its first layer, as 22,000 runs of the whole take minutes. For the whole,
run `python -m benchmarks.scan whole`.
"""

import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import loky
import numpy as np
import psutil
from threadpoolctl import threadpool_limits

import workbench as wb
from benchmarks.timing import Ratio, best_of, best_of_each, mebibytes, print_ratios
from tests.support import models
from workbench.graph.order import needed_for
from workbench.limits import DEFAULT_LIMITS
from workbench.ops.core.ort import open_session
from workbench.runtime.job import Job
from workbench.runtime.run import run_for_outputs

TOKENS = 8
TIMED, SHARED, FEW, MANY = 100, 1800, 2000, 20_000
FIRST_LAYER = "/encoder/layer.0/output/LayerNorm/Add_1"


def samples(count: int) -> Iterator[dict[str, Any]]:
    random, like = np.random.default_rng(0), models.minilm_inputs(tokens=TOKENS)
    return ({**like, "input_ids": random.integers(1000, 30000, (1, TOKENS))} for _ in range(count))


def scan(graph: wb.Graph, given: Iterator[Any], workers: int) -> None:
    result = wb.scan(graph, given, workers=workers, progress=False)
    if not result.ok:
        raise SystemExit(f"A healthy model did not pass: {result}")


def time_per_sample(graph: wb.Graph) -> list[Ratio]:
    session = open_session(models.minilm_path(), optimised=True, options={"intra_op_num_threads": 1})
    works = [
        lambda: scan(graph, samples(TIMED), 1),
        lambda: [run_for_outputs(Job.of(graph, x, False, None, None, DEFAULT_LIMITS)) and 0 for x in samples(TIMED)],
        lambda: [session.run(None, x) and 0 for x in samples(TIMED)],
    ]
    ours, engine, runtime = (each / TIMED for each in best_of_each(works, 3))
    loops = sorted([(engine, "a loop over our outputs-only run"), (runtime, "a loop over onnxruntime")])
    return [Ratio("A sample, in CPU time", ours, peer, theirs, 1.15) for theirs, peer in loops]


def second_worker(graph: wb.Graph) -> Ratio:
    two, one = (best_of(lambda n=n: scan(graph, samples(SHARED), n), 1, clock=time.perf_counter) for n in (2, 1))
    return Ratio(f"{SHARED:,} samples on two workers, with their start", two, "one", one, 0.6)


def peak_memory(count: int, whole: bool) -> int:
    """The high-water marks of this process and its workers together, as the last sample is read."""
    graph, peak = wb.load(models.minilm_path()), []
    if not whole:
        graph = graph.subgraph(node.name for node in needed_for(graph, graph.node(FIRST_LAYER).outputs))

    def measured() -> Iterator[Any]:
        yield from samples(count)
        for process in (psutil.Process(), *psutil.Process().children()):
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak.append(1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0]))

    scan(graph, measured(), 2)
    return sum(peak)


def memory(whole: bool) -> Ratio:
    peaks = []
    for count in (MANY, FEW):
        with loky.ProcessPoolExecutor(1) as process:  # A new one for each, as a high-water mark never falls.
            peaks.append(process.submit(peak_memory, count, whole).result())
    work = f"Peak memory for {MANY:,} samples{'' if whole else ', first layer'}"
    return Ratio(work, peaks[0], f"{FEW:,} samples", peaks[1], 1.1, mebibytes)


def main() -> None:
    graph = wb.load(models.minilm_path())
    with threadpool_limits(1):
        rows = [*time_per_sample(graph), second_worker(graph)]
    print_ratios(f"Scanning MiniLM, {TOKENS} tokens", [*rows, memory(sys.argv[1:] == ["whole"])])


if __name__ == "__main__":
    main()
