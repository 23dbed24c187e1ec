"""Real models for the tests marked `models`. They are downloaded or exported once, into the user's cache."""

import importlib.util
import os
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download, snapshot_download

CACHE = Path.home() / ".cache" / "nn-workbench-tests"


def minilm_path(file="model.onnx"):
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}")


def minilm_inputs(batch=1, tokens=16, padding=0):
    mask = np.ones((batch, tokens), np.int64)
    mask[-1, tokens - padding :] = 0
    ids = np.random.default_rng(0).integers(1000, 30000, (batch, tokens))
    return {"input_ids": ids * mask, "attention_mask": mask, "token_type_ids": np.zeros_like(mask)}


def resnet_inputs(batch=1):
    return {"pixel_values": np.random.default_rng(0).standard_normal((batch, 3, 224, 224), np.float32)}


def gpt2_inputs(tokens=16):
    ids = np.random.default_rng(0).integers(0, 50257, (1, tokens))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def resnet_module():
    from transformers import ResNetForImageClassification

    return _logits_only(ResNetForImageClassification.from_pretrained("microsoft/resnet-50"), ["pixel_values"])


def gpt2_module(reads="input_ids"):
    from transformers import GPT2LMHeadModel

    model = GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2", attn_implementation="eager", use_cache=False)
    return _logits_only(model, [reads, "attention_mask"])


def resnet_path():
    return _exported("resnet-50", resnet_module, resnet_inputs(2), {0: "batch_size"})


def gpt2_path():
    return _exported("distilgpt2", gpt2_module, gpt2_inputs(), {1: "sequence_length"})


def t5_encoder_path():
    def module():
        from transformers import T5EncoderModel

        model = T5EncoderModel.from_pretrained("google/flan-t5-small", attn_implementation="eager")
        return _logits_only(model, ["input_ids", "attention_mask"])

    ids = np.ones((2, 16), np.int64)
    inputs = {"input_ids": ids, "attention_mask": ids.copy()}
    return _exported("flan-t5-small-encoder", module, inputs, {0: "batch_size", 1: "sequence_length"})


def genai_folder(repository, precision="fp32"):
    """A model of the hub as the builder of onnxruntime-genai writes it."""
    folder = CACHE / f"{repository.partition('/')[2]}-genai-{precision}"
    if not folder.exists():
        source = snapshot_download(repository, allow_patterns=["*.json", "*.txt", "model.safetensors"])
        builder = Path(importlib.util.find_spec("onnxruntime_genai").origin).parent / "models" / "builder.py"
        partial = CACHE / f"{folder.name}.{os.getpid()}.partial"
        options = ["-i", source, "-o", partial, "-c", partial / "cache", "-p", precision, "-e", "cpu"]
        command = [sys.executable, builder, *options, "--extra_options", "hf_token=false"]
        subprocess.run(command, check=True, capture_output=True, env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"})
        partial.replace(folder)
    return folder


def _logits_only(model, names):
    import torch

    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, *inputs):
            return self.model(**dict(zip(names, inputs, strict=True)))[0]

    return Logits().eval()


def _exported(name, make_module, inputs, dynamic_axes):
    path = CACHE / f"{name}.onnx"
    if not path.exists():
        import torch

        CACHE.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}.partial")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.onnx.export(
                make_module(),
                tuple(map(torch.from_numpy, inputs.values())),
                partial,
                input_names=list(inputs),
                output_names=["logits"],
                dynamic_shapes=(tuple(dynamic_axes for _ in inputs),),
                external_data=False,
                verbose=False,
            )
        partial.replace(path)
    return path
