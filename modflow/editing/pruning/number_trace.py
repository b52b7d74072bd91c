"""Trace a model a second time, to learn where each integer argument of each op comes from.

An observer replaces the modules' integer attributes, and the sizes that the model reads from
tensors, by `TrackedInt`s. It then notes which of them arrive at each op. For

    assert x.shape[-1] == self.width
    y = x.view(-1, self.heads, 64)

the result has the arguments `[-1, <attribute heads>, 64]` for the `view` node, and the equality of
`<last size of x>` and `<attribute width>`. `following.py` turns both into equations.

Sizes and attributes below 2 are not tracked, since pruning cannot shrink them.
"""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, fx, nn

from modflow.editing.pruning.timm_widths import TimmWidths
from modflow.editing.pruning.tracked_int import (
    Attribute,
    Leaf,
    TensorSize,
    TrackedInt,
    leaves_of,
    map_ints,
    tracked_leaf,
)
from modflow.options import Limits
from modflow.tracing import ops, torch_compat
from modflow.tracing.facts import ConstantFacts, OpFacts, RunFacts, facts_of, run_facts
from modflow.tracing.inputs.example import Example
from modflow.tracing.observer import Arguments, LiveRun, ModuleEvent, Observer, OpEvent
from modflow.tracing.ops.channels import computing
from modflow.tracing.recording import call_site
from modflow.tracing.start import trace_again


@dataclass(eq=False)
class NumberTrace:
    """A run of the model, with the origins of the integers that it used.

    Attributes:
        run: The second run. All nodes in this package are its nodes, and not the first trace's.
        modules: The model's modules, in the order that `Attribute.module` refers to.
        int_arguments: For each op, its integer arguments in the order of `map_ints`.
        lines: For each op, the line of the user's code that called it, such as "model.py:88".
        equalities: Pairs of integers that must stay equal, each with the place that requires it.
        differences: Pairs of integers that the model compared and found unequal.
        replaced: Each tensor in an ordinary attribute that the run replaced, with the node of the
            op that made its replacement.
        has_computed_numbers: Whether an op got a number that Python may have computed from a size
            without a `TrackedInt` seeing it.
        timm_widths: The tensors whose widths timm models declare. None until the run starts.
    """

    run: RunFacts
    modules: list[nn.Module]
    int_arguments: dict[fx.Node, list[int]] = field(default_factory=dict)
    lines: dict[fx.Node, str] = field(default_factory=dict)
    equalities: list[tuple[int, int, str]] = field(default_factory=list)
    differences: list[tuple[int, int]] = field(default_factory=list)
    replaced: list[tuple[Tensor, fx.Node]] = field(default_factory=list)
    has_computed_numbers: bool = False
    timm_widths: TimmWidths | None = None


def trace_numbers(run: RunFacts, example: Example, limits: Limits) -> NumberTrace:
    """Trace the model of `run` again with tracked integers, and return what that reveals.

    A cache that is keyed by sizes, as einops has, would return integers without an origin. So in
    the first attempt a `TrackedInt` is unhashable, which makes such a cache compute its answer
    afresh. If the model fails on that, a second attempt allows hashing, and each integer that is
    hashed must keep its value.
    """
    for allow_hashing in (False, True):
        observer = _NumberObserver(NumberTrace(run, []), allow_hashing)
        outcome = trace_again(run.model, example, run, limits, observer)
        if outcome.error is None:
            observer.trace.run = run_facts(outcome.graph)
            observer.trace.has_computed_numbers |= observer.saw_a_new_tensor()
            return observer.trace
    raise outcome.error  # type: ignore[misc]


