"""Measure how much each unit matters, from its weights alone or on data.

A unit reaches the rest of the model only through the weights that consume it. Removing it is
therefore like setting those weights to zero, and both scores on data are built on that:

- The *contribution* is the root mean square of the unit's activation times the L2 norm of the
  weights that read it. Several readers add up as independent vectors do.
- The *first-order estimate* of the change in the loss is `sum(weight * gradient)` over those
  weights. The score is its root mean square over the batches, so that their signs do not cancel.
"""

from __future__ import annotations

import numbers
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from modflow.editing import models
from modflow.editing.copying import ModelCopier
from modflow.editing.dry_runs import dry_run
from modflow.editing.pruning.groups import ChannelAnalysis, Group, GroupMember
from modflow.editing.pruning.roles import WeightSources
from modflow.errors import ModflowError
from modflow.record import Record
from modflow.tracing import nested, ops, torch_compat
from modflow.tracing.facts import OpFacts, facts_of
from modflow.tracing.inputs.example import from_data
from modflow.tracing.modules.layers import walk
from modflow.tracing.modules.random_state import shared_random_state
from modflow.tracing.observer import LiveRun, Observer, OpEvent
from modflow.tracing.recording.call_site import warn
from modflow.tracing.start import watch
from modflow.undo import UndoLog, undoing
from modflow.wording import some

Scores = dict[Group, Tensor]  # one number for each unit
_Reader = tuple[str, frozenset[int]]  # an op's name and its weights' ids, the same in any run


def weight_norms(group: Group) -> Tensor:
    """Return the squared L2 norm of each unit's weights.

    Biases and other vectors count only if the group has no weight matrix. Weights on `meta` count
    as zero, so a model without weights keeps its first units. A unit with NaN ranks last.
    """
    weights = [member for member in group.members if isinstance(member.state.tensor, nn.Parameter)]
    matrices = [member for member in weights if member.state.tensor.ndim > 1]
    return sum(map(_squared_norms, matrices or weights), _zeros(group)).nan_to_num(-1.0)


def users_scores(group: Group, scores: Any) -> Tensor:
    """Return a group's entry in the user's `scores`, or raise if that is not valid."""
    if not isinstance(scores, Mapping):
        raise ModflowError(
            "scores maps each group's name to a number for each unit, as unit_scores() returns "
            f"it, but a {type(scores).__name__} was given."
        )
    if group.name not in scores:
        raise ModflowError(
            f"scores has no entry for the group {group.name!r}. Add one, or leave that group out "
            "with only= or skip=."
        )
    given = scores[group.name]
    values = given.tolist() if hasattr(given, "tolist") else given
    is_valid = isinstance(values, list | tuple) and len(values) == group.size
    if not (is_valid and all(isinstance(x, numbers.Real) and x == x for x in values)):
        raise ModflowError(
            f"The scores of {group.name!r} must be {group.size} numbers, one for each unit, and "
            "none of them NaN."
        )
    return torch.tensor(values, dtype=torch.float64, device="cpu")


def measure(
    analysis: ChannelAnalysis, record: Record, batches: Any, loss: Callable[..., Any] | None
) -> dict[str, list[float]]:
    """Return the score of each unit of each free group, for `Trace.unit_scores`."""
    if isinstance(batches, Tensor | Mapping | str) or not isinstance(batches, Iterable):
        raise ModflowError(
            f"batches must be a list of batches or a data loader, not a {type(batches).__name__}. "
            "Put a single batch into a list."
        )
    if loss is not None and (not callable(loss) or type(loss).__module__.startswith("torch.nn.")):
        raise ModflowError(
            "loss must be a function loss(model, batch) that runs the model and returns a scalar, "
            "such as lambda model, batch: criterion(model(batch[0]), batch[1])."
        )
    if any(tensor.is_meta for _, _, tensor in models.slots(analysis.model)):
        raise ModflowError("unit_scores runs the model, but its weights are on the meta device.")
    groups = [group for group in analysis.groups if not group.fixed]

    def score(log: UndoLog) -> tuple[Scores, int]:
        shared_random_state.hold(log)  # It is restored at the end, and not after each batch.
        torch_compat.keep_thread_state(log)
        torch_compat.set_inference_mode(False, log)
        if loss is None:
            return _contributions(analysis, groups, record, batches)
        return _loss_changes(analysis, groups, batches, loss)

    scores, count = undoing(score)
    if not count:
        raise ModflowError("batches is empty. Give at least one batch, or a fresh iterator.")
    if spoiled := [group.name for group in groups if not scores[group].isfinite().all()]:
        raise ModflowError(
            f"The scores of {spoiled[0]!r} are not finite: the model or the loss overflows or "
            "gives NaN on these batches. Check them, or score the model in float32."
        )
    return {group.name: scores[group].tolist() for group in groups}


