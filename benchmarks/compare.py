"""What a comparison costs beside one recorded run, and how often its verdict and its blame are right."""

import logging
import time
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import onnx
from threadpoolctl import threadpool_limits

import workbench as wb
from benchmarks.timing import Ratio, best_of_each, print_ratios, print_table
from tests.support import models
from workbench.runners.child import in_child

SEED, EACH = 13, 2  # The comparison was developed on the seeds 1, 2, 3, 7, 11 and 12.


def ranking(subject: wb.Graph, reference: Any, inputs: dict[str, Any]) -> list[Any]:
    comparison = wb.compare(subject, reference, inputs)
    repr(comparison)
    return comparison.worst(5)


def cpu_time() -> float:
    """With that of the process in which onnxruntime runs."""
    return time.process_time() + float(in_child(time.process_time))


def measure(work: str, subject: wb.Graph, reference: Any, inputs: dict[str, Any], target: float | None = None) -> Ratio:
    floats = reference if isinstance(reference, wb.Graph) else subject
    works = [partial(ranking, subject, reference, inputs), partial(wb.run, floats, inputs)]
    ours, theirs = best_of_each(works, 5, clock=cpu_time)
    return Ratio(work, ours, "one recorded run in float32", theirs, target)


def times() -> None:
    minilm, quantised = (wb.load(models.minilm_path(file)) for file in ("model.onnx", "model_quantized.onnx"))
    resnet, tokens, pixels = wb.load(models.resnet_path()), models.minilm_inputs(tokens=128), models.resnet_inputs()
    with threadpool_limits(1):
        ratios = [
            measure("MiniLM in int8 against float32, 128 tokens", quantised, minilm, tokens, 10),
            measure("MiniLM in int8 against float32, 16 tokens", quantised, minilm, models.minilm_inputs(), 10),
            measure("MiniLM in float16 against float32, 128 tokens", wb.with_precision(minilm), minilm, tokens, 10),
            measure("MiniLM against onnxruntime, 128 tokens", minilm, "onnxruntime", tokens, 10),
            measure("ResNet-50 against onnxruntime", resnet, "onnxruntime", pixels),
        ]
    print_ratios("Comparing layer by layer", ratios)
    rows = [
        (f"`{row.tensor}`", f"{row.isolated.sqnr:.1f} dB", f"{row.accumulated.sqnr:.1f} dB")
        for row in ranking(quantised, minilm, tokens)
    ]
    print_table("Where MiniLM loses most in int8", ("Tensor", "Isolated SQNR", "Accumulated SQNR"), rows)


def share(hits: Sequence[bool]) -> str:
    return f"{sum(hits)} of {len(hits)} ({sum(hits) / len(hits):.1%})"


def blame() -> None:
    from tests.compare import planted

    found = list(planted.outcomes(seed=SEED, each=EACH))
    light = sorted(Path(onnx.__file__).parent.glob("backend/test/data/light/*.onnx"))
    rows = [
        ('faults that get "agrees"', sum(each.status == "agrees" for each in found), 0),
        ("in a region of at most 12 nodes", share([each.in_region and each.size <= 12 for each in found]), "98%"),
        ("the right module", share([each.right_module for each in found]), "98%"),
        ("the right module, or one around it", share([each.holds_module for each in found]), ""),
        ("false alarms on healthy exports", share([not each.ok for each in planted.healthy()]), 0),
        ("false alarms on ONNX's light models", share([not wb.compare(p, "onnxruntime").ok for p in light]), 0),
    ]
    print_table("Planted faults", ("Measure", "Result", "Target"), rows)
    ours = [each for each in found if "dynamo, as exported, names kept" in each.label]
    theirs = list(planted.verified_by_pytorch(SEED, EACH))
    rows = [
        ("Workbench", share([each.status == "differs" for each in ours]), share([e.right_module for e in ours])),
        ("`torch.onnx.verification`", *(share(column) for column in zip(*theirs, strict=True))),
    ]
    print_table("The newer exporter's own files", ("Tool", "Sees a difference", "The right module"), rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    times()
    blame()
