"""From the tracer's fx graph to a record of plain data."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import cache

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from modflow.record import Call, Ids, Module, Record, Shape, Step, Weight, qualified_name
from modflow.record.constants import is_constant
from modflow.tracing import ops, private
from modflow.tracing.nodes import Frame, Node
from modflow.tracing.sites import Site
from modflow.tracing.tracer import Tracer

Result = tuple[int, int]  # a step, and which of its results
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")  # differs from run to run


@dataclass(slots=True)
class _Carried:
    """What a node amounts to in the op graph."""

    results: dict[Result, None] = field(default_factory=dict)
    # The weights of layers, by layer, that have not met an activation yet. Where they do, as in
    # `x @ layer.weight.T`, is a functional call.
    pending: dict[Site, set[int]] = field(default_factory=dict)
    folded: tuple[int, ...] = ()  # the weights of leaves that are folded like ops
    is_activation: bool = False


def lower(tracer: Tracer, mode: str | None) -> Record:
    return _Lowering(tracer).run(mode)


class _Lowering:
    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer
        self.weights: list[Weight] = []
        self.weight_index: dict[int, int] = {}
        self.lineage: Callable[[type], tuple[str, ...]] = cache(_lineage)
        self.modules = [self.describe(site) for site in tracer.sites.all]
        self.ids = Ids(module.path for module in self.modules if module.path)
        self.calls = list(map(_unnamed_call, tracer.frames))
        self.steps: list[Step] = []
        self.carried: dict[Node, _Carried] = {}
        self.parameters: dict[int, int] = {}  # the step of each loose weight
        self.constants: set[int] = set()
        self.lent: dict[tuple[object, ...], Result] = {}
        self.weight_shapes: dict[int, Shape] = {}

    def run(self, mode: str | None) -> Record:
        for frame in self.tracer.frames:
            if frame.site.role != "layer":
                self.name_call(frame.index)
        handlers = {"input": self.input, "layer": self.layer, "op": self.op, "glue": self.glue}
        for node in self.tracer.nodes:
            if node.role in handlers:  # a weight takes its place when it is first read
                self.carried[node] = handlers[node.role](node)
        notes = self.tracer.notes.lines()
        if self.tracer.finished:
            self.outputs()
            notes += self.dead_ends()
        name = self.tracer.runner.name
        return Record(self.modules, self.weights, self.calls, self.steps, name, mode, notes)

    def describe(self, site: Site) -> Module:
        first = self.tracer.sites.of_module[id(site.module)][0]
        weights = tuple(
            self.weight(held, site.join(name)) for name, held in private.parameters(site.module)
        )
        parent = site.parent.index if site.parent else None
        classes, config = self.lineage(site.cls), _config(site.module)
        return Module(site.path, classes, config, site.role, parent, first.index, weights)

    def weight(self, held: Tensor, path: str | None) -> int:
        if id(held) not in self.weight_index:
            self.weight_index[id(held)] = len(self.weights)
            self.weights.append(
                Weight(path, 0 if is_lazy(held) else held.numel(), held.requires_grad)
            )
        return self.weight_index[id(held)]

    def name_call(self, index: int) -> str:
        call = self.calls[index]
        module = self.modules[call.module]
        name = module.path or ("<model>" if module.path == "" else f"<module:{module.type}>")
        call.id, call.number = self.ids.next(name, is_path=bool(module.path))
        return call.id

    def add(self, step: Step) -> dict[Result, None]:
        self.steps.append(step)
        return {(len(self.steps) - 1, 0): None}

    def gather(self, nodes: Collection[Node]) -> _Carried:
        merged = _Carried()
        for node in nodes:
            part = self.carried.get(node)
            if part is None:
                if node.role != "weight":
                    continue  # a call that failed, which `forward` caught
                part = self.carried[node] = self.read_weight(node)
            if len(nodes) == 1 and not part.pending:
                return part  # most nodes read one other; nobody changes what is returned
            merged.results.update(part.results)
            merged.is_activation |= part.is_activation
            merged.folded += part.folded
            for layer, weights in part.pending.items():
                merged.pending.setdefault(layer, set()).update(weights)
        return merged

    def input(self, node: Node) -> _Carried:
        name = self.ids.next(f"<input:{node.name}>")[0]
        step = Step("input", name, 0, out_shapes=node.out_shapes, floating=node.floating)
        return _Carried(self.add(step), is_activation=True)

    def read_weight(self, node: Node) -> _Carried:
        held = self.tracer.targets[str(node.target)]
        site, name = node.holder or (None, "")
        path = site.join(name) if site else None
        # By name where possible: FSDP has put another tensor in its place by now.
        index = self.weight(
            dict(private.parameters(site.module)).get(name, held) if site else held, path
        )
        if site and site.layer and site.layer.index:
            (self.weight_shapes[index],) = node.out_shapes
            return _Carried(pending={site.layer: {index}})
        if site and site.role == "leaf" and site.index:
            return _Carried(folded=(index,))
        if index not in self.parameters:
            self.parameters[index] = len(self.steps)
            node_id = self.ids.next(path or "<parameter>", is_path=bool(path))[0]
            shapes = node.out_shapes
            self.add(Step("parameter", node_id, node.frame.index, (), (), shapes, (index,)))
        return _Carried({(self.parameters[index], 0): None})

    def glue(self, node: Node) -> _Carried:
        carried = self.gather(node.reads)
        if slot := node.slot:
            return replace(carried, results={(step, slot): None for step, _ in carried.results})
        return carried

    def layer(self, node: Node) -> _Carried:
        frame = node.frame
        carried = self.gather(node.reads)
        inputs = tuple(carried.results)
        if pending := carried.pending:
            # Its own weights come back to it through hooks such as weight norm's.
            borrowed = {k: v for k, v in pending.items() if k.module is not frame.site.module}
            inputs += tuple(self.lend(borrowed, frame.parent.index if frame.parent else 0))
        step = Step("layer", self.name_call(frame.index), frame.index, inputs)
        step.in_shapes, step.out_shapes = frame.in_shapes, frame.out_shapes
        return _Carried(self.add(step), is_activation=True)

    def op(self, node: Node) -> _Carried:
        carried = self.gather(node.reads)
        if carried.pending and not carried.is_activation:
            # Preparing a weight, as pruning does with its mask, is part of the layer's call.
            carried.results = {r: None for r in carried.results if r[0] not in self.constants}
            return carried
        sources = [step for step, _ in carried.results]
        if not carried.pending and is_constant("op", sources, self.constants):
            self.constants.add(len(self.steps))
        inputs, shapes = tuple(carried.results), (node.in_shapes, node.out_shapes)
        if carried.pending and self.completes_call(carried.pending, inputs, node.out_shapes):
            return _Carried(carried.results, is_activation=True)
        if carried.pending and node.name in ops.MIXES_DATA:
            inputs += tuple(self.lend(carried.pending, node.frame.index))
        elif carried.pending:
            activations = [n for n in node.reads if self.carried.get(n, _Carried()).is_activation]
            in_shapes = tuple(shape for n in activations for shape in n.out_shapes)
            inputs = tuple(
                self.functional_call(layer, weights, node.frame.index, inputs, in_shapes, shapes[1])
                for layer, weights in carried.pending.items()
            )
            if len(inputs) == 1:
                return _Carried({inputs[0]: None}, is_activation=True)
        step = Step(
            "op", node.name, node.frame.index, inputs, *shapes, carried.folded, node.floating
        )
        return _Carried(self.add(step), is_activation=carried.is_activation)

    def completes_call(
        self, pending: dict[Site, set[int]], inputs: tuple[Result, ...], shapes: tuple[Shape, ...]
    ) -> bool:
        """`x @ w.T + b` is one call, not one for the weight and one for the bias."""
        if len(pending) > 1 or inputs != ((len(self.steps) - 1, 0),):
            return False
        ((layer, weights),), last = pending.items(), self.steps[-1]
        call = self.calls[last.call]
        if not call.functional or call.module != layer.index or weights & {*last.weights}:
            return False
        last.weights += tuple(sorted(weights))
        last.out_shapes = call.out_shapes = shapes
        return True

    def functional_call(
        self,
        layer: Site,
        weights: set[int],
        caller: int,
        inputs: tuple[Result, ...],
        in_shapes: tuple[Shape, ...],
        out_shapes: tuple[Shape, ...],
    ) -> Result:
        self.calls.append(Call("", layer.index, 0, caller, in_shapes, out_shapes, functional=True))
        index = len(self.calls) - 1
        name, used = self.name_call(index), tuple(sorted(weights))
        return next(iter(self.add(Step("layer", name, index, inputs, in_shapes, out_shapes, used))))

    def lend(self, pending: dict[Site, set[int]], caller: int) -> Iterator[Result]:
        """Weights that serve as data, like a table of positions: one call that nothing feeds."""
        for layer, weights in pending.items():
            key = layer, *sorted(weights)
            if key not in self.lent:
                shapes = tuple(self.weight_shapes[weight] for weight in sorted(weights))
                self.lent[key] = self.functional_call(layer, weights, caller, (), (), shapes)
            yield self.lent[key]

    def outputs(self) -> None:
        for label, nodes, shapes in self.tracer.outputs or [("", [], ())]:
            carried = self.gather(nodes)
            inputs = (*carried.results, *self.lend(carried.pending, 0))
            name = self.ids.next(f"<output:{label}>" if label else "<output>")[0]
            self.add(Step("output", name, 0, inputs, shapes, shapes))

    def dead_ends(self) -> list[str]:
        """Inputs whose values reach no layer and no output, and outputs that are not there."""
        useful: set[int] = set()
        for index in reversed(range(len(self.steps))):
            step = self.steps[index]
            if index in useful or step.kind in ("layer", "output"):
                useful.update(source for source, _ in step.inputs)
        notes = [
            f"{step.name} reaches no layer and no output"
            for index, step in enumerate(self.steps)
            if step.kind == "input" and index not in useful
        ]
        if not any(step.inputs for step in self.steps if step.kind == "output"):
            notes.append("the model returned no tensor that could be followed")
        return notes


def _unnamed_call(frame: Frame) -> Call:
    parent = frame.parent.index if frame.parent else None
    return Call("", frame.site.index, 0, parent, frame.in_shapes, frame.out_shapes)


def _lineage(cls: type) -> tuple[str, ...]:
    return tuple(qualified_name(base) for base in cls.__mro__[:-1])


def _config(module: nn.Module) -> str:
    try:
        text = str(type(module).extra_repr(module))
    except Exception:  # a broken `extra_repr` is no reason to give no graph
        return ""
    return _ADDRESS.sub("", text) if " at 0x" in text else text
