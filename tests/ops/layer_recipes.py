"""How to draw a valid use of each layer: windows, normalisations, resampling, attention, recurrence, quantisation."""

import numpy as np

from tests.ops.cases import recipe


def _window(d, dilates=True):
    """The spatial sizes of an input, a window that fits, and its attributes."""
    rank = d.int(1, 3)
    kernel, mode = d.ints(rank, 1, 3), d.pick(None, None, None, "SAME_UPPER", "SAME_LOWER", "VALID")
    strides = [d.int(1, size if mode else 3) for size in kernel]
    return (
        d.ints(rank, 5, 7),
        kernel,
        {
            "auto_pad": mode,
            "pads": None if mode else d.maybe([d.int(0, size - 1) for size in kernel * 2]),
            "strides": d.pick(None, strides, strides),
            "dilations": d.maybe(d.ints(rank, 1, 2)) if dilates and mode in (None, "VALID") else None,
        },
    )


@recipe("Conv")
def _conv(d):
    (sizes, kernel, geometry), (batch, group, channels, filters) = _window(d), d.ints(4, 1, 3)
    x, w = d.normal(batch, group * channels, *sizes), d.normal(group * filters, channels, *kernel)
    return x, w, d.maybe(d.normal(len(w))), geometry | {"group": group, "kernel_shape": d.maybe(kernel)}


@recipe("ConvTranspose")
def _conv_transpose(d):
    (sizes, kernel, geometry), (batch, group, channels, filters) = _window(d), d.ints(4, 1, 2)
    strides = geometry["strides"] or [1] * len(sizes)
    if not geometry["auto_pad"]:
        geometry["output_padding"] = d.maybe([d.int(0, stride - 1) for stride in strides])
        if not geometry["pads"]:
            full = (np.array(sizes) - 1) * strides + kernel
            geometry["output_shape"] = d.maybe(full - d.ints(len(sizes), 0, 2))
    x, w = d.normal(batch, group * channels, *sizes), d.normal(group * channels, filters, *kernel)
    return x, w, d.maybe(d.normal(group * filters)), geometry | {"group": group}


@recipe("MaxPool AveragePool LpPool")
def _pool(d):
    sizes, kernel, geometry = _window(d)
    options = {name: d.flag() for name in ("count_include_pad", "storage_order")}
    options |= {"ceil_mode": None if geometry["auto_pad"] else d.flag(), "p": d.pick(None, 1, 3)}
    return d.normal(*d.ints(2, 1, 2), *sizes), geometry | options | {"kernel_shape": kernel, "outputs": d.int(1, 2)}


recipe("GlobalAveragePool GlobalMaxPool GlobalLpPool", lambda d: (d.tensor(3, 5), {"p": d.pick(None, 1, 3)}))
recipe(
    "LRN",
    lambda d: (
        d.normal(2, 5, 2, 3),
        {"size": d.pick(1, 3, 5), "alpha": 0.5, "beta": d.maybe(0.4), "bias": d.maybe(2.0)},
    ),
)
recipe(
    "MeanVarianceNormalization",
    lambda d: (d.normal(3, 4, 3, 4), {"axes": d.pick(None, [1], [2, 3]), "epsilon": d.maybe(0.1)}),
)
recipe(
    "InstanceNormalization", lambda d: (d.normal(2, 3, 3, *d.shape(0, 2)), *d.normal(2, 3), {"epsilon": d.maybe(0.1)})
)


@recipe("BatchNormalization")
def _batch_norm(d):
    x, spatial = d.normal(3, 2, *d.shape(0, 2)), d.opset >= 9 or d.int(0, 1)
    shape, training = [2] if spatial else x.shape[1:], spatial and d.int(0, 1)
    keywords = {"epsilon": d.maybe(0.1), "momentum": d.maybe(0.7), "spatial": int(spatial), "training_mode": training}
    return x, *d.normal(3, *shape), d.uniform(0.5, 2, *shape), keywords | {"outputs": 5 if training else 1}


