"""Tensors of text."""

from collections.abc import Sequence
from decimal import Decimal

import numpy as np

from workbench.graph.dtypes import Array, DType, is_float
from workbench.ops.core.call import Call, Mismatch
from workbench.ops.core.layouts import check_choice
from workbench.ops.core.registry import define
from workbench.text import shape_text


def parsed(texts: Array, dtype: DType) -> Array:
    if is_float(dtype):
        return np.array([float(text) for text in texts.flat]).reshape(texts.shape)
    wholes = [int(Decimal(text)) % 2**64 for text in texts.flat]  # "100.5" gives 100, and no digit is lost.
    return np.array(wholes, np.uint64).view(np.int64).reshape(texts.shape)


def printed(x: Array) -> Array:
    """ONNX names no number of digits. These are onnxruntime's."""
    if not is_float(x.dtype):
        return np.array([str(int(number)) for number in x.flat], object).reshape(x.shape)
    texts = [f"{float(number):.8g}".replace("nan", "NaN").replace("inf", "INF") for number in x.flat]
    return np.array(texts, object).reshape(x.shape)


def _recased(text: str, action: str) -> str:
    """Letter for letter, as in onnxruntime: "ß" has no capital."""
    change = {"LOWER": str.lower, "UPPER": str.upper}.get(action, str)
    return "".join(new if len(new := change(letter)) == 1 else letter for letter in text)


def _normalise(
    x: Array,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    stopwords: Sequence[str] = (),
    locale: str = "",
) -> Array:
    compared_as = "NONE" if is_case_sensitive else "LOWER"
    dropped = {_recased(word, compared_as) for word in stopwords}
    kept = [_recased(text, case_change_action) for text in x.flat if _recased(text, compared_as) not in dropped]
    return np.array(kept or [""], object).reshape(*x.shape[:-1], -1)


def _check_normaliser(call: Call) -> None:
    check_choice(call, "case_change_action", "NONE", "LOWER", "UPPER")
    if call.sizes()[:-1] not in ((), (1,)):
        raise Mismatch(f"it takes one row of texts, not {shape_text(call.shape())}", call.whole(0))


def _has_own_capitals(call: Call) -> str | None:
    return "it has no Turkic capitals" if call.argument("locale", "").startswith(("tr", "az")) else None


define("StringNormalizer", "data", _normalise, any_dtype=True, check=_check_normaliser, supports=_has_own_capitals)
