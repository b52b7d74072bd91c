"""Applying the channel rules to every op of a run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor, fx, nn

from modflow.editing import copying
from modflow.editing.pruning.numbers import Number, NumberedRun, map_numbers
from modflow.tracing import ops, torch_compat
from modflow.tracing.facts import (
    AliasFacts,
    Facts,
    InputFacts,
    LayerFacts,
    OpFacts,
    OutputFacts,
    StateFacts,
    TensorSpec,
    ValueReadFacts,
    WeightViewFacts,
    facts_of,
)
from modflow.tracing.inputs import example
from modflow.tracing.modules.sites import Site
from modflow.tracing.ops.channels import apply_rule
from modflow.tracing.ops.channels.moving import Axes
from modflow.tracing.ops.channels.system import Axis, AxisSystem, Dims


class Count(NamedTuple):
    """`number` must be `sign` times the size of `axes` together, plus `other`."""

    number: int
    axes: Sequence[Axis]
    sign: int
    other: int
    place: str


@dataclass
class Held:
    """A parameter or a buffer that the run uses."""

    tensor: Tensor
    axes: Axes
    site: Site
    name: str


class _Slot(int):
    """A whole number among an op's arguments, which knows its place there."""

    place: int


class Following:
    """Owns the axes of every tensor in a run, and what the ops demand of them and of numbers."""

    def __init__(self, numbered: NumberedRun, model: nn.Module) -> None:
        self.system, self.run, self._numbered = AxisSystem(), numbered.run, numbered
        self.held: dict[int, Held] = {}  # by the tensor's id, in the order of first use
        self.counts = [Count(a, (), 1, b, place) for a, b, place in numbered.equalities]
        self.results: dict[fx.Node, list[Axes]] = {}
        self.read: dict[fx.Node, list[Axis]] = {}  # by the ops that do a layer's work
        self.made: dict[fx.Node, list[Axis]] = {}
        self.inputs: dict[Axis, str] = {}
        self._own = {id(held) for _, _, held in copying.slots(model)}
        self._slotted = cache(_with_slots)
        for node in self.run.nodes:
            self.results[node] = self._follow(node, facts_of(node))
        self._pin_outputs(model)
        self._pin_shared_memory(model)

    def axes_of(self, node: fx.Node) -> Axes:
        return next(iter(self.results[node]), ())

    def _follow(self, node: fx.Node, facts: Facts) -> list[Axes]:
        system = self.system
        if isinstance(facts, OpFacts):
            return self._follow_op(node, facts)
        if isinstance(facts, StateFacts) and facts.holder and id(facts.value) in self._own:
            return [self._hold(facts.value, *facts.holder, facts.results[0])]
        if isinstance(facts, OutputFacts) or not facts.results:
            return []
        if facts.origin and not isinstance(facts, WeightViewFacts):
            origin, slot = facts.origin
            if self._fit(found := self.results[origin][slot : slot + 1], facts.results):
                return found
        elif isinstance(facts, LayerFacts):
            return []  # Each of its results has a node of its own.
        system.reason = f"a tensor in {facts.call.scope} is no parameter or buffer"
        if isinstance(facts, InputFacts):
            system.reason = f"they are the model's input {facts.name!r}"
        earlier = [facts.origin[0], *facts.reads] if facts.origin else facts.reads
        system.pin(*(axis for each in earlier for axes in self.results[each] for axis in axes))
        fixed = [system.fixed(spec.type.shape or ()) for spec in facts.results]
        if isinstance(facts, InputFacts):
            self.inputs |= dict.fromkeys(fixed[0], facts.name)
        return fixed

    def _hold(self, tensor: Tensor, site: Site, name: str, spec: TensorSpec) -> Axes:
        if id(tensor) not in self.held:
            axes = tuple(map(self.system.new, spec.type.shape or ()))
            self.held[id(tensor)] = Held(tensor, axes, site, name)
            is_plain = type(tensor) in (Tensor, nn.Parameter) and spec.stride is not None
            if (
                not is_plain
                or tensor.is_quantized
                or isinstance(site.module, torch.jit.ScriptModule)
            ):
                self.system.reason = f"{site.join(name)} is scripted, sparse, sharded or quantized"
                self.system.pin(*axes)
        return self.held[id(tensor)].axes

    def _follow_op(self, node: fx.Node, facts: OpFacts) -> list[Axes]:
        system, signature, op = self.system, facts.signature, facts.signature.op
        line = self._numbered.lines.get(node)
        place = f"{facts.call.scope} at {line}" if line else facts.call.scope
        system.reason = f"{op.name} pins them, in {place}"
        system.counts, system.read, system.made = [], [], []
        system.uses_indices = any(_is_later_result(user) and user.users for user in node.users)
        operands = [
            Dims(self.axes_of(operand), spec.type.shape or (), spec.dtype)
            for operand, spec in zip(facts.operands, facts.operand_specs, strict=True)
        ]
        numbers = self._numbered.numbers.get(node, [])
        results = (
            None
            if isinstance(facts, ValueReadFacts)
            else self._apply(signature, operands, facts.results)
        )
        counted = set()
        if results is None:
            if not (isinstance(facts, ValueReadFacts) and facts.is_check):
                system.pin(*(axis for operand in operands for axis in operand.axes))
            results = [system.fixed(spec.type.shape or ()) for spec in facts.results]
        else:
            for slot, axes, sign in system.counts:
                if slot != sign * sum(system.sizes[axis] for axis in axes):  # as in a clipped slice
                    system.pin(*axes)
                    continue
                is_known = type(slot) is _Slot and numbers
                counted.add(slot.place if is_known else None)
                number = numbers[slot.place] if is_known else int(slot)
                self.counts.append(Count(number, axes, sign, 0, place))
            if system.read or system.made:
                self.read[node], self.made[node] = system.read, system.made
        for at, number in enumerate(numbers):
            if type(number) is Number and at not in counted:
                self.counts.append(Count(number, (), 1, int(number), place))
        return results

    def _apply(
        self, signature: ops.Signature, operands: list[Dims], specs: Sequence[TensorSpec]
    ) -> list[Axes] | None:
        rule = signature.op.channels
        if (
            rule is None
            or signature.sizes
            or any(len(each.axes) != len(each.shape) for each in operands)
        ):
            return None
        arguments = self._slotted(signature).named(operands)
        if isinstance(arguments.pop("out", None), Dims):
            return None
        results = apply_rule(rule, self.system, [spec.type.shape for spec in specs], arguments)
        return results if results is not None and self._fit(results, specs) else None

    def _fit(self, results: list[Axes], specs: Sequence[TensorSpec]) -> bool:
        shapes = [tuple([self.system.sizes[axis] for axis in axes]) for axes in results]
        return shapes == [spec.type.shape for spec in specs]

    def _pin_outputs(self, model: nn.Module) -> None:
        """An object that the model takes back under the same name is its state, such as a cache."""
        taken = {parameter.name for parameter in example.parameters_of(model, None)}
        for label, nodes in self.run.outputs:
            if label not in taken or len(nodes) == 1:
                self.system.reason = "they are the model's output" + f" {label!r}" * bool(label)
                self.system.pin(*(axis for node in nodes for axis in self.axes_of(node)))

    def _pin_shared_memory(self, model: nn.Module) -> None:
        """Two tensors with the very same values in memory would be cut apart."""
        sharing = defaultdict(set)
        for _, _, each in copying.slots(model):
            if type(each) in (Tensor, nn.Parameter) and (storage := torch_compat.storage_of(each)):
                sharing[storage, each.storage_offset()].add(id(each))
        for keys in sharing.values():
            for held in (self.held[key] for key in keys if len(keys) > 1 and key in self.held):
                self.system.reason = f"{held.site.join(held.name)} shares another tensor's memory"
                self.system.pin(*held.axes)


def _is_later_result(node: fx.Node) -> bool:
    """Tell whether a node picks any result of an op but the first, as the indices of `max`."""
    facts = facts_of(node)
    return isinstance(facts, AliasFacts) and facts.slot > 0


def _with_slots(signature: ops.Signature) -> ops.Signature:
    places = count()

    def slot(number: int) -> _Slot:
        made = _Slot(number)
        made.place = next(places)
        return made

    return signature.with_arguments(lambda pattern: map_numbers(pattern, slot))
