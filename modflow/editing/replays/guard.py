"""Decides whether a replay's graph gives the model's result for a call.

The graph holds if the model's Python code would do what it did in the trace. So the guard compares
everything that this code can see with what it saw then:

- The arguments, apart from the sizes and values of tensors.
- The grad mode, among those in which the model was seen to give the same graph.
- The sizes of the input tensors, if the model read any size. Likewise their strides.
- The answer of each value read, even in an `assert`. For `if mask.all():`, the guard keeps the op
  `mask.all()` and the traced answer, and runs that op on the new mask before the graph starts.

For some models no such comparison is enough, as when a branch depends on a layer's result. The
guard then objects to every call. If there is no model to run instead, `LateChecks` can still
compare such answers while the graph runs.

The field names of the classes here are in users' saved files; see `modflow/saved.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, fx, nn

from modflow.editing.replays import program
from modflow.editing.replays.retracing import grad_mode
from modflow.saved import Saved
from modflow.tracing import nested, torch_compat
from modflow.tracing.dependencies import requirements, upstream
from modflow.tracing.facts import (
    AttributeFacts,
    Facts,
    LayerFacts,
    OpaqueFacts,
    OpFacts,
    RunFacts,
    ValueReadFacts,
    facts_of,
    shapes_of,
)
from modflow.tracing.inputs.example import Example, Generated

OTHER_VALUE = "the model reads a tensor value that differs from the traced one"
_MAX_DEPTH = 8  # how many levels of a nested argument are compared


@dataclass(frozen=True)
class Conditions(Saved):
    """What the model's code can see of a call without reading a tensor's values."""

    arguments: tuple[Any, ...]  # the result of `_describe` for each argument
    shapes: tuple[Any, ...]  # of all tensors in the arguments, in order
    autocast: tuple[Any, ...]  # the autocast settings; empty if autocast is off

    @classmethod
    def of(cls, arguments: Mapping[str, Any], device: torch.device | None = None) -> Conditions:
        """Return the conditions of a call. `device` is that of any inputs which were generated."""
        shapes: list[Any] = []
        described = tuple(
            _describe(item, shapes, device, _MAX_DEPTH) for item in arguments.values()
        )
        return cls(
            arguments=described, shapes=tuple(shapes), autocast=torch_compat.autocast_state()
        )


@dataclass(eq=False)
class LateChecks(Saved):
    """The graph with its value reads left in, for reads that need a layer's result."""

    instructions: list[program.Instruction]
    answers: dict[str, Any]  # what each value read gave in the trace, by its node's name
    # The traced result shapes of each layer that reads values, if the model has read any size.
    shapes: dict[str, list[Any]]

    def run(self, replay: nn.Module, values: dict[str, Any]) -> tuple[bool, Any]:
        """Run the graph on its inputs by name. Returns whether it held, and then its result."""
        for each in self.instructions:
            result = program.run(each, values, replay)
            if each.name in self.answers and result != self.answers[each.name]:
                return False, None
            tensors = nested.tensors_in(result, objects=False) if each.name in self.shapes else ()
            if [tensor.shape for tensor in tensors] != self.shapes.get(each.name, []):
                return False, None
        return True, result


