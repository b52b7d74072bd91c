"""Follow channels through a run: give every tensor its axes, and collect equations for its sizes.

The nodes are visited in execution order. Each dimension of a parameter or buffer starts as a new
axis. Each op's rule, from `tracing/ops/channels/`, then relates the axes of its operands and
returns those of its results. With `x` of shape (1, 8) and `a = nn.Linear(8, 6)`:

    x                      has an axis I of size 8, which is fixed because it is an input
    a.weight               gets the new axes (A, B)
    y = a(x)               merges B with I, and has the axis A
    y.view(self.heads, 2)  has the new axes (H, D), with A = H × D

The rule for `view` also says that its arguments are the sizes of H and D. Together with the origins
of those integers, that gives the equations `self.heads = size(H)` and `2 = size(D)`.

Whatever cannot be followed is fixed, such as all axes of an op that has no rule.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor, fx, nn

from modflow.editing import models
from modflow.editing.pruning.number_trace import NumberTrace
from modflow.editing.pruning.tracked_int import TrackedInt, map_ints
from modflow.tracing import ops, torch_compat
from modflow.tracing.facts import (
    AliasFacts,
    Facts,
    InputFacts,
    LayerFacts,
    OpFacts,
    OutputFacts,
    StateFacts,
    TensorSpec,
    ValueReadFacts,
    WeightViewFacts,
    facts_of,
)
from modflow.tracing.inputs.example import Example, Generated, parameters_of
from modflow.tracing.modules.sites import Site
from modflow.tracing.ops.channels import apply_rule
from modflow.tracing.ops.channels.moving import Axes, factory
from modflow.tracing.ops.channels.system import Axis, AxisSystem, Dims


class SizeEquation(NamedTuple):
    """The requirement that `number == sign * (the summed sizes of axes) + offset` after pruning.

    `number` and `offset` may be `TrackedInt`s. Without axes, it says that the two stay equal.
    """

    number: int
    axes: Sequence[Axis]
    sign: int  # -1 for an index that counts from the end, as in `x[:, -n:]`
    offset: int
    place: str  # where the model requires it, such as "blocks.0.attn at model.py:88"


@dataclass
class StateTensor:
    """A parameter or a buffer that the run uses, with its axes, its module and its name there."""

    tensor: Tensor
    axes: Axes
    site: Site
    name: str


class WeightNorm(NamedTuple):
    """The tensors of a weight that is `magnitude * direction / |direction|`."""

    direction: Tensor
    magnitude: Tensor
    dims: list[int]  # the dimensions of the direction that its length is taken over


class _IntArgument(int):
    """An integer argument of an op that knows its position among the op's integer arguments.

    A rule reports which arguments are sizes. The position leads from such an argument to the
    `TrackedInt` that the model passed for it.
    """

    position: int


class RunAxes:
    """The axes of every tensor in a run, and the equations that their sizes must satisfy.

    Attributes:
        system: The axes, how they are concatenated and flattened, and which are fixed.
        results: For each node, the axes of each of its results.
        state: The parameters and buffers that the run uses, by id, in the order of first use.
        equations: What the integers in the model's code require of the sizes.
        in_channels: For each op that mixes channels, such as `linear`, the axes that it consumes.
        out_channels: For the same ops, the axes that they produce.
        input_names: For each axis of one of the model's inputs, that input's name.
        places: For each op, where the model calls it, such as "blocks.0.attn at model.py:88".
        size_positions: For each op, which of its integer arguments are sizes, by their positions.
        weight_norms: The normalized weights that the run computes, by the id of their magnitude.
        recomputed: The tensors in ordinary attributes that the run replaces by new ones of the
            same shape, as a hook does with a weight, each with the axes of its replacement.
    """

    def __init__(self, numbers: NumberTrace, model: nn.Module, example: Example) -> None:
        self.system, self.run, self._numbers = AxisSystem(), numbers.run, numbers
        self.results: dict[fx.Node, list[Axes]] = {}
        self.state: dict[int, StateTensor] = {}
        self.equations = [SizeEquation(a, (), 1, b, place) for a, b, place in numbers.equalities]
        self.in_channels: dict[fx.Node, list[Axis]] = {}
        self.out_channels: dict[fx.Node, list[Axis]] = {}
        self.input_names: dict[Axis, str] = {}
        self.places: dict[fx.Node, str] = {}
        self.size_positions: dict[fx.Node, set[int]] = {}
        self.weight_norms: dict[int, WeightNorm] = {}
        self._model_tensor_ids = {id(tensor) for _, _, tensor in models.slots(model)}
        self._with_positions = cache(_with_int_positions)
        for node in self.run.nodes:
            self.results[node] = self._follow(node, facts_of(node))
        self.recomputed = [
            (tensor, self.axes_of(node))
            for tensor, node in numbers.replaced
            if [tuple(tensor.shape)] == [spec.type.shape for spec in facts_of(node).results]
        ]
        self._fix_outputs(model, example)
        self._fix_shared_memory(model)

    def axes_of(self, node: fx.Node) -> Axes:
        """Return the axes of a node's first result, or none if it has no result."""
        return next(iter(self.results[node]), ())

    def _follow(self, node: fx.Node, facts: Facts) -> list[Axes]:
        """Return the axes of each result of a node. All earlier nodes already have theirs."""
        if isinstance(facts, OpFacts):
            return self._follow_op(node, facts)
        if (
            isinstance(facts, StateFacts)
            and facts.holder
            and id(facts.value) in self._model_tensor_ids
        ):
            return [self._state_axes(facts.value, *facts.holder, facts.results[0])]
        if isinstance(facts, OutputFacts) or not facts.results:
            return []
        if facts.origin and not isinstance(facts, WeightViewFacts):
            # The node is another name for an earlier tensor, and so has that tensor's axes.
            origin, index = facts.origin
            if self._fit(axes := self.results[origin][index : index + 1], facts.results):
                return axes
        elif isinstance(facts, LayerFacts):
            return []  # Each of its results has a node of its own.
        return self._unprunable_axes(facts)

    def _unprunable_axes(self, facts: Facts) -> list[Axes]:
        """Return fixed axes for a tensor that pruning cannot slice, such as an input or a constant.

        The tensors that it comes from are fixed too, as the weight behind a stored view of it is.
        """
        system = self.system
        system.reason = f"a tensor in {facts.call.scope} is no parameter or buffer"
        if isinstance(facts, InputFacts):
            system.reason = f"they are the model's input {facts.name!r}"
        sources = [facts.origin[0], *facts.reads] if facts.origin else facts.reads
        system.fix(*(axis for source in sources for axes in self.results[source] for axis in axes))
        results = self._new_fixed_axes(facts.results)
        if isinstance(facts, InputFacts):
            self.input_names |= dict.fromkeys(results[0], facts.name)
        return results

    def _new_fixed_axes(self, specs: Sequence[TensorSpec]) -> list[Axes]:
        return [self.system.new_fixed(spec.type.shape or ()) for spec in specs]

    def _state_axes(self, tensor: Tensor, site: Site, name: str, spec: TensorSpec) -> Axes:
        """Return the axes of a parameter or a buffer, and create them at its first use."""
        if id(tensor) not in self.state:
            axes = tuple(map(self.system.new, spec.type.shape or ()))
            self.state[id(tensor)] = StateTensor(tensor, axes, site, name)
            is_plain = type(tensor) in (Tensor, nn.Parameter) and spec.stride is not None
            if (
                not is_plain
                or tensor.is_quantized
                or isinstance(site.module, torch.jit.ScriptModule)
            ):
                self.system.reason = f"{site.join(name)} is scripted, sparse, sharded or quantized"
                self.system.fix(*axes)
        return self.state[id(tensor)].axes

    def _follow_op(self, node: fx.Node, facts: OpFacts) -> list[Axes]:
        """Apply an op's rule, record its equations, and return the axes of its results."""
        system = self.system
        line = self._numbers.lines.get(node)
        place = f"{facts.call.scope} at {line}" if line else facts.call.scope
        self.places[node] = place
        system.reason = f"{facts.signature.op.name} pins them, in {place}"
        # The rule reports through these three lists. `reason` goes with each axis that it fixes.
        system.size_arguments, system.in_channels, system.out_channels = [], [], []
        system.uses_indices = any(_is_later_result(user) and user.users for user in node.users)
        operands = [
            Dims(self.axes_of(operand), spec.type.shape or (), spec.dtype)
            for operand, spec in zip(facts.operands, facts.operand_specs, strict=True)
        ]
        integers = self._numbers.int_arguments.get(node, [])
        results = (
            None
            if isinstance(facts, ValueReadFacts)
            else self._apply(facts.signature, operands, facts.results)
        )
        size_positions: set[int] = set()
        if results is None:
            if _is_truth_of_equal_shapes(facts):
                # The answer, as of `torch.equal`, does not depend on the order of the channels.
                system.broadcast(*(operand.axes for operand in operands))
            else:
                system.fix(*(axis for operand in operands for axis in operand.axes))
            results = self._new_fixed_axes(facts.results)
        else:
            size_positions = self.size_positions[node] = self._add_size_equations(integers, place)
            if facts.signature.op.name.strip("_") == "weight_norm":
                self._note_weight_norm(facts, operands)
            if system.in_channels or system.out_channels:
                self.in_channels[node], self.out_channels[node] = (
                    system.in_channels,
                    system.out_channels,
                )
        # Any other integer argument, such as a stride or a `dim`, must keep its value.
        for position, number in enumerate(integers):
            if type(number) is TrackedInt and position not in size_positions:
                self.equations.append(SizeEquation(number, (), 1, int(number), place))
        return results

    def _note_weight_norm(self, facts: OpFacts, operands: list[Dims]) -> None:
        """Record a weight norm, whose magnitude must be adjusted if its direction loses inputs.

        Only tensors that the model stores can be adjusted. For any others, the inputs are fixed.
        """
        direction, magnitude = operands
        dims = [at for at in range(direction.ndim) if magnitude.shape[at : at + 1] in ((), (1,))]
        sources = map(origin_facts, facts.operands)
        stored = [each.value for each in sources if isinstance(each, StateFacts)]
        if len(stored) == 2 and all(id(tensor) in self.state for tensor in stored):
            norm = WeightNorm(stored[0], stored[1], dims)
            first = self.weight_norms.setdefault(id(norm.magnitude), norm)
            if first.direction is norm.direction:
                return
            self.system.fix(*(self.state[id(first.direction)].axes[at] for at in first.dims))
        self.system.fix(*(direction.axes[at] for at in dims))

    def _add_size_equations(self, integers: list[int], place: str) -> set[int]:
        """Add an equation for each argument that the latest rule reported to be a size.

        Args:
            integers: The op's integer arguments as the model passed them. Empty if unknown.

        Returns:
            The positions in `integers` of the arguments that got an equation.
        """
        system, positions = self.system, set()
        for argument, axes, sign in system.size_arguments:
            if argument != sign * sum(system.sizes[axis] for axis in axes):
                system.fix(*axes)  # It is not their size even now, as in a clipped slice.
                continue
            number = int(argument)
            if type(argument) is _IntArgument and integers:
                number = integers[argument.position]
                positions.add(argument.position)
            self.equations.append(SizeEquation(number, axes, sign, 0, place))
        return positions

    def _apply(
        self, signature: ops.Signature, operands: list[Dims], specs: Sequence[TensorSpec]
    ) -> list[Axes] | None:
        """Return the axes of an op's results, or None if it has no rule that fits this call."""
        rule = signature.op.channels
        if (
            rule is None
            or (signature.sizes and rule is not factory)  # No other rule takes tensors as sizes.
            or any(len(each.axes) != len(each.shape) for each in operands)
        ):
            return None
        arguments = self._with_positions(signature).named(operands)
        if isinstance(arguments.pop("out", None), Dims):
            return None
        results = apply_rule(rule, self.system, [spec.type.shape for spec in specs], arguments)
        return results if results is not None and self._fit(results, specs) else None

    def _fit(self, results: list[Axes], specs: Sequence[TensorSpec]) -> bool:
        """Tell whether the sizes of these axes are the shapes that the run really produced."""
        shapes = [tuple([self.system.sizes[axis] for axis in axes]) for axes in results]
        return shapes == [spec.type.shape for spec in specs]

    def _fix_outputs(self, model: nn.Module, example: Example) -> None:
        """Fix the axes of the model's outputs, except for state that the model takes back.

        An output counts as such state if it holds several tensors and has the name of an argument
        of the traced method, as the cache `past_key_values` does. An argument that the example
        gives a single tensor cannot take it back.
        """
        argument_names = {parameter.name for parameter in parameters_of(model, example.method)}
        argument_names -= {
            name for name, given in example.named.items() if isinstance(given, Tensor | Generated)
        }
        for label, nodes in self.run.outputs:
            if label not in argument_names or len(nodes) == 1:
                self.system.reason = "they are the model's output" + f" {label!r}" * bool(label)
                self.system.fix(*(axis for node in nodes for axis in self.axes_of(node)))

    def _fix_shared_memory(self, model: nn.Module) -> None:
        """Fix distinct tensors that start at the same memory, since slicing would untie them."""
        ids_by_memory = defaultdict(set)
        for _, _, tensor in models.slots(model):
            is_plain = type(tensor) in (Tensor, nn.Parameter)
            if is_plain and (storage := torch_compat.storage_of(tensor)):
                ids_by_memory[storage, tensor.storage_offset()].add(id(tensor))
        for ids in ids_by_memory.values():
            for used in (self.state[key] for key in ids if len(ids) > 1 and key in self.state):
                self.system.reason = f"{used.site.join(used.name)} shares another tensor's memory"
                self.system.fix(*used.axes)


def origin_facts(node: fx.Node) -> Facts:
    """Return the facts of the node that made a tensor, behind any further names for the tensor."""
    facts = facts_of(node)
    while isinstance(facts, AliasFacts):
        facts = facts_of(facts.origin[0])
    return facts


def _is_truth_of_equal_shapes(facts: OpFacts) -> bool:
    """Tell whether an op hands Python one truth value about tensors that all have one shape."""
    shapes = {spec.type.shape for spec in facts.operand_specs}
    return facts.signature.op.kind is ops.Kind.TRUTH and len(shapes) == 1


def _is_later_result(node: fx.Node) -> bool:
    """Tell whether a node picks any result of an op but the first, as the indices of `max`."""
    facts = facts_of(node)
    return isinstance(facts, AliasFacts) and facts.slot > 0


def _with_int_positions(signature: ops.Signature) -> ops.Signature:
    """Return the signature with each integer argument replaced by an `_IntArgument`."""
    positions = count()

    def with_position(number: int) -> _IntArgument:
        argument = _IntArgument(number)
        argument.position = next(positions)
        return argument

    return signature.with_arguments(lambda pattern: map_ints(pattern, with_position))
