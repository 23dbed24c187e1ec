"""What the engine itself costs: long chains of tiny nodes, a long Loop, and saving a trace."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from onnx.reference import ReferenceEvaluator

import workbench as wb
from benchmarks.timing import Ratio, best_of, best_of_each, mebibytes, print_ratios, print_table, seconds

INPUTS = {"t0": np.ones((4, 4), np.float32)}
HEADER = '<ir_version: 8, opset_import: ["" : 17]>'
LOOP = """g (float[4, 4] t0) => (float[4, 4] y) <int64 n = {2000}, bool yes = {1}> {
    y = Loop(n, yes, t0) <body = b (int64 i, bool go, float[4, 4] old) => (bool on, float[4, 4] new) {
        on = Identity(go)  sum = Add(old, t0)  new = Tanh(sum) }> }"""


def chain(length: int) -> bytes:
    nodes = " ".join(f"t{index + 1} = Relu(t{index})" for index in range(length))
    text = f"{HEADER} g (float[4, 4] t0) => (float[4, 4] t{length}) {{ {nodes} }}"
    return onnx.parser.parse_model(text).SerializeToString()


def ours(model: bytes) -> wb.Trace:
    trace = wb.run(wb.load(model), INPUTS)
    assert trace.ok
    return trace


def reference(model: bytes) -> object:
    return ReferenceEvaluator(onnx.load_from_string(model)).run(None, INPUTS)


def main() -> None:
    short, long, loop = chain(5_000), chain(50_000), onnx.parser.parse_model(HEADER + LOOP).SerializeToString()
    on_short, theirs = best_of_each([lambda: ours(short), lambda: reference(short)], 15)
    on_long = best_of(lambda: ours(long), 4)
    on_loop, theirs_on_loop = best_of_each([lambda: ours(loop), lambda: reference(loop)], 4)
    print_ratios(
        "The engine, from a model's bytes to its result",
        [
            Ratio("chain of 5,000 Relus", on_short, "onnx.reference", theirs, 1.5),
            Ratio("chain of 50,000 Relus", on_long, "our own 5,000", on_short, 13),
            Ratio("Loop of 3 nodes, 2,000 iterations", on_loop, "onnx.reference", theirs_on_loop, 1.5),
        ],
    )
    with tempfile.TemporaryDirectory() as folder:
        rows = [saved(name, ours(model), Path(folder, "t")) for name, model in [("5,000", short), ("50,000", long)]]
    print_table("Saved traces", ("Relus", "Save", "Open", "File"), rows)


def saved(name: str, trace: wb.Trace, path: Path) -> tuple[str, ...]:
    times = best_of(lambda: trace.save(path), 2), best_of(lambda: wb.open_trace(path), 2)
    return name, *map(seconds, times), mebibytes(path.stat().st_size)


if __name__ == "__main__":
    main()