def _loss_changes(
    analysis: ChannelAnalysis, groups: list[Group], batches: Any, loss: Callable[..., Any]
) -> tuple[Scores, int]:
    """Return the first-order estimates, and the number of batches.

    The loss runs a copy of the model on the same memory. Its weights are parameters of their own,
    so the model's gradients stay as they are, and frozen weights get a gradient too.
    """
    readers = {group: _readers_of(group) for group in groups}
    read = {id(member.state.tensor) for members in readers.values() for member in members}
    twins: dict[int, Tensor] = {
        id(tensor): nn.Parameter(tensor.detach(), tensor.is_floating_point())
        for _, _, tensor in models.slots(analysis.model)
        if isinstance(tensor, nn.Parameter)
    }
    model = ModelCopier(twins, share_weights=True).copy(analysis.model)
    if mode := analysis.run_axes.run.mode:
        models.set_training(model, mode == "train")
    for rnn in (each for each in walk(model) if isinstance(each, nn.RNNBase) and not each.training):
        rnn.training, rnn.dropout = True, 0.0  # cuDNN has no backward pass in eval mode.
    scores, count = {group: _zeros(group) for group in groups}, 0
    reached = set[Group]()

    def add(batch: Any, log: UndoLog) -> None:
        torch.set_grad_enabled(True)
        value = loss(model, nested.replace(batch, lambda x: x.clone() if x.is_inference() else x))
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise ModflowError("loss(model, batch) must return a tensor with one element.")
        if not read:
            return
        # Asking for every gradient makes a reentrant checkpoint raise instead of being passed over.
        wanted = [twin for twin in twins.values() if twin.requires_grad]
        try:
            found = torch.autograd.grad(value, wanted, allow_unused=True) if value.grad_fn else ()
        except RuntimeError as error:
            raise ModflowError(
                f"The gradients of the loss cannot be computed: {error} If the model uses "
                "activation checkpoints, turn them off or pass use_reentrant=False."
            ) from error
        keys = [key for key, twin in twins.items() if twin.requires_grad]
        gradients = {key: x for key, x in zip(keys, found, strict=False) if x is not None}
        if not gradients:
            raise ModflowError(
                "The loss does not depend on the model's weights. It must call the model that it "
                "is passed as its first argument, with gradients on."
            )
        for group, members in readers.items():
            change = _zeros(group)
            for member in (each for each in members if id(each.state.tensor) in gradients):
                weight, gradient = member.state.tensor, gradients[id(member.state.tensor)]
                change += _by_unit(member, _precise(weight.detach()) * gradient.to_dense())
                reached.add(group)
            scores[group] += change.square()

    for count, batch in enumerate(batches, 1):  # noqa: B007
        dry_run(model, partial(add, batch))
    if count and (others := [repr(group.name) for group in groups if group not in reached]):
        warn(
            f"The loss gives no gradient to the weights of {some(others)}, so their scores are "
            "zero. Use a loss and batches that reach them, or leave them out with skip=."
        )
    return {group: (total / max(count, 1)).sqrt() for group, total in scores.items()}, count


def _readers_of(group: Group) -> list[GroupMember]:
    """Return a group's consumer parameters, or all its parameters if it has no consumer."""
    weights = [each for each in group.members if isinstance(each.state.tensor, nn.Parameter)]
    weights = [each for each in weights if each.state.tensor.is_floating_point()]
    return [each for each in weights if each.role == "consumer"] or weights


