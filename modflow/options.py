"""Define and validate the options that the API and the command share.

Options are checked before tracing starts, so that a typo does not cost a run of the model.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Set
from dataclasses import dataclass, fields
from typing import Any

from modflow.errors import LimitError, ModflowError, check_choice

FOLDS = ("exact", "joins", "merge", "none")
RUNS = ("auto", "real", "shapes", "symbolic")
MODES = ("eval", "train", None)
LAYER_POLICIES = ("stateful", "leaf")
MEASURES = ("params", "macs", "bytes")
IGNORABLE = ("batch", "dtype", "trainable", "names")
STYLES = ("flow", "tree", "modules")


def is_count(value: object, least: int = 0) -> bool:
    """Return whether `value` is an integer of at least `least`. A bool does not count."""
    return isinstance(value, int) and not isinstance(value, bool) and value >= least


def check_flag(option: str, value: object) -> None:
    """Raise an error that names `option` unless `value` is True or False."""
    if not isinstance(value, bool):
        raise ModflowError(f"{option} must be True or False, not {value!r}.")


@dataclass(frozen=True)
class ViewOptions:
    """The validated options that select one view of a trace. `LayerGraph.view` explains them."""

    depth: int | str | None = None
    fold: str = "exact"
    reduce: bool = True
    roll: bool = False
    open: Collection[str] = ()

    def __post_init__(self) -> None:
        if self.depth not in (None, "auto") and not is_count(self.depth):
            raise ModflowError(
                "depth must be a whole number from 0, 'auto', or None for no limit, "
                f"not {self.depth!r}."
            )
        names = (
            [self.open] if isinstance(self.open, str) else () if self.open is None else self.open
        )
        if not isinstance(names, Collection) or not all(isinstance(name, str) for name in names):
            raise ModflowError(
                f"open takes a list of paths, globs or class names of modules, not {self.open!r}."
            )
        object.__setattr__(self, "open", tuple(sorted(names) if isinstance(names, Set) else names))
        check_choice("fold", self.fold, FOLDS)
        check_flag("reduce", self.reduce)
        check_flag("roll", self.roll)


@dataclass(frozen=True)
class Limits:
    """Limits on work and memory, which turn a hang or a crash into a `LimitError`."""

    ops: int | None = None  # Ops in one run. With None, `ops_for` chooses.
    input_bytes: int = 2**31  # The size of generated inputs.
    edges: int = 2_000_000  # Edges in an unreduced view, or rewired edges in a diff.
    growth_bytes: int = 2**28  # The size of a tensor that `forward` keeps growing.

    @classmethod
    def parse(cls, limits: Mapping[str, Any] | None, base: Limits | None = None) -> Limits:
        """Return `base`, or the defaults, with the user's `limits=` validated and applied."""
        if not isinstance(limits, Mapping | None):
            raise ModflowError(
                f"limits must be a mapping such as {{'ops': 10**7}}, not {limits!r}."
            )
        values = dict(vars(base or cls()))
        for name, value in (limits or {}).items():
            check_choice("A key of limits", name, [field.name for field in fields(cls)])
            values[name] = int(value) if isinstance(value, float) and value.is_integer() else value
            if not is_count(values[name], 1):
                raise ModflowError(
                    f"limits[{name!r}] must be a whole number from 1, not {value!r}."
                )
        return cls(**values)

    def ops_for(self, modules: int) -> int:
        """Return the most ops that a model with this many modules may run.

        The default grows with the model, so that it stops endless loops but not deep models.
        """
        return self.ops or 250_000 + 20 * modules


def over_limit(name: str, cause: str, enough: int) -> LimitError:
    """Return the error for the limit `name`: `cause`, then how to raise the limit to `enough`."""
    return LimitError(
        f"{cause} To raise the limit, pass limits={{{name!r}: {enough:_}}} "
        f"(in the shell, --limit {name}={enough})."
    )
