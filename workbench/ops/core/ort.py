"""The one place where onnxruntime's sessions are built, and where its errors are put into words."""

import importlib.util
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from workbench.text import printable

NOT_INSTALLED = "it is not installed: pip install onnxruntime"

# "/src/file.cc:83 virtual Status onnxruntime::Class::Method(Graph&, ...) const", and the condition that failed.
_CPP_ORIGIN = re.compile(
    r"\S+\.(?:cc|h|cpp):\d+ .*?(?P<owner>\w+)(?:<[^()]*>)?::[\w~]+\((?:[^()]|\([^()]*\))*\)(?: const)?"
    r"(?: \[with [^\]]*\])? (?:.*? was false\. )?"
)
_NEW_OPSET = re.compile(r"Opset (\d+) is under development.*domain (\S+) is till opset (\d+)")
_FAILED_NODE = re.compile(r"Non-zero status code returned while running (\w+) node\. Name:'(.*?)' Status Message: ")


class Refused(Exception):
    """Another runtime cannot load or run a model. The text is the reason, as one clause."""


def has_onnxruntime() -> bool:
    return importlib.util.find_spec("onnxruntime") is not None


def open_session(
    model: bytes | str | os.PathLike[str],
    *,
    optimised: bool = False,
    small: bool = False,
    providers: Any = None,
    options: Mapping[str, Any] | None = None,
) -> Any:
    """A session, by default on the CPU. With `optimised` it is the one that a user gets by default, or by `options`.

    `small` is for one of many sessions: each would otherwise keep a pool of threads, and the most memory it ever used.
    """
    if not has_onnxruntime():
        raise Refused(NOT_INSTALLED)
    import onnxruntime

    settings = {**(options or {}), "log_severity_level": 4}
    if not optimised:
        settings["graph_optimization_level"] = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if small:
        settings |= {"intra_op_num_threads": 1, "enable_cpu_mem_arena": False}
    chosen = onnxruntime.SessionOptions()
    for key, value in settings.items():
        setattr(chosen, key, value)
    # Idle threads would keep their cores busy, which our own engine needs between two runs. No result depends on it.
    chosen.add_session_config_entry("session.intra_op.allow_spinning", "0")
    with refusing():
        return onnxruntime.InferenceSession(model, chosen, providers or ["CPUExecutionProvider"])


@contextmanager
def refusing() -> Iterator[None]:
    """Raises whatever onnxruntime raises as `Refused`. Its own errors share no base class."""
    try:
        yield
    except Refused:
        raise
    except Exception as error:
        raise Refused(plain_reason(str(error))) from error


def plain_reason(message: str) -> str:
    """An error of onnxruntime without its status code, file names and C++ signatures."""
    line = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", message.strip().partition("\n")[0])
    if opset := _NEW_OPSET.search(line):
        return f"it knows {opset[2]} up to opset {opset[3]}, and the model has opset {opset[1]}"
    line = re.sub(r"^(Load model from .*? failed: ?)?(Fatal error: |Exception during initialization: )?", "", line)
    line = _FAILED_NODE.sub(lambda node: f'its {node[1]} "{node[2]}" fails: '.replace(' ""', ""), line)
    line = _CPP_ORIGIN.sub(lambda at: f"its optimisation {at['owner']} fails: " * ("/optimizer/" in at[0]), line)
    return printable(line.strip().rstrip("."))
