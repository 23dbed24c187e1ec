"""Telling what kind of file something is. Only its first bytes are looked at."""

import codecs
import re

HEAD_BYTES = 512
LFS_POINTER = b"version https://git-lfs"
_EXPORT = "export it to ONNX first"


def is_model(head: bytes) -> bool:
    """Its ir_version, and then a field that a model has. A tensor's .pb starts with the same byte."""
    return bool(re.match(rb'\x08.[\x12\x1a"(2:B]', head, re.DOTALL))


def is_trace(head: bytes) -> bool:
    return head.startswith(b"PK") and b"trace.json" in head


def what_it_is(content: bytes) -> str:
    """For a message about a file that is not what was asked for."""
    head = content[:HEAD_BYTES]
    if not head:
        return "it is empty"
    if head.startswith(LFS_POINTER):
        return "it is a Git LFS pointer, so fetch the real file with `git lfs pull`"
    if head.startswith(b"PK"):
        if b"data.pkl" in head:
            return f"it is a PyTorch checkpoint, so {_EXPORT}"
        if is_trace(head):
            return "it is a saved trace, so open it with wb.open_trace"
        return "it is a NumPy .npz of tensors" if b".npy" in head else "it is a zip archive"
    if head[0] == 0x80 and head[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05"):
        return f"it is a Python pickle, such as an old PyTorch checkpoint, so {_EXPORT}"
    if head.startswith(b"\x93NUMPY"):
        return "it is a NumPy array"
    if head[8:10] == b'{"':
        return "it is a safetensors file, which holds weights and no graph"
    if re.match(rb'[\s<{"]*ir_?[vV]ersion', head):
        return "it is a model written as text, so open it with wb.load(onnx.load(path))"
    if head.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"<"):
        return "it is a web page, so download the raw file"
    if head[4:8] == b"TFL3":
        return f"it is a TensorFlow Lite model, so {_EXPORT}"
    if head[4:8] == b"ORTM":
        return "it is in onnxruntime's own .ort format, so open the .onnx file that it was made from"
    if head.startswith(b"\x89HDF"):
        return f"it is an HDF5 file, such as a Keras model, so {_EXPORT}"
    if head.startswith(b"GGUF"):
        return "it is a GGUF file, which holds weights and no graph"
    if head.startswith(b"\x1f\x8b"):
        return "it is compressed with gzip, so unpack it"
    if head[:1] == b"\n" and b"Placeholder" in head:
        return f"it is a TensorFlow model, so {_EXPORT}"
    if head[257:262] == b"ustar":
        return "it is a tar archive, so unpack it"
    if head[0] == 0x08:
        return "it starts like one, but is cut short or damaged"
    return "it is in some other format"
