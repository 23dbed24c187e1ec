"""Against live transformers modules: real exports, and faults planted in a tiny Llama."""

from dataclasses import replace

import numpy as np
import pytest

import workbench as wb
from tests.support import decoders
from tests.support.models import genai_folder

pytestmark = pytest.mark.models

SMOL, WHISPER = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai/whisper-tiny"


def test_smollm2_agrees_with_its_module_for_32_steps():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    module, tokenizer = AutoModelForCausalLM.from_pretrained(SMOL), AutoTokenizer.from_pretrained(SMOL)
    result = wb.compare_generation(genai_folder(SMOL), module, tokenizer("The capital of France is"), 32)
    assert result.ok and result.divergence.shape == (32,) and result.divergence.max() < 1e-8, result
    assert str(module.dtype) == "torch.bfloat16" and "A copy ran in float32" in repr(result)
    assert tokenizer.decode(result.tokens).startswith("The capital of France is Paris.")


def test_a_wrong_rotary_table_and_a_short_mask_are_found_in_smollm2():
    from transformers import AutoModelForCausalLM

    module, graph = AutoModelForCausalLM.from_pretrained(SMOL), wb.load(genai_folder(SMOL) / "model.onnx")
    tables = {name: np.delete(graph.weights[name], 20, 0) for name in ("cos_cache", "sin_cache")}
    wrong = replace(graph, weights={**graph.weights, **tables}, declared={n: graph.declared[n] for n in graph.inputs})
    result = wb.compare_generation(wrong, module, range(100, 120), 2)
    assert (result.step, result.comparison.suspects) == (1, ()) and "break at position 20" in repr(result), result
    assert result.comparison.culprit == "/model/layers.0/attn/GroupQueryAttention"

    last = next(node for node in graph.nodes if node.op == "Sub")
    twice = replace(last, outputs=("right",)), replace(last, name="short", inputs=("right", last.inputs[1]))
    wrong = replace(graph, nodes=tuple(each for node in graph.nodes for each in (twice if node is last else [node])))
    assert wb.compare_generation(wrong, module, range(100, 105), 1).comparison.culprit == "short"


def test_every_tensor_of_smollm2_is_compared_with_onnxruntime():
    graph, ids = wb.load(genai_folder(SMOL) / "model.onnx"), np.int64([[504, 3575, 282]])
    empty = {name: np.zeros((1, 3, 0, 64)) for name in graph.inputs if "past" in name}
    comparison = wb.compare(graph, "onnxruntime", {"input_ids": ids, "attention_mask": np.ones_like(ids), **empty})
    assert comparison.ok and not comparison.skipped, comparison
    assert len(graph.outputs) == 61 and {row.tensor for row in comparison.rows} >= set(graph.outputs)


def test_the_decoder_of_whisper_agrees_with_its_module():
    from transformers import WhisperForConditionalGeneration

    module = WhisperForConditionalGeneration.from_pretrained(WHISPER)
    sound = {"input_features": 0.3 * np.random.default_rng(0).standard_normal((1, 80, 3000), np.float32)}
    result = wb.compare_generation(genai_folder(WHISPER), module, [50258, 50259, 50359, 50363], 16, inputs=sound)
    assert result.ok and result.divergence.max() < 1e-8, result


def tiny_module():
    """The model of tests/support/decoders.py, which has no feed-forward layers. It is left in training mode."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=decoders.WORDS,
        hidden_size=decoders.WIDTH,
        intermediate_size=8,
        num_hidden_layers=decoders.LAYERS,
        num_attention_heads=decoders.HEADS,
        num_key_value_heads=decoders.KEY_HEADS,
        head_dim=decoders.SIZE,
        rms_norm_eps=1e-5,
        attention_dropout=0.5,
        rope_parameters={"rope_type": "default", "rope_theta": 100.0},
    )
    module, weights = LlamaForCausalLM(config), decoders.plain().weights
    module.model.norm, module.model.embed_tokens.weight.data = torch.nn.Identity(), torch.tensor(weights["embedding"])
    module.lm_head.weight.data = torch.tensor(weights["head"].T)
    for at, layer in enumerate(module.model.layers):
        layer.mlp.down_proj.weight.data.zero_()
        for letter in "qkvo":
            getattr(layer.self_attn, f"{letter}_proj").weight.data = torch.tensor(weights[f"w{letter}{at}"].T)
    return module


@pytest.mark.parametrize("make", [decoders.plain, decoders.fused])
def test_a_healthy_model_agrees_with_the_module_and_a_wrong_cache_does_not(make):
    module = tiny_module()
    assert wb.compare_generation(make(), module, decoders.PROMPT, 18).ok
    assert all(each.training for each in module.modules())
    result = wb.compare_generation(make("cache of keys"), module, decoders.PROMPT, 3)
    blamed = {result.comparison.culprit, *result.comparison.suspects}
    assert result.step == 0 and "spoil" in blamed and not blamed & {"embed", "o0", "add0", "o1", "lm_head"}, result


@pytest.mark.parametrize(("make", "fault"), decoders.PLANTED)
def test_a_fault_is_found_against_the_module(make, fault):
    step, node, most_suspects = decoders.PLANTED[make, fault]
    result = wb.compare_generation(make(fault), tiny_module(), decoders.PROMPT, 18)
    assert (result.step, result.comparison.culprit) == (step, node), result
    assert len(result.comparison.suspects) <= most_suspects and "o0" not in result.comparison.suspects, result


def test_a_module_with_no_head_is_inconclusive():
    result = wb.compare_generation(decoders.plain(), tiny_module().model, decoders.PROMPT, 2)
    assert result.status == "inconclusive" and "with its head" in repr(result)
