"""A second Python process for other runtimes, so that a crash in one of them does not end the user's kernel.

The pools of `multiprocessing` would run the user's script again as they start. This process is started on first use,
and ends when its pipe closes.
"""

import atexit
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from workbench.ops.core.ort import Refused, refusing
from workbench.tuning import reuse_freed_memory

_lock = threading.Lock()
_children: dict[int, subprocess.Popen[bytes]] = {}  # By the id of the parent, as a fork must not share the pipes.


def in_child(function: Callable[..., Any], *arguments: Any) -> Any:
    """The result of a module's function. Whatever it raises, and a crash, is raised as Refused."""
    with _lock:
        child = _children.get(os.getpid())
        if child is None or child.poll() is not None:
            stop()
            child = _children[os.getpid()] = _start()
        assert child.stdin and child.stdout
        try:
            pickle.dump((function, arguments), child.stdin, protocol=5)
            child.stdin.flush()
            result = pickle.load(child.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            code = child.wait()
            stop()
            raise Refused(f"it crashes ({signal.strsignal(-code) if code < 0 else f'exit status {code}'})") from None
        except BaseException:  # After an interrupt, its answer would be taken for that of the next call.
            stop()
            raise
    if isinstance(result, Refused):
        raise result
    return result


@atexit.register
def stop() -> None:
    if child := _children.pop(os.getpid(), None):
        with suppress(OSError), child:
            child.kill()


def _start() -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
    )


def serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Runtimes print.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # An interrupt is for the parent to act on.
    reuse_freed_memory()
    with suppress(ImportError, AttributeError, OSError):  # Where a pipe can be widened, tensors pass twice as fast.
        import fcntl

        fcntl.fcntl(answers, fcntl.F_SETPIPE_SZ, 2**20)
    while True:  # Until the pipe closes, which raises.
        function, arguments = pickle.load(sys.stdin.buffer)
        try:
            with refusing():
                result = function(*arguments)
        except Refused as refused:
            result = refused
        pickle.dump(result, answers, protocol=5)
        answers.flush()
        del arguments, result
