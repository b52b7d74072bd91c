"""Follow the positions of some inputs through a run, by applying each op's rule.

A state belongs to the fx node that made a tensor. The tracer says which later in-place writes a
reader of that tensor sees, and these are laid over the state by the strides of both tensors.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor, fx

from modflow.positions.algebra import Algebra
from modflow.positions.rules import Call, rule_for
from modflow.positions.rules.elementwise import everything
from modflow.positions.states import MASKED, State, making_tags, without_repeats
from modflow.tracing import nested, ops
from modflow.tracing.facts import (
    Facts,
    InputFacts,
    OpFacts,
    ValueReadFacts,
    WeightFacts,
    facts_of,
)
from modflow.tracing.observer import LiveRun, Observer, OpEvent

# Their results are choices or checks. Code that branches on one, as on a token's expert, is assumed
# to change the results of those elements alone that the choice was made from.
_DECISIONS = frozenset(
    ["topk", "argmax", "argmin", "argsort", "sort", "max", "min", "isnan", "isinf", "isfinite"]
)
_DRAWS_AN_ORDER = frozenset(["randperm", "randint", "argsort", "multinomial"])


@dataclass(frozen=True)
class Layout:
    """Where a tensor's elements lie in its memory."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int = 0

    def offsets(self) -> Tensor:
        end = self.offset + sum(
            (n - 1) * step for n, step in zip(self.shape, self.stride, strict=True)
        )
        return torch.arange(max(end, 0) + 1).as_strided(self.shape, self.stride, self.offset)


@dataclass(frozen=True)
class Known:
    """A tensor's `State`, and the facts about it that need no rule for each op.

    Attributes:
        order: How many ops had run when it was made.
        findings: The findings on the way to it, as a bitset. Each question has its own kind.
        is_variable: Whether its values depend on a weight, on randomness or on a followed float.
        is_activation: Whether it is computed from such floats and from followed positions, other
            than by a choice such as `topk`.
        is_reached: Whether it is computed from a followed input. An empty tensor has no tags.
        selection: If values decide its length, as after `x[mask]`: the finding for that op.
    """

    state: State
    layout: Layout | None
    order: int = 0
    findings: int = 0
    is_variable: bool = False
    is_activation: bool = False
    is_reached: bool = False
    selection: int = 0


class Question(Algebra):
    """An algebra that notes findings. The follower keeps its attributes up to date.

    Attributes:
        facts, call_id: The current op, and the module call that runs it.
        inherited: The findings on the way to the op's operands. The question may drop some.
        findings: Those that the question has made at the op.
        reads_choices: Whether the op reads only choices that the model made, such as which expert
            each token goes to.
    """

    facts: Facts
    call_id = ""
    inherited = findings = 0
    reads_choices = False

    def state_of_input(self, facts: InputFacts) -> State:
        raise NotImplementedError

    def values_leave(self, known: Known, *, as_truth: bool) -> None:
        """Note that the current op hands a tensor's values to Python, as a bool or otherwise."""
        raise NotImplementedError

    def selected(self) -> int:
        """Return a finding for an op whose result's length depends on several positions, or 0."""
        return 0

    def measured(self, selection: int) -> None:
        """Note that Python has asked for the size of such a result."""

    def cut_off(self) -> None:
        """Note that the current op takes a slice of such a result."""

    def after_rule(self, call: Call, states: Sequence[State]) -> None:
        """Look at the states of an op's results."""


