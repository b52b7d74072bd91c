"""Holds the op table's entries, and finds the torch functions that a name in the table means.

Entries are keyed by the functions themselves and by the dispatcher's qualified names, so a custom
op that happens to be called `to` does not get the entry of torch's `to`.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from modflow.tracing.ops.entry import Arguments, Op

ENTRIES: dict[Any, Op] = {}


def define(names: str, **facts: Any) -> None:
    """Give each of these ops an entry with the same facts, which are fields of `Op`.

    An entry vouches that the op writes to nothing and costs nothing beyond what is declared, and
    so sets `Op.is_vetted`. An entry with only `channels=` makes no such promise.

    Args:
        names: Op names, separated by spaces. `add` means every spelling: the function, method,
            operator, in-place form and dispatcher op. `Tensor.float` means that one object,
            `Tensor.data=` an attribute's setter, and `aten::index` a dispatcher op. A name in
            `linalg` or `special` means the function and its dispatcher op.
    """
    facts.setdefault("is_vetted", facts.keys() != {"channels"})
    entry = Op(**facts)
    for name in names.split():
        for key in _keys(name):
            if ENTRIES.setdefault(key, entry) is not entry:
                raise ValueError(f"{name} has two entries in the op table. Merge them into one.")


def always(arguments: Arguments) -> bool:
    """Return True: the condition for a fact that holds for every call of an op."""
    return True


def _keys(name: str) -> Iterator[Any]:
    """Yield the keys of `ENTRIES` that a name stands for in the installed version of torch."""
    if "::" in name:
        yield name
    elif "." in name:
        if name.startswith(("linalg.", "special.")):
            yield f"aten::{name.replace('.', '_')}"
        found: Any = torch
        for part in name.removeprefix("torch.").removesuffix("=").split("."):
            found = getattr(found, part, None)
        if found is not None:  # Older versions of torch lack some ops.
            yield (setattr, found) if name.endswith("=") else found
    else:
        yield from (f"aten::{name}", f"aten::{name}_")
        operators = (f"__{prefix}{name}__" for prefix in ("", "r", "i"))
        for spelling in (name, f"{name}_", *operators):
            # `getattr` would reach torch's own `__getattr__`, which imports modules and warns.
            holders = (vars(torch), vars(nn.functional), vars(nn.init), vars(operator))
            for found in (getattr(Tensor, spelling, None), *(h.get(spelling) for h in holders)):
                if found is not None and not isinstance(found, type | torch.dtype | list):
                    yield found
