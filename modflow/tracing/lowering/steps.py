"""Builds the record's `steps`: the layers and the ops between them, from which views are made.

Most fx nodes map directly: an input, a layer or an op becomes a step, and an alias stands for the
steps behind it. The hard part is a layer's weight that is used without calling the layer. A
language model with a tied head does this:

    h = self.norm(self.emb(ids))
    return h @ self.emb.weight.T

The graph should show a second use of `emb`. So the nodes are visited in order, and each gets a
`_Flow` that says what it carries: results of steps, and *pending* weights. `emb.weight` is pending,
and stays so through `.T`, which gets no step. At `@` it meets an *activation*, a value that comes
from an input or a layer. That op becomes a *functional call* of `emb`, so the steps are:

    <input:ids> -> emb -> norm -> emb:2 -> <output>

If the op uses the weight as data, as in `h + self.pos.weight`, the functional call has no inputs
and feeds the op instead. A parameter that no layer or leaf holds becomes a "parameter" step.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from torch import fx

from modflow.record import Call, Ids, Result, Step, call_name
from modflow.record.constants import is_constant
from modflow.tracing.facts import (
    BODY,
    KEY,
    AliasFacts,
    Facts,
    InputFacts,
    LayerFacts,
    ModuleCall,
    OpFacts,
    OutputFacts,
    RunFacts,
    TensorSpec,
    WeightFacts,
    dtypes_of,
    facts_of,
    shapes_of,
)
from modflow.tracing.recording.source_lines import SourceLine


@dataclass(slots=True)
class _Flow:
    """What an fx node carries, in terms of steps. See the module's docstring."""

    results: dict[Result, None]  # An ordered set of the step results that reach the node.
    # The weights that have not met an activation yet, by the index of their layer.
    pending: dict[int, set[int]]
    folded: tuple[int, ...] = ()  # The weights of leaves that are not layers. They go to the op.
    is_activation: bool = False


_NO_FLOW = _Flow({}, {})


def _activation(results: dict[Result, None]) -> _Flow:
    return _Flow(results, {}, (), True)


