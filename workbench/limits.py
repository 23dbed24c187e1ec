"""The sizes past which a run refuses to go on."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Pass as `limits=` to `run`, `debug` or `infer_dims` to move a limit. Passing one is a finding.

    tensor_bytes: the largest tensor that may be allocated.
    firings: how often one node of a loop may fire.
    """

    tensor_bytes: int = 4 * 2**30
    firings: int = 100_000


DEFAULT_LIMITS = Limits()
