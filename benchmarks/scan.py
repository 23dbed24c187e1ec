"""`wb.scan` on short MiniLM inputs: its time for a sample, the gain from a second worker, and its peak memory.

`python -m benchmarks.scan time`, `workers` or `memory` picks one. Each takes about a minute.
"""

import os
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
from workbench.ops.core.ort import open_session

TOKENS = 8
TIMED, SHARED, FEW, MANY = 2000, 12_000, 2000, 20_000


def samples(count: int) -> Iterator[dict[str, Any]]:
    random, like = np.random.default_rng(0), models.minilm_inputs(tokens=TOKENS)
    return ({**like, "input_ids": random.integers(1000, 30000, (1, TOKENS))} for _ in range(count))


def scan(graph: wb.Graph, given: Iterator[Any], workers: int) -> None:
    result = wb.scan(graph, given, workers=workers, progress=False)
    if not result.ok:
        raise SystemExit(f"A healthy model did not pass: {result}")


def time_per_sample() -> Ratio:
    """Each side opens its session. Our outputs-only run takes four times as long as onnxruntime, so is no peer."""

    def loop() -> None:
        session = open_session(models.minilm_path(), optimised=True, options={"intra_op_num_threads": 1})
        for inputs in samples(TIMED):
            session.run(None, inputs)

    ours, theirs = best_of_each([lambda: scan(wb.load(models.minilm_path()), samples(TIMED), 1), loop], 3)
    return Ratio(f"A sample of {TIMED:,}, in CPU time", ours / TIMED, "a loop over onnxruntime", theirs / TIMED, 1.15)


def second_worker() -> Ratio:
    graph = wb.load(models.minilm_path())
    two, one = (best_of(lambda n=n: scan(graph, samples(SHARED), n), 1, clock=time.perf_counter) for n in (2, 1))
    return Ratio(f"{SHARED:,} samples on two workers, with their start", two, "one", one, 0.6)


def peak_memory(count: int) -> int:
    """The high-water marks of this process and its workers together, as the last sample is read."""
    graph, peak = wb.load(models.minilm_path()), []

    def measured() -> Iterator[Any]:
        yield from samples(count)
        for process in (psutil.Process(), *psutil.Process().children()):
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak.append(1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0]))

    scan(graph, measured(), 2)
    return sum(peak)


def memory() -> Ratio:
    peaks = []
    for count in (MANY, FEW):
        with loky.ProcessPoolExecutor(1) as process:  # A new one for each, as a high-water mark never falls.
            peaks.append(process.submit(peak_memory, count).result())
    return Ratio(f"Peak memory for {MANY:,} samples", peaks[0], f"{FEW:,} samples", peaks[1], 1.1, mebibytes)


PARTS = {"time": time_per_sample, "workers": second_worker, "memory": memory}


def main() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"  # A scan's session reads it.
    with threadpool_limits(1):
        rows = [PARTS[name]() for name in sys.argv[1:] or PARTS]
    print_ratios(f"Scanning MiniLM, {TOKENS} tokens", rows)


if __name__ == "__main__":
    main()