class StepLowering:
    """Builds the record's `calls` and `steps` from a run's nodes.

    `step_of` maps each fx node that became a step, or part of one, to the index of that step.
    """

    def __init__(self, run: RunFacts) -> None:
        self.calls = list(map(_unnamed_call, run.calls))
        self.steps: list[Step] = []
        self.step_of: dict[fx.Node, int] = {}
        self._run, self._modules = run, run.modules
        self._ids = Ids(module.path for module in run.modules if module.path)
        self._flow_of: dict[fx.Node, _Flow] = {}
        self._of_body: dict[fx.Graph, _Flow] = {}
        self._parameter_steps: dict[int, int] = {}  # By weight, for those that no layer holds.
        self._constants: set[int] = set()
        self._data_calls: dict[tuple[int, ...], Result] = {}
        self._weight_specs: dict[int, TensorSpec] = {}
        for call in run.calls:
            if call.site.role != "layer":
                self._name_call(call.index)

    def add_all(self, nodes: Iterable[fx.Node]) -> None:
        """Add the steps for the outer graph's nodes, given in execution order.

        Weights and aliases are skipped here. They are resolved when another node first reads them.
        """
        for node in nodes:
            facts: Facts = node.meta[KEY]
            if type(facts) is OpFacts:
                self._flow_of[node] = self._add_op(node, facts)
            elif type(facts) is LayerFacts:
                self._flow_of[node] = self._add_layer(node, facts)
            elif type(facts) is InputFacts:
                self._flow_of[node] = self._add_input(node, facts)
            elif type(facts) is OutputFacts and self._run.failure is None:
                self._add_outputs(facts.call)

    def _name_call(self, index: int) -> str:
        """Give a call its id, such as "fc" or "fc:2", and return that id."""
        call = self.calls[index]
        module = self._modules[call.module]
        name = module.path or call_name(module.path, module.type)
        call.id, call.number = self._ids.next(name, is_path=bool(module.path))
        return call.id

    def _add(self, step: Step, node: fx.Node | None = None) -> dict[Result, None]:
        """Append a step, and return its first result in the form of `_Flow.results`."""
        index = len(self.steps)
        self.steps.append(step)
        if node is not None:
            self.step_of[node] = index
        return {(index, 0): None}

    def _gather(self, nodes: Collection[fx.Node], reader: ModuleCall) -> _Flow:
        """Return the merged flow of these nodes, which are read during the call `reader`."""
        merged = None
        for node in nodes:
            part = self._flow_of.get(node) or self._resolve(node, reader)
            if len(nodes) == 1 and not part.pending:
                return part  # Most nodes read one other, and no caller changes such a result.
            merged = merged or _Flow({}, {})
            merged.results.update(part.results)
            merged.is_activation |= part.is_activation
            merged.folded += part.folded
            for layer, weights in part.pending.items():
                merged.pending.setdefault(layer, set()).update(weights)
        return merged or _Flow({}, {})

    def _resolve(self, node: fx.Node, reader: ModuleCall) -> _Flow:
        """Return the flow of a node that is not a step: a weight, an alias or a body's node."""
        if node.graph in self._of_body:
            return self._of_body[node.graph]
        # This uses a stack and not recursion, because a tensor that is written to in a loop has a
        # long chain of aliases.
        pending = [node]
        while pending:
            facts: Facts = pending[-1].meta[KEY]
            passes_on = facts.origin is not None and type(facts) is not LayerFacts
            earlier = [each for each in facts.reads if passes_on and self._is_unresolved(each)]
            if earlier:
                pending += reversed(earlier)
                continue
            flow = _NO_FLOW
            if type(facts) is WeightFacts:
                flow = self._read_weight(pending[-1], facts, reader)
            elif passes_on:
                flow = self._gather(facts.reads, reader)
                if type(facts) is AliasFacts and facts.slot:
                    results = {(step, facts.slot): None for step, _ in flow.results}
                    flow = replace(flow, results=results)
            self._flow_of[pending.pop()] = flow
        return self._flow_of[node]

    def _is_unresolved(self, node: fx.Node) -> bool:
        return node not in self._flow_of and node.graph not in self._of_body

    def _add_input(self, node: fx.Node, facts: InputFacts) -> _Flow:
        name = self._ids.next(f"<input:{facts.name}>")[0]
        step = _step("input", name, 0, (), (), facts.results)
        step.floating = facts.results[0].is_floating
        return _activation(self._add(step, node))

    def _read_weight(self, node: fx.Node, facts: WeightFacts, reader: ModuleCall) -> _Flow:
        """Return the flow of a parameter, which depends on the module that holds it.

        A layer's weight is pending. The weight of a leaf that is not a layer goes to the op that
        reads it. Any other parameter, including the model's own, gets a "parameter" step.
        """
        index, (site, name) = facts.row, facts.holder or (None, "")
        if site and site.layer and site.layer.index:
            (self._weight_specs[index],) = facts.results
            return _Flow({}, {site.layer.index: {index}})
        if site and site.role == "leaf" and site.index:
            return _Flow({}, {}, (index,))
        if index not in self._parameter_steps:
            self._parameter_steps[index] = len(self.steps)
            path = site.join(name) if site else None
            node_id = self._ids.next(path or "<parameter>", is_path=bool(path))[0]
            step = _step("parameter", node_id, reader.index, (), (), facts.results)
            # A symbolic run makes a parameter's node before any code uses it.
            first_use = facts if facts.source else facts_of(next(iter(node.users), node))
            step.weights, step.source = (index,), _text(first_use.source)
            self._add(step, node)
        return _Flow({(self._parameter_steps[index], 0): None}, {})

    def _add_layer(self, node: fx.Node, facts: Facts) -> _Flow:
        """Add the step for a layer's call, and return its flow."""
        call, body = facts.call, node.meta.get(BODY)
        flow = self._gather(facts.reads if body is None else _reads_from_outside(body, call), call)
        inputs = tuple(flow.results)
        if flow.pending:
            # A hook such as weight norm's reads the layer's own weights outside its body. Those are
            # not a second use of the layer.
            own = self._modules[call.site.index].same
            others = {k: v for k, v in flow.pending.items() if self._modules[k].same != own}
            inputs += tuple(
                self._weights_as_data(others, call.parent.index if call.parent else 0, facts.source)
            )
        lowered = self.calls[call.index]
        step = Step("layer", self._name_call(call.index), call.index, inputs)
        step.in_shapes, step.out_shapes = lowered.in_shapes, lowered.out_shapes
        step.out_dtypes, step.source = lowered.out_dtypes, lowered.source
        flow = _activation(self._add(step, node))
        if body is not None:
            kept = {(len(self.steps) - 1, step.kept_slot): None}
            self._of_body[body] = _activation(kept)
        return flow

    def _add_op(self, node: fx.Node, facts: OpFacts) -> _Flow:
        """Add the steps for an op between layers, and return its flow.

        An op without pending weights is one step. With them, it either prepares a weight, completes
        the previous functional call, uses the weights as data, or is a functional call itself.
        """
        signature, caller = facts.signature, facts.call.index
        flow = self._gather(facts.reads, facts.call)
        inputs = tuple(flow.results)
        if not flow.pending:
            if is_constant("op", [step for step, _ in inputs], self._constants):
                self._constants.add(len(self.steps))
        elif not flow.is_activation:
            # Preparing a weight, as pruning does with its mask, is part of the layer's call.
            flow.results = {item: None for item in inputs if item[0] not in self._constants}
            return flow
        elif self._completes_call(flow.pending, inputs, facts):
            self.step_of[node] = len(self.steps) - 1
            return _activation(flow.results)
        elif signature.op.mixes_data:
            inputs += tuple(self._weights_as_data(flow.pending, caller, facts.source))
        else:
            given = [n for n in facts.reads if self._gather((n,), facts.call).is_activation]
            specs = [spec for each in given for spec in facts_of(each).results]
            inputs = tuple(
                self._add_functional_call(
                    layer, weights, caller, inputs, specs, facts.results, facts.source
                )
                for layer, weights in flow.pending.items()
            )
            if len(inputs) == 1:
                self.step_of[node] = inputs[0][0]
                return _activation({inputs[0]: None})
        read = facts.operand_specs
        if not signature.reads_all:
            read = tuple([read[at] for at in signature.read])
        step = _step("op", signature.op.name, caller, inputs, read, facts.results)
        step.source = _text(facts.source)
        step.weights = flow.folded
        step.floating = not facts.results or facts.results[0].is_floating
        return _Flow(self._add(step, node), {}, (), flow.is_activation)

    def _completes_call(
        self, pending: dict[int, set[int]], inputs: tuple[Result, ...], facts: Facts
    ) -> bool:
        """Merge an op into the functional call just before it if it can, and return whether it did.

        This makes `x @ fc.weight.T + fc.bias` one call of `fc`, not one for each of the two
        weights.
        """
        if len(pending) > 1 or inputs != ((len(self.steps) - 1, 0),):
            return False
        ((layer, weights),), last = pending.items(), self.steps[-1]
        call = self.calls[last.call]
        if not call.functional or call.module != layer or weights & {*last.weights}:
            return False
        last.weights += tuple(sorted(weights))
        last.out_shapes = call.out_shapes = shapes_of(facts.results)
        last.out_dtypes = call.out_dtypes = dtypes_of(facts.results)
        return True

    def _add_functional_call(
        self,
        layer: int,
        weights: set[int],
        caller: int,
        inputs: tuple[Result, ...],
        given: Sequence[TensorSpec],
        results: Sequence[TensorSpec],
        source: SourceLine | None,
    ) -> Result:
        """Add a call and a step for a use of a layer's weights, and return the step's result.

        Args:
            layer: The layer's index in the table of modules.
            caller: The index of the call in which the weights are used.
            given: The specs of the activations that the op reads.
        """
        step = _step("layer", "", len(self.calls), inputs, given, results)
        shapes, step.source = (step.in_shapes, step.out_shapes), _text(source)
        self.calls.append(Call("", layer, 0, caller, *shapes, True, step.out_dtypes, step.source))
        step.name, step.weights = self._name_call(step.call), tuple(sorted(weights))
        return next(iter(self._add(step)))

    def _weights_as_data(
        self, pending: dict[int, set[int]], caller: int, source: SourceLine | None
    ) -> Iterator[Result]:
        """Yield a result for each layer whose weights serve as data, like a table of positions.

        Each is a functional call without inputs, which all uses of the same weights share.
        """
        for layer, weights in pending.items():
            key = layer, *sorted(weights)
            if key not in self._data_calls:
                specs = [self._weight_specs[weight] for weight in sorted(weights)]
                added = self._add_functional_call(layer, weights, caller, (), (), specs, source)
                self._data_calls[key] = added
            yield self._data_calls[key]

    def _add_outputs(self, root: ModuleCall) -> None:
        """Add a step for each output of the model, or one without inputs if it returned none."""
        for label, nodes in self._run.outputs or [("", [])]:
            flow = self._gather(nodes, root)
            inputs = (*flow.results, *self._weights_as_data(flow.pending, 0, None))
            name = self._ids.next(f"<output:{label}>" if label else "<output>")[0]
            specs = [facts_of(node).results[0] for node in nodes]
            self._add(_step("output", name, 0, inputs, specs, specs))


