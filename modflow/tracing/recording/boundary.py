"""The nodes for what goes into and comes out of a model or a layer, whatever its form."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx, nn

from modflow.tracing import nested
from modflow.tracing.facts import BODY, Facts, ModuleCall, facts_of
from modflow.tracing.inputs.guesses import is_mask
from modflow.tracing.recording.builder import GraphBuilder
from modflow.tracing.recording.dataflow import DATA, MASK, Dataflow, Value
from modflow.tracing.replay import Template, rebuild


class Boundary:
    """Turns nested arguments and results into nodes. It owns the placeholders of input objects."""

    def __init__(
        self,
        builder: GraphBuilder,
        dataflow: Dataflow,
        modules: Sequence[nn.Module],
        alias: Callable[[Any], Any],
    ) -> None:
        self._builder, self._dataflow, self._modules, self._alias = (
            builder,
            dataflow,
            modules,
            alias,
        )
        self._given: dict[int, tuple[Any, fx.Node]] = {}

    def add_input(self, name: str, given: Any) -> None:
        """Add a placeholder, and an input node for each tensor in the argument."""
        builder, dataflow = self._builder, self._dataflow
        target = name if name.isidentifier() else "".join(filter(str.isalnum, f"arg{name}"))
        placeholder = builder.add(builder.facts("alias"), "placeholder", target, target)
        if type(given) not in nested.LITERALS:
            self._given[id(given)] = given, placeholder
        for keys, tensor in nested.leaves(given):
            if dataflow.known(tensor) is None:
                spec = dataflow.spec(tensor)
                node = builder.pick(placeholder, keys, spec) if keys else placeholder
                facts = facts_of(node)
                facts.role, facts.results, facts.reads = "input", (spec,), ()
                facts.name = f"{name}.{nested.label(keys)}" if keys else name
                dataflow.bind_input(tensor, node, MASK if is_mask(tensor) else DATA)

    def forget_inputs(self) -> None:
        self._given.clear()

    def add_output(self, result: Any) -> tuple[fx.Node, list[tuple[str, list[fx.Node]]]]:
        """The output node, and the label and the nodes of each of the model's results."""
        outputs = [
            (nested.label(keys), list(map(self.source, held)))
            for keys, held in nested.results(result)
        ]
        reads = [node for _, nodes in outputs for node in nodes]
        facts = self._builder.facts("output", reads, [facts_of(node).results[0] for node in reads])
        facts.operands, facts.operand_specs = reads, facts.results
        args = (self.argument(result, is_final=True),)
        return self._builder.add(facts, "output", "output", "output", args), outputs

    def source(self, tensor: Any) -> fx.Node:
        return self._builder.source(tensor, self._dataflow.value(tensor))

    def argument(self, value: Any, is_final: bool = False) -> Any:
        """A value as fx spells it. An object that `is_final` will not be changed any more."""
        kind = type(value)
        if kind in nested.LITERALS:
            return value
        if isinstance(value, nested.TENSORS):
            return self.source(value)
        if kind is tuple or kind is list or kind is torch.Size:
            items = [self.argument(item, is_final) for item in value]
            return items if kind is list else tuple(items)
        if kind is dict and all(type(key) in (str, int) for key in value):
            return {key: self.argument(item, is_final) for key, item in value.items()}
        if kind is slice:
            return slice(*self.argument((value.start, value.stop, value.step)))
        if id(value) in self._given:
            return self._given[id(value)][1]
        return self._object(value, is_final)

    def finish_layer(
        self, call: ModuleCall, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
    ) -> tuple[fx.Node, Any]:
        """Close a layer's body and add its node. Returns that, and the result for the caller."""
        builder, dataflow = self._builder, self._dataflow
        body = builder.body
        passed_on: dict[int, Value] = {}

        def own(tensor: Any) -> Any:
            """An argument that comes back gets a second identity; its other users are not fed."""
            value = dataflow.value(tensor)
            node = builder.source(tensor, value)
            if builder.is_from_outside(value):
                writes = value.memory.writes
                if not writes or writes[-1].graph is not body:
                    tensor = self._alias(tensor)
                    dataflow.bind(tensor, value.spec, node, value.depends, value)
                else:
                    passed_on[id(tensor)] = value
            return tensor

        if isinstance(result, nested.TENSORS):
            result = own(result)
            leaves: list[tuple[nested.Keys, Any]] = [((), result)]
        else:
            result = nested.replace(result, own, keep_unchanged=True)
            leaves = list(nested.leaves(result))
        made, returned = [], []
        for slot, (keys, tensor) in enumerate(leaves):
            value = dataflow.value(tensor)
            node = value.node or value.memory.creator
            is_made_here = node is not None and node.graph is body
            if id(tensor) in passed_on or (is_made_here and not builder.is_from_outside(value)):
                returned.append(builder.source(tensor, value))
                made.append((slot, keys, value, value.depends))
        facts = builder.facts("alias", returned)
        builder.add(facts, "output", "output", "output", (tuple(returned),))
        builder.close_body()

        facts = Facts("layer", call, (), call.results, operand_specs=call.inputs)
        layer = builder.add_layer(facts, args, kwargs)
        layer.meta[BODY] = body
        for (slot, keys, value, depends), inner in zip(made, returned, strict=True):
            node = builder.pick(layer, keys, value.spec, slot) if keys else layer
            facts_of(node).made_by = inner
            builder.rebind(value, node, depends)
        return layer, result

    def _object(self, value: Any, is_final: bool) -> fx.Node:
        builder, kind = self._builder, type(value).__name__
        held = nested.tensors_in(value)
        if not held:
            return builder.constant(value)
        if not is_final and nested.fields(value) is None:
            return builder.hidden((), (), f"it passes a layer a {kind}, which may change later")
        try:
            template = Template.of(value, held, self._modules)
        except Exception as error:
            return builder.hidden((), (), f"a {kind} cannot be copied ({error})")
        args = (builder.constant(template), *map(self.source, held))
        return builder.add(builder.facts("alias"), "call_function", rebuild, "rebuild", args)
