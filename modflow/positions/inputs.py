"""Choose the inputs whose positions are followed, and run the model with a follower."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.backends import mha

from modflow.editing import models
from modflow.editing.sparing import sparing_stores
from modflow.errors import ModflowError, NeedsWeightsError, suggestion
from modflow.options import Limits
from modflow.positions.follower import Follower
from modflow.record import Record, Shape
from modflow.tracing import nested
from modflow.tracing.attempts import Outcome
from modflow.tracing.inputs.example import Example, Generated
from modflow.tracing.start import watch
from modflow.undo import UndoLog, undoing


@dataclass(frozen=True)
class Subject:
    """A traced model, and what it takes to run it again."""

    model: nn.Module
    example: Example
    record: Record
    limits: Limits

    def follow(
        self, example: Example, follower: Follower, is_final: Callable[[Outcome], bool]
    ) -> Outcome:
        """Run the model with a follower, on shapes alone if that is enough.

        Args:
            is_final: Tells whether to accept a run in which a mask or an index had no values.
                Otherwise the run is repeated with real tensors.
        """
        is_weightless = any(tensor.is_meta for _, _, tensor in models.slots(self.model))
        for run in (
            ("real",) if self.record.run == "real" and not is_weightless else ("auto", "real")
        ):
            outcome = undoing(partial(self._watch, example, follower, run))
            if outcome.error or not follower.question.needed_values or is_final(outcome):
                break
            if is_weightless:
                raise NeedsWeightsError(
                    "The answer depends on a mask or an index that this model holds or computes, "
                    "but its weights are on the meta device. Build it with weights; random ones do."
                )
        return outcome

    def _watch(self, example: Example, follower: Follower, run: str, log: UndoLog) -> Outcome:
        # With a padding mask, torch's transformer would use nested tensors, which have no tags.
        log.add(partial(mha.set_fastpath_enabled, mha.get_fastpath_enabled()))
        mha.set_fastpath_enabled(False)
        arguments = self.model, example, self.record, self.limits, follower
        return sparing_stores(self.model, lambda: watch(*arguments, run=run))

    def is_list_of_images(self, name: str) -> bool:
        """Tell whether an argument is a list of images that the model makes into one batch."""
        images = self.example.named[name]
        if not isinstance(images, list | tuple) or not images:
            return False
        if not all(isinstance(x, Tensor) and x.ndim == 3 for x in images):
            return False
        first = next((step.in_shapes for step in self.record.steps if step.kind == "layer"), ())
        return any(len(x) == 4 and x[:2] == (len(images), len(images[0])) for x in first)


def shapes_by_argument(example: Example) -> dict[str, list[Shape]]:
    """Return the shapes of the tensors in each argument that has any."""
    found = {
        name: [value.shape]
        if isinstance(value, Generated)
        else [tuple(x.shape) for x in nested.tensors_in(value)]
        for name, value in example.named.items()
    }
    return {name: shapes for name, shapes in found.items() if shapes}


def chosen_argument(example: Example, name: Any) -> tuple[str, Shape]:
    """Return the argument that `input=` names, or else the first, with its first tensor's shape."""
    shapes = shapes_by_argument(example)
    if not shapes:
        raise ModflowError(
            "The model was traced without a tensor, so it has no positions to follow."
        )
    if name is not None and (not isinstance(name, str) or name not in shapes):
        raise ModflowError(
            f"input names one of the traced arguments, which are {', '.join(shapes)}, and not "
            f"{name!r}.{suggestion(name, shapes)}"
        )
    name = name or next(iter(shapes))
    return name, shapes[name][0]


def doubled(example: Example, names: Collection[str], dim: int) -> Example:
    """Return the example with two positions wherever these arguments have one along `dim`."""

    def twice(tensor: Tensor) -> Tensor:
        return torch.cat([tensor] * 2, dim) if tensor.shape[dim : dim + 1] == (1,) else tensor

    for name in names:
        value = example.named[name]
        if not isinstance(value, Generated):
            example = example.with_argument(name, nested.replace(value, twice))
        elif value.shape[dim : dim + 1] == (1,):
            shape = (*value.shape[:dim], 2, *value.shape[dim + 1 :])
            example = example.with_argument(name, replace(value, shape=shape))
    return example


def argument_of(input_name: str, names: Collection[str]) -> str | None:
    """Return which of these arguments an input belongs to. `batch.image` belongs to `batch`."""
    return next(
        (x for x in names if input_name == x or input_name.startswith((f"{x}.", f"{x}["))), None
    )