def _reads_from_outside(body: fx.Graph, call: ModuleCall) -> dict[fx.Node, None]:
    """Return the nodes that a layer's body reads from elsewhere, in the order of first use.

    They include the weights of other modules, but not the layer's own.
    """
    found: dict[fx.Node, None] = {}
    seen: set[fx.Node] = set()
    for node in body.nodes:
        facts: Facts = node.meta[KEY]
        if not isinstance(facts, OpFacts) and node.op != "output":
            continue
        pending = list(facts.reads)[::-1]
        while pending:
            source = pending.pop()
            facts = source.meta[KEY]
            if source.graph is not body:
                found[source] = None
            elif type(facts) is WeightFacts:
                if facts.holder and facts.holder[0].layer is not call.site:
                    found[source] = None
            elif type(facts) is not OpFacts and source not in seen:
                seen.add(source)
                pending += reversed(facts.reads)
    return found


def _step(
    kind: str,
    name: str,
    call: int,
    inputs: tuple[Result, ...],
    given: Sequence[TensorSpec],
    results: Sequence[TensorSpec],
) -> Step:
    return Step(kind, name, call, inputs, shapes_of(given), shapes_of(results), dtypes_of(results))


def _unnamed_call(call: ModuleCall) -> Call:
    """Return the record's row for a call. `_name_call` fills in its id and number later."""
    parent = call.parent.index if call.parent else None
    inputs, results = shapes_of(call.inputs), shapes_of(call.results)
    return Call(
        "",
        call.site.index,
        0,
        parent,
        inputs,
        results,
        False,
        dtypes_of(call.results),
        _text(call.source),
    )


def _text(source: SourceLine | None) -> str | None:
    return None if source is None else source.text