class _NumberObserver(Observer):
    """Hands tracked integers to the model, and plain ones to torch and to the graph."""

    def __init__(self, trace: NumberTrace, allow_hashing: bool) -> None:
        self.trace, self._allow_hashing = trace, allow_hashing
        self._run: LiveRun | None = None
        self._stored: dict[int, Any] = {}  # the floats and tensors in attributes before the run
        self._plain_tensors: list[tuple[nn.Module, str, Tensor]] = []
        self._makers: dict[int, tuple[weakref.ref[Tensor], fx.Node]] = {}  # by the tensor's id

    def start(self, run: LiveRun) -> None:
        self._run, self.trace = run, NumberTrace(self.trace.run, list(run.modules))
        self._stored, self._plain_tensors, self._makers = {}, [], {}
        self.trace.timm_widths = TimmWidths(run)
        for position, module in enumerate(run.modules):
            self._track_attributes(position, module)

    def after_module(self, event: ModuleEvent) -> None:
        if self._run and self.trace.timm_widths:
            self.trace.timm_widths.note_call(event, self._run)

    def stop(self) -> None:
        self._run = None
        for module, name, old in self._plain_tensors:
            new = vars(module).get(name)
            maker = self._makers.get(id(new))
            if new is not old and maker and maker[0]() is new:
                self.trace.replaced.append((old, maker[1]))

    def saw_a_new_tensor(self) -> bool:
        """Tell whether the finished run read a tensor that no op made and no attribute held."""
        return any(
            isinstance(facts, ConstantFacts) and facts.kind and id(facts.value) not in self._stored
            for facts in map(facts_of, self.trace.run.nodes)
        )

    def before_op(self, op: ops.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        if _is_bare_query(op, args, kwargs):
            return args, kwargs
        return map_ints((args, kwargs), int)  # type: ignore[no-any-return]

    def after_op(self, event: OpEvent) -> Any:
        """Track the result of an op that reads a size, and record the integers of any other op."""
        op, args, result = event.op, event.args, event.result
        if event.func is Tensor.__len__:
            # Python turns the result of `len` into a plain integer, so this size must not change.
            self._require_equal(self._track_size(args[0], result, 0), result)
            return result
        integers: list[int] = []
        if not _is_bare_query(op, args, event.kwargs):
            map_ints((args, event.kwargs), integers.append)
        if op.kind is ops.Kind.SIZE:
            return self._track_size(args[0], result, int(integers[0]) if integers else None)
        self._record_arguments(event, integers)
        if self._plain_tensors and event.nodes and isinstance(result, Tensor):
            self._makers[id(result)] = weakref.ref(result), event.nodes[-1]
        if event.nodes and not self.trace.has_computed_numbers:
            takes_a_scalar = op.channels in (computing.pointwise, None)
            is_computed = self._may_be_computed((args, event.kwargs), takes_a_scalar)
            self.trace.has_computed_numbers = is_computed
        return result

    def _may_be_computed(self, value: Any, counts_integers: bool) -> bool:
        """Tell whether an argument holds a number that may have been computed from a size.

        A float that is the very object in one of the modules' attributes, such as `eps`, was not.
        Plain integers count only on request, since most are dimensions. This only spares most
        models a further trace: `prune` compares all arguments in any case.
        """
        if isinstance(value, tuple | list | dict):
            items = value.values() if isinstance(value, dict) else value
            return any(self._may_be_computed(item, counts_integers) for item in items)
        if isinstance(value, float):
            return value != 0 and id(value) not in self._stored
        if type(value) is int:
            return counts_integers and abs(value) > 2
        return isinstance(value, np.number | np.ndarray)

    def _record_arguments(self, event: OpEvent, integers: list[int]) -> None:
        """Store an op's source line and its integer arguments under its node."""
        for node in event.nodes:
            self.trace.lines[node] = call_site.users_line()
        if [cast(OpFacts, facts_of(node)).signature.op for node in event.nodes] == [event.op]:
            self.trace.int_arguments[event.nodes[0]] = integers
        else:
            # The op has no node, or was traced as other ops. No channel rule will see these
            # integers, so they must keep their values.
            for number in integers:
                self._require_equal(number, int(number))

    def _track_attributes(self, position: int, module: nn.Module) -> None:
        """Replace a module's integer attributes by tracked ones, and note its floats and tensors.

        The tracer restores the attributes after the run.
        """

        def track(name: str, item: int | None, value: Any) -> Any:
            if type(value) is not int or value < 2:
                return value
            return self._track(Attribute(position, name, item, value), value)

        state = vars(module)
        for name, value in state.items():
            if type(value) in (tuple, list, torch.Size) and int in map(type, value):
                state[name] = type(value)([track(name, *pair) for pair in enumerate(value)])
            elif type(value) is int:
                state[name] = track(name, None, value)
            elif isinstance(value, float | Tensor):
                self._stored[id(value)] = value
                if type(value) is Tensor:
                    self._plain_tensors.append((module, name, value))

    def _track_size(self, tensor: Any, result: Any, dim: int | None) -> Any:
        """Return the tracked form of `result`, which the model got by asking for a tensor's size.

        `result` is the whole shape, or the size along `dim`, or else a multiple of the number of
        elements, as from `numel()`.
        """
        with torch_compat.no_function_modes():
            if not isinstance(tensor, Tensor) or tensor.is_nested:
                return result
            assert self._run is not None
            node = self._run.node_of(tensor)
            sizes = [
                size if size < 2 else self._track(TensorSize(node, at), size)
                for at, size in enumerate(tensor.shape)
            ]
            if isinstance(result, torch.Size):
                return torch.Size(sizes)
            if dim is not None:
                return sizes[dim]
            elements = 1
            for size in sizes:
                elements = elements * size
            return elements * (result // tensor.numel()) if tensor.numel() else result

    def _track(self, leaf: Leaf, value: int) -> TrackedInt:
        return tracked_leaf(leaf, value, self._require_equal)

    def _require_equal(self, first: int, second: int, *, is_key: bool = False) -> None:
        """Record that two integers must stay equal, with the place in the model that needs it."""
        if self._run is None or not leaves_of(first):
            return
        if int(first) != int(second):
            self.trace.differences.append((first, second))
            return
        if not leaves_of(second) and call_site.is_in_torch_internals():
            return  # torch's own code tests a size against a constant only to choose a kernel.
        if is_key and not self._allow_hashing:
            raise TypeError("unhashable type: 'TrackedInt'")
        place = f"{self._run.current_call().scope} at {call_site.users_line()}"
        self.trace.equalities.append((first, second, place))


def _is_bare_query(op: ops.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Tell whether a call only asks for a tensor's metadata with no argument, as `x.shape` does."""
    return op.is_metadata and len(args) == 1 and not kwargs
