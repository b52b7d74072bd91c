"""What an extracted module runs on."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from modflow.editing.parts.absent import ResultCache
from modflow.editing.parts.hooks import CallHook
from modflow.editing.parts.run import Run
from modflow.record import Shape
from modflow.saved import Fields, Saved


@dataclass(eq=False, repr=False)
class Extraction(Saved):
    """All that an `Extracted` runs on. `model` is a whole copy, with absent weights."""

    model: nn.Module
    entry: nn.Module  # the model, or what calls its method
    hooks: set[CallHook]
    outputs: list[str]
    as_dict: bool
    inputs: dict[str, list[Shape]]  # with their traced shapes
    arguments: dict[str, Any]  # the traced call's, with absent tensors
    bits: dict[str, int]  # of the arguments
    positional: int  # how many of those go by position
    names: dict[int, str]  # of the weights and arguments, by their bits
    answers: dict[str, Any]
    # A module of the copy that is listed in part, and the one that lists that part.
    listings: list[tuple[nn.Module, nn.Module]]
    # The model's own tensors by their bits, for as long as they live. A copy has none.
    originals: dict[int, weakref.ref[Tensor]]
    cache: ResultCache = field(default_factory=ResultCache)

    def _saved_fields(self) -> Fields:
        return {
            name: item for name, item in vars(self).items() if name not in ("originals", "cache")
        }

    def _restore_fields(self, fields: Fields) -> None:
        vars(self).update(fields, originals={}, cache=ResultCache())

    def new_run(self, given: Mapping[str, Any]) -> Run:
        return Run(self.hooks, len(self.outputs), given, self.answers, self.cache)
