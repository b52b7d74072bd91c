"""Overrides two things in torch that would make a trace wrong, and that no mode can handle.

- `isinstance(y, torch.FloatTensor)` is false for a meta tensor, and calls no op. A shape-only run
  would therefore take another branch than a real one.
- On CUDA, an RNN's `flatten_parameters()` takes the address of each weight and moves the weights to
  new memory. That changes no result, but a trace would see values leave torch, and could not undo
  the move.

The overrides are in force while any trace runs, and change nothing for other threads.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn

from modflow.tracing import torch_compat
from modflow.undo import SharedChange, UndoLog


def _is_of_legacy_type(check: Callable[[type, Any], bool], cls: type, instance: Any) -> bool:
    """Answer `isinstance(instance, cls)` for a class such as `torch.cuda.FloatTensor`.

    For a meta tensor the answer comes from `type()`. The tracer sees that op, and names the device
    that the tensor stands for.
    """
    if type(instance) in (Tensor, nn.Parameter) and torch_compat.is_thread_traced():
        with torch_compat.no_function_modes():
            is_meta = instance.is_meta and instance.layout is torch.strided
        if is_meta:
            return bool(instance.type() == f"{cls.__module__}.{cls.__name__}")
    return check(cls, instance)


def _install(log: UndoLog) -> None:
    flatten = nn.RNNBase.flatten_parameters

    @wraps(flatten)
    def flatten_unless_traced(self: nn.RNNBase) -> None:
        if not torch_compat.is_thread_traced():
            flatten(self)

    set_flatten = partial(setattr, nn.RNNBase, "flatten_parameters")
    log.add(partial(set_flatten, flatten))
    set_flatten(flatten_unless_traced)
    torch_compat.wrap_legacy_type_check(_is_of_legacy_type, log)


torch_overrides = SharedChange(_install)
