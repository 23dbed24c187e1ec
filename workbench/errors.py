"""What Workbench raises and warns with."""


class WorkbenchError(Exception):
    """A wrong call, an unreadable file, or a request for a value that was never computed.

    A fault in the model is never raised: it becomes a finding on the trace.
    """


class WorkbenchWarning(UserWarning):
    """Issued outside a notebook when a run is not ok, so that a script cannot miss it."""
