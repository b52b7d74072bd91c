"""Define the exceptions that modflow raises, and helpers that word common error messages."""

from __future__ import annotations

import difflib
import importlib
from collections.abc import Collection, Iterable
from types import ModuleType
from typing import Any

PARTIAL_HINT = "The graph so far is in error.partial"


class ModflowError(Exception):
    """The base class of every error that modflow raises."""


class TraceError(ModflowError):
    """The model's `forward` could not be traced to its end.

    `partial` is the `LayerGraph` of the layers that ran until then. If the model raised an
    exception, that exception is the `__cause__`.
    """

    partial: Any = None


class LimitError(TraceError):
    """A limit on work or memory was reached. The message says how to raise it with `limits=`."""


class NeedsWeightsError(ModflowError):
    """The answer depends on masks or indices that a weightless model has no values for."""


def suggestion(word: object, known: Iterable[str]) -> str:
    """Return " Did you mean ...?" with up to three `known` names that are close to `word`.

    The sentence begins with a space, so that it can be appended to a message. The result is empty
    if no name is close.
    """
    by_lower = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(str(word).lower(), by_lower, n=3, cutoff=0.55)
    if not nearest:
        return ""
    return f" Did you mean {' or '.join(repr(by_lower[name]) for name in nearest)}?"


def check_choice(option: str, value: object, choices: Collection[str | None]) -> None:
    """Raise an error that names `option` and lists `choices`, unless `value` is one of them."""
    if not isinstance(value, str | None) or value not in choices:
        hint = suggestion(value, (choice for choice in choices if choice))
        listed = ", ".join(map(repr, choices))
        raise ModflowError(f"{option} must be one of {listed}, not {value!r}.{hint}")


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import and return an optional dependency, or raise an error that says how to install it.

    Args:
        extra: The extra of modflow that provides the module.
        purpose: The feature that needs the module. It is the subject of the error message.
    """
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ModflowError(
            f"{purpose} needs the {extra!r} extra ({error}). "
            f"In a checkout of modflow, run: pip install '.[{extra}]'"
        ) from error