def _contributions(
    analysis: ChannelAnalysis, groups: list[Group], record: Record, batches: Any
) -> tuple[Scores, int]:
    """Return each unit's contribution, and the number of batches."""
    run_axes, root = analysis.run_axes, analysis.run_axes.system.root
    consumed = defaultdict(set)
    for use in analysis.roles.uses:
        if use.role == "consumer":
            consumed[use.node].add(use.slot)
    places: dict[_Reader, tuple[int, int]] = {}  # the operand and the dimension that each reads
    found = {}
    for node, slots in consumed.items():
        facts, summed = facts_of(node), set(map(root, run_axes.in_channels.get(node, ())))
        assert isinstance(facts, OpFacts)
        reader = facts.signature.op.name, analysis.roles.sources.in_op(facts)
        for position, operand in enumerate(facts.operands):
            axes = run_axes.axes_of(operand)
            dims = [dim for dim, axis in enumerate(axes) if root(axis) in summed]
            is_input = position == 0 or analysis.roles.sources.of(operand) is None
            if dims and is_input and reader not in places:
                places[reader], found[reader] = (position, dims[-1]), (axes[dims[-1]], slots)
    observer, count = _Activations(places), 0
    for count, batch in enumerate(batches, 1):
        example = replace(from_data(batch), method=analysis.example.method)
        example.fit_to(list(walk(analysis.model)), None, analysis.limits.input_bytes)
        if error := watch(analysis.model, example, record, analysis.limits, observer).error:
            raise ModflowError(
                f"The model fails on batch {count}: {str(error).splitlines()[0]} Without loss=, "
                "each batch is passed as input_data is, so it must hold no labels."
            ) from error
        observer.finish_batch()
    scores = {group: _zeros(group) for group in groups}
    by_number, measured = {group.number: group for group in groups}, set()
    for reader, (squares, rows_seen) in observer.totals.items():
        axis, slots = found[reader]
        for key, rows in analysis.layout(axis).items():
            if group := by_number.get(key):  # type: ignore[arg-type]
                members = [x for x in _readers_of(group) if (id(x.state.tensor), x.dim) in slots]
                mean_square = squares[torch.from_numpy(rows)].mean(1) / max(rows_seen, 1)
                scores[group] += mean_square * sum(map(_squared_norms, members))
                measured |= {group} if members else set()
    if count and (others := [group for group in groups if group not in measured]):
        scores |= {group: weight_norms(group) for group in others}
        warn(
            f"No weight reads the units of {some([repr(group.name) for group in others])} where "
            "they can be measured, so their scores are their weight norms. Pass loss= to measure "
            "them on the data."
        )
    return {group: total.sqrt() for group, total in scores.items()}, count


class _Activations(Observer):
    """Sums the squares of what each reader takes in, for each channel.

    Attributes:
        totals: For each reader, those sums and the number of values in each.
    """

    def __init__(self, places: Mapping[_Reader, tuple[int, int]]) -> None:
        self.totals: dict[_Reader, tuple[Tensor, int]] = {}
        self._places, self._names = places, {name for name, _ in places}

    def start(self, run: LiveRun) -> None:
        self._sources, self._in_batch = WeightSources(), list[tuple[_Reader, Tensor, int]]()

    def after_op(self, event: OpEvent) -> Any:
        if event.op.name in self._names and event.nodes:
            facts = facts_of(event.nodes[0])
            assert isinstance(facts, OpFacts)
            if (reader := (event.op.name, self._sources.in_op(facts))) in self._places:
                position, dim = self._places[reader]
                _, operands = ops.signature_of(event.op, event.args, event.kwargs)
                values = _precise(operands[position].detach()).movedim(dim, 0)
                squares = values.abs().square().unsqueeze(-1).flatten(1)
                self._in_batch.append((reader, squares.sum(1).cpu().double(), squares.shape[1]))
        return event.result

    def finish_batch(self) -> None:
        """Add the latest run to the totals. An earlier attempt at the same batch does not count."""
        for reader, squares, count in self._in_batch:
            before, counted = self.totals.get(reader, (0, 0))
            self.totals[reader] = squares + before, count + counted


def _zeros(group: Group) -> Tensor:
    return torch.zeros(group.size, dtype=torch.float64, device="cpu")


def _precise(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _squared_norms(member: GroupMember) -> Tensor:
    weight = member.state.tensor.detach()
    if weight.is_meta:
        return torch.zeros(len(member.rows), dtype=torch.float64, device="cpu")
    if member.state.name.endswith("_orig"):  # `torch.nn.utils.prune` multiplies it by a mask.
        mask = getattr(member.state.site.module, f"{member.state.name[:-5]}_mask", None)
        weight = weight if mask is None else weight * mask
    slices = weight.movedim(member.dim, 0).reshape(weight.shape[member.dim], -1)
    dtype = torch.promote_types(slices.dtype, torch.float32)
    norms = torch.linalg.vector_norm(slices, dim=1, dtype=dtype).cpu().double()
    return norms.square()[torch.from_numpy(member.rows)].sum(1)  # type: ignore[no-any-return]


def _by_unit(member: GroupMember, values: Tensor) -> Tensor:
    """Sum a tensor that is shaped like a member over the slices of each unit."""
    by_index = values.movedim(member.dim, 0).unsqueeze(-1).flatten(1).sum(1).cpu().double()
    return by_index[torch.from_numpy(member.rows)].sum(1)
