"""Finds the caches of tensors that a model's own `train` and `eval` empty.

    def train(self, mode=True):
        self.bias_cache = {}
        ...

While such a cache is full, a trace does not show the weights from which it was computed. A part
needs them all the same, in order to train them and to load them from a checkpoint.
"""

from __future__ import annotations

import copy
from typing import Any

from torch import nn

from modflow.editing.dry_runs import dry_run
from modflow.tracing import nested, torch_compat
from modflow.tracing.modules import prepare
from modflow.tracing.modules.layers import walk
from modflow.tracing.modules.snapshot import Snapshot
from modflow.undo import UndoLog

_TABLES = (torch_compat.CHILDREN, torch_compat.PARAMETERS, torch_compat.BUFFERS)


def full_caches(model: nn.Module) -> dict[int, dict[str, Any]]:
    """Return, by a module's id, the names of its full caches with their values once emptied."""
    modules = list(walk(model))
    if not any(prepare.overrides_train(type(each)) for each in modules):
        return {}
    held = [
        (module, name)
        for module in modules
        for name, value in vars(module).items()
        if name not in _TABLES and _has_tensors(value)
    ]

    def after_switching(log: UndoLog) -> dict[int, dict[str, Any]]:
        for mode in ("train", "eval"):
            prepare.set_mode(modules, mode, Snapshot(log))
        found: dict[int, dict[str, Any]] = {}
        for module, name in held:
            if name in vars(module) and not _has_tensors(value := vars(module)[name]):
                found.setdefault(id(module), {})[name] = copy.copy(value)
        return found

    return dry_run(model, after_switching) if held else {}


def _has_tensors(value: Any) -> bool:
    return bool(nested.tensors_in(value, objects=False))
