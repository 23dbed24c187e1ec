"""Finding the large weights in the bytes of a model, so that protobuf never holds them.

Parsed whole, a model is in memory three times: as bytes, as a message and as arrays. Here the message is parsed without
its large weights, and each of those is read once, straight into its array.

A protobuf message is a row of fields. Each starts with a number and a kind, and a nested message, like a string of
bytes, gives its length next. So all but the way to the weights can be stepped over.
"""

from collections.abc import Iterator
from io import SEEK_END, BufferedIOBase

import onnx
from google.protobuf.message import DecodeError

from workbench.graph.nesting import check_limits
from workbench.limits import MOST_NODES

_WAY_TO_THE_WEIGHTS = (7, 5, 9)  # ModelProto.graph, GraphProto.initializer, TensorProto.raw_data.
_NODE = 1  # GraphProto.node.
_LARGE_BYTES = 2**16
_LONGEST_VARINT = 10
_VARINT, _SIZED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}

Span = tuple[int, int]


def parse_model(file: BufferedIOBase) -> tuple[onnx.ModelProto, dict[bytes, Span]]:
    """The model, and where in the file the data of each weight lies that was left out. Raises DecodeError.

    Such a weight has its key as its raw_data.
    """
    spans: dict[bytes, Span] = {}
    size = file.seek(0, SEEK_END)
    content = _slice(file, 0, size) if size < 64 * _LARGE_BYTES else _without_weights(file, 0, size, 0, spans)
    return onnx.ModelProto.FromString(content), spans


def _without_weights(file: BufferedIOBase, start: int, end: int, level: int, spans: dict[bytes, Span]) -> bytes:
    kept, nodes = [], 0
    for number, field_start, data_start, field_end in _fields(file, start, end):
        if level == 1 and number == _NODE and (nodes := nodes + 1) > MOST_NODES:
            check_limits(nodes, 0)  # So that refusing a file takes no longer for a larger one.
        if number != _WAY_TO_THE_WEIGHTS[level] or field_end - data_start < _LARGE_BYTES:
            continue
        kept.append(_slice(file, start, field_start))
        start = field_end
        if level == len(_WAY_TO_THE_WEIGHTS) - 1:
            # Fields may come in any order, so a message can be added to by writing more of it.
            key = b"span %d" % data_start
            spans[key] = data_start, field_end - data_start
            kept.append(onnx.TensorProto(raw_data=key).SerializeToString())
        else:
            inner = _without_weights(file, data_start, field_end, level + 1, spans)
            kept += [_encoded(number << 3 | _SIZED), _encoded(len(inner)), inner]
    return b"".join([*kept, _slice(file, start, end)])


def _slice(file: BufferedIOBase, start: int, end: int) -> bytes:
    file.seek(start)
    return file.read(end - start)


def _fields(file: BufferedIOBase, start: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """The number of each field, where it starts, where its data starts, and where it ends."""
    while start < end:
        head = _slice(file, start, start + 2 * _LONGEST_VARINT)
        tag, at = _varint(head, 0)
        if tag & 7 == _SIZED:
            size, at = _varint(head, at)
        elif tag & 7 == _VARINT:
            size = _varint(head, at)[1] - at
        elif tag & 7 in _FIXED_SIZES:
            size = _FIXED_SIZES[tag & 7]
        else:
            raise DecodeError("a field is of no known kind")
        if start + at + size > end or not tag >> 3:
            raise DecodeError("a field is damaged")
        yield tag >> 3, start, start + at, start + at + size
        start += at + size


def _varint(content: bytes, position: int) -> tuple[int, int]:
    """A number in seven bits a byte, the lowest first, and the position after it."""
    value = 0
    for index, byte in enumerate(content[position : position + _LONGEST_VARINT]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise DecodeError("a number does not end")


def _encoded(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
