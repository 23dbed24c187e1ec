"""The oracles for keep_in_float: onnxruntime's quantisers and float16 converter, and a plain session's scores."""

import copy
import logging
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization


class Reader(quantization.CalibrationDataReader):
    def __init__(self, sets):
        self._sets = iter(sets)

    def get_next(self):
        return next(self._sets, None)


def _written(quantise, model, *arguments, **options):
    logging.disable(logging.WARNING)
    try:
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(model, source := Path(folder, "float.onnx"))
            quantise(source, path := Path(folder, "low.onnx"), *arguments, **options)
            return onnx.load(path)
    finally:
        logging.disable(logging.NOTSET)


def dynamic(model, sets=None, exclude=(), **options):
    return _written(quantization.quantize_dynamic, model, nodes_to_exclude=list(exclude), **options)


def qdq(model, sets, exclude=(), **options):
    return _written(quantization.quantize_static, model, Reader(sets), nodes_to_exclude=list(exclude), **options)


def qoperator(model, sets, exclude=(), **options):
    style = {"quant_format": quantization.QuantFormat.QOperator, "activation_type": quantization.QuantType.QUInt8}
    return qdq(model, sets, exclude, **style, **options)


def four_bits(model, sets=None, exclude=(), **options):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantiser = MatMulNBitsQuantizer(copy.deepcopy(model), block_size=16, nodes_to_exclude=list(exclude), **options)
    quantiser.process()
    return quantiser.model.model


def float16(model, sets=None, exclude=(), keep_io_types=True):
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    low = convert_float_to_float16(copy.deepcopy(model), keep_io_types=keep_io_types, node_block_list=list(exclude))
    OnnxModel(low).topological_sort()
    return low


def outputs(model, sets, **settings):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, **settings)
    return [session.run(None, inputs) for inputs in sets]


def sqnr(model, expected, sets, **settings):
    """Of the first output, over all sets, where the attention mask is 1."""

    def real(results):
        masks = (inputs["attention_mask"] == 1 if "attention_mask" in inputs else ... for inputs in sets)
        return np.concatenate([each[0][mask].ravel() for each, mask in zip(results, masks, strict=True)], dtype=float)

    ours, theirs = real(outputs(model, sets, **settings)), real(expected)
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(20 * np.log10(np.linalg.norm(theirs) / np.linalg.norm(ours - theirs)), nan=-np.inf))
