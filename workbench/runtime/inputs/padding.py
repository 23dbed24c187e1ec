"""Which positions of a batch of sequences are padding, by the mask among its inputs."""

from typing import Any

import numpy as np

from workbench.graph.dtypes import Array

# Other names go either way: PyTorch's `padding_mask` has 1 for padding, and that of Keras has 1 for a token.
_TOKEN_BY_NAME = {"attention_mask": 1, "input_mask": 1, "key_padding_mask": 0}


def padding_by(name: str, mask: Any) -> Array | None:
    """True at the padding, if this input is a mask of batch × tokens that surely hides the start or the end of a row.

    A wrong guess would leave out the real tokens. So where the name does not say which value marks a token, a row that
    has only one value must.
    """
    label = name.lower()
    if "mask" not in label or getattr(mask, "ndim", 0) != 2 or not np.isin(mask, (0, 1)).all():
        return None
    changes = np.diff(mask != 0).sum(1)
    if not changes.any() or changes.max() > 1:
        return None
    token = {value for part, value in _TOKEN_BY_NAME.items() if part in label} or set(mask[changes == 0, 0].tolist())
    return np.asarray(mask != token.pop()) if len(token) == 1 else None
