"""Reset units in place: new incoming weights, zero outgoing ones, and a clean optimizer state.

The new values come from a copy of each layer, whose tensors are filled with NaN before the layer's
own initializer runs on it. Whatever is still NaN afterwards is something that the layer does not
initialize.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from modflow.editing import models
from modflow.editing.copying import ModelCopier
from modflow.editing.pruning.checks import warn_of_unused_tensors
from modflow.editing.pruning.groups import ChannelAnalysis, Group, GroupMember
from modflow.editing.pruning.plans import validate_units_by_group
from modflow.errors import ModflowError
from modflow.tracing import torch_compat
from modflow.tracing.modules.layers import walk
from modflow.tracing.modules.sites import Site
from modflow.tracing.recording.call_site import warn
from modflow.undo import UndoLog, undoing

# With these, a layer with fewer outputs draws from the same distribution.
_ROW_WISE = (nn.Linear.reset_parameters, nn.Conv2d.reset_parameters)
# The options that hold the first value of Rprop's and Adagrad's state. Any other starts at zero.
_STARTS = {"step_size": "lr", "sum": "initial_accumulator_value"}


class _Write(NamedTuple):
    """New values for some slices of a tensor."""

    tensor: Tensor
    dim: int
    indices: Tensor
    values: Tensor | float


class Resetter:
    """Resets the units of one model. It is kept between calls, since an analysis takes long."""

    def __init__(self, analysis: ChannelAnalysis) -> None:
        self._analysis, self._layout = analysis, _layout(analysis.model)
        self._were_warned_of: set[Group] = set()

    def is_current(self) -> bool:
        """Tell whether the model still has the modules and the shapes that were analysed."""
        return self._layout == _layout(self._analysis.model)

    def reset(self, units: Any, optimizer: Any) -> None:
        """Reset the listed units of each group. If anything fails, nothing is changed."""
        chosen = validate_units_by_group(self._analysis.groups, units, "units")
        if optimizer is not None and not isinstance(getattr(optimizer, "state", None), Mapping):
            raise ModflowError(f"optimizer must be an optimizer, not a {type(optimizer).__name__}.")
        if isinstance(optimizer, torch.optim.LBFGS):
            raise ModflowError(
                "LBFGS keeps no state by unit. Make a new optimizer after the reset."
            )
        chosen = {group: sorted(set(listed)) for group, listed in chosen.items() if listed}
        if new := chosen.keys() - self._were_warned_of:
            warn_of_unused_tensors(self._analysis, {group: [] for group in new}, verb="reset")
            for group in new:
                _warn_of_missing_consumers(group)
            self._were_warned_of |= new
        with torch.no_grad():
            writes = [each for item in chosen.items() for each in self._writes_for(*item)]
            writes.sort(key=lambda write: not isinstance(write.values, Tensor))  # Zeros come last.
            _check_optimizer_has_one(optimizer, writes)
            states = [each for write in writes for each in _state_writes(write, optimizer)]
            undoing(partial(_carry_out, [*writes, *states]))

    def _writes_for(self, group: Group, units: list[int]) -> Iterator[_Write]:
        fresh: dict[Any, dict[str, Tensor]] = {}
        for member in group.members:
            site, name = member.state.site, member.state.name
            tensor = getattr(site.module, name)  # `model.to()` replaces buffers.
            self._check_can_be_reset(group, member, tensor)
            if _is_a_mask(group, member):
                continue
            indices = torch.from_numpy(member.rows[units].ravel()).to(tensor.device)
            if member.role == "consumer":
                yield _Write(tensor, member.dim, indices, 0.0)
                continue
            is_row_wise = member.dim == 0 and _initializes_rows_alike(site)
            key = site, len(indices) if is_row_wise else None
            if key not in fresh:
                fresh[key] = self._initialized(*key)
            values = fresh[key][name]
            values = values if is_row_wise else values.index_select(member.dim, indices)
            if values.isnan().any():
                neutral = self._analysis.roles.neutral_values.get(id(member.state.tensor))
                values = _without_initializer(member, tensor, indices, neutral)
            yield _Write(tensor, member.dim, indices, values)

    def _check_can_be_reset(self, group: Group, member: GroupMember, tensor: Tensor) -> None:
        site, transformed = member.state.site, self._analysis.roles.transformed
        if tensor.is_meta:
            raise ModflowError("reset_units needs weights, but the model is on the meta device.")
        if (
            isinstance(site.module, parametrize.ParametrizationList)
            or torch_compat.spectral_norms(site.module)
            or (member.role == "consumer" and id(member.state.tensor) in transformed)
        ):
            raise ModflowError(
                f"The units of {group.name!r} cannot be reset: {site.join(member.state.name)} is "
                "normalized or parametrized, so that zeros in it would not silence a unit. "
                "Remove that parametrization, or reset other groups."
            )

    def _initialized(self, site: Site, rows: int | None) -> dict[str, Tensor]:
        """Return a layer's own tensors as its initializer makes them, with NaN where it does not.

        Args:
            rows: How many outputs to make, or None for all.
        """
        own = {}
        for _, name, tensor in torch_compat.own_slots(site.module):
            new = tensor.new_empty(tensor.shape if rows is None else (rows, *tensor.shape[1:]))
            new = new.fill_(torch.nan) if new.is_floating_point() else new.copy_(tensor)
            own[name] = nn.Parameter(new, False) if isinstance(tensor, nn.Parameter) else new
        is_batch_norm = type(site.module).__module__ == "torch.nn.modules.batchnorm"
        if rows is not None or (is_batch_norm and "weight_orig" not in own):
            twin = object.__new__(type(site.module))  # torch's own initializers need no more.
            vars(twin).update(vars(site.module) | own)
            twin.reset_parameters()  # type: ignore[operator]
            return own
        held = {id(x): _on_meta(x) for _, _, x in models.slots(self._analysis.model)}
        held |= {id(getattr(site.module, name)): tensor for name, tensor in own.items()}
        twin = ModelCopier(held).copy(site.module)
        for initialize in _initializers(site):
            with suppress(Exception):  # Such a failure leaves NaN, as having no initializer does.
                initialize(twin)
            if not any(getattr(twin, name).isnan().any() for name in own):
                break
        return {name: getattr(twin, name).to(tensor) for name, tensor in own.items()}


def _layout(model: nn.Module) -> list[Any]:
    return [
        (module, [(name, tensor.shape) for _, name, tensor in torch_compat.own_slots(module)])
        for module in walk(model)
    ]


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _initializes_rows_alike(site: Site) -> bool:
    module = site.module
    is_stock = next(_initializers(site), None) in _ROW_WISE
    is_plain = {name for _, name, _ in torch_compat.own_slots(module)} <= {"weight", "bias"}
    return is_stock and is_plain and not getattr(module, "transposed", False)


def _initializers(site: Site) -> Iterator[Callable[[nn.Module], object]]:
    """Yield the initializer of each transformers model around a layer, and then the layer's own.

    Such a model replaces what its layers draw, and often with far smaller values.
    """
    around: Site | None = site
    while around is not None:
        if hasattr(around.module, "_init_weights") and hasattr(around.module, "config"):
            yield around.module._init_weights  # type: ignore[misc]
        around = around.parent
    for name in ("reset_parameters", "_reset_parameters"):
        if hasattr(type(site.module), name):
            yield getattr(type(site.module), name)


def _without_initializer(
    member: GroupMember, tensor: Tensor, indices: Tensor, neutral: float | None
) -> Tensor:
    """Return new slices for a tensor that its layer does not initialize.

    Args:
        neutral: 0 if the model adds the tensor, 1 if it multiplies by it, and else None.
    """
    old, is_vector = tensor.index_select(member.dim, indices), tensor.numel() in tensor.shape
    if member.role == "producer":
        scale = tensor[tensor.isfinite()].float().square().mean().sqrt().nan_to_num(1.0)
        return torch.zeros_like(old) if is_vector else torch.randn_like(old) * scale
    is_learned = isinstance(tensor, nn.Parameter)
    return (
        torch.full_like(old, neutral) if neutral is not None and is_vector and is_learned else old
    )


def _warn_of_missing_consumers(group: Group) -> None:
    """Warn if zeros in a group's consumers would not silence its units, or would stay for good."""
    consumers = [x for x in group.members if x.role == "consumer" and not _is_a_mask(group, x)]
    frozen = [x.state for x in consumers if not x.state.tensor.requires_grad]
    if not consumers:
        problem = "no weight consumes them, so their new values change the model's output at once"
    elif frozen:
        path = frozen[0].site.join(frozen[0].name)
        problem = f"{path} is frozen, so the slices that become zero will not be trained again"
    else:
        return
    warn(f"The units of {group.name!r} are reset, but {problem}.")