class Follower(Observer):
    """Gives every tensor of a run its state.

    Args:
        make_question: Returns a new question, for each attempt at the run.
        chance: The value that a single random number gets, so that no branch is taken by luck.

    Attributes:
        has_drawn: Whether the model drew such a number.
    """

    def __init__(self, make_question: Callable[[], Question], chance: float = 0.999) -> None:
        self._make_question, self._chance, self.has_drawn = make_question, chance, False

    def start(self, run: LiveRun) -> None:
        self.question, self.run, self._count = self._make_question(), run, 0
        self._results: dict[fx.Node, list[Known]] = {}
        self._aliases: dict[fx.Node, Known] = {}
        self._has_selections = False

    def after_op(self, event: OpEvent) -> Any:
        if len(event.nodes) != 1:  # It only asks for a shape, or was traced as simpler ops.
            if event.op.kind is ops.Kind.SIZE and self._has_selections:
                for tensor in nested.tensors_in(event.args)[:1]:
                    with making_tags():
                        self.question.measured(self.known(self.run.node_of(tensor)).selection)
            return event.result
        facts = facts_of(event.nodes[0])
        assert isinstance(facts, OpFacts)
        with making_tags():
            found = self._results[event.nodes[0]] = self._apply(event, facts)
            if isinstance(event.result, Tensor) and not event.result.is_meta and found:
                self._replace_luck(event.op.name, event.result, found[0])
        return event.result

    def _replace_luck(self, name: str, result: Tensor, known: Known) -> None:
        """Overwrite random numbers that could hide a leak by chance."""
        if name == "rand" and result.numel() == 1:
            self.has_drawn = True
            result.fill_(self._chance)
        elif name in _DRAWS_AN_ORDER and known.is_variable and not known.is_reached:
            unchanged = torch.arange(result.numel())
            if result.ndim == 1 and torch.equal(result.cpu().long(), unchanged):
                result.copy_(unchanged.roll(1))

    def known(self, node: fx.Node) -> Known:
        """Return what is known of the tensor that a node stands for."""
        chain = []
        while node not in self._aliases and node not in self._results:
            facts = facts_of(node)
            if facts.origin is None:
                self._aliases[node] = self._source(facts)
            else:
                chain.append((node, facts.origin[1]))
                node = facts.origin[0]
        slot = chain[-1][1] if chain else 0
        found = self._aliases[node] if node in self._aliases else self._results[node][slot]
        for alias, _ in reversed(chain):
            for read in facts_of(alias).sources:
                for write in self._results.get(read, ())[:1]:
                    found = self._overwritten(found, write) if write.order > found.order else found
            self._aliases[alias] = found
        return found

    def _source(self, facts: Facts) -> Known:
        """Return what is known of an input, a weight, a buffer or a constant."""
        spec = facts.results[0]
        shape = spec.type.shape or ()
        layout = None if spec.stride is None else Layout(shape, spec.stride)
        if not isinstance(facts, InputFacts):
            return Known(State(shape), layout, is_variable=isinstance(facts, WeightFacts))
        with making_tags():
            state = self.question.state_of_input(facts)
        is_float = bool(state.tags) and spec.is_floating
        return Known(state, layout, 0, 0, is_float, is_float, bool(state.tags))

    def _overwritten(self, old: Known, write: Known) -> Known:
        """Return what is known of a tensor after a write to some tensor on the same memory."""
        algebra, state = self.question, write.state
        if old.layout is None or write.layout is None:
            state = replace(old.state, tags=old.state.tags or write.state.tags)
        elif old.layout != write.layout:
            ours, theirs = old.layout.offsets(), write.layout.offsets().flatten()
            size = (
                int(torch.cat([ours.flatten(), theirs, torch.zeros(1, dtype=torch.long)]).max()) + 1
            )
            origin = torch.full((size,), -1).index_put((theirs,), torch.arange(len(theirs)))[ours]
            state = old.state
            if (origin >= 0).any():
                state = algebra.move(
                    [old.state, write.state],
                    lambda x, y: [torch.where(origin < 0, x, y.flatten()[origin])],
                )[0]
        return Known(
            state,
            old.layout,
            write.order,
            old.findings | write.findings,
            old.is_variable or write.is_variable,
            old.is_activation or write.is_activation,
            old.is_reached or write.is_reached,
        )

    def _apply(self, event: OpEvent, facts: OpFacts) -> list[Known]:
        """Return what is known of an op's results."""
        question, op = self.question, event.op
        question.facts, question.call_id = facts, event.call_id
        signature, tensors = ops.signature_of(op, event.args, event.kwargs)
        known = {id(x): self.known(node) for x, node in zip(tensors, facts.operands, strict=True)}
        read = [tensors[at] for at in signature.read]
        if isinstance(facts, ValueReadFacts):
            for tensor in read:
                question.values_leave(known[id(tensor)], as_truth=op.kind is ops.Kind.TRUTH)
            return []
        results = nested.tensors_in(event.result, objects=False) or [
            tensors[at] for at in signature.written
        ]
        is_variable = signature.draws or any(known[id(tensor)].is_variable for tensor in read)
        states = {
            id(x): _with_values(known[id(x)], x, at in signature.written)
            for at, x in enumerate(tensors)
        }
        arguments = event.func, event.args, event.kwargs, signature.named(tensors)
        call = Call(question, op.name, *arguments, read, results, states, op.spelling.is_reflected)
        sources = [known[id(tensor)] for tensor in read]
        is_activation = any(source.is_activation for source in sources)
        question.findings, question.inherited = 0, _findings(known, read)
        question.reads_choices = (
            is_variable and not is_activation and not any(x.is_floating_point() for x in read)
        )
        made = self._states(call, op, is_variable)
        selection = self._selection(call, op, sources)
        findings = question.findings | (question.inherited & _findings(known, call.read))
        self._count += 1
        return [
            Known(
                replace(state, constant=None, lacks_values=False),
                _layout(tensor),
                self._count,
                findings | selection,
                is_variable,
                (is_activation and op.name not in _DECISIONS)
                or (is_variable and tensor.is_floating_point() and bool(state.tags or findings)),
                any(source.is_reached for source in sources),
                selection,
            )
            for state, tensor in zip(made, results, strict=True)
        ]

    def _selection(self, call: Call, op: ops.Op, sources: list[Known]) -> int:
        """Return `Known.selection` for an op's results, and note if it slices a selection."""
        if not call.results or not _layout(call.results[0]) or not call.results[0].numel():
            return 0
        selects = op.values.decide_shape and op.values.decide_shape(call.given)
        if selects and any(tag.dims for x in sources for tag in x.state.tags):
            self._has_selections = True
            return self.question.selected()
        key = call.given.get("key")
        first = key[0] if isinstance(key, tuple) and key else key
        if sources and sources[0].selection and isinstance(first, slice) and first != slice(None):
            self.question.cut_off()
        kept = (x.selection for x in sources if x.state.shape[:1] == call.shape[:1])
        return reduce(or_, kept, 0)

    def _states(self, call: Call, op: ops.Op, is_variable: bool) -> Sequence[State]:
        """Return the states of an op's results, by its rule if it has one."""
        question, operands = self.question, list(map(call.state, call.read))
        shapes = [() if tensor.is_nested else tuple(tensor.shape) for tensor in call.results]
        has_tags = any(state.tags for state in operands)
        # A mask may be applied to a weight, long before either meets the input.
        has_mask = is_variable and any(
            x.zeros is not None or x.floor is not None or x.constant is not None or x.lacks_values
            for x in operands
        )
        # Under `vmap`, a tensor hides one of the dimensions that its state has.
        is_plain = all(map(_layout, (*call.read, *call.results))) and all(
            x.shape == y.shape or not y.tags or x is call.results[0]
            for x, y in zip(call.read, operands, strict=True)
        )
        is_needed = has_tags or has_mask or op.name in ("tril", "triu")
        why = "modflow has no rule for this op"
        if is_plain and is_needed and shapes and (rule := rule_for(op)):
            question.has_finite_masks = question.has_finite_masks or _has_finite_mask(call)
            try:
                made = rule(call)
            except (RuntimeError, TypeError, ValueError, IndexError):
                made = None  # A rule that fails on an unusual call must not look like the model's.
            if made is not None:
                states = [made] * len(shapes) if isinstance(made, State) else made
                question.after_rule(call, states)
                return states
            is_unread = any(x.is_meta and not x.is_floating_point() for x in call.read)
            why = "an index has no values" if is_unread else f"{why} with these arguments"
        if not has_tags:
            return list(map(State, shapes))
        with question.guessing(why):
            everywhere = everything(call, operands)
            # A result of the first operand's shape most likely has its layout too.
            return [
                question.join([*(x for x in operands[:1] if x.shape == shape), everywhere], shape)
                for shape in shapes
            ]


def _has_finite_mask(call: Call) -> bool:
    """Tell whether an op is given a constant that could mask a score, but is not -inf."""
    numbers = [x for x in call.given.values() if isinstance(x, float | int)]
    if any(-math.inf < x <= MASKED or (call.name == "sub" and x >= -MASKED) for x in numbers):
        return True
    constants = (x.constant for x in call.states.values() if x.constant is not None)
    sizes = (without_repeats(x).abs() for x in constants if x.is_floating_point())
    return any(((size >= -0.99 * MASKED) & size.isfinite()).any() for size in sizes)


def _findings(known: dict[int, Known], tensors: list[Tensor]) -> int:
    return reduce(or_, (known[id(tensor)].findings for tensor in tensors), 0)


def _with_values(known: Known, tensor: Tensor, was_written: bool) -> State:
    """Return an operand's state, with its values if they are constants."""
    if known.is_variable or was_written or _layout(tensor) is None or tensor.is_quantized:
        return known.state
    return replace(
        known.state,
        constant=None if tensor.is_meta else tensor.detach(),
        lacks_values=tensor.is_meta,
    )


def _layout(tensor: Tensor) -> Layout | None:
    if tensor.is_nested or tensor.layout is not torch.strided:
        return None
    return Layout(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))
