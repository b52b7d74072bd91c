"""Make the second model's state dict from the first model's, for `Match.convert`."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from ubelt import group_items

from modflow.analysis.matching.pairing import Pairing
from modflow.analysis.matching.transfers import Obstacle, Transfer, transfers
from modflow.analysis.matching.unused import used_tensors
from modflow.analysis.matching.weights import Held
from modflow.errors import ModflowError
from modflow.tracing.recording.call_site import warn
from modflow.wording import plural, shapes_text, some

_MOST_REASONS = 6


def convert(
    pairing: Pairing,
    state_dict: Any,
    own_state: Mapping[str, Any],
    notes: list[str],
    *,
    strict: bool,
) -> dict[str, Tensor]:
    """Return the converted state dict.

    Args:
        own_state: The second model's state dict, if it is at hand. Constant buffers that have no
            source, such as a mask, keep their values from there.
    """
    if not isinstance(state_dict, Mapping):
        raise ModflowError(
            f"convert takes the first model's state_dict(), not a {type(state_dict).__name__}."
        )
    converter, weights = _Converter(pairing, state_dict), pairing.b.weights
    for transfer in transfers(pairing):
        converter.carry_out(transfer)
    learned = {held for held in weights.holders if held.kind == "weight"}
    for node in pairing.b.nodes:  # Statistics are learned too, and so is a frozen norm's weight.
        if node.matrix or "var" in node.slots:
            learned.update(held for slot in node.slots.values() for held in slot.tensors)
    result, lacking = {}, {}
    for held in weights.holders:
        keys, value = weights.keys(held), converter.finished(held)
        if value is None and held in learned:
            lacking[keys[0]] = converter.reason(held)
        elif value is None and keys[0] in own_state and not own_state[keys[0]].is_meta:
            value = own_state[keys[0]].clone()
        result.update({key: value for key in keys if value is not None})
    if lacking and (strict or (not result and converter.missing_keys)):
        raise ModflowError(_lacking_text(lacking, converter.missing_keys, state_dict))
    for note in notes:
        warn(f"The converted weights may give other results. {note}.")
    return result


class _Converter:
    """Fills the second model's tensors, one transfer at a time."""

    def __init__(self, pairing: Pairing, state_dict: Mapping[str, Any]) -> None:
        self._pairing, self._state_dict = pairing, state_dict
        self._a, self._b = pairing.a.weights, pairing.b.weights
        self._values: dict[Held, Tensor] = {}  # flat
        self._filled: dict[Held, Any] = {}  # a mask, for a tensor that is filled in part
        self._reasons: dict[Held, str] = {}
        self._clashes: set[Held] = set()
        self.missing_keys: list[str] = []

    def carry_out(self, transfer: Transfer | Obstacle) -> None:
        if isinstance(transfer, Obstacle):
            self._reasons.update(dict.fromkeys(transfer.targets, transfer.reason))
            return
        found = [self._source(held, transfer.targets) for held in transfer.sources]
        sources = [tensor.reshape(-1) for tensor in found if tensor is not None]
        if len(sources) < len(found):
            return
        values = sources[0] if len(sources) == 1 else torch.cat(sources)
        if transfer.origins is None or transfer.places is None:
            self._fill(transfer.targets[0], slice(None), values)
            return
        start = 0
        for held in transfer.targets:
            end = start + self._b.info(held).size
            own = (transfer.origins >= 0) & (transfer.places >= start) & (transfer.places < end)
            origins = torch.from_numpy(transfer.origins[own]).to(values.device)
            self._fill(held, transfer.places[own] - start, values[origins])
            start = end

    def finished(self, held: Held) -> Tensor | None:
        """Return a tensor of the second model, or None unless all of it has one source."""
        if held not in self._values or held in self._filled or held in self._clashes:
            return None
        return self._values[held].view(self._b.info(held).shape or ())

    def reason(self, held: Held) -> str:
        """Say why a tensor of the second model is not finished."""
        if held in self._reasons:
            return self._reasons[held]
        if held in self._values:
            return "only a part of it has a source"
        wiring, choices = self._pairing.b, self._pairing.choices
        for node in wiring.nodes if choices else ():
            if any(held in slot.tensors for slot in node.slots.values()):
                for ours, theirs in choices:
                    if not {*node.steps}.isdisjoint(theirs):
                        names = some(self._pairing.names(0, ours))
                        return f"the wiring leaves a choice among {names}; decide it with given="
        if held not in self._used:
            return "the traced run did not use it; trace with an input or a mode that does"
        return "it has no partner in the first model"

    @cached_property
    def _used(self) -> set[Held]:
        return used_tensors(self._pairing.b)

    def _source(self, held: Held, targets: tuple[Held, ...]) -> Tensor | None:
        """Return a tensor of the first model from the state dict, under any of its keys."""
        keys = self._a.keys(held)
        key = next((key for key in keys if key in self._state_dict), None)
        if key is None:
            self.missing_keys += keys[:1]
            reason = f"the state dict lacks {keys[0]}" if keys else "its partner is not saved"
            self._reasons.update(dict.fromkeys(targets, reason))
            return None
        value, shape = self._state_dict[key], self._a.info(held).shape
        if not isinstance(value, Tensor) or value.shape != shape:
            found = (
                shapes_text([value.shape]) if isinstance(value, Tensor) else type(value).__name__
            )
            raise ModflowError(
                f"{key} should be a tensor of shape {shapes_text([shape or ()])}, but it is "
                f"{found}. convert takes the state dict of the first of the two matched models."
            )
        return value.detach()

    def _fill(self, held: Held, places: Any, values: Tensor) -> None:
        """Write values into a tensor. Where it has been written before, they must be the same."""
        size = self._b.info(held).size
        if held not in self._values:
            self._values[held], self._filled[held] = values.new_zeros(size), np.zeros(size, bool)
        tensor, filled = self._values[held], self._filled.get(held)
        values = values.to(tensor)
        if (filled is None or filled[places].any()) and not tensor.is_meta:
            again = slice(None) if filled is None else torch.from_numpy(filled[places])
            if not torch.allclose(tensor[places][again], values[again], 0, 0, equal_nan=True):
                self._clashes.add(held)
                self._reasons[held] = "it is shared by layers whose partners have different weights"
        tensor[places] = values
        if filled is not None:
            filled[places] = True
            if filled.all():
                del self._filled[held]


def _lacking_text(
    lacking: dict[str, str], missing: list[str], state_dict: Mapping[str, Any]
) -> str:
    """Return the error for the second model's parameters that have no source, with the reasons."""
    by_reason = list(group_items(lacking, lacking.__getitem__).items())
    lines = [f"The second model has {plural(len(lacking), 'parameter')} without a source."]
    lines += [f"  {some(keys)}: {reason}" for reason, keys in by_reason[:_MOST_REASONS]]
    if rest := [key for _, keys in by_reason[_MOST_REASONS:] for key in keys]:
        lines.append(f"  also {some(rest)}")
    if missing:
        lines.append(
            f"The state dict's keys are {some(list(map(repr, state_dict))) or 'none'}. They must "
            "be the first model's own, without a prefix or an outer dict."
        )
    return "\n".join(
        lines if missing else [*lines, "Pass strict=False to leave such parameters out."]
    )
