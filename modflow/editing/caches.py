"""Finds the caches of tensors that a model's own `train` empties.

    def train(self, mode=True):
        self.bias_cache = {}
        ...

While such a cache is full, a trace does not show the weights from which it was computed. A part
needs them all the same, in order to train them and to load them from a checkpoint.
"""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

from torch import Tensor, nn

from modflow.editing.copying import ModelCopier
from modflow.editing.dry_runs import dry_run
from modflow.editing.methods import assigned_in, code_behind
from modflow.editing.parts.needs import Needs
from modflow.tracing import nested
from modflow.tracing.facts import ConstantFacts, facts_of
from modflow.tracing.modules import prepare
from modflow.tracing.modules.layers import walk
from modflow.tracing.modules.snapshot import Snapshot
from modflow.undo import UndoLog


class Cache(NamedTuple):
    """An attribute of a module in the model's copy, which `train()` empties."""

    module: nn.Module
    name: str
    emptied: Any  # its value after `train()`, or None if it is deleted
    is_filled_by_eval: bool  # and not by `forward`


def full_caches(model: nn.Module, copier: ModelCopier, needs: Needs) -> list[Cache]:
    """Return the caches from which a part's outputs were computed in the trace of `model`."""
    read = {id(x.value) for x in map(facts_of, needs.nodes) if isinstance(x, ConstantFacts)}
    held = [
        (copier.copy_of(module), name, isinstance(value, Tensor))
        for module in (walk(model) if read else ())
        for name, value in vars(module).items()
        if not read.isdisjoint(map(id, _tensors_in(value)))
    ]
    modules = list(walk(copier.copy_of(model)))
    if not (held and any(prepare.overrides_train(type(each)) for each in modules)):
        return []

    def search(log: UndoLog) -> list[Cache]:
        prepare.set_mode(modules, "train", Snapshot(log))
        values = (vars(module).get(name) for module, name, _ in held)
        in_train = [each if isinstance(each, Tensor) else copy.copy(each) for each in values]
        prepare.set_mode(modules, "eval", Snapshot(log))
        found = []
        for (module, name, is_a_tensor), emptied in zip(held, in_train, strict=True):
            by_eval = bool(_tensors_in(vars(module).get(name)))
            # A tensor that nothing makes again is no cache, but was set by the user.
            by_forward = not is_a_tensor or name in assigned_in(
                code_behind(type(module), ["forward"])
            )
            if not _tensors_in(emptied) and (by_eval or by_forward):
                found.append(Cache(module, name, emptied, by_eval))
        return found

    return dry_run(copier.copy_of(model), search)


def _tensors_in(value: Any) -> list[Tensor]:
    is_plain = isinstance(value, Tensor | dict | list | tuple)
    return nested.tensors_in(value, objects=False) if is_plain else []
