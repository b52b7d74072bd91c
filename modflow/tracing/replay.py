"""The fx level of a trace, and running it again."""

from __future__ import annotations

import copy
import keyword
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn

from modflow.errors import ModflowError
from modflow.tracing import private


class Trace:
    """What `modflow.trace` returns.

    `graph` is a `torch.fx.Graph`. The `meta` of each node has `path`, `scope`, `nn_module_stack`,
    `in_shapes` and `out_shapes`. `notes` and `run` are as in a `LayerGraph`.
    """

    def __init__(
        self,
        graph: fx.Graph,
        notes: list[str],
        run: str,
        targets: dict[str, Any],
        unreplayable: str | None,
    ) -> None:
        self.graph, self.notes, self.run = graph, notes, run
        self._targets, self._unreplayable = targets, unreplayable

    def graph_module(self) -> fx.GraphModule:
        """A module that repeats the traced run. It shares the model's weights and buffers.

        It takes the arguments that the model was given, and keeps every branch, size and Python
        value of that run.
        """
        if self._unreplayable:
            raise ModflowError(
                f"This trace cannot be replayed: {self._unreplayable}. Its graph is still right."
            )
        graph = fx.Graph()
        graph.output(graph.graph_copy(self.graph, {}))
        names = _safe_names(self._targets)
        for node in graph.nodes:
            if node.op in ("get_attr", "call_module"):
                node.target = names[node.target]
        held = {names[target]: value for target, value in self._targets.items()}
        return fx.GraphModule(held, graph)


@dataclass(eq=False)
class Template:
    """An object that fx cannot spell, with the tensors that it held."""

    value: Any
    tensors: list[Any]


def rebuild(template: Template, *tensors: Any) -> Any:
    swaps = {id(old): new for old, new in zip(template.tensors, tensors, strict=True)}
    return copy.deepcopy(template.value, swaps)


def after_writes(tensor: Any) -> Any:
    """Marks a tensor whose memory has been written to since it was made."""
    return tensor


def detached_copy(module: nn.Module) -> nn.Module:
    """A layer as it ran, on the same weights. The ops of its user's hooks are in the graph."""
    if isinstance(module, torch.jit.ScriptModule):
        return module
    copied = _copy_tree(module, {})
    for name in private.FORWARD_HOOKS:
        hooks = vars(copied)[name]
        for key, hook in list(hooks.items()):
            if not type(hook).__module__.startswith("torch.nn.utils"):  # weight norm, pruning
                del hooks[key]
    return copied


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
        for name, child in private.children(module):
            is_scripted = isinstance(child, torch.jit.ScriptModule)
            state[private.CHILDREN][name] = child if is_scripted else _copy_tree(child, copies)
    return copies[id(module)]


def _safe_names(targets: Iterable[str]) -> dict[str, str]:
    """fx writes targets into source code, where a keyword or a quote would break."""
    reserved = {*dir(fx.GraphModule), *vars(nn.Module()), "meta"}
    names = {}
    for position, target in enumerate(targets):
        is_safe = all(
            (part.isidentifier() or part.isdecimal())
            and not keyword.iskeyword(part)
            and not part.startswith("__")
            and part not in reserved
            for part in target.split(".")
        )
        names[target] = target if is_safe else f"_{position}_{re.sub(r'[^a-zA-Z0-9]', '_', target)}"
    return names
