"""Follow the positions of some inputs through a run, by applying each op's rule.

A state belongs to the fx node that made a tensor. The tracer says which later in-place writes a
reader of that tensor sees, and these are laid over the state by the strides of both tensors.
"""

from __future__ import annotations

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
from modflow.positions.states import State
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

# Their results are choices or checks, on which code may branch without changing any result.
_DECISIONS = frozenset(
    ["topk", "argmax", "argmin", "argsort", "sort", "max", "min", "isnan", "isinf", "isfinite"]
)


@dataclass(frozen=True)
class Layout:
    """Where a tensor's elements lie in its memory."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int = 0

    def places(self) -> Tensor:
        end = self.offset + sum(
            (n - 1) * step for n, step in zip(self.shape, self.stride, strict=True)
        )
        return torch.arange(max(end, 0) + 1).as_strided(self.shape, self.stride, self.offset)


@dataclass(frozen=True)
class Known:
    """A tensor's state, with the facts that pass from all of an op's operands to its results.

    Attributes:
        order: How many ops had run when it was made.
        findings: The findings on the way to it, as a bitset. Each question has its own kind.
        is_variable: Whether its values depend on a weight, on randomness or on a followed float.
        is_activation: Whether it is computed from such floats and from followed positions, other
            than by a choice such as `topk`.
    """

    state: State
    layout: Layout | None
    order: int = 0
    findings: int = 0
    is_variable: bool = False
    is_activation: bool = False


class Question(Algebra):
    """An algebra that notes findings. The follower keeps its attributes up to date.

    Attributes:
        facts, call_id: The current op, and the module call that runs it.
        inherited: The findings on the way to the op's operands. The question may drop some.
        findings: Those that the question has made at the op.
        has_floats: Whether the op reads any float.
        is_guessing: If the op has no rule, and is taken to combine everything: the reason.
    """

    facts: Facts
    call_id = ""
    inherited = findings = 0
    has_floats = True
    is_guessing: str | None = None

    def state_of_input(self, facts: InputFacts) -> State:
        raise NotImplementedError

    def values_leave(self) -> None:
        """Note that the current op hands values to Python, which may use them anywhere."""
        raise NotImplementedError

    def after_rule(self, call: Call, states: Sequence[State]) -> None:
        """Look at the states of an op's results."""


class Follower(Observer):
    """Gives every tensor of a run its state.

    Args:
        make_question: Returns a new question, for each attempt at the run.
    """

    def __init__(self, make_question: Callable[[], Question]) -> None:
        self._make_question = make_question

    def start(self, run: LiveRun) -> None:
        self.question, self.run, self._count = self._make_question(), run, 0
        self._results: dict[fx.Node, list[Known]] = {}
        self._aliases: dict[fx.Node, Known] = {}

    def after_op(self, event: OpEvent) -> Any:
        if len(event.nodes) != 1:
            return event.result  # It only asks for a shape, or was traced as simpler ops.
        facts = facts_of(event.nodes[0])
        assert isinstance(facts, OpFacts)
        with torch.device("cpu"):
            self._results[event.nodes[0]] = self._apply(event, facts)
        if event.op.name == "randperm" and not event.result.is_meta:
            # A random order may happen to be no change, and would then hide a shuffle.
            event.result.copy_(torch.arange(len(event.result), device="cpu").roll(1))
        elif event.op.name == "rand" and not event.result.ndim and not event.result.is_meta:
            event.result.fill_(0.999)  # LayerDrop would skip layers at random.
        return event.result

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
        with torch.device("cpu"):
            state = self.question.state_of_input(facts)
        is_float = bool(state.tags) and spec.is_floating
        return Known(state, layout, 0, 0, is_float, is_float)

    def _overwritten(self, old: Known, write: Known) -> Known:
        """Return what is known of a tensor after a write to some tensor on the same memory."""
        algebra, state = self.question, write.state
        if old.layout is None or write.layout is None:
            state = replace(old.state, tags=old.state.tags or write.state.tags)
        elif old.layout != write.layout:
            ours, theirs = old.layout.places(), write.layout.places().flatten()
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
        )

    def _apply(self, event: OpEvent, facts: OpFacts) -> list[Known]:
        """Return what is known of an op's results."""
        question, op = self.question, event.op
        question.facts, question.call_id = facts, event.call_id
        signature, tensors = ops.signature_of(op, event.args, event.kwargs)
        known = {id(x): self.known(node) for x, node in zip(tensors, facts.operands, strict=True)}
        read = [tensors[at] for at in signature.read]
        if isinstance(facts, ValueReadFacts):
            self._check_value_read(op, [known[id(tensor)] for tensor in read])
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
        question.findings = 0
        question.has_floats = any(
            tensor.is_floating_point() or tensor.is_complex() for tensor in read
        )
        question.inherited = _findings(known, read)
        made = self._states(call, op, is_variable)
        findings = question.findings | (question.inherited & _findings(known, call.read))
        is_activation = any(known[id(tensor)].is_activation for tensor in read)
        self._count += 1
        return [
            Known(
                replace(state, constant=None, lacks_values=False),
                _layout(tensor),
                self._count,
                findings,
                is_variable,
                (is_activation and op.name not in _DECISIONS)
                or (is_variable and tensor.is_floating_point() and bool(state.tags or findings)),
            )
            for state, tensor in zip(made, results, strict=True)
        ]

    def _states(self, call: Call, op: ops.Op, is_variable: bool) -> Sequence[State]:
        """Return the states of an op's results, by its rule if it has one."""
        operands = list(map(call.state, call.read))
        shapes = [() if tensor.is_nested else tuple(tensor.shape) for tensor in call.results]
        has_tags = any(state.tags for state in operands)
        # A mask may be applied to a weight, long before either meets the input.
        has_mask = is_variable and any(
            x.zeros is not None or x.floor is not None or x.constant is not None or x.lacks_values
            for x in operands
        )
        is_dense = all(map(_layout, (*call.read, *call.results)))
        rule = (
            rule_for(op)
            if is_dense and (has_tags or has_mask or op.name in ("tril", "triu"))
            else None
        )
        if rule and shapes and (made := rule(call)) is not None:
            states = [made] * len(shapes) if isinstance(made, State) else made
            self.question.after_rule(call, states)
            return states
        if not has_tags:
            return list(map(State, shapes))
        why = (
            "an index has no values"
            if self.question.needed_values and rule
            else "modflow has no rule for this op"
        )
        self.question.is_guessing = why
        everywhere = everything(call, operands)
        # A result of the first operand's shape most likely has its layout, which keeps the rest
        # useful.
        states = [
            self.question.join([operands[0]] * (operands[0].shape == shape) + [everywhere], shape)
            for shape in shapes
        ]
        self.question.is_guessing = None
        return states

    def _check_value_read(self, op: ops.Op, operands: list[Known]) -> None:
        """Note that values leave torch, unless they are only a count or a flag of masks or ids."""
        for known in operands:
            is_many = op.kind is not ops.Kind.TRUTH and any(tag.dims for tag in known.state.tags)
            if known.is_activation or is_many:
                self.question.values_leave()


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
