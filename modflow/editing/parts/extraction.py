"""The state of a part: its copy of the model, and the plan for running that copy.

`build.py` makes it, and `module.py` and `tail.py` use it. The field names are in users' saved
files; see `modflow/saved.py`.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from modflow.editing.parts.absent_ops import ResultCache
from modflow.editing.parts.hooks import CallHook
from modflow.editing.parts.listing import Listings
from modflow.editing.parts.run import Run
from modflow.record import Shape
from modflow.saved import Fields, Saved


@dataclass(eq=False, repr=False)
class Extraction(Saved):
    """Everything that an `Extracted` module needs in order to run."""

    model: nn.Module  # a copy of the whole model, in which the weights left out are absent
    entry: nn.Module  # the module to call: `model`, or a `MethodCall` if a method was traced
    hooks: set[CallHook]  # those that are installed on the modules of `model`
    outputs: list[str]  # the names of the part's outputs
    as_dict: bool  # The user gave a list of outputs, so the part returns a dict.
    inputs: dict[str, list[Shape]]  # a tail's inputs with their traced shapes; empty for a head
    # The model's traced arguments by name, in order. A tail has a placeholder of the traced size
    # for each. A head needs only the names, and has None.
    arguments: dict[str, Any]
    bits: dict[str, int]  # each argument's bit in `Absent.sources`
    positional: int  # how many of the arguments were passed by position
    names: dict[int, str]  # the weight or the argument that each bit of `Absent.sources` stands for
    answers: dict[str, Any]  # what each value read gave in the trace, by `answer_key`
    listings: Listings  # See `listing.py`.
    # The original model's parameters and buffers by their bits, in case another branch needs one
    # that was left out. A part that was copied or loaded has none.
    originals: dict[int, weakref.ref[Tensor]]
    cache: ResultCache = field(default_factory=ResultCache)

    def _saved_fields(self) -> Fields:
        return {
            name: item for name, item in vars(self).items() if name not in ("originals", "cache")
        }

    def _restore_fields(self, fields: Fields) -> None:
        vars(self).update(fields, originals={}, cache=ResultCache())

    def new_run(self, given: Mapping[str, Any]) -> Run:
        """Return a run that has not started. `given` has a tail's inputs by name."""
        return Run(
            own_hooks=self.hooks,
            output_count=len(self.outputs),
            given=given,
            answers=self.answers,
            cache=self.cache,
        )