def _check_optimizer_has_one(optimizer: Any, writes: list[_Write]) -> None:
    groups = () if optimizer is None else optimizer.param_groups
    held = {id(weight) for group in groups for weight in group["params"]}
    if held and writes and held.isdisjoint(id(write.tensor) for write in writes):
        raise ModflowError(
            "The optimizer holds none of the weights that are to be reset. Pass the one that "
            "trains this model, or none."
        )


def _is_a_mask(group: Group, member: GroupMember) -> bool:
    """Tell whether a member is a buffer that goes with a weight, as a pruning mask does."""
    if member.role == "elementwise" or isinstance(member.state.tensor, nn.Parameter):
        return False
    return any(
        other.state.site is member.state.site and isinstance(other.state.tensor, nn.Parameter)
        for other in group.members
    )


def _state_writes(write: _Write, optimizer: Any) -> Iterator[_Write]:
    """Yield the writes that clear the gradient and an optimizer's state in a write's slices."""
    tensor, dim = write.tensor, write.dim
    if tensor.is_leaf and tensor.grad is not None and not tensor.grad.is_sparse:
        yield _Write(tensor.grad, dim, write.indices, 0.0)
    for name, state in ({} if optimizer is None else optimizer.state.get(tensor, {})).items():
        # A factored state, as Adafactor's, has a size of 1 along the other dimension.
        is_alike = isinstance(state, Tensor) and state.ndim == tensor.ndim
        if is_alike and state.shape[dim] == tensor.shape[dim]:
            start = float(optimizer.defaults.get(_STARTS.get(name), 0))
            yield _Write(state, dim, write.indices.to(state.device), start)


def _carry_out(writes: list[_Write], log: UndoLog) -> None:
    for tensor, dim, indices, values in writes:
        log.add(partial(tensor.index_copy_, dim, indices, tensor.index_select(dim, indices)))
        if isinstance(values, Tensor):
            tensor.index_copy_(dim, indices, values)
        else:
            tensor.index_fill_(dim, indices, values)
    log.forget()
