"""Copies of modules that share their weights."""

from __future__ import annotations

import torch
from torch import nn

from modflow.tracing import torch_compat
from modflow.tracing.nested import LITERALS


def copy_layer(module: nn.Module) -> nn.Module:
    """A layer as it is now, on the same weights. The ops of its user's hooks are in the graph."""
    if isinstance(module, torch.jit.ScriptModule):
        return module
    copied = _copy_tree(module, {})
    for name in torch_compat.FORWARD_HOOKS:
        hooks = vars(copied)[name]
        for key, hook in list(hooks.items()):
            if not type(hook).__module__.startswith("torch.nn.utils"):  # weight norm, pruning
                del hooks[key]
    return copied


def has_other_settings(copied: nn.Module, module: nn.Module) -> bool:
    """Whether a plain attribute was set since the copy was made."""
    before = vars(copied)
    return any(
        before.get(name) is not value
        for name, value in vars(module).items()
        if type(value) in LITERALS or isinstance(value, torch.Tensor)
    )


def _copy_tree(module: nn.Module, copies: dict[int, nn.Module]) -> nn.Module:
    if id(module) not in copies:
        copied = copies[id(module)] = object.__new__(type(module))
        state = vars(copied)
        for name, value in vars(module).items():
            state[name] = value.copy() if isinstance(value, dict | list | set) else value
        if hasattr(forward := state.pop("forward", None), "__wrapped__"):
            forward = forward.__wrapped__
        is_own = getattr(forward, "__func__", None) is type(module).forward
        if forward is not None and not is_own:
            state["forward"] = forward
        for name, child in torch_compat.children(module):
            is_scripted = isinstance(child, torch.jit.ScriptModule)
            state[torch_compat.CHILDREN][name] = child if is_scripted else _copy_tree(child, copies)
    return copies[id(module)]
