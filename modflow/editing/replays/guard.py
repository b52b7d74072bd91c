"""Telling whether a call would take the way that the trace took."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, fx

from modflow.editing.replays import program
from modflow.saved import Saved
from modflow.tracing import nested, torch_compat
from modflow.tracing.dependencies import controls_a_branch, requirements, upstream
from modflow.tracing.facts import (
    AttributeFacts,
    Facts,
    LayerFacts,
    OpaqueFacts,
    OpFacts,
    RunFacts,
    ValueReadFacts,
    facts_of,
)
from modflow.tracing.inputs.example import Example, Generated

_DEPTH = 8


@dataclass(frozen=True)
class Conditions(Saved):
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
class Guard(Saved):
    """Built from a trace. `obstacle` says why its graph holds for no call for certain."""

    conditions: Conditions
    is_symbolic: bool
    reads_sizes: bool
    controls_gradients: bool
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
            type(facts) in (OpFacts, LayerFacts) and len(facts.results) > 1
            for facts in map(facts_of, nodes)
        )
        escapes = [node for node in run.nodes if controls_a_branch(facts_of(node))]
        outer = [node for node in escapes if node.graph is graph]
        checks = _needed_for(outer, graph)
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
            unrecorded.controls_gradients,
            unrecorded.switches_autocast,
            obstacle,
            [node.name for node in nodes if node.op == "placeholder"],
            program.flatten(node for node in nodes if node in (checks or ())),
            {node.name: cast(ValueReadFacts, facts_of(node)).answer for node in outer},
        )

    def plainly_allows(self, args: tuple[Any, ...]) -> bool:
        """A stricter test than `objection`, which `torch.compile` can follow without a break."""
        traced = self.conditions
        if self.obstacle or self.answers or self.controls_gradients or traced.autocast:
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


def _needed_for(reads: list[fx.Node], graph: fx.Graph) -> set[fx.Node] | None:
    """Return the nodes that compute these value reads, or None if they cannot run ahead of time."""
    found = upstream(reads, requirements)
    if all(node.graph is graph and _can_run_ahead(facts_of(node)) for node in found):
        return {node for node in found if node.op != "placeholder"}
    return None


def _can_run_ahead(facts: Facts) -> bool:
    """Tell whether a node uses no layer or weight, and can run twice without a side effect."""
    if isinstance(facts, ValueReadFacts) and facts.answer is None:
        return False
    if isinstance(facts, OpFacts):
        return not (facts.signature.written or facts.signature.draws)
    return not isinstance(facts, LayerFacts | AttributeFacts | OpaqueFacts)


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
        return "object", Unequal()
    described = [(key, _describe(part, shapes, device, depth - 1)) for key, part in parts]
    return kind.__qualname__, tuple(described)


class Unequal(Saved):
    """For an object that cannot be looked into."""
