"""Models whose weights accelerate keeps elsewhere, and fetches for each call."""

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
    """`loaders` gives the values of each weight that is on `meta`, by its id."""

    loaders: dict[int, Callable[[], Tensor]] = field(default_factory=dict)
    devices: list[torch.device] = field(default_factory=list)  # where the hooks run modules


def is_offloaded(modules: list[nn.Module]) -> bool:
    return any(getattr(hook, "offload", False) for module in modules for hook in _hooks(module))


def remove_hooks(modules: list[nn.Module], log: UndoLog) -> Offloaded:
    """Have the model run as it would without offloading, until `log` runs.

    The hooks would put their copying into the graph, and give each call weights of its own.
    """
    found, first_with = Offloaded(), dict[Hashable, Tensor]()
    hooked = [(module, hooks) for module in modules if (hooks := _hooks(module))]
    for module, hooks in hooked:
        _replace(vars(module), "forward", vars(module)["_old_forward"], log)
        for hook in hooks:
            with suppress(TypeError, RuntimeError):  # it has none
                found.devices.append(torch_compat.with_index(hook.execution_device))
            for table, name, path in _offloaded_slots(module, hook):
                held, load = table[name], partial(_load, hook, path)
                if not isinstance(held, nn.Parameter):  # it is small, and code may read its values
                    _replace(table, name, load().clone(), log)
                    continue
                first = first_with.setdefault(_identity(hook.weights_map, path) or id(held), held)
                _replace(table, name, first, log)
                found.loaders[id(first)] = load
    for module in modules if found.loaders else ():
        _tie_as_declared(module, log)
    return found


def _hooks(module: nn.Module) -> list[Any]:
    """accelerate's hooks on a module, if all that they do is to move tensors."""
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
    if getattr(hook, "offload", False):
        parts = nn.Module.named_modules(module) if hook.place_submodules else [("", module)]
        for prefix, part in parts:
            for table, name, held in torch_compat.own_slots(part):
                if held.is_meta:
                    yield table, name, f"{prefix}.{name}".lstrip(".")


def _load(hook: Any, path: str) -> Tensor:
    return hook.weights_map[path].detach().to(hook.execution_device)  # type: ignore[no-any-return]


def _identity(weights: Any, path: str) -> Hashable | None:
    """Equal for tied weights, which offloading has parted. Nothing is read from a disk for it."""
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
    """On a disk, tied weights are two files. A transformers model says which they are."""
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
