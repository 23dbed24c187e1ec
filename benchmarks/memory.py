"""Peak memory of a run, beside its weights and the tensors that it records. Each case runs in a process of its own.

The peak is the resident set's high-water mark, less what it was once Workbench was imported. Tensors that are views of
one buffer count once.
"""

import multiprocessing
import re
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

import workbench as wb
from benchmarks.timing import Ratio, mebibytes, print_ratios, print_table, seconds
from tests.support import kernel as kernels
from tests.support import models
from workbench.diagnosis import diagnose
from workbench.runtime.engine import Engine
from workbench.runtime.job import Job

GIB = 2**30
CELLS = {
    "display(trace)": "trace = wb.run(graph, inputs, backward=True); display(trace)",
    "a cell that ends in the trace": "wb.run(graph, inputs, backward=True)",
}


class Usage(NamedTuple):
    after_loading: int
    peak: int
    weights: int
    in_memory: int
    on_disk: int
    seconds: float
    output: Any


def high_water() -> int:
    """As Linux counts it. `getrusage` would carry over the peak of the parent process."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(path: str, inputs: Mapping[str, Any], budget: float) -> Usage:
    before, started = high_water(), time.perf_counter()
    graph = wb.load(path)
    after_loading = high_water() - before
    engine = Engine.of(Job.of(graph, inputs, False, None, None, wb.Limits(memory_bytes=budget)), diagnose)
    trace = wb.Trace(engine.finished(), engine.recording.head)
    assert trace.ok
    peak, elapsed = high_water() - before, time.perf_counter() - started
    weights, store = sum(array.nbytes for array in graph.weights.values()), engine.stack[0].shared.store
    sizes = after_loading, peak, weights, store.bytes_in_memory, store.bytes_on_disk
    return Usage(*sizes, elapsed, trace.value(graph.outputs[0]))


def usage(path: Any, inputs: Mapping[str, Any], budget: float = 64 * GIB) -> Usage:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(measure, (str(path), inputs, budget))


def peak_of_a_kernel(name: str, cell: str) -> Ratio:
    """The whole process, imports included, after the cell has run 30 times."""
    with kernels.kernel() as kernel:
        kernel.run("import workbench as wb; from benchmarks.memory import high_water, models")
        kernel.run("graph, inputs = wb.load(models.resnet_path()), models.resnet_inputs()")
        for _ in range(30):
            kernel.run(cell)
        peak, weights = map(
            int, kernel.run("print(high_water(), sum(w.nbytes for w in graph.weights.values()))").split()
        )
    return Ratio(name, peak, "budget + weights", wb.Limits().memory_bytes + weights, 1.25, mebibytes)


def main() -> None:
    cases = {
        "ResNet-50, 1×3×224×224": usage(models.resnet_path(), models.resnet_inputs()),
        "MiniLM, 128 tokens": usage(models.minilm_path(), models.minilm_inputs(tokens=128)),
        "DistilGPT-2, 64 tokens": usage(models.gpt2_path(), models.gpt2_inputs(64)),
        "ResNet-50, batch 32": (free := usage(models.resnet_path(), models.resnet_inputs(32))),
    }
    rows = [
        Ratio(name, u.peak, "weights + tensors", u.weights + u.in_memory, 1.3, mebibytes) for name, u in cases.items()
    ]
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(onnx.load(models.gpt2_path()), path := Path(folder, "m.onnx"), save_as_external_data=True)
        apart = usage(path, models.gpt2_inputs(64))
    rows.append(
        Ratio("loading DistilGPT-2, external weights", apart.after_loading, "weights", apart.weights, 1.1, mebibytes)
    )
    print_ratios("Peak memory", rows)
    print_ratios(
        "Peak memory of a kernel that shows ResNet-50 forward and backward 30 times",
        [peak_of_a_kernel(*cell) for cell in CELLS.items()],
    )
    tight = usage(models.resnet_path(), models.resnet_inputs(32), GIB)
    assert np.array_equal(tight.output, free.output)
    print_table(
        "ResNet-50 at batch 32, with the same output bit for bit",
        ("Budget", "Tensors in memory", "Tensors on disk", "Peak", "Wall time"),
        [
            (budget, *map(mebibytes, (u.in_memory, u.on_disk, u.peak)), seconds(u.seconds))
            for budget, u in [("none", free), ("1 GiB", tight)]
        ],
    )


if __name__ == "__main__":
    main()
