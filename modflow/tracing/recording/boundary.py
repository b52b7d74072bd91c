"""The nodes for what goes into and comes out of a model or a layer.

Arguments and results come in any form: tensors, nested containers, dataclasses, a key-value cache.
Each tensor inside gets a node of its own. If an LSTM returns `(output, (h, c))`, its `call_module`
node is followed by three nodes that pick those tensors out.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx, nn

from modflow.tracing import nested, torch_compat
from modflow.tracing.facts import (
    BODY,
    BundleFacts,
    InputFacts,
    LayerFacts,
    ModuleCall,
    OutputFacts,
    facts_of,
)
from modflow.tracing.inputs.guesses import is_mask
from modflow.tracing.modules.calls import CallStack
from modflow.tracing.modules.sites import Sites
from modflow.tracing.modules.states import ModuleState
from modflow.tracing.recording.builder import GraphBuilder
from modflow.tracing.recording.dataflow import DATA, MASK, Dataflow, Value
from modflow.tracing.replay import Template, rebuild


class Boundary:
    """Turns nested arguments and results into nodes.

    Args:
        modules: The model's modules. A result that refers to one is copied without it.
        alias: The runner's function that makes a second tensor object on the same memory.
    """

    def __init__(
        self,
        builder: GraphBuilder,
        dataflow: Dataflow,
        sites: Sites,
        calls: CallStack,
        modules: Sequence[nn.Module],
        alias: Callable[[Any], Any],
    ) -> None:
        self._builder, self._dataflow, self._sites, self._calls = builder, dataflow, sites, calls
        self._modules, self._alias = modules, alias
        self._arguments: dict[int, tuple[Any, fx.Node]] = {}  # each with its placeholder, by id

    def add_input(self, name: str, given: Any) -> None:
        """Add the placeholder for one argument of the model, and a node for each tensor in it."""
        builder, dataflow, call = self._builder, self._dataflow, self._calls.current
        target = name if name.isidentifier() else "".join(filter(str.isalnum, f"arg{name}"))
        is_new_tensor = isinstance(given, nested.TENSORS) and dataflow.known(given) is None
        placeholder = builder.add(
            InputFacts(call, (), (dataflow.spec(given),), None, name)
            if is_new_tensor
            else BundleFacts(call, (), (), None),
            "placeholder",
            target,
            target,
        )
        if type(given) not in nested.LITERALS:
            self._arguments[id(given)] = given, placeholder
        for keys, tensor in nested.leaves(given):
            if dataflow.known(tensor) is None:
                node = placeholder
                if keys:
                    label = f"{name}.{nested.label(keys)}"
                    facts = InputFacts(call, (), (dataflow.spec(tensor),), None, label)
                    node = builder.pick(facts, placeholder, keys)
                dataflow.bind_input(tensor, node, MASK if is_mask(tensor) else DATA)

    def forget_inputs(self) -> None:
        """Let go of the model's arguments, so that they do not look like tensors that leaked."""
        self._arguments.clear()

    def add_output(self, result: Any) -> tuple[fx.Node, list[tuple[str, list[fx.Node]]]]:
        """Add the output node. Returns it, and the label and the nodes of each of the results."""
        builder = self._builder
        builder.line = None
        outputs = [
            (nested.label(keys), list(map(builder.node_of, tensors)))
            for keys, tensors in nested.results(result)
        ]
        reads = [node for _, nodes in outputs for node in nodes]
        specs = [facts_of(node).results[0] for node in reads]
        facts = OutputFacts(self._calls.current, reads, specs, None)
        args = (self.argument(result, is_final=True),)
        return builder.add(facts, "output", "output", "output", args), outputs

    def argument(self, value: Any, is_final: bool = False) -> Any:
        """Return a value as an argument of an fx node, with a node in the place of each tensor.

        Args:
            is_final: Whether nothing will change the value any more, as for the model's result.
                Only then can a mutable object be described by a copy.
        """
        kind = type(value)
        if kind in nested.LITERALS:
            return value
        if isinstance(value, nested.TENSORS):
            return self._builder.node_of(value)
        if kind is tuple or kind is list or kind is torch.Size:
            items = [self.argument(item, is_final) for item in value]
            return items if kind is list else tuple(items)
        if kind is dict and all(type(key) in (str, int) for key in value):
            return {key: self.argument(item, is_final) for key, item in value.items()}
        if kind is slice:
            return slice(*self.argument((value.start, value.stop, value.step)))
        if id(value) in self._arguments:
            return self._arguments[id(value)][1]
        return self._object(value, is_final)

    def start_layer(
        self, call: ModuleCall, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Open a layer's body. Returns the arguments for its node, as they are before it runs."""
        self._builder.line = call.source
        self._calls.current = call.parent or call  # Nodes for the arguments belong to the caller.
        fx_args = self.argument(args), self.argument(kwargs) if kwargs else {}
        self._calls.current = call
        self._builder.open_body()
        return fx_args

    def finish_layer(
        self,
        call: ModuleCall,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        result: Any,
        states: dict[int, ModuleState] | None,
    ) -> tuple[fx.Node, Any]:
        """Close a layer's body and add its node. Returns the node and the caller's result."""
        builder, dataflow = self._builder, self._dataflow
        body, builder.line = builder.body, call.source
        modified_arguments: set[int] = set()  # the ids of those that it wrote to and returns

        def as_own_result(tensor: Any) -> Any:
            # An argument that comes back unchanged gets a second tensor object. Otherwise the
            # other users of that argument would seem to be fed by this layer.
            value = dataflow.value(tensor)
            node = builder.node_of(tensor, value)
            if builder.is_from_outside(value):
                writes = value.memory.writes
                if writes and writes[-1].graph is body:
                    modified_arguments.add(id(tensor))
                else:
                    tensor = self._alias(tensor)
                    dataflow.bind(tensor, value.spec, node, value.depends, value)
            return tensor

        if isinstance(result, nested.TENSORS):
            result = as_own_result(result)
            leaves: list[tuple[nested.Keys, Any]] = [((), result)]
        else:
            result = nested.replace(result, as_own_result, keep_unchanged=True)
            leaves = list(nested.leaves(result))
        made: list[tuple[int, nested.Keys, Value, int]] = []
        returned: list[fx.Node] = []
        for slot, (keys, tensor) in enumerate(leaves):
            value = dataflow.value(tensor)
            node = value.node or value.memory.creator
            is_made_here = node is not None and node.graph is body
            if id(tensor) in modified_arguments or (
                is_made_here and not builder.is_from_outside(value)
            ):
                returned.append(builder.node_of(tensor, value))
                made.append((slot, keys, value, value.depends))
        results = BundleFacts(call, returned, (), call.source)
        builder.add(results, "output", "output", "output", (tuple(returned),))
        builder.close_body()

        facts = LayerFacts(call, (), call.results, call.source, states=states)
        layer = builder.add_layer(facts, args, kwargs)
        layer.meta[BODY] = body
        for (slot, keys, value, depends), inner in zip(made, returned, strict=True):
            if keys:
                picked = builder.alias_facts(layer, value.spec, slot)
                picked.made_by = inner
                value.rebind(builder.pick(picked, layer, keys), depends)
            else:
                facts.made_by = inner
                value.rebind(layer, depends)
        return layer, result

    def run_untraced(self, hook: Callable[..., Any], module: nn.Module, *given: Any) -> Any:
        """Run a hook that only makes a module's weights available, and keep its ops unrecorded.

        FSDP's hook may also cast the module's inputs. Each new tensor that it returns is therefore
        recorded as the one that it replaces.
        """
        dataflow = self._dataflow
        with torch_compat.no_function_modes():
            result = hook(module, *given)
            self._sites.note_weights(self._sites.last_used(module))
            olds, news = nested.tensors_in(given), nested.tensors_in(result)
            for old, new in zip(olds[::-1], news[::-1], strict=False):
                value = dataflow.known(old)
                if value and dataflow.known(new) is None:
                    node = self._builder.node_of(old, value)
                    dataflow.bind(new, dataflow.spec(new), node, value.depends)
            return result

    def _object(self, value: Any, is_final: bool) -> fx.Node:
        """Return a node that gives an object which fx cannot write as a literal."""
        builder, kind = self._builder, type(value).__name__
        tensors = nested.tensors_in(value)
        if not tensors:
            return builder.constant(value)
        if not is_final and nested.fields(value) is None:
            return builder.opaque((), (), f"it passes a layer a {kind}, which may change later")
        try:
            template = Template.of(value, tensors, self._modules)
        except Exception as error:
            return builder.opaque((), (), f"a {kind} cannot be copied ({error})")
        args = (builder.constant(template), *map(builder.node_of, tensors))
        facts = BundleFacts(self._calls.current, (), (), builder.line)
        return builder.add(facts, "call_function", rebuild, "rebuild", args)
