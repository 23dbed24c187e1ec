"""The frames of helper functions, kept in the stack traces of an export. PyTorch keeps only those named `forward`."""

import os
import site
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import StackSummary
from typing import Any


@contextmanager
def keeping_helpers(torch: Any) -> Iterator[None]:
    """PyTorch has no setting for this. One whose tracer lacks the private method is left as it is."""
    tracer = torch.fx.proxy.TracerBase
    if (original := getattr(tracer, "_filter_traceback_frames", None)) is None:
        yield
        return
    pytorch = torch.__path__[0] + os.sep
    installed = sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()
    libraries = pytorch, "<string>", "<frozen", *installed

    def with_helpers(self: Any, stack: StackSummary) -> StackSummary:
        frames = original(self, stack)
        forwards = [index for index, frame in enumerate(stack) if frame.name == "forward"]
        if not forwards:
            return StackSummary.from_list(frames)
        # The call of a library such as einops says more than its insides, unless the model is that library's own.
        models = {stack[index].filename for index in forwards if not stack[index].filename.startswith(pytorch)}
        return StackSummary.from_list(
            [
                frame
                for frame in stack[forwards[0] :]
                if frame in frames or frame.filename in models or not frame.filename.startswith(libraries)
            ]
        )

    tracer._filter_traceback_frames = with_helpers
    try:
        yield
    finally:
        tracer._filter_traceback_frames = original
