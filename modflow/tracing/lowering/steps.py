"""The graph of layers and of the ops between them, from which the views are made."""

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
class _Carried:
    """What a node amounts to in the graph of steps."""

    results: dict[Result, None]
    # The weights of layers, by layer, that have not met an activation yet. Where they do, as in
    # `x @ layer.weight.T`, is a functional call.
    pending: dict[int, set[int]]
    folded: tuple[int, ...] = ()  # the weights of leaves that are folded like ops
    is_activation: bool = False


_NOTHING = _Carried({}, {})


def _activation(results: dict[Result, None]) -> _Carried:
    return _Carried(results, {}, (), True)


class StepLowering:
    """Makes `calls` and `steps` from a run's nodes. `step_of` tells where each node went."""

    def __init__(self, run: RunFacts) -> None:
        self.calls = list(map(_unnamed_call, run.calls))
        self.steps: list[Step] = []
        self.step_of: dict[fx.Node, int] = {}
        self._run, self._modules = run, run.modules
        self._ids = Ids(module.path for module in run.modules if module.path)
        self._carried: dict[fx.Node, _Carried] = {}
        self._of_body: dict[fx.Graph, _Carried] = {}
        self._parameter_steps: dict[int, int] = {}  # of the weights that no layer holds
        self._constants: set[int] = set()
        self._data_calls: dict[tuple[int, ...], Result] = {}
        self._weight_specs: dict[int, TensorSpec] = {}
        for call in run.calls:
            if call.site.role != "layer":
                self._name_call(call.index)

    def add_all(self, nodes: Iterable[fx.Node]) -> None:
        """A weight is passed over here, and takes its place when it is first read."""
        for node in nodes:
            facts: Facts = node.meta[KEY]
            if type(facts) is OpFacts:
                self._carried[node] = self._add_op(node, facts)
            elif type(facts) is LayerFacts:
                self._carried[node] = self._add_layer(node, facts)
            elif type(facts) is InputFacts:
                self._carried[node] = self._add_input(node, facts)
            elif type(facts) is OutputFacts and self._run.failure is None:
                self._add_outputs(facts.call)

    def _name_call(self, index: int) -> str:
        call = self.calls[index]
        module = self._modules[call.module]
        name = module.path or call_name(module.path, module.type)
        call.id, call.number = self._ids.next(name, is_path=bool(module.path))
        return call.id

    def _add(self, step: Step, node: fx.Node | None = None) -> dict[Result, None]:
        index = len(self.steps)
        self.steps.append(step)
        if node is not None:
            self.step_of[node] = index
        return {(index, 0): None}

    def _gather(self, nodes: Collection[fx.Node], reader: ModuleCall) -> _Carried:
        merged = None
        for node in nodes:
            part = self._carried.get(node) or self._follow(node, reader)
            if len(nodes) == 1 and not part.pending:
                return part  # Most nodes read one other, and no caller changes such a result.
            merged = merged or _Carried({}, {})
            merged.results.update(part.results)
            merged.is_activation |= part.is_activation
            merged.folded += part.folded
            for layer, weights in part.pending.items():
                merged.pending.setdefault(layer, set()).update(weights)
        return merged or _Carried({}, {})

    def _follow(self, node: fx.Node, reader: ModuleCall) -> _Carried:
        """What a node carries that is no step itself."""
        if node.graph in self._of_body:
            return self._of_body[node.graph]
        # A tensor that is written to in a loop has a long chain of aliases.
        pending = [node]
        while pending:
            facts: Facts = pending[-1].meta[KEY]
            passes_on = facts.origin is not None and type(facts) is not LayerFacts
            earlier = [each for each in facts.reads if passes_on and self._is_open_alias(each)]
            if earlier:
                pending += reversed(earlier)
                continue
            carried = _NOTHING
            if type(facts) is WeightFacts:
                carried = self._read_weight(pending[-1], facts, reader)
            elif passes_on:
                carried = self._gather(facts.reads, reader)
                if type(facts) is AliasFacts and facts.slot:
                    results = {(step, facts.slot): None for step, _ in carried.results}
                    carried = replace(carried, results=results)
            self._carried[pending.pop()] = carried
        return self._carried[node]

    def _is_open_alias(self, node: fx.Node) -> bool:
        return node not in self._carried and node.graph not in self._of_body

    def _add_input(self, node: fx.Node, facts: InputFacts) -> _Carried:
        name = self._ids.next(f"<input:{facts.name}>")[0]
        step = _step("input", name, 0, (), (), facts.results)
        step.floating = facts.results[0].is_floating
        return _activation(self._add(step, node))

    def _read_weight(self, node: fx.Node, facts: WeightFacts, reader: ModuleCall) -> _Carried:
        index, (site, name) = facts.row, facts.holder or (None, "")
        if site and site.layer and site.layer.index:
            (self._weight_specs[index],) = facts.results
            return _Carried({}, {site.layer.index: {index}})
        if site and site.role == "leaf" and site.index:
            return _Carried({}, {}, (index,))
        if index not in self._parameter_steps:
            self._parameter_steps[index] = len(self.steps)
            path = site.join(name) if site else None
            node_id = self._ids.next(path or "<parameter>", is_path=bool(path))[0]
            step = _step("parameter", node_id, reader.index, (), (), facts.results)
            step.weights, step.source = (index,), _text(facts.source)
            self._add(step, node)
        return _Carried({(self._parameter_steps[index], 0): None}, {})

    def _add_layer(self, node: fx.Node, facts: Facts) -> _Carried:
        call, body = facts.call, node.meta.get(BODY)
        carried = self._gather(
            facts.reads if body is None else _reads_from_outside(body, call), call
        )
        inputs = tuple(carried.results)
        if carried.pending:
            # Its own weights come back to it through hooks such as weight norm's.
            own = self._modules[call.site.index].same
            others = {k: v for k, v in carried.pending.items() if self._modules[k].same != own}
            inputs += tuple(
                self._as_data(others, call.parent.index if call.parent else 0, facts.source)
            )
        lowered = self.calls[call.index]
        step = Step("layer", self._name_call(call.index), call.index, inputs)
        step.in_shapes, step.out_shapes = lowered.in_shapes, lowered.out_shapes
        step.out_dtypes, step.source = lowered.out_dtypes, lowered.source
        carried = _activation(self._add(step, node))
        if body is not None:
            kept = {(len(self.steps) - 1, step.kept_slot): None}
            self._of_body[body] = _activation(kept)
        return carried

    def _add_op(self, node: fx.Node, facts: OpFacts) -> _Carried:
        signature, caller = facts.signature, facts.call.index
        carried = self._gather(facts.reads, facts.call)
        inputs = tuple(carried.results)
        if not carried.pending:
            if is_constant("op", [step for step, _ in inputs], self._constants):
                self._constants.add(len(self.steps))
        elif not carried.is_activation:
            # Preparing a weight, as pruning does with its mask, is part of the layer's call.
            carried.results = {item: None for item in inputs if item[0] not in self._constants}
            return carried
        elif self._completes_call(carried.pending, inputs, facts):
            self.step_of[node] = len(self.steps) - 1
            return _activation(carried.results)
        elif signature.op.mixes_data:
            inputs += tuple(self._as_data(carried.pending, caller, facts.source))
        else:
            given = [n for n in facts.reads if self._gather((n,), facts.call).is_activation]
            specs = [spec for each in given for spec in facts_of(each).results]
            inputs = tuple(
                self._add_functional_call(
                    layer, weights, caller, inputs, specs, facts.results, facts.source
                )
                for layer, weights in carried.pending.items()
            )
            if len(inputs) == 1:
                self.step_of[node] = inputs[0][0]
                return _activation({inputs[0]: None})
        read = facts.operand_specs
        if not signature.reads_all:
            read = tuple([read[at] for at in signature.read])
        step = _step("op", signature.op.name, caller, inputs, read, facts.results)
        step.source = _text(facts.source)
        step.weights = carried.folded
        step.floating = not facts.results or facts.results[0].is_floating
        return _Carried(self._add(step, node), {}, (), carried.is_activation)

    def _completes_call(
        self, pending: dict[int, set[int]], inputs: tuple[Result, ...], facts: Facts
    ) -> bool:
        """`x @ w.T + b` is one call, not one for the weight and one for the bias."""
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
        step = _step("layer", "", len(self.calls), inputs, given, results)
        shapes, step.source = (step.in_shapes, step.out_shapes), _text(source)
        self.calls.append(Call("", layer, 0, caller, *shapes, True, step.out_dtypes, step.source))
        step.name, step.weights = self._name_call(step.call), tuple(sorted(weights))
        return next(iter(self._add(step)))

    def _as_data(
        self, pending: dict[int, set[int]], caller: int, source: SourceLine | None
    ) -> Iterator[Result]:
        """Weights that serve as data, like a table of positions: one call that nothing feeds."""
        for layer, weights in pending.items():
            key = layer, *sorted(weights)
            if key not in self._data_calls:
                specs = [self._weight_specs[weight] for weight in sorted(weights)]
                added = self._add_functional_call(layer, weights, caller, (), (), specs, source)
                self._data_calls[key] = added
            yield self._data_calls[key]

    def _add_outputs(self, root: ModuleCall) -> None:
        for label, nodes in self._run.outputs or [("", [])]:
            carried = self._gather(nodes, root)
            inputs = (*carried.results, *self._as_data(carried.pending, 0, None))
            name = self._ids.next(f"<output:{label}>" if label else "<output>")[0]
            specs = [facts_of(node).results[0] for node in nodes]
            self._add(_step("output", name, 0, inputs, specs, specs))


def _reads_from_outside(body: fx.Graph, call: ModuleCall) -> dict[fx.Node, None]:
    """The nodes whose values a layer reads, without its own weights, in the order of first use."""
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
