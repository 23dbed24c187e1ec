"""Real models forward, with every tensor recorded and checked, beside onnxruntime and onnx.reference."""

import statistics
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import onnx
from onnx.reference import ReferenceEvaluator
from threadpoolctl import threadpool_info, threadpool_limits

import workbench as wb
from benchmarks.timing import Ratio, best_of, best_of_each, print_ratios
from tests.support import models
from tests.support.oracles import onnxruntime_session, unoptimised_session, with_every_tensor_an_output

REPEATS = 9
PEER = "onnxruntime, optimisations off, every tensor an output"


def run(graph: wb.Graph, inputs: dict[str, Any]) -> wb.Trace:
    trace = wb.run(graph, inputs)
    if trace.findings:
        raise SystemExit(f"A healthy model got a finding: {trace.findings[0]}")
    return trace


def measure(name: str, path: str, inputs: dict[str, Any]) -> tuple[Ratio, Ratio, Ratio]:
    """After a first run; from the file to the first result; and beside the reference evaluator."""
    graph, session = wb.load(path), onnxruntime_session(path)
    warm = best_of_each([partial(run, graph, inputs), partial(session.run, None, inputs)], REPEATS + 1)
    del session
    with tempfile.TemporaryDirectory() as folder:
        (exposed := Path(folder) / "model.onnx").write_bytes(with_every_tensor_an_output(path))
        cold = best_of_each(
            [lambda: run(wb.load(path), inputs), lambda: unoptimised_session(exposed).run(None, inputs)], 3
        )
    reference = best_of(partial(ReferenceEvaluator(onnx.load(path)).run, None, inputs), 2)
    return (
        Ratio(name, warm[0], PEER, warm[1], 1.8),
        Ratio(name, cold[0], PEER, cold[1]),
        Ratio(name, warm[0], "onnx.reference", reference),
    )


def quantised() -> Ratio:
    inputs = models.minilm_inputs(tokens=128)
    graphs = [wb.load(models.minilm_path(file)) for file in ("model_quantized.onnx", "model.onnx")]
    ours, theirs = best_of_each([partial(run, graph, inputs) for graph in graphs], REPEATS + 1)
    return Ratio("MiniLM, quantised", ours, "Workbench, float MiniLM", theirs, 2)


def at_a_new_length() -> Ratio:
    """The first run at each of 16 lengths, beside the best of the two runs after it."""
    graph = wb.load(models.minilm_path())
    run(graph, models.minilm_inputs(tokens=128))
    works = [partial(run, graph, models.minilm_inputs(tokens=tokens)) for tokens in range(112, 128)]
    first, repeated = zip(*((best_of(work, 1), best_of(work, 2)) for work in works), strict=True)
    return Ratio("MiniLM at a new length", statistics.median(first), "a repeated run", statistics.median(repeated), 1.3)


def main() -> None:
    workloads = [
        ("ResNet-50, 1×3×224×224", str(models.resnet_path()), models.resnet_inputs()),
        ("MiniLM, 128 tokens", models.minilm_path(), models.minilm_inputs(tokens=128)),
        ("DistilGPT-2, 64 tokens", str(models.gpt2_path()), models.gpt2_inputs(64)),
    ]
    with threadpool_limits(1):
        print(f"BLAS kernels: {', '.join(sorted({pool.get('architecture', '?') for pool in threadpool_info()}))}\n")
        warm, cold, reference = zip(*(measure(*workload) for workload in workloads), strict=True)
        ours, theirs = (
            statistics.geometric_mean(times) for times in zip(*((r.ours, r.theirs) for r in warm), strict=True)
        )
        mean = Ratio("Geometric mean", ours, PEER, theirs, 1.1)
        print_ratios("Forward, after a first run", [*warm, mean, quantised(), at_a_new_length()])
    print_ratios("From the file to the first result", cold)
    print_ratios("Forward, beside the reference evaluator", reference)


if __name__ == "__main__":
    main()