@recipe("GroupNormalization")
def _group_norm(d):
    groups = d.pick(1, 2, 6)
    parameters = d.normal(2, 6 if d.opset >= 21 else groups)
    return d.normal(2, 6, 3, *d.shape(0, 1)), *parameters, {"num_groups": groups, "epsilon": d.maybe(0.1)}


@recipe("LayerNormalization RMSNormalization")
def _layer_norm(d):
    x = d.normal(*d.shape(0, 3), 3)
    axis = d.axis(x.ndim)
    bias = d.maybe(d.normal(*x.shape[axis:])) if d.op == "LayerNormalization" else None
    return x, d.normal(*x.shape[axis:]), bias, {"axis": axis, "epsilon": d.maybe(0.1), "outputs": d.pick(1, 3)}


@recipe("Resize Upsample")
def _resize(d):
    x, mode = d.normal(2, 2, *d.ints(2, 3, 6)), d.pick(None, "linear", *d.since(11, "cubic"))
    scales = np.float32([1, 1, *(d.pick(1, 1.5, 2, 2.7, *d.since(10, 0.5, 0.7)) for _ in range(2))])
    if d.opset < 11:
        return x, {"scales": scales, "mode": mode}
    transform = d.pick(
        None, "pytorch_half_pixel", "align_corners", "asymmetric", "tf_crop_and_resize",
        *d.since(19, "half_pixel_symmetric"), *["tf_half_pixel_for_nn"] * (d.opset == 11 and not mode),
    )  # fmt: skip
    cropping, first = transform == "tf_crop_and_resize", d.pick(0, *d.since(18, 2))
    absent = np.float32([]) if d.opset == 11 else None
    by_size = cropping or d.int(0, 1)
    # On an axis that keeps its length, onnxruntime forgets to crop.
    lengths = [size + d.pick(-2, -1, 1, 3) for size in x.shape[2:]] if cropping else d.ints(2, 1, 9)
    roi = np.float32([[0, 0, *d.uniform(-0.2, 0.4, 2)], [1, 1, *d.uniform(0.6, 1.2, 2)]])
    return x, {
        "roi": roi[:, first:].ravel() if cropping else absent,
        "scales": absent if by_size else scales[first:],
        "sizes": [2, 2, *lengths][first:] if by_size else None,
        "axes": [2, 3] if first else None,
        "keep_aspect_ratio_policy": d.pick(None, "not_larger", "not_smaller") if first and by_size else None,
        "mode": mode,
        "coordinate_transformation_mode": transform,
        "nearest_mode": d.pick(None, "round_prefer_ceil", "floor", "ceil"),
        "cubic_coeff_a": d.maybe(-0.5),
        "exclude_outside": d.flag() if mode == "cubic" else None,
        "antialias": d.flag() if mode else None,
        "extrapolation_value": d.maybe(7.0),
    }


@recipe("GridSample")
def _grid_sample(d):
    rank, prefix = d.pick(2, *d.since(20, 3)), "" if d.opset >= 20 else "bi"
    keywords = {
        "mode": d.pick(None, "nearest", f"{prefix}linear", *[f"{prefix}cubic"] * (rank == 2)),
        "padding_mode": d.pick(None, "border", "reflection"),
        "align_corners": d.flag(),
    }
    return d.normal(2, 2, *d.ints(rank, 2, 4)), d.uniform(-1.8, 1.8, 2, *d.ints(rank, 2, 3), rank), keywords


@recipe("AffineGrid")
def _affine_grid(d):
    rank = d.int(2, 3)
    return d.normal(2, rank, rank + 1), {"size": [2, 3, *d.ints(rank, 2, 4)], "align_corners": d.flag()}


