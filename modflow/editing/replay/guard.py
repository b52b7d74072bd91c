"""Telling whether a call would take the way that the trace took."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from modflow.editing.replay import program
from modflow.tracing import nested, torch_compat
from modflow.tracing.facts import RunFacts, facts_of
from modflow.tracing.inputs.example import Example, Generated

_DEPTH = 8


@dataclass(frozen=True)
class Conditions:
    """What a call has that Python code can see without reading a tensor's values."""

    arguments: tuple[Any, ...]
    shapes: tuple[Any, ...]
    autocast: tuple[Any, ...]

    @classmethod
    def of(cls, arguments: Mapping[str, Any], device: torch.device | None = None) -> Conditions:
        shapes: list[Any] = []
        described = tuple(_describe(item, shapes, device, _DEPTH) for item in arguments.values())
        return cls(described, tuple(shapes), torch_compat.autocast_state())


@dataclass(eq=False)
class Guard:
    """Built from a trace. `obstacle` says why its graph holds for no call for certain."""

    conditions: Conditions
    is_symbolic: bool
    reads_sizes: bool
    steers_gradients: bool
    switches_autocast: bool
    obstacle: str | None
    placeholders: list[str]
    checks: list[program.Instruction]  # they compute the values that Python read
    answers: dict[str, Any]

    @classmethod
    def of(cls, run: RunFacts, conditions: Conditions) -> Guard:
        unrecorded, graph = run.unrecorded, run.nodes[-1].graph
        nodes = [node for node in run.nodes if node.graph is graph]
        reads_sizes = unrecorded.reads_sizes or any(
            facts.role in ("op", "layer") and len(facts.results) > 1
            for facts in map(facts_of, nodes)
        )
        escapes = [node for node in run.nodes if _steers(node)]
        outer = [node for node in escapes if node.graph is graph]
        checks = _needed_for(outer)
        obstacle = None
        if unrecorded.has_state:
            obstacle = "the model keeps a state in Python"
        elif unrecorded.switches_autocast:
            obstacle = "the model switches autocast"
        elif checks is None:
            obstacle = "the model reads values that it has computed"
        elif reads_sizes and (unrecorded.sizes_from_values or len(outer) < len(escapes)):
            obstacle = "the model reads sizes that may depend on values"
        return cls(
            conditions,
            run.runner == "symbolic",
            reads_sizes,
            unrecorded.steers_gradients,
            unrecorded.switches_autocast,
            obstacle,
            [node.name for node in nodes if node.op == "placeholder"],
            program.flatten(node for node in nodes if node in (checks or ())),
            {node.name: facts_of(node).held for node in outer},
        )

    def plainly_allows(self, args: tuple[Any, ...]) -> bool:
        """A stricter test than `objection`, which `torch.compile` can follow without a break."""
        traced = self.conditions
        if self.obstacle or self.answers or self.steers_gradients or traced.autocast:
            return False
        if len(args) != len(traced.arguments) or not all(isinstance(x, Tensor) for x in args):
            return False
        described = tuple([("tensor", x.dim(), x.dtype, x.device, x.layout) for x in args])
        is_same_size = (
            not self.reads_sizes or tuple([tuple(x.shape) for x in args]) == traced.shapes
        )
        return self.is_symbolic or (described == traced.arguments and is_same_size)

    def objection(self, arguments: Mapping[str, Any]) -> str | None:
        """Why the graph's values may not be the model's, if they may not."""
        if self.obstacle:
            return self.obstacle
        now, traced = Conditions.of(arguments), self.conditions
        if self.is_symbolic:
            pairs = zip(now.arguments, traced.arguments, strict=True)
            is_same = all(new == old or old[0] == "tensor" for new, old in pairs)
            return None if is_same else "an argument is not as it was in the trace"
        if now.arguments != traced.arguments or now.autocast != traced.autocast:
            return "an argument, a dtype or a device is not as it was in the trace"
        if self.reads_sizes and now.shapes != traced.shapes:
            return "a size is not as it was in the trace"
        values = dict(zip(self.placeholders, arguments.values(), strict=True))
        try:
            program.run(self.checks, values)
        except Exception:  # a later check may make sense only if an earlier one holds
            return "the model reads a value that is not as it was in the trace"
        is_same = all(values[name] == answer for name, answer in self.answers.items())
        return None if is_same else "the model reads a value that is not as it was in the trace"


def traced_conditions(example: Example) -> Conditions:
    return Conditions.of(example.named, example.device)


def _steers(node: fx.Node) -> bool:
    facts = facts_of(node)
    return facts.role == "escape" and not facts.is_check


def _needed_for(escapes: list[fx.Node]) -> set[fx.Node] | None:
    """The ops that lead to these, if they can run ahead: with no weight, write or chance."""
    found, pending = set(escapes), list(escapes)
    while pending:
        facts = facts_of(node := pending.pop())
        signature = facts.signature
        if node.op in ("call_module", "get_attr") or facts.role == "hidden":
            return None
        if signature and (signature.written or signature.draws):
            return None
        if facts.role == "escape" and facts.held is None:
            return None
        earlier = {*node.all_input_nodes, *facts.reads} - found
        found |= earlier
        pending += earlier
    return {node for node in found if node.op != "placeholder"}


def _describe(value: Any, shapes: list[Any], device: torch.device | None, depth: int) -> Any:
    """A value that is equal for arguments that differ only in the sizes and values of tensors."""
    kind = type(value)
    if kind in nested.LITERALS:
        return kind.__name__, value
    if isinstance(value, Generated):
        shapes.append(value.shape)
        return "tensor", len(value.shape), value.dtypes[0], device, torch.strided
    if isinstance(value, Tensor):
        shapes.append(None if value.is_nested else tuple(value.shape))
        return "tensor", value.dim(), value.dtype, value.device, value.layout
    if isinstance(value, np.ndarray | np.generic):
        return "array", value.shape, str(value.dtype), value.tobytes()
    parts = nested.fields(value)
    if parts is None and not callable(value):
        parts = [(("attr", name), item) for name, item in nested.attributes(value).items()] or None
    if parts is None or not depth:
        return "object", _Unequal()
    described = [(key, _describe(part, shapes, device, depth - 1)) for key, part in parts]
    return kind.__qualname__, tuple(described)


class _Unequal:
    """For an object that cannot be looked into."""
