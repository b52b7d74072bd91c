"""Find out what each dimension of a weight does with a group's units.

In `b(norm(a(x)))`, the rows of `a.weight` *produce* the units, the columns of `b.weight` *consume*
them by summing over them, and the norm's weight acts on each alone, which is called *elementwise*.
The role follows from the op that uses the weight, and not from its layer's class. A weight may
reach that op through others, as `x @ self.weight.T` does.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple, cast

from torch import Tensor, fx

from modflow.channels import Role
from modflow.editing.pruning.following import RunAxes
from modflow.tracing.dependencies import upstream
from modflow.tracing.facts import Facts, InputFacts, OpFacts, StateFacts, facts_of
from modflow.tracing.ops.channels import computing, layers, moving, slicing

Slot = tuple[int, int]  # a tensor's id, and one of its dimensions


class WeightSources:
    """Tells from which parameters and buffers a node is computed, if no input reaches it."""

    def __init__(self) -> None:
        self._found: dict[fx.Node, frozenset[int] | None] = {}

    def of(self, node: fx.Node) -> frozenset[int] | None:
        """Return the ids of those tensors, or None if the node depends on one of the inputs."""
        pending = [node]
        while pending:
            facts = facts_of(pending[-1])
            sources = facts.sources
            if isinstance(facts, OpFacts) and facts.signature.op.name == "getitem":
                sources = facts.operands[:1]  # `weights[i]` is a weight, whatever chose `i`.
            if unknown := [each for each in sources if each not in self._found]:
                pending += unknown
                continue
            parts = [self._found[each] for each in sources]
            own = frozenset([id(facts.value)] if isinstance(facts, StateFacts) else [])
            is_data = isinstance(facts, InputFacts) or None in parts
            self._found[pending.pop()] = None if is_data else own.union(*filter(None, parts))
        return self._found[node]

    def in_op(self, facts: OpFacts) -> frozenset[int]:
        """Return the ids of the weights behind all operands of an op."""
        return frozenset[int]().union(*filter(None, map(self.of, facts.operands)))


class Use(NamedTuple):
    """An op uses a dimension of a weight in a role."""

    node: fx.Node
    slot: Slot
    role: Role


class Roles:
    """The roles of the dimensions of all weights in a run.

    Attributes:
        uses: Each use of a dimension by an op that mixes channels, or that joins tensors.
    """

    def __init__(self, run_axes: RunAxes) -> None:
        self._run_axes, self.sources = run_axes, WeightSources()
        self.uses = [
            use
            for node in run_axes.run.nodes
            if isinstance(facts := facts_of(node), OpFacts)
            for use in self._uses_in(node, facts)
        ]
        # A tied weight may do both, as an embedding that is also the output layer does.
        self._roles: dict[Slot, Role] = {}
        for role in ("producer", "consumer"):
            self._roles |= {use.slot: use.role for use in self.uses if use.role == role}

    def of(self, tensor: Tensor, dim: int) -> Role:
        return self._roles.get((id(tensor), dim), "elementwise")

    @cached_property
    def transformed(self) -> set[int]:
        """The ids of the weights whose zeros need not be zeros where an op consumes with them."""
        found = set()
        for node, (key, _), role in self.uses:
            for operand in cast(OpFacts, facts_of(node)).operands if role == "consumer" else ():
                if key in (self.sources.of(operand) or ()):
                    path = upstream([operand], self._towards(key))
                    found |= set() if all(map(_keeps_zeros, map(facts_of, path))) else {key}
        return found

    @cached_property
    def neutral_values(self) -> dict[int, float]:
        """By id: 0 for each weight that is first added to something, and 1 for each factor."""
        found: dict[int, float] = {}
        for facts in map(facts_of, self._run_axes.run.nodes):
            if isinstance(facts, OpFacts) and facts.signature.op.name in ("add", "mul"):
                for key in self.sources.in_op(facts):
                    found.setdefault(key, float(facts.signature.op.name == "mul"))
        return found

    def _towards(self, key: int) -> Callable[[fx.Node], list[fx.Node]]:
        return lambda node: [x for x in facts_of(node).sources if key in (self.sources.of(x) or ())]

    def _uses_in(self, node: fx.Node, facts: OpFacts) -> Iterator[Use]:
        run_axes, has_data = self._run_axes, self.sources.of(node) is None
        joins = facts.signature.op.channels in (moving.cat, moving.stack) and has_data
        if node not in run_axes.out_channels and not joins:
            return
        for position, operand in enumerate(facts.operands):
            axes = run_axes.axes_of(operand)
            for key in sorted(run_axes.state.keys() & (self.sources.of(operand) or ())):
                for dim, at in self._dims_in_operand(run_axes.state[key].axes, axes):
                    role = "producer" if joins else self._role(facts, position, at, len(axes))
                    # A product of weights, such as LoRA's, gets its other roles where it is used.
                    if has_data or role == "consumer" or _is_called_as_a_layer(facts):
                        yield Use(node, (key, dim), role)

    def _dims_in_operand(
        self, own: tuple[int, ...], operand: tuple[int, ...]
    ) -> Iterator[tuple[int, int]]:
        """Yield each dimension of a weight with the dimension of an operand that it has become."""
        root = self._run_axes.system.root
        for dim, axis in enumerate(own):
            same = [at for at, each in enumerate(operand) if each == axis]
            tied = [at for at, each in enumerate(operand) if root(each) == root(axis)]
            # After a split or a cut, as of a fused weight, only the position is left to go by.
            at = dim + len(operand) - len(own)
            candidates = same or tied or [at] * (at >= 0)
            if candidates:
                yield dim, at if at in candidates else candidates[0]

    def _role(self, facts: OpFacts, position: int, dim: int, ndim: int) -> Role:
        """Return the role of one dimension of the operand at `position`."""
        op, arguments = facts.signature.op, facts.signature.arguments
        if op.channels is layers.embedding:
            return "producer"
        if op.channels is computing.einsum:
            return _role_in_einsum(arguments["equation"], position, dim, ndim)
        if op.channels in (computing.matmul, computing.grouped_matmul):
            left = 0 if op.channels is computing.grouped_matmul else len(facts.operands) - 2
            summed = {left: ndim - 1, left + 1: max(ndim - 2, 0)}.get(position)
            return "consumer" if dim == summed else "producer" if dim >= ndim - 2 else "elementwise"
        if position == 0:  # A weight is passed as the layer's input, as a learned query is.
            return "producer"
        is_grouped = arguments.get("groups", 1) != 1
        if is_grouped and dim == 0:
            return "elementwise"  # A unit is a whole group, which reads only its own inputs.
        return "consumer" if ndim > 1 and dim == ("transpose" not in op.name) else "producer"


def _keeps_zeros(facts: Facts) -> bool:
    """Tell whether a node on the way from a weight only moves, casts, scales or adds up values."""
    if not isinstance(facts, OpFacts):
        return True
    op = facts.signature.op
    if op.channels is moving.unchanged:
        return "softmax" not in op.name and "norm" not in op.name
    is_moved = getattr(op.channels, "__module__", "") in (moving.__name__, slicing.__name__)
    return is_moved or op.channels is computing.matmul or op.name in ("add", "mul", "div", "neg")


def _is_called_as_a_layer(facts: OpFacts) -> bool:
    return facts.signature.op.channels not in (computing.matmul, computing.einsum)


def _role_in_einsum(equation: str, position: int, dim: int, ndim: int) -> Role:
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    before, _, after = inputs.split(",")[position].partition("...")
    letter = (before + "." * (ndim - len(before + after)) + after)[dim]
    is_shared = letter == "." or inputs.count(letter) > 1
    if letter != "." and (letter not in output if arrow else is_shared):
        return "consumer"
    return "elementwise" if is_shared else "producer"
