"""The HTML export of a real model of about 6,000 nodes, beside its run."""

import tempfile
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from threadpoolctl import threadpool_limits

import workbench as wb
from benchmarks.timing import Ratio, best_of, mebibytes, print_ratios

REPEATS = 3
PHONEMES = 40


def measure(model: str, page: Path) -> tuple[float, float, float]:
    """The first run, the export and a later run. A new graph and trace have nothing cached."""
    phonemes = np.random.default_rng(0).integers(1, 100, (1, PHONEMES))
    inputs = {"input": phonemes, "input_lengths": np.int64([PHONEMES]), "scales": np.float32([0, 1, 0])}
    graph, traces = wb.load(model), []
    first = best_of(lambda: traces.append(wb.run(graph, inputs)), 1)
    return first, best_of(lambda: wb.export_html(traces.pop(), page), 1), best_of(lambda: wb.run(graph, inputs), 1)


def main() -> None:
    model = hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    with tempfile.TemporaryDirectory() as folder, threadpool_limits(1):
        page = Path(folder) / "run.html"
        first, export, later = map(min, zip(*(measure(model, page) for _ in range(REPEATS)), strict=True))
        work = f"a Piper voice, {len(wb.load(model).nodes):,} nodes, into {mebibytes(page.stat().st_size)}"
    print_ratios(
        "HTML export", [Ratio(work, export, "its first run", first, 2), Ratio(work, export, "a later run", later)]
    )


if __name__ == "__main__":
    main()
