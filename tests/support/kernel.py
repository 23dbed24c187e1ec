"""A real kernel with no page, as nbclient has."""

import os
from contextlib import contextmanager

from jupyter_client.manager import start_new_kernel

from tests.support.jupyterlab import REPOSITORY


class Kernel:
    def __init__(self, manager, client):
        self.manager, self.client = manager, client

    def send(self, code, **metadata):
        """`metadata` is what a page sends with a cell, such as its cellId."""
        content = {"code": code, "silent": False, "store_history": True, "stop_on_error": True}
        self.client.shell_channel.send(
            message := self.client.session.msg("execute_request", content, metadata=metadata)
        )
        return message["header"]["msg_id"]

    def outputs(self, request):
        """Yields them as they come, until the kernel is done with the request."""
        while True:
            message = self.client.get_iopub_msg(timeout=300)
            if message["parent_header"].get("msg_id") == request:
                if message["content"].get("execution_state") == "idle":
                    return
                yield message["content"]

    def run(self, code, **metadata):
        """Gives what it prints."""
        outputs = list(self.outputs(self.send(code, **metadata)))
        assert not [output["traceback"] for output in outputs if "traceback" in output]
        return "".join(output.get("text", "") for output in outputs).strip()


@contextmanager
def kernel():
    manager, client = start_new_kernel(env={**os.environ, "PYTHONPATH": str(REPOSITORY)}, cwd=REPOSITORY)
    try:
        yield Kernel(manager, client)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