@dataclass(eq=False)
class Guard(Saved):
    """The conditions under which the graph of one trace holds."""

    conditions: Conditions  # those of the traced call
    is_symbolic: bool  # The trace ran on fx proxies, so its graph holds for any tensors.
    reads_sizes: bool  # The graph may have sizes baked in, and holds only for the traced shapes.
    controls_gradients: bool  # The graph gives the model's values, but maybe not its gradients.
    switches_autocast: bool  # The model switches autocast between layers, which no node shows.
    obstacle: str | None  # why the guard objects to every call, if it does
    placeholders: list[str]  # the names of the graph's input nodes, in order
    checks: list[program.Instruction]  # the ops that repeat the value reads on new inputs
    answers: dict[str, Any]  # what each of those value reads gave in the trace, by its node's name
    layouts: list[Any] | None  # `layouts_of` the traced inputs, if the model asked for any layout
    late_checks: LateChecks | None  # They run in place of a missing fallback, if there are any.
    grad_modes: frozenset[str] | None = None  # those in which the graph holds; None if all

    @classmethod
    def of(
        cls,
        run: RunFacts,
        conditions: Conditions,
        example: Example,
        with_reads: Callable[[], fx.Graph],
    ) -> Guard:
        """Return the guard for a traced run, whose call had these conditions.

        `with_reads` returns a runnable copy of the run's graph that has its value reads.
        """
        unrecorded, graph = run.unrecorded, run.nodes[-1].graph
        nodes = [node for node in run.nodes if node.graph is graph]
        # The number of results, as of `x.unbind()`, may depend on a size too.
        reads_sizes = (
            unrecorded.reads_sizes
            or unrecorded.reads_layouts
            or any(
                type(facts) in (OpFacts, LayerFacts) and len(facts.results) > 1
                for facts in map(facts_of, nodes)
            )
        )
        value_reads = [node for node in run.nodes if isinstance(facts_of(node), ValueReadFacts)]
        # Layers run their own code in a replay, so only the reads outside them are baked in.
        outer_reads = [node for node in value_reads if node.graph is graph]
        checks = _nodes_to_repeat(outer_reads, graph)
        obstacle = None
        if unrecorded.has_state:
            obstacle = "the model changes Python objects or draws random numbers outside torch"
        elif unrecorded.switches_autocast:
            obstacle = "the model switches autocast on or off"
        elif checks is None:
            obstacle = "the model may branch on values that cannot be checked in advance"
        elif reads_sizes and (unrecorded.sizes_from_values or len(outer_reads) < len(value_reads)):
            obstacle = "the model reads sizes that may depend on values"
        answers = {node.name: cast(ValueReadFacts, facts_of(node)).answer for node in outer_reads}
        late_checks = None
        is_unseen = (
            unrecorded.has_state or unrecorded.switches_autocast or unrecorded.sizes_from_values
        )
        if obstacle and not is_unseen and None not in answers.values():
            reading = {facts_of(node).call for node in value_reads} if reads_sizes else set()
            late_checks = _late_checks(nodes, with_reads(), answers, reading)
        return cls(
            conditions=conditions,
            is_symbolic=run.runner == "symbolic",
            reads_sizes=reads_sizes,
            controls_gradients=unrecorded.controls_gradients,
            switches_autocast=unrecorded.switches_autocast,
            obstacle=obstacle,
            placeholders=[node.name for node in nodes if node.op == "placeholder"],
            checks=program.flatten(node for node in nodes if node in (checks or ())),
            answers=answers,
            layouts=layouts_of(example.make(on_meta=True)) if unrecorded.reads_layouts else None,
            late_checks=late_checks,
        )

    def allows_when_compiling(self, args: tuple[Any, ...]) -> bool:
        """Tell whether the graph holds, by a test that `torch.compile` can follow without a break.

        The test covers only simple calls, whose arguments are all tensors. If it returns False,
        `objection` decides.
        """
        traced = self.conditions
        if self.obstacle or self.answers or self.controls_gradients or traced.autocast:
            return False
        if self.layouts is not None or torch_compat.is_autocast_on():
            return False
        # The compiler cannot tell `no_grad` from `inference_mode`.
        for mode in ("grad",) if torch.is_grad_enabled() else ("no_grad", "inference_mode"):
            if self.grad_modes is not None and mode not in self.grad_modes:
                return False
        if len(args) != len(traced.arguments) or not all(isinstance(x, Tensor) for x in args):
            return False
        described = tuple([("tensor", x.dim(), x.dtype, x.device, x.layout) for x in args])
        is_same_size = (
            not self.reads_sizes or tuple([tuple(x.shape) for x in args]) == traced.shapes
        )
        return self.is_symbolic or (described == traced.arguments and is_same_size)

    def objection(self, arguments: Mapping[str, Any], *, checks_late: bool = False) -> str | None:
        """Return why the graph may not hold for these arguments, or None if it does hold.

        The arguments must be those of the trace, in the same order. The reason is a clause for an
        error message. `checks_late` says that the caller will run the `late_checks`.
        """
        if self.obstacle and not checks_late:
            return self.obstacle
        if self.grad_modes is not None and grad_mode() not in self.grad_modes:
            return f"the model runs other code in this grad mode ({grad_mode()}) than in the trace"
        if self.layouts is not None and layouts_of(arguments) != self.layouts:
            return (
                "the model asks for strides or requires_grad, and an input's differ from the trace"
            )
        now, traced = Conditions.of(arguments), self.conditions
        if self.is_symbolic:
            pairs = zip(now.arguments, traced.arguments, strict=True)
            is_same = all(new == old or old[0] == "tensor" for new, old in pairs)
            return None if is_same else "an argument differs from the traced one"
        if now.arguments != traced.arguments or now.autocast != traced.autocast:
            return "an argument, a dtype, a device or the autocast setting differs from the trace"
        if self.reads_sizes and now.shapes != traced.shapes:
            return "an input size differs from the traced one"
        if not checks_late and not self._reads_the_same_values(arguments):
            return OTHER_VALUE
        return None

    def _reads_the_same_values(self, arguments: Mapping[str, Any]) -> bool:
        """Repeat the value reads on these arguments, and tell whether all answer as traced."""
        values = dict(zip(self.placeholders, arguments.values(), strict=True))
        try:
            for each in self.checks:
                program.run(each, values)
        except Exception:  # A later read may be valid only in the branch that an earlier one chose.
            return False
        return all(values[name] == answer for name, answer in self.answers.items())


def traced_conditions(example: Example) -> Conditions:
    return Conditions.of(example.named, example.device)


def layouts_of(value: Any) -> list[Any]:
    """Return what code can learn of the tensors in a value by the ops of `Kind.LAYOUT`."""
    return [
        (
            x.requires_grad,
            x.is_leaf,
            x.layout is torch.strided and not x.is_nested and (x.stride(), x.storage_offset()),
        )
        for x in nested.tensors_in(value)
    ]


def _late_checks(
    nodes: list[fx.Node], graph: fx.Graph, answers: dict[str, Any], reading: Container[Any]
) -> LateChecks | None:
    """Return the checks, or None if the runnable `graph` lacks one of the value reads.

    `nodes` are the traced nodes, and `reading` has the calls whose result shapes to compare.
    """
    instructions = program.flatten(node for node in graph.nodes if node.op != "placeholder")
    shapes = {
        node.name: list(shapes_of(facts.results))
        for node in nodes
        if type(facts := facts_of(node)) is LayerFacts and facts.call in reading
    }
    is_whole = answers.keys() <= {each.name for each in instructions}
    return LateChecks(instructions, answers, shapes) if is_whole else None


def _nodes_to_repeat(reads: list[fx.Node], graph: fx.Graph) -> set[fx.Node] | None:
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
    """Return a description of an argument that leaves out the sizes and values of its tensors.

    Two descriptions can be compared with `==`. The shape of each tensor is appended to `shapes`.
    `depth` is the number of levels that may still be entered.
    """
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
    """Describes an argument that cannot be compared, such as a function. It equals no other."""
