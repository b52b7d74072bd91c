"""Prepares a model whose weights accelerate has offloaded to the CPU or to disk.

Such a model keeps its weights on `meta`, and hooks load them for each call. For a trace the hooks
are removed, and ties between weights are restored. A real run then loads each weight for the op
that needs it; see `runners/offloaded.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from modflow.tracing import torch_compat
from modflow.undo import UndoLog

_MOVING_HOOKS = ("AlignDevicesHook", "CpuOffload")


@dataclass
class Offloaded:
    """Where to get a model's offloaded weights. It is empty for a model without such hooks.

    `loaders` maps the id of each weight on `meta` to a function that returns its values.
    """

    loaders: dict[int, Callable[[], Tensor]] = field(default_factory=dict)
    devices: list[torch.device] = field(default_factory=list)  # where the hooks run modules


def is_offloaded(modules: list[nn.Module]) -> bool:
    """Tell whether accelerate offloads the weights of any of these modules."""
    return any(
        getattr(hook, "offload", False) for module in modules for hook in _moving_hooks(module)
    )


def remove_hooks(modules: list[nn.Module], log: UndoLog) -> Offloaded:
    """Remove accelerate's hooks until `log` is undone, and return how to load the weights.

    The hooks would add their copying to the graph, and would make new weight tensors for each call.
    """
    found, first_by_key = Offloaded(), dict[Hashable, Tensor]()
    hooked = [(module, hooks) for module in modules if (hooks := _moving_hooks(module))]
    for module, hooks in hooked:
        _replace(vars(module), "forward", vars(module)["_old_forward"], log)
        for hook in hooks:
            with suppress(TypeError, RuntimeError):  # The hook has no single execution device.
                found.devices.append(torch_compat.with_index(hook.execution_device))
            for table, name, path in _offloaded_slots(module, hook):
                held, load = table[name], partial(_load, hook, path)
                # A buffer is loaded now: it is small, and the model may read its values.
                if not isinstance(held, nn.Parameter):
                    _replace(table, name, load().clone(), log)
                    continue
                first = first_by_key.setdefault(_tie_key(hook.weights_map, path) or id(held), held)
                _replace(table, name, first, log)
                found.loaders[id(first)] = load
    for module in modules if found.loaders else ():
        _tie_as_declared(module, log)
    return found


def _moving_hooks(module: nn.Module) -> list[Any]:
    """Return accelerate's hooks on a module, or `[]` if any does more than move tensors."""
    hook = vars(module).get("_hf_hook")
    if hook is None or "_old_forward" not in vars(module):
        return []
    hooks, pending = [], [hook]
    while pending:
        inner = getattr(hook := pending.pop(), "hooks", None)
        hooks += [hook] if inner is None else []
        pending += inner or ()
    return hooks if all(type(each).__name__ in _MOVING_HOOKS for each in hooks) else []


def _offloaded_slots(module: nn.Module, hook: Any) -> Iterator[tuple[Any, str, str]]:
    """Yield the table, the name and the key in `hook.weights_map` of each offloaded tensor."""
    if getattr(hook, "offload", False):
        parts = nn.Module.named_modules(module) if hook.place_submodules else [("", module)]
        for prefix, part in parts:
            for table, name, held in torch_compat.own_slots(part):
                if held.is_meta:
                    yield table, name, f"{prefix}.{name}".lstrip(".")


def _load(hook: Any, path: str) -> Tensor:
    return hook.weights_map[path].detach().to(hook.execution_device)  # type: ignore[no-any-return]


def _tie_key(weights: Any, path: str) -> Hashable | None:
    """Return a key that is equal for weights that were tied before offloading, or else None.

    The key is the weight's address in memory or its entry in a file. Nothing is read from disk.
    """
    while hasattr(weights, "prefix"):
        weights, path = weights.dataset, weights.prefix + path
    held = getattr(weights, "state_dict", weights).get(path)
    if held is not None:
        return (held.data_ptr(), held.shape) if held.numel() else None
    entry = weights.index.get(path, {})
    return entry.get("safetensors_file") and (
        entry["safetensors_file"],
        entry.get("weight_name", path),
    )


def _tie_as_declared(module: Any, log: UndoLog) -> None:
    """Tie the weights that a transformers model declares as tied, until `log` is undone.

    Offloading to disk can write them to separate files, so that `_tie_key` cannot tell.
    """
    ties = vars(module).get("all_tied_weights_keys") or {}
    pairs = []
    for target, source in ties.items():
        with suppress(AttributeError):
            holder, _, name = target.rpartition(".")
            pairs.append((module.get_submodule(holder), name, module.get_parameter(source)))
    if not ties and getattr(vars(module).get("config"), "tie_word_embeddings", False):
        with suppress(AttributeError, NotImplementedError):  # before transformers 5
            pairs.append(
                (module.get_output_embeddings(), "weight", module.get_input_embeddings().weight)
            )
    for holder, name, source in pairs:
        table = getattr(holder, torch_compat.PARAMETERS, {})
        if table.get(name) is not None and table[name].shape == source.shape:
            _replace(table, name, source, log)


def _replace(table: dict[str, Any], name: str, value: Any, log: UndoLog) -> None:
    log.add(partial(table.__setitem__, name, table[name]))
    table[name] = value
