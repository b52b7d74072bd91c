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
from modflow.undo import UndoLog, undoing

# With these, a layer with fewer outputs draws from the same distribution.
_ROW_WISE = (nn.Linear.reset_parameters, nn.Conv2d.reset_parameters)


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
            self._were_warned_of |= new
        with torch.no_grad():
            writes = [each for item in chosen.items() for each in self._writes_for(*item)]
            writes.sort(key=lambda write: not isinstance(write.values, Tensor))  # Zeros come last.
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
            is_row_wise = member.dim == 0 and _initializes_rows_alike(site.module)
            key = site, len(indices) if is_row_wise else None
            if key not in fresh:
                fresh[key] = self._initialized(*key)
            values = fresh[key][name]
            values = values if is_row_wise else values.index_select(member.dim, indices)
            if values.isnan().any():
                values = _without_initializer(member, tensor, indices)
            yield _Write(tensor, member.dim, indices, values)

    def _check_can_be_reset(self, group: Group, member: GroupMember, tensor: Tensor) -> None:
        site, norms = member.state.site, self._analysis.run_axes.weight_norms.values()
        if tensor.is_meta:
            raise ModflowError("reset_units needs weights, but the model is on the meta device.")
        if (
            isinstance(site.module, parametrize.ParametrizationList)
            or torch_compat.spectral_norms(site.module)
            or any(member.state.tensor is norm.direction for norm in norms)
        ):
            raise ModflowError(
                f"The units of {group.name!r} cannot be reset: {site.join(member.state.name)} is "
                "normalized or parametrized, so that changing a slice would change other units. "
                "Remove that parametrization first."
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
        if rows is not None or type(site.module).__module__ == "torch.nn.modules.batchnorm":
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


def _initializes_rows_alike(module: nn.Module) -> bool:
    is_stock = getattr(type(module), "reset_parameters", None) in _ROW_WISE
    is_plain = {name for _, name, _ in torch_compat.own_slots(module)} <= {"weight", "bias"}
    return is_stock and is_plain and not getattr(module, "transposed", False)


def _initializers(site: Site) -> Iterator[Callable[[nn.Module], object]]:
    """Yield the layer's own initializer, and then that of each transformers model around it."""
    for name in ("reset_parameters", "_reset_parameters"):
        if hasattr(type(site.module), name):
            yield getattr(type(site.module), name)
    around: Site | None = site
    while around is not None:
        if hasattr(around.module, "_init_weights") and hasattr(around.module, "config"):
            yield around.module._init_weights  # type: ignore[misc]
        around = around.parent


def _without_initializer(member: GroupMember, tensor: Tensor, indices: Tensor) -> Tensor:
    """Return random values on the scale of a producer's others. Anything else stays as it is."""
    old = tensor.index_select(member.dim, indices)
    if member.role != "producer":
        return old
    return torch.randn_like(old) * tensor.square().mean().sqrt() * (tensor.ndim > 1)


def _is_a_mask(group: Group, member: GroupMember) -> bool:
    """Tell whether a member is a buffer that goes with a weight, as a pruning mask does."""
    if member.role == "elementwise" or isinstance(member.state.tensor, nn.Parameter):
        return False
    return any(
        other.state.site is member.state.site and isinstance(other.state.tensor, nn.Parameter)
        for other in group.members
    )


def _state_writes(write: _Write, optimizer: Any) -> Iterator[_Write]:
    """Yield the writes that clear an optimizer's state for the slices of a write."""
    tensor, dim = write.tensor, write.dim
    for name, state in ({} if optimizer is None else optimizer.state.get(tensor, {})).items():
        # A factored state, as Adafactor's, has a size of 1 along the other dimension.
        is_alike = isinstance(state, Tensor) and state.ndim == tensor.ndim
        if is_alike and state.shape[dim] == tensor.shape[dim]:
            is_rate = isinstance(optimizer, torch.optim.Rprop) and name == "step_size"
            start = float(optimizer.defaults["lr"]) if is_rate else 0.0
            yield _Write(state, dim, write.indices.to(state.device), start)


def _carry_out(writes: list[_Write], log: UndoLog) -> None:
    for tensor, dim, indices, values in writes:
        log.add(partial(tensor.index_copy_, dim, indices, tensor.index_select(dim, indices)))
        if isinstance(values, Tensor):
            tensor.index_copy_(dim, indices, values)
        else:
            tensor.index_fill_(dim, indices, values)
    log.forget()
