"""Builds the record's tables of modules, weights and buffers at the end of a run.

This happens before the model is restored, while lazy modules still have the shapes that they ran
with.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from torch import Tensor, fx, nn
from torch.nn.parameter import is_lazy

from modflow.record import Module, Weight, qualified_name
from modflow.tracing import torch_compat
from modflow.tracing.facts import StateFacts, WeightFacts, facts_of
from modflow.tracing.modules.sites import Site, Sites
from modflow.tracing.recording.dataflow import dtype_name
from modflow.tracing.torch_compat import storage_of

_PLAIN = (nn.Parameter, Tensor)
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")  # An address in a repr differs from run to run.


def tables(
    sites: Sites, attribute_nodes: Sequence[fx.Node]
) -> tuple[list[Module], list[Weight], list[Weight]]:
    """Return the tables of modules, weights and buffers.

    This also sets `row` in the facts of each weight or buffer among `attribute_nodes`.
    """
    weights, buffers = _WeightTable(), _WeightTable()
    class_names: Callable[[type], tuple[tuple[str, ...], int]] = cache(_class_names)
    wrapped_function: Callable[[type], str] = cache(_wrapped_function)
    modules = []
    for site in sites.all:
        module = site.module
        names: list[str] = []
        own_weights = weights.rows_of(getattr(module, torch_compat.PARAMETERS), site, names)
        own_buffers = buffers.rows_of(getattr(module, torch_compat.BUFFERS), site, names)
        classes, forward_class = class_names(site.cls)
        row = Module(
            site.path,
            classes,
            _config(module) or (wrapped_function(site.cls) if site.role == "leaf" else ""),
            site.role,
            site.parent.index if site.parent else None,
            sites.of_module[id(module)][0].index,
            own_weights,
            own_buffers,
            tuple(names),
            forward_class,
            tuple(sorted(getattr(module, torch_compat.UNSAVED_BUFFERS, ()))) if own_buffers else (),
        )
        modules.append(row)
    for facts in map(facts_of, attribute_nodes):
        if isinstance(facts, StateFacts):
            table, held = weights if isinstance(facts, WeightFacts) else buffers, facts.value
            holder, name = facts.holder or (None, "")
            # FSDP has replaced the parameter since it was read.
            if holder and id(held) not in table.positions:
                held = dict(torch_compat.parameters(holder.module)).get(name, held)
            facts.row = table.row(held, holder, name)
    return modules, weights.rows, buffers.rows


class _WeightTable:
    """Collects parameters or buffers, with one row for each tensor however many names it has."""

    def __init__(self) -> None:
        self.rows: list[Weight] = []
        self.positions: dict[int, int] = {}
        self._first_at: dict[Hashable, int] = {}  # The first row at each storage and offset.

    def rows_of(self, table: Any, site: Site, names: list[str]) -> tuple[int, ...]:
        """Return the rows for a module's dict of tensors, and add their names to `names`."""
        rows: tuple[int, ...] = ()
        for name, tensor in table.items():
            if tensor is not None:
                rows += (self.row(tensor, site, name),)
                names.append(name)
        return rows

    def row(self, tensor: Tensor, site: Site | None, name: str) -> int:
        """Return the row of a tensor, adding one under this module and name if it has none."""
        position = self.positions.get(id(tensor))
        if position is None:
            position = same = self.positions[id(tensor)] = len(self.rows)
            is_plain = type(tensor) in _PLAIN
            has_shape = is_plain or not is_lazy(tensor)
            shape, size = (tuple(tensor.shape), tensor.numel()) if has_shape else (None, 0)
            if size and is_plain and (storage := storage_of(tensor)) is not None:
                same = self._first_at.setdefault((storage, tensor.storage_offset()), position)
            path, dtype = site.join(name) if site else None, dtype_name(tensor.dtype)
            self.rows.append(Weight(path, size, tensor.requires_grad, shape, dtype, same))
        return position


def _class_names(cls: type) -> tuple[tuple[str, ...], int]:
    """Return the names of a class and its bases, and the index of the first with a `forward`."""
    bases = cls.__mro__[:-1]
    defining = next(at for at, base in enumerate(bases) if "forward" in vars(base))
    return tuple(map(qualified_name, bases)), defining


def _wrapped_function(cls: type[nn.Module]) -> str:
    """Return "name()" if a class was made by a decorator to wrap the function `name`, or ""."""
    if "<locals>" not in cls.__qualname__:
        return ""
    with suppress(TypeError, ValueError):
        held = inspect.getclosurevars(cls.forward).nonlocals.values()
        (function,) = filter(inspect.isfunction, held)
        return f"{function.__name__}()" if function.__name__.isidentifier() else ""
    return ""


def _config(module: nn.Module) -> str:
    """Return a module's `extra_repr`, without memory addresses."""
    if type(module).extra_repr is nn.Module.extra_repr:
        return ""
    try:
        text = str(type(module).extra_repr(module))
    except Exception:  # A broken `extra_repr` must not prevent the graph.
        return ""
    return _ADDRESS.sub("", text) if " at 0x" in text else text
