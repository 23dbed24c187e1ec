"""Writing a Graph as an ONNX model."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cache
from typing import BinaryIO

import numpy as np
import onnx

from workbench.errors import WorkbenchError
from workbench.formats.files import MODEL, WEIGHTS, replacing, user_path, writable
from workbench.formats.onnx.load import GraphOrPath, as_graph
from workbench.formats.onnx.lowering import lowered, means_the_same
from workbench.graph.dtypes import Array, to_onnx
from workbench.graph.graph import Declaration, Graph, require_graph
from workbench.graph.nesting import with_bodies
from workbench.graph.node import GRADIENT_DOMAIN, OWN_DOMAIN, Node
from workbench.graph.protos import WriteTensor, as_onnx_has_it, fill_graph, shape_from_proto, tensor_proto
from workbench.text import quoted

_MOST_INLINE_BYTES = 2**31 - 2**26  # Protobuf ends at 2 GiB, and the nodes need some room.
_SMALL_BYTES = 1024  # Shape inference reads tensors this small, so they stay in the model.
_ALIGNMENT = 4096
_FNUZ = onnx.TensorProto.FLOAT8E4M3FNUZ, onnx.TensorProto.FLOAT8E5M2FNUZ


def save(graph: GraphOrPath, path: str | os.PathLike[str]) -> None:
    """Write a graph as an ONNX file. If that fails, a file that was there stays as it was.

    It replaces no file but an ONNX model, and never the one that the graph was loaded from.
    Past 2 GB the weights go to a second file beside it, with ".data" added to the name.
    """
    user_path(path, MODEL.writer)  # First, since the two arguments may be swapped.
    graph = as_graph(graph, "save")
    target = writable(path, MODEL, graph.files)
    with ExitStack() as files:
        model_file = files.enter_context(replacing(target))
        write: WriteTensor = tensor_proto
        if sum(array.nbytes for array in _arrays(graph)) > _MOST_INLINE_BYTES:
            data = writable(target.with_name(f"{target.name}.data"), WEIGHTS, graph.files)
            write = _into_file(files.enter_context(replacing(data)), data.name)
        model_file.write(_typed_model(graph, write).SerializeToString())
        model_file.flush()  # A full disk must show before the weights take the place of the earlier ones.


def to_model(graph: Graph) -> onnx.ModelProto:
    """The graph as a model that holds its weights. An output that was given another name gets an Identity node."""
    require_graph(graph, "to_model")
    return _typed_model(graph, tensor_proto)


def _typed_model(graph: Graph, write: WriteTensor) -> onnx.ModelProto:
    graph = lowered(graph)
    for part in with_bodies(graph):
        for name, reason in part.unreadable.items():
            raise WorkbenchError(f"The weight {quoted(name)} cannot be saved, as it was not loaded: {reason}")
    for node in _written_nodes(graph):
        if node.domain in (OWN_DOMAIN, GRADIENT_DOMAIN):
            dynamic = "If an axis is dynamic, fix it with wb.differentiate(..., shapes=...). "
            raise WorkbenchError(
                f"ONNX has no operator for {node.title}, so this graph cannot be written as ONNX. "
                f"{dynamic if node.domain == GRADIENT_DOMAIN else ''}"
                f"Leave the node out with graph.subgraph, or save a trace of the graph.{node.made_at}"
            )
    _require_one_opset(graph)
    model = _model(graph, write)
    untyped = [info for info in (*model.graph.input, *model.graph.output) if not info.HasField("type")]
    stated = graph.header.graph.value_info if graph.header else ()
    stated = stated if all(info.name in graph.writer for info in stated) else ()
    types = _inferred_types(graph) if untyped or stated else {}
    for info in untyped:
        if info.name in types:
            info.type.CopyFrom(types[info.name])
    model.graph.value_info.extend(_still_true(stated, types, graph))
    return model


def _still_true(
    stated: Sequence[onnx.ValueInfoProto], inferred: Mapping[str, onnx.TypeProto], graph: Graph
) -> list[onnx.ValueInfoProto]:
    """Of the file's types for inner tensors. An exporter knows more than inference, and onnxruntime fuses by that.

    Inference must confirm the dtype. One entry that it refutes shows that all describe another graph.
    """
    axes = {size for name in graph.inputs for size in graph.declared.get(name, Declaration()).shape or () if size}
    kept = []
    for info in stated:
        said, found = info.type.tensor_type, inferred.get(info.name, onnx.TypeProto()).tensor_type
        if info.name in graph.outputs or not found.elem_type:
            continue
        one, other = shape_from_proto(said), shape_from_proto(found)
        if said.elem_type != found.elem_type or (one is not None and other is not None and len(one) != len(other)):
            return []
        for sizes in zip(one or (), other or (), strict=False):
            if sizes[0] != sizes[1] and all(isinstance(size, int) or size in axes for size in sizes):
                return []
        kept.append(info)
    return kept


def _model(graph: Graph, write: WriteTensor) -> onnx.ModelProto:
    model = onnx.ModelProto(producer_name="workbench")
    if graph.header is not None:
        model.CopyFrom(graph.header)
        del model.graph.value_info[:]
    opsets = _opsets(graph)
    model.opset_import.extend(onnx.helper.make_opsetid(*entry) for entry in opsets.items())
    if not model.ir_version:
        model.ir_version = max(10, onnx.helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True))
    elif not graph.listed_weights.issuperset(graph.weights):
        model.ir_version = max(4, model.ir_version)  # Before that, every weight had to be an input too.
    model.functions.extend(graph.functions)
    fill_graph(model.graph, graph, write)
    return model


def _inferred_types(graph: Graph) -> dict[str, onnx.TypeProto]:
    """ONNX wants a type on every input and output, and a Builder or a cut declares none."""
    types: dict[str, onnx.TypeProto] = {}
    for whole in dict.fromkeys(graph.cuts.values()):
        types |= _inferred_types(lowered(whole))
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, TypeError, ValueError):
        outline = _model(graph, lambda array: _external(array) if _is_large(array) else tensor_proto(array))
        for info in outline.graph.input:
            if info.name in types:
                info.type.CopyFrom(types[info.name])
        outline.graph.value_info.extend(info for info in outline.graph.output if info.HasField("type"))
        del outline.graph.output[:]
        inferred = onnx.shape_inference.infer_shapes(outline, data_prop=True).graph
        types |= {info.name: info.type for info in inferred.value_info}
    return types


def _written_nodes(graph: Graph) -> Iterator[Node]:
    return (as_onnx_has_it(node) for part in with_bodies(graph) for node in part.nodes)


def _opsets(graph: Graph) -> dict[str, int]:
    """A file has one opset per domain, and a Builder gives a newer operator a newer one."""
    opsets = dict(graph.opsets)
    for node in _written_nodes(graph):
        opsets[node.domain] = max(node.opset, opsets.get(node.domain, 1))
    if graph.aliases:
        opsets.setdefault("", 17)
    return opsets


def _require_one_opset(graph: Graph) -> None:
    opsets, types = _opsets(graph), cache(lambda: _inferred_types(graph))

    def now_saturates(node: Node, newest: int) -> bool:
        """Before opset 24, a cast to an FNUZ float made NaN of an infinity."""
        if node.op not in ("Cast", "CastLike") or not 19 <= node.opset < 24 <= newest:
            return False
        written = (types().get(name, onnx.TypeProto()).tensor_type.elem_type for name in node.outputs)
        return bool(node.attributes.get("saturate", 1)) and any(to in _FNUZ for to in written)

    for node in _written_nodes(graph):
        if node.opset != (newest := opsets[node.domain]) and (
            not means_the_same(node, newest) or now_saturates(node, newest)
        ):
            raise WorkbenchError(
                f"{node.title} is of opset {node.opset}, and is written differently in opset {newest}, which another "
                f"node needs. A file has one opset: build the graph with wb.Builder(opset={newest})."
            )


def _arrays(graph: Graph) -> Iterator[Array]:
    for part in with_bodies(graph):
        yield from part.weights.values()
        yield from (value for node in part.nodes for value in node.attributes.values() if isinstance(value, np.ndarray))


def _is_large(array: Array) -> bool:
    return array.nbytes > _SMALL_BYTES and array.dtype != object


def _external(array: Array, **entries: object) -> onnx.TensorProto:
    tensor = onnx.TensorProto(dims=array.shape, data_type=to_onnx(array.dtype), data_location=onnx.TensorProto.EXTERNAL)
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def _into_file(file: BinaryIO, location: str) -> WriteTensor:
    def write(array: Array) -> onnx.TensorProto:
        if not _is_large(array):
            return tensor_proto(array)
        file.write(bytes(-file.tell() % _ALIGNMENT))
        offset = file.tell()
        # ONNX packs the dtypes of less than a byte. The others are written as they lie, with no limit on their size.
        plain = array.dtype.itemsize > 1 or array.dtype.kind in "iub"
        file.write(np.ascontiguousarray(array).view(np.uint8).data if plain else tensor_proto(array).raw_data)
        return _external(array, location=location, offset=offset, length=file.tell() - offset)

    return write
