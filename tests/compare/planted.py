"""Small models of six kinds, their exports, and seeded faults in those, for measuring how well `wb.compare` blames.

A fault is planted in the exported file, before any optimiser sees it, and the module stays healthy. A baked branch is
planted in the module, while it is exported. The exports are cached, as they take far longer than the comparisons.
"""

import gc
import hashlib
import itertools
import logging
import re
import tempfile
import warnings
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import numpy_helper
from torch import nn
from torch.nn import functional as f

import workbench as wb
from tests.support.models import CACHE

KINDS = ("attribute", "operator", "weight", "layout", "dropped node", "baked branch")
EXPORTERS = ("legacy", "dynamo")
PASSES = ("as exported", "onnxruntime", "onnxslim")


class Gate(nn.Module):
    """Takes one of two branches by its data. An export that is made with `baked` set holds the other."""

    baked = None

    def forward(self, x):
        is_calm = bool(x.abs().mean() < 1e3) if self.baked is None else not self.baked
        return x * torch.sigmoid(x) if is_calm else torch.tanh(x) * 0.5


class Attention(nn.Module):
    def __init__(self, width, causal):
        super().__init__()
        self.causal, self.query, self.key, self.value, self.out = causal, *(nn.Linear(width, width) for _ in range(4))

    def forward(self, x):
        q, k, v = (each(x).reshape(*x.shape[:2], 4, -1).transpose(1, 2) for each in (self.query, self.key, self.value))
        if self.causal:
            mixed = f.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            mixed = torch.softmax(q @ k.transpose(2, 3) / 8**0.5, -1) @ v
        return self.out(mixed.transpose(1, 2).reshape(x.shape))


class Block(nn.Module):
    def __init__(self, width, causal):
        super().__init__()
        self.norm1, self.attention, self.norm2 = nn.LayerNorm(width), Attention(width, causal), nn.LayerNorm(width)
        self.up, self.act, self.down, self.gate = nn.Linear(width, 48), nn.GELU(), nn.Linear(48, width), Gate()

    def forward(self, x):
        x = x + self.gate(self.attention(self.norm1(x)))
        return x + self.down(self.act(self.up(self.norm2(x))))


class Transformer(nn.Module):
    def __init__(self, causal=False, depth=3):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, 32), nn.Linear(32, 10)
        self.blocks, self.causal = nn.Sequential(*(Block(32, causal) for _ in range(depth))), causal

    def forward(self, x):
        x = self.blocks(self.embed(x))
        return self.head(x if self.causal else x.mean(1))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv2d(8, 8, 3, padding=1, bias=False) for _ in range(2))
        self.norm1, self.norm2, self.act, self.gate = nn.BatchNorm2d(8), nn.BatchNorm2d(8), nn.ReLU(), Gate()

    def forward(self, x):
        return self.gate(x + self.norm2(self.conv2(self.act(self.norm1(self.conv1(x))))))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.SiLU())
        self.down = nn.Sequential(nn.AvgPool2d(3, 2, 1), nn.Conv2d(8, 16, 3, padding=1), nn.LeakyReLU(0.1), Gate())
        self.up = nn.Sequential(nn.Upsample(scale_factor=2, mode="bilinear"), nn.Conv2d(16, 8, 3, padding=1), nn.ELU())
        self.last = nn.Conv2d(16, 2, 1)

    def forward(self, x):
        skip = self.first(x)
        return self.last(torch.cat([self.up(self.down(skip)), skip], 1))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.front, self.act, self.gate = nn.Conv1d(6, 12, 3, padding=1), nn.LeakyReLU(0.2), Gate()
        self.lstm, self.norm, self.head = nn.LSTM(12, 12, batch_first=True), nn.LayerNorm(12), nn.Linear(12, 5)

    def forward(self, x):
        x = self.gate(self.act(self.front(x))).transpose(1, 2)
        return torch.log_softmax(self.head(self.norm(self.lstm(x)[0])), -1)


