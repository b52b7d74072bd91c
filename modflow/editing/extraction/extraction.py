"""What an extracted module runs on."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from modflow.editing.extraction.absent import Memory
from modflow.editing.extraction.run import Run, Tap
from modflow.record import Shape


class Originals(dict[int, weakref.ref[Tensor]]):
    """The model's tensors by their bits, for as long as they live. A copy has none."""

    def __reduce__(self) -> Any:
        return Originals, ()


@dataclass(eq=False, repr=False)
class Extraction:
    """All that an `Extracted` runs on. `model` is a whole copy, with absent weights."""

    model: nn.Module
    entry: nn.Module  # the model, or what calls its method
    taps: set[Tap]
    outputs: list[str]
    as_dict: bool
    inputs: dict[str, list[Shape]]  # with their traced shapes
    arguments: dict[str, Any]  # the traced call's, with absent tensors
    bits: dict[str, int]  # of the arguments
    positional: int  # how many of those go by position
    names: dict[int, str]  # of the weights and arguments, by their bits
    answers: dict[str, Any]
    originals: Originals
    memory: Memory
    # A module of the copy that is listed in part, and the one that lists that part.
    listings: list[tuple[nn.Module, nn.Module]]

    def new_run(self, given: Mapping[str, Any]) -> Run:
        return Run(self.taps, len(self.outputs), given, self.answers, self.memory)
