"""`wb.compare_generation` on SmolLM2-135M, beside the module's own `generate`, and its memory as the steps grow."""

import tracemalloc

import workbench as wb
from benchmarks.timing import Ratio, best_of_each, mebibytes, print_ratios
from tests.support.models import genai_folder

NAME, PROMPT = "HuggingFaceTB/SmolLM2-135M-Instruct", [504, 3575, 282, 4649, 314]


def main() -> None:
    import torch
    from transformers import AutoModelForCausalLM

    graph, module = (
        wb.load(genai_folder(NAME) / "model.onnx"),
        AutoModelForCausalLM.from_pretrained(NAME, dtype="float32"),
    )

    def compare(steps: int) -> None:
        if not (result := wb.compare_generation(graph, module, PROMPT, steps)).ok:
            raise SystemExit(f"A healthy model does not agree: {result}")

    def generate() -> None:
        module.generate(torch.tensor([PROMPT]), min_new_tokens=32, max_new_tokens=32, do_sample=False)

    def peak(steps: int) -> int:
        """Of NumPy's arrays and Python's objects, without the weights."""
        tracemalloc.start()
        compare(steps)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    ours, theirs = best_of_each([lambda: compare(32), generate], 1)
    rows = [
        Ratio("32 steps of both sides", ours, "the module's generate", theirs),
        Ratio("peak memory, 48 steps", peak(48), "12 steps", peak(12), unit=mebibytes),
    ]
    print_ratios("A generation of SmolLM2-135M", rows)


if __name__ == "__main__":
    main()
