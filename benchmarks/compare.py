"""What a comparison costs, both runs included, beside one recorded run of the float model."""

from functools import partial
from typing import Any

from threadpoolctl import threadpool_limits

import workbench as wb
from benchmarks.timing import Ratio, best_of_each, print_ratios, print_table
from tests.support import models


def ranking(subject: wb.Graph, reference: Any, inputs: dict[str, Any]) -> list[Any]:
    comparison = wb.compare(subject, reference, inputs)
    repr(comparison)
    return comparison.worst(5)


def measure(work: str, subject: wb.Graph, reference: Any, inputs: dict[str, Any], target: float | None = None) -> Ratio:
    floats = reference if isinstance(reference, wb.Graph) else subject
    ours, theirs = best_of_each([partial(ranking, subject, reference, inputs), partial(wb.run, floats, inputs)], 5)
    return Ratio(work, ours, "one recorded run in float32", theirs, target)


def main() -> None:
    minilm, quantised = (wb.load(models.minilm_path(file)) for file in ("model.onnx", "model_quantized.onnx"))
    resnet, tokens, pixels = wb.load(models.resnet_path()), models.minilm_inputs(tokens=128), models.resnet_inputs()
    with threadpool_limits(1):
        ratios = [
            measure("MiniLM in int8 against float32, 128 tokens", quantised, minilm, tokens, 10),
            measure("MiniLM in int8 against float32, 16 tokens", quantised, minilm, models.minilm_inputs(), 10),
            measure("MiniLM in float16 against float32, 128 tokens", wb.with_precision(minilm), minilm, tokens),
            measure("MiniLM against onnxruntime, 128 tokens", minilm, "onnxruntime", tokens),
            measure("ResNet-50 against onnxruntime", resnet, "onnxruntime", pixels),
        ]
    print_ratios("Comparing layer by layer", ratios)
    rows = [
        (f"`{row.tensor}`", f"{row.isolated.sqnr:.1f} dB", f"{row.accumulated.sqnr:.1f} dB")
        for row in ranking(quantised, minilm, tokens)
    ]
    print_table("Where MiniLM loses most in int8", ("Tensor", "Isolated SQNR", "Accumulated SQNR"), rows)


if __name__ == "__main__":
    main()
