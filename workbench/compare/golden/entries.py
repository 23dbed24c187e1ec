"""The layout of a golden file, which docs/golden-format.md describes. Files exist, so version 1 never changes."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError
from workbench.graph.dtypes import Array
from workbench.text import names, quoted
from workbench.training.optimizers import SGD, Adam, Optimizer

SETTINGS = "workbench_golden"
VERSION = 1

_OPTIMIZERS: Mapping[str, type[Optimizer]] = {"sgd": SGD, "adam": Adam}
_KEY = re.compile(r"([0-9]{1,9})/(?:(input|output|gradient|weight)/(.+)|loss)", re.DOTALL)


@dataclass
class Iteration:
    """`parts`: input, output, gradient or weight → name → array."""

    parts: dict[str, dict[str, Array]] = field(
        default_factory=lambda: {"input": {}, "output": {}, "gradient": {}, "weight": {}}
    )
    loss: Array | None = None


@dataclass
class Golden:
    optimizer: Optimizer
    loss: str | None
    trained: list[str] | None
    initial: dict[str, Array] = field(default_factory=dict)
    iterations: list[Iteration] = field(default_factory=list)


def settings_array(optimizer: Optimizer, loss: str, trained: tuple[str, ...]) -> Array:
    name = next(name for name, kind in _OPTIMIZERS.items() if isinstance(optimizer, kind))
    values = {each.name: np.asarray(getattr(optimizer, each.name), float).tolist() for each in fields(optimizer)}
    return np.array(
        json.dumps({"version": VERSION, "optimizer": {"name": name, **values}, "loss": loss, "trained": trained})
    )


def looks_golden(arrays: Mapping[str, Any]) -> bool:
    """Also true of one whose writer forgot the settings, or that lost them with its end, so that this is told."""
    return SETTINGS in arrays or (
        bool(arrays) and all(_KEY.fullmatch(key) or key.startswith("initial/") for key in arrays)
    )


def parse_golden(arrays: Mapping[str, Any], title: str) -> Golden:
    try:
        golden = _settings(arrays)
    except (ValueError, TypeError, RecursionError, WorkbenchError) as error:
        raise WorkbenchError(f"Cannot use {title} as a golden file: {str(error).rstrip('.')}.") from error
    iterations: dict[int, Iteration] = {}
    for key, array in arrays.items():
        if key != SETTINGS and not isinstance(array, np.ndarray):
            raise WorkbenchError(f"Cannot use {title} as a golden file: {quoted(key)} is no array.")
        if key.startswith("initial/"):
            golden.initial[key.removeprefix("initial/")] = array
        elif found := _KEY.fullmatch(key):
            iteration = iterations.setdefault(int(found[1]), Iteration())
            if found[2]:
                iteration.parts[found[2]][found[3]] = array
            elif array.size == 1 and array.dtype.kind not in "OUS":
                iteration.loss = array
            else:
                raise WorkbenchError(f"Cannot use {title} as a golden file: {quoted(key)} must be one number.")
        elif key != SETTINGS:
            raise WorkbenchError(
                f"Cannot use {title} as a golden file: it has the key {quoted(key)}. Keys are initial/NAME, N/loss, "
                "and N/PART/NAME, where N is the iteration and PART is input, output, gradient or weight."
            )
    if (gap := next(n for n in range(len(iterations) + 1) if n not in iterations)) < max(len(iterations), 1):
        raise WorkbenchError(
            f"Cannot use {title} as a golden file: it has nothing for iteration {gap}. They count from 0, without gaps."
        )
    golden.iterations = [iterations[number] for number in range(len(iterations))]
    return golden


def _settings(arrays: Mapping[str, Any]) -> Golden:
    if SETTINGS not in arrays:
        raise ValueError(f'it has no key "{SETTINGS}", with the version and the optimizer. Its end may be lost')
    stored = np.asarray(arrays[SETTINGS])
    is_bytes = stored.dtype.kind in "iu" and stored.itemsize == 1
    text: Any = stored.tobytes() if is_bytes else stored.item() if stored.size == 1 else stored
    try:
        settings = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
    except (json.JSONDecodeError, TypeError) as error:
        raise ValueError(f'"{SETTINGS}" must hold JSON text ({error})') from error
    if not isinstance(settings, dict) or type(version := settings.pop("version", None)) is not int or version < 1:
        raise ValueError(f'"{SETTINGS}" must be a JSON object with a whole number as its "version"')
    if version > VERSION:
        raise ValueError(f"it is of version {version}, and this release reads up to {VERSION}. Upgrade Workbench")
    given, loss, trained = (settings.pop(key, None) for key in ("optimizer", "loss", "trained"))
    if settings:
        raise ValueError(f"its settings have {names(settings)}, and version {version} has no such thing")
    if not isinstance(loss, str | None) or not (
        trained is None or (isinstance(trained, list) and all(isinstance(name, str) for name in trained))
    ):
        raise ValueError('its "loss" must be a name, and "trained" a list of names')
    if not isinstance(given, dict) or (kind := _OPTIMIZERS.get(str(given.pop("name", "")).lower())) is None:
        raise ValueError('its "optimizer" must be an object whose "name" is "sgd" or "adam"')
    known = [each.name for each in fields(kind)]
    if "lr" not in given or not given.keys() <= set(known):
        raise ValueError(f'its optimizer needs "lr", may have {names(known[1:])}, and has {names(given) or "none"}')
    return Golden(kind(**given), loss, trained)