@recipe("RoiAlign")
def _roi_align(d):
    corners = d.uniform(-2, 4, 3, 2)
    keywords = {name: d.maybe(d.int(1, 3)) for name in ("output_height", "output_width", "sampling_ratio")}
    keywords |= {"mode": d.maybe("max") if d.dtype == d.rounded_to == np.float32 else None}  # It has no gradient.
    keywords |= {"spatial_scale": d.maybe(0.5), "coordinate_transformation_mode": d.maybe("output_half_pixel")}
    return d.normal(2, 2, 6, 7), np.hstack((corners, corners + d.uniform(0.3, 5, 3, 2))), d.integers(0, 1, 3), keywords


@recipe("NonMaxSuppression")
def _suppression(d):
    limits = {"max_output_boxes_per_class": [d.int(1, 5)], "iou_threshold": d.uniform(0, 0.5, 1)}
    limits |= {"score_threshold": d.maybe(d.normal(1)), "center_point_box": d.flag()}
    return d.uniform(0, 1, 2, 9, 4), d.normal(2, 2, 9), limits


@recipe("Attention")
def _attention(d):
    heads, shared, queries, keys, past = d.pick(2, 4), d.int(1, 2), d.int(1, 3), d.int(3, 4), d.pick(0, 2)
    keys = 1 if past and queries == 1 else keys  # With a past, onnxruntime lets a lone causal query see every key.
    q, k, v = d.normal(2, heads, queries, 4), d.normal(2, shared, keys, 4), d.normal(2, shared, keys, 3)
    keywords = {"is_causal": d.flag(), "scale": d.maybe(0.7), "softcap": d.maybe(1.5)}
    keywords |= {"qk_matmul_output_mode": d.int(0, 3), "outputs": d.pick(3, 4) if past else 1}
    if d.pick(0, 1):
        q, k, v = (x.swapaxes(1, 2).reshape(2, x.shape[2], -1) for x in (q, k, v))
        keywords |= {"q_num_heads": heads, "kv_num_heads": shared}
    shape = (*d.stretched([2, heads]), queries, past + keys)
    mask = d.pick(None, d.normal(*shape), d.bools(*shape) | (np.arange(past + keys) == 0))
    if past:
        return q, k, v, mask, d.normal(2, shared, past, 4), d.normal(2, shared, past, 3), keywords
    windows = {name: d.pick(None, None, 1) for name in ("left_window_size", "right_window_size")}
    return q, k, v, mask, keywords | windows | {"nonpad_kv_seqlen": d.maybe(d.ints(2, 3, keys))}