class Mixing(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.tokens, self.act, self.gate = nn.LayerNorm(16), nn.Linear(16, 16), nn.Hardswish(), Gate()
        self.channels = nn.Linear(16, 16)

    def forward(self, x):
        x = x + self.act(self.tokens(self.norm(x).transpose(1, 2))).transpose(1, 2)
        return x + self.gate(self.channels(x))


def _resnet():
    stem = nn.Conv2d(3, 8, 3, padding=1), nn.LeakyReLU(0.1), nn.MaxPool2d(3, 2, 1)
    return nn.Sequential(*stem, Residual(), Residual(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 10))


ARCHITECTURES = {
    "encoder": (Transformer, lambda: torch.randint(50, (2, 8))),
    "decoder": (lambda: Transformer(causal=True, depth=2), lambda: torch.randint(50, (2, 8))),
    "resnet": (_resnet, lambda: torch.randn(2, 3, 12, 12)),
    "unet": (UNet, lambda: torch.randn(2, 3, 8, 8)),
    "lstm": (Recurrent, lambda: torch.randn(2, 6, 12)),
    "mixer": (
        lambda: nn.Sequential(nn.Linear(5, 16), Mixing(), Mixing(), nn.Linear(16, 4)),
        lambda: torch.randn(2, 16, 5),
    ),
}


def built(architecture):
    """The module, with no weight left at ones or zeros, and its input."""
    torch.manual_seed(0)
    make, example = ARCHITECTURES[architecture]
    module = make().eval()
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point() and tensor.ndim == 1:
            tensor += 0.3 * (torch.rand_like(tensor) if "var" in name else torch.randn_like(tensor))
    return module, example()


def exported(architecture, exporter, baked=""):
    """`baked` names a Gate whose other branch the export takes."""
    version = hashlib.sha256(
        re.search(rb"class Gate.*?def exported", Path(__file__).read_bytes(), re.S)[0]
    ).hexdigest()[:8]
    path = CACHE / f"planted-{version}-{torch.__version__}" / f"{architecture}-{exporter}-{baked}.onnx"
    if not path.exists():
        module, x = built(architecture)
        path.parent.mkdir(parents=True, exist_ok=True)
        with _quietly():
            options = {"input_names": ["x"], "output_names": ["y"], "external_data": False, "verbose": False}
            torch.onnx.export(
                _with_branch(module, baked), (x,), path.with_suffix(".part"), dynamo=exporter == "dynamo", **options
            )
        path.with_suffix(".part").replace(path)
    return onnx.load(path)


class Fault(NamedTuple):
    """`tensors` are the results of the nodes at fault. For a dropped node, of those on either side of the gap."""

    kind: str
    what: str
    model: onnx.ModelProto
    tensors: frozenset[str]
    module: str


def module_of(node):
    """From the exporter's own record, which the comparison never uses when it has the live module."""
    scopes = next((each.value for each in node.metadata_props if each.key.endswith("name_scopes")), None)
    if scopes is not None:
        return re.findall(r"'([^']*)'", scopes)[-2]
    parts = [re.sub(r"_\d+$", "", part) for part in node.name.split("/")[1:-1]]
    return (
        ".".join(p for p, q in zip(parts, [*parts[1:], ""], strict=False) if not q.startswith(f"{p}."))
        if node.name.startswith("/")
        else None
    )


_OPERATORS = {
    "Add": "Sub",
    "Mul": "Add",
    "Div": "Mul",
    "Relu": "Abs",
    "Sigmoid": "Tanh",
    "Erf": "Tanh",
    "Softmax": "LogSoftmax",
    "LogSoftmax": "Softmax",
    "Elu": "Selu",
    "HardSwish": "Relu",
    "LeakyRelu": "Elu",
    "GlobalAveragePool": "GlobalMaxPool",
    "ReduceMean": "ReduceMax",
}
_ATTRIBUTES = {
    "LayerNormalization": ("epsilon", 1e-2),
    "InstanceNormalization": ("epsilon", 1e-2),
    "LeakyRelu": ("alpha", 0.01),
    "Elu": ("alpha", 0.9),
    "Gelu": ("approximate", "tanh"),
    "Softmax": ("axis", -2),
    "LogSoftmax": ("axis", 1),
    "Gemm": ("beta", 0.5),
    "Conv": ("pads", None),
    "MaxPool": ("pads", None),
    "AveragePool": ("count_include_pad", 0),
    "Resize": ("coordinate_transformation_mode", "align_corners"),
    "LSTM": ("clip", 0.5),
}
_DROPPED = ("Relu", "LeakyRelu", "Elu", "Gelu", "HardSwish", "Softmax", "LayerNormalization", "Sigmoid", "Add", "Div")


def faults(architecture, exporter, seed, each):
    """Up to `each` of every kind, at random places, that run and that move the output by more than 10⁻⁴."""
    random, healthy = np.random.default_rng(seed), exported(architecture, exporter)
    module, x = built(architecture)
    expected = output_of(healthy, x)
    for kind in KINDS:
        found = 0
        if kind == "baked branch":
            gates = [name for name, part in module.named_modules() if isinstance(part, Gate)]
            options = (_baked(architecture, exporter, gates[at]) for at in random.permutation(len(gates))[:1])
        else:
            options = (_planted(healthy, kind, at, random) for at in random.permutation(len(healthy.graph.node)))
        for fault in filter(None, options):
            if found < each and moves(output_of(fault.model, x), expected):
                found += 1
                yield fault


def moves(output, expected):
    """Past the documented tolerance of float32."""
    if output is None or output.shape != expected.shape:
        return output is not None
    return not np.max(np.abs(output - expected) / (np.abs(expected) + np.median(np.abs(expected)))) <= 1e-4


def _plain_session(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options)


def output_of(model, x):
    try:
        return _plain_session(model.SerializeToString()).run(None, {"x": x.numpy()})[0]
    except Exception:  # Its errors share no base class.
        return None


def _baked(architecture, exporter, gate):
    model = exported(architecture, exporter, gate)
    tensors = frozenset(node.output[0] for node in model.graph.node if module_of(node) == gate)
    return Fault("baked branch", gate, model, tensors, gate)


def _planted(healthy, kind, at, random):
    model = onnx.ModelProto.FromString(healthy.SerializeToString())
    graph, node = model.graph, model.graph.node[at]
    weights = {each.name: each for each in graph.initializer}
    attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    what, module, tensors = f"{node.op_type} {node.name}", module_of(node), set(node.output)
    del graph.value_info[:]

    def set_attribute(key, value):
        kept = [each for each in node.attribute if each.name != key]
        del node.attribute[:]
        node.attribute.extend([*kept, onnx.helper.make_attribute(key, value)])

    if module is None:
        return None
    if kind == "attribute" and node.op_type in _ATTRIBUTES:
        key, value = _ATTRIBUTES[node.op_type]
        pads = attributes.get("pads", [])
        set_attribute(
            key, value if key != "pads" else [2 * pad * (i < len(pads) / 2) for i, pad in enumerate(pads)] or [0]
        )
    elif kind == "operator" and node.op_type in _OPERATORS:
        node.op_type = _OPERATORS[node.op_type]
    elif kind in ("weight", "layout") and (
        floats := [n for n in node.input if n in weights and weights[n].data_type == 1 and np.prod(weights[n].dims) > 1]
    ):
        array = numpy_helper.to_array(weights[name := floats[random.integers(len(floats))]]).copy()
        if kind == "layout" and array.ndim < 2:
            return None
        if kind == "layout":  # Stored with its last two axes the other way round.
            array = np.swapaxes(array, -1, -2).reshape(array.shape)
        elif (way := random.integers(3)) == 0:
            array.flat[random.integers(array.size)] += np.abs(array).max()
        else:
            array = array * 1.02 if way == 1 else array + random.normal(0, 0.02 * array.std(), array.shape)
        node.input[list(node.input).index(name)] = "stale"
        graph.initializer.append(numpy_helper.from_array(array.astype(np.float32), "stale"))
    elif kind == "layout" and node.op_type == "Transpose":
        perm, (one, other) = list(attributes["perm"]), random.permutation(len(attributes["perm"]))[:2]
        perm[one], perm[other] = perm[other], perm[one]
        set_attribute("perm", perm)
    elif kind == "dropped node" and node.op_type in _DROPPED and node.output[0] != "y":
        kept = next((name for name in node.input if name not in weights), node.input[0])
        readers = [each for each in graph.node if node.output[0] in each.input]
        for reader in readers:
            reader.input[:] = [kept if name == node.output[0] else name for name in reader.input]
        tensors = {kept, *(reader.output[0] for reader in readers)}
        graph.node.remove(node)
    else:
        return None
    return Fault(kind, what, model, frozenset(tensors), module)


def optimised(model, how):
    if how == "onnxslim":
        import onnxslim

        with _quietly():
            return onnxslim.slim(onnx.ModelProto.FromString(model.SerializeToString()))
    if how == "onnxruntime":
        with tempfile.TemporaryDirectory() as folder:
            options = onnxruntime.SessionOptions()
            options.log_severity_level, options.optimized_model_filepath = 4, f"{folder}/model.onnx"
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
            onnxruntime.InferenceSession(model.SerializeToString(), options)
            return onnx.load(options.optimized_model_filepath)
    return model


def erased(model):
    """With every name a number, and nothing left of the exporter's notes. The nodes keep their order."""
    model, numbers = onnx.ModelProto.FromString(model.SerializeToString()), {"": ""}
    graph = model.graph
    del graph.value_info[:], graph.metadata_props[:]
    for at, node in enumerate(graph.node):
        node.name, node.doc_string = f"n{at}", ""
        del node.metadata_props[:]
        for names in (node.input, node.output):
            names[:] = [numbers.setdefault(name, f"t{len(numbers)}") for name in names]
    for each in (*graph.input, *graph.output, *graph.initializer):
        each.name = numbers.setdefault(each.name, f"t{len(numbers)}")
    return model


def nodes_at_fault(fault, model):
    """Their positions in an optimised model. A node that was fused away lives on in the next whose result is left."""
    nodes, before = model.graph.node, {name: node for node in fault.model.graph.node for name in node.output}
    position = {name: at for at, node in enumerate(nodes) for name in node.output}
    names, found = list(fault.tensors), set()
    for name in names:
        if name in position:
            found.add(at := position[name])
            if nodes[at].op_type == "Reshape" and nodes[at].input[0] not in before:  # It follows a fused Gemm.
                found.add(position[nodes[at].input[0]])
        elif name in before:
            readers = (node for node in fault.model.graph.node if name in node.input)
            names += [node.output[0] for node in readers if node.output[0] not in names]
    return found


class Outcome(NamedTuple):
    label: str
    status: str
    in_region: bool
    size: int
    right_module: bool
    holds_module: bool
    verdict: str


def _stood_for(module):
    """The newer exporter files a Conv under the BatchNorm that it has folded in. Its weights are those of both."""
    return {module, re.sub(r"^(\d)\.norm", r"\1.conv", module)}


def healthy(architectures=ARCHITECTURES):
    """Whether each healthy export agrees with its module and with the other export, with names kept and erased."""
    for architecture, exporter, how in itertools.product(architectures, EXPORTERS, PASSES):
        (module, x), model = built(architecture), optimised(exported(architecture, exporter), how)
        other = exported(architecture, EXPORTERS[exporter == "legacy"])
        yield from (wb.compare(one, two, (x,)) for one in (model, erased(model)) for two in (module, other))


def outcomes(architectures=ARCHITECTURES, exporters=EXPORTERS, passes=PASSES, seed=0, each=2, against="module"):
    """Each fault after each pass, with names kept and erased, against the live module or the other exporter's file."""
    for architecture, exporter in ((one, other) for one in architectures for other in exporters):
        module, x = built(architecture)
        other = EXPORTERS[exporter == "legacy"]
        reference = module if against == "module" else wb.load(exported(architecture, other))
        for fault, how in ((fault, how) for fault in faults(architecture, exporter, seed, each) for how in passes):
            model = optimised(fault.model, how)
            at_fault = nodes_at_fault(fault, model)
            for names, graph in (("kept", wb.load(model)), ("erased", wb.load(erased(model)))):
                found = wb.compare(graph, reference, (x,))
                region = {found.culprit, *found.suspects} if found.culprit else set()
                is_in = any(graph.nodes[at].name in region for at in at_fault)
                label = f"{architecture}, {exporter}, {how}, names {names}: {fault.kind} {fault.what}"
                text = f"{found!r}\n  The fault is in {fault.module!r}."
                is_right = found.module in _stood_for(fault.module)
                holds = is_right or found.module == "" or fault.module.startswith(f"{found.module}.")
                yield Outcome(label, found.status, is_in, len(region), is_right, holds, text)


def verified_by_pytorch(seed, each, architectures=ARCHITECTURES):
    """For each fault: whether `torch.onnx.verification` shows it, and whether the first value off is in its module.

    It needs the exporter's own program, so it applies only to that exporter's files as they come.
    """
    for architecture in architectures:
        programs = {"": _program(architecture, "")}
        assert _first_off(programs[""], exported(architecture, "dynamo")) is None, "A healthy export is off."
        for fault in faults(architecture, "dynamo", seed, each):
            if (baked := fault.what * (fault.kind == "baked branch")) not in programs:
                programs[baked] = _program(architecture, baked)
            off = _first_off(programs[baked], fault.model)
            stacks = {node.name: node.meta.get("nn_module_stack") for node in programs[baked].graph.nodes}
            stacks["y"] = stacks[programs[baked].graph_signature.user_outputs[0]]
            stack = stacks.get(off)
            yield off is not None, bool(stack) and [*stack.values()][-1][0] in _stood_for(fault.module)


def _program(architecture, baked):
    """As the exporter leaves it, so that its nodes have the names of the file's tensors."""
    module, x = built(architecture)
    with _quietly():
        return torch.onnx.export(_with_branch(module, baked), (x,), verbose=False).exported_program


def _first_off(program, model):
    """The name of a value, or None. The tool gives no verdict, so an absolute error above 10⁻⁵ counts as off."""
    import onnx_ir
    from torch.onnx._internal.exporter._verification import _VerificationInterpreter
    from torch.onnx.verification import verify_onnx_program

    # It builds a session for each value, which by default would be optimised anew and have a pool of threads.
    ours = torch.onnx.ONNXProgram(onnx_ir.from_proto(model), program)
    ours.initialize_inference_session = partial(ours.initialize_inference_session, _plain_session)
    # This is `compare_intermediates=True`, but what it has found is not lost when it raises at another shape.
    interpreter, raised_at = _VerificationInterpreter(ours), []
    gc.freeze()  # It collects garbage twice for each value, which with PyTorch loaded takes far longer than the rest.
    with _quietly():
        try:
            interpreter.run(*program.example_inputs[0])
            interpreter.verification_infos += verify_onnx_program(ours)
        except RuntimeError as error:
            raised_at = re.findall(r"While executing %(\w+)", str(error)) or ["y"]
        finally:
            gc.unfreeze()
    off = [info.name for info in interpreter.verification_infos if not info.max_abs_diff <= 1e-5]
    return next(iter(off + raised_at), None)


@contextmanager
def _quietly():
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def _with_branch(module, baked):
    for name, part in module.named_modules():
        part.baked = name == baked and isinstance(part, Gate)
    return module
