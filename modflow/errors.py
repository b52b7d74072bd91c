"""The errors modflow raises, and the wording they share."""

from __future__ import annotations

import difflib
import importlib
from collections.abc import Collection, Iterable
from types import ModuleType
from typing import Any

PARTIAL_HINT = "The graph so far is in error.partial"


class ModflowError(Exception):
    """Base of every error that modflow raises."""


class TraceError(ModflowError):
    """The model's `forward` could not be followed to its end.

    `partial` is the `LayerGraph` of what ran until then, and `__cause__` the model's exception.
    """

    partial: Any = None


class LimitError(TraceError):
    """A stated limit was reached; `limits=` raises it."""


def suggestion(word: object, known: Iterable[str]) -> str:
    """A sentence offering the names nearest to a mistyped one, or nothing."""
    by_lower = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(str(word).lower(), by_lower, n=3, cutoff=0.55)
    if not nearest:
        return ""
    return f" Did you mean {' or '.join(repr(by_lower[name]) for name in nearest)}?"


def check_choice(option: str, value: object, choices: Collection[str | None]) -> None:
    if not isinstance(value, str | None) or value not in choices:
        hint = suggestion(value, (choice for choice in choices if choice))
        listed = ", ".join(map(repr, choices))
        raise ModflowError(f"{option} must be one of {listed}, not {value!r}.{hint}")


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to get it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ModflowError(
            f"{purpose} needs the {extra!r} extra ({error}). "
            f"In a checkout of modflow, run: pip install '.[{extra}]'"
        ) from error
