"""keep_in_float beside a greedy search that measures every layer again after each pick.

Both search on one set of inputs. onnxruntime then scores the written models on another.
`python -m benchmarks.precision resnet` picks one model.
"""

import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from matplotlib import cbook
from PIL import Image
from threadpoolctl import threadpool_limits
from tokenizers import Tokenizer

import workbench as wb
from benchmarks.timing import print_table, seconds
from tests.support import models, quantisers
from workbench.formats.onnx.save import to_model
from workbench.precision.keeping import Pair, converted
from workbench.precision.mixture import Mixture
from workbench.precision.scoring import Scorer
from workbench.precision.trials import Trials, judge

SEEN = [
    "A debugger shows what a neural network computes, one layer after another.",
    "The train to Lisbon leaves at nine.",
    "She planted tomatoes and basil along the south wall of the garden.",
    "Why is the sky blue?",
]
UNSEEN = [
    "Interest rates rose again in the spring, and house prices fell.",
    "The cat slept on the warm roof.",
    "How do I change a flat tyre on a bicycle?",
    "Two players were sent off before half time.",
]


def tokens(repository: str, sentences: list[str], names: tuple[str, ...]) -> dict[str, Any]:
    tokeniser = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    tokeniser.enable_padding()
    rows = tokeniser.encode_batch(sentences)
    ids, mask = np.array([row.ids for row in rows]), np.array([row.attention_mask for row in rows])
    return dict(zip(names, (ids, mask, 0 * ids), strict=False))


def crops(seed: int, count: int) -> dict[str, Any]:
    """Of the one photograph that matplotlib ships."""
    photo, random = Image.open(cbook.get_sample_data("grace_hopper.jpg")), np.random.default_rng(seed)
    boxes = ((x, y, x + side, y + side) for x, y, side in random.integers((0, 0, 260), (110, 200, 400), (count, 3)))
    pixels = np.array([photo.crop(box).resize((224, 224)) for box in boxes]) / 255
    return {
        "pixel_values": ((pixels - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)).transpose(0, 3, 1, 2).astype("f")
    }


def minilm() -> tuple[Any, ...]:
    model = onnx.load(models.minilm_path())
    names = ("input_ids", "attention_mask", "token_type_ids")
    sets = (tokens("Xenova/all-MiniLM-L6-v2", each, names) for each in (SEEN, UNSEEN))
    return wb.load(quantisers.dynamic(model, op_types_to_quantize=["MatMul"])), wb.load(model), *sets, 20


def resnet() -> tuple[Any, ...]:
    model = onnx.load(models.resnet_path())
    return wb.load(quantisers.qdq(model, [crops(2, 8)])), wb.load(model), crops(0, 8), crops(1, 8), 24


def t5() -> tuple[Any, ...]:
    graph = wb.load(models.t5_encoder_path())
    seen, unseen = (tokens("google/flan-t5-small", each, graph.inputs) for each in (SEEN, UNSEEN))
    return converted(graph, "float16", seen), graph, seen, unseen, 40


def greedy(layers: list[Any], score: Callable[[list[Any]], float], target: float, most: int) -> list[Any]:
    kept: list[Any] = []
    while (now := score(kept, remember=True)) < target and len(kept) < most:
        scores = {each: score([*kept, each]) for each in layers if each not in kept}
        if max(scores.values()) <= now:
            break
        kept.append(max(scores, key=scores.get))
    return kept


def measure(name: str) -> list[tuple[object, ...]]:
    low, original, seen, unseen, target = MODELS[name]()
    start = time.process_time()
    result = wb.keep_in_float(low, original, seen, target=target, held_out=unseen)
    scores = (f"{each:.1f} dB" for each in (result.before, result.after, result.held_out))
    ours = (f"{len(result.layers)} of {len(result.ranking)}", *scores, seconds(time.process_time() - start))
    print(result, file=sys.stderr)

    pair = Pair(low, original)
    scorer, other = (Scorer(pair.samples([each], "data"), None) for each in (seen, unseen))
    mixture = Mixture(pair.cut(scorer.samples[0]))
    trials, expected = Trials(mixture, scorer), [list(scorer.samples[0].expected.values())]

    def with_a_session(kept: list[Any], remember: bool = False) -> float:
        return quantisers.sqnr(to_model(mixture.graph(kept)), expected, [seen])

    def in_pieces(kept: list[Any], remember: bool = False) -> float:
        return trials.score(kept, remember=remember).value

    # A session for each trial would take hours on the larger models, so there greedy gets our trials. It is stopped
    # once it has kept more layers than we do, or no layer gains anything.
    start, score = time.process_time(), with_a_session if name == "minilm" else in_pieces
    kept = greedy(mixture.layers, score, target, len(result.layers) + 1)
    elapsed = seconds(time.process_time() - start)
    scores = (
        f"{judge(mixture, each, some).score.value:.1f} dB"
        for each, some in ((scorer, []), (scorer, kept), (other, kept))
    )
    how = "greedy, a session for each trial" if name == "minilm" else "greedy, on our trials"
    return [(name, "Workbench", *ours), (name, how, len(kept), *scores, elapsed)]


MODELS = {"minilm": minilm, "resnet": resnet, "t5": t5}


def main() -> None:
    with threadpool_limits(1):
        rows = [row for name in sys.argv[1:] or MODELS for row in measure(name)]
    print_table("Layers to keep in float", ("Model", "Search", "Layers", "Before", "After", "Unseen", "CPU time"), rows)


if __name__ == "__main__":
    main()