@recipe("RotaryEmbedding")
def _rotary(d):
    rotated, ids = d.maybe(4), d.maybe(d.integers(0, 4, 2, 3))
    x = d.pick(d.normal(2, 2, 3, 6), d.normal(2, 3, 12))
    tables = d.normal(2, *((2, 3) if ids is None else (5,)), (rotated or 6) // 2)
    return x, *tables, ids, {"interleaved": d.flag(), "num_heads": 2, "rotary_embedding_dim": rotated}


@recipe("RNN GRU LSTM")
def _recurrent(d):
    gates, functions = {"RNN": (1, 1), "GRU": (3, 2), "LSTM": (4, 3)}[d.op]
    direction, layout = d.pick(None, "reverse", "bidirectional"), d.pick(0, 0, *d.since(14, 1))
    ways = 2 if direction == "bidirectional" else 1
    x, states = d.normal(4, 2, 3), d.normal(2, ways, 2, 3)
    weights = d.normal(ways, gates * 3, 3) / 2, d.normal(ways, gates * 3, 3) / 2, d.maybe(d.normal(ways, gates * 6))
    if layout:  # Only the reference has this layout, and it lacks the options below.
        initial = states.swapaxes(1, 2)[: 2 if d.op == "LSTM" else 1]
        keywords = {"hidden_size": 3, "direction": direction, "layout": 1, "outputs": 3}
        return x.swapaxes(0, 1), *weights, None, *initial, keywords
    more = (d.maybe(states[1]), d.maybe(d.normal(ways, 9))) if d.op == "LSTM" else ()
    keywords = {"hidden_size": 3, "direction": direction, "clip": d.pick(None, None, 0.8)}
    keywords |= {"linear_before_reset": d.flag(), "input_forget": d.flag(), "outputs": d.int(1, 3)}
    if d.pick(0, 1):
        names = d.pick(("Relu", "Softsign", "Softplus"), ("HardSigmoid", "ScaledTanh", "Affine"), ("Elu", "LeakyRelu"))
        keywords["activations"] = [d.pick(*names) for _ in range(functions * ways)]
        keywords |= {name: d.uniform(0.3, 0.6, functions * ways) for name in ("activation_alpha", "activation_beta")}
    return x, *weights, d.maybe(d.integers(1, 4, 2, dtype=np.int32)), d.maybe(states[0]), *more, keywords


@recipe("DFT")
def _fourier(d):
    inverse, onesided, sizes = d.flag(), d.flag(), d.ints(d.int(2, 3), 2, 6)
    parts = (2 if inverse else 1) if onesided else d.int(1, 2)
    longest = 2 * min(sizes) - 1 if inverse and onesided else 8  # onnxruntime does not pad a spectrum with zeros.
    keywords = {"dft_length": d.maybe(np.int64(d.int(2, longest))), "axis": d.pick(None, np.int64(1), np.int64(-2))}
    return d.normal(*sizes, parts), keywords | {"inverse": inverse, "onesided": onesided}


@recipe("STFT")
def _short_time_fourier(d):
    onesided, size = d.flag(), d.int(2, 6)
    signal, window = d.normal(2, d.int(6, 12), *d.pick([], [1], [1 + (onesided == 0)])), d.maybe(d.normal(size))
    length = np.int64(size) if window is None else d.maybe(np.int64(size))
    return signal, None, window, {"frame_step": np.int64(d.int(1, 4)), "frame_length": length, "onesided": onesided}


def _bytes(d, dtype, *shape):
    # Small enough that onnxruntime's 16-bit partial sums do not saturate on AVX2.
    return d.integers(-60 if dtype == np.int8 else 0, 60, *shape, dtype=dtype)


@recipe("QuantizeLinear DequantizeLinear")
def _quantisation(d):
    dtype, shape = d.pick(np.int8, np.uint8), (2, 5, 4)
    parameter, keywords = d.pick(
        ((), {}),
        *d.since(13, ((5,), {}), ((4,), {"axis": -1})),
        *d.since(21, ((2, 3, 4), {"axis": 1, "block_size": 2})),
    )
    x = d.normal(*shape) * 9 if d.op == "QuantizeLinear" else _bytes(d, dtype, *shape)
    return x, d.uniform(0.05, 0.2, *parameter), _bytes(d, dtype, *parameter), keywords


recipe("DynamicQuantizeLinear", lambda d: (d.tensor() + d.pick(0, 5, -5), {"outputs": 3}))


@recipe("MatMulInteger QLinearMatMul ConvInteger QLinearConv")
def _integer_product(d):
    dtype, keywords, shapes = d.pick(np.int8, np.uint8), {}, [(*d.shape(0, 1), 3, 5), (5, 4)]
    if "Conv" in d.op:
        sizes, kernel, keywords = _window(d)
        shapes, keywords["group"] = [(2, 4, *sizes), (4, 2, *kernel)], 2
    per_column = d.pick((), (4,))
    a, b, a_zero = _bytes(d, np.uint8, *shapes[0]), _bytes(d, dtype, *shapes[1]), _bytes(d, np.uint8)
    b_zero = _bytes(d, dtype, *(() if "Conv" in d.op else per_column))
    if "Integer" in d.op:
        return a, b, d.maybe(a_zero), d.maybe(b_zero), keywords
    bias = d.maybe(d.integers(-99, 99, 4, dtype=np.int32)) if "Conv" in d.op else None
    scales = d.uniform(0.01, 0.1), d.uniform(0.01, 0.1, *per_column), d.uniform(0.05, 0.2)
    return a, scales[0], a_zero, b, scales[1], b_zero, scales[2], np.uint8(120), bias, keywords
