"""The state of a part: its copy of the model, and the plan for running that copy.

`build.py` makes it, and `module.py` and `tail.py` use it. The field names are in users' saved
files; see `modflow/saved.py`.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from modflow.editing import models
from modflow.editing.bases import MethodCall
from modflow.editing.copying import ModelCopier
from modflow.editing.parts import heads
from modflow.editing.parts.absent import Absent
from modflow.editing.parts.absent_ops import AbsentExecutor, ResultCache
from modflow.editing.parts.flags import FlagLinks
from modflow.editing.parts.hooks import CallHook
from modflow.editing.parts.listing import Listings
from modflow.editing.parts.run import Run
from modflow.editing.sharing import BufferLinks
from modflow.record import Shape
from modflow.saved import Fields, Saved
from modflow.tracing.inputs.example import signature, unwrap
from modflow.tracing.nested import tensors_in

_UNSAVED = (
    "originals",
    "outside",
    "buffers",
    "flags",
    "cache",
    "verdicts",
    "redraws",
    "model_name",
)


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
    # for each. A head needs only to know whether each had tensors.
    arguments: dict[str, Any]
    bits: dict[str, int]  # each argument's bit in `Absent.sources`
    positional: int  # how many of the arguments were passed by position
    names: dict[int, str]  # the weight or the argument that each bit of `Absent.sources` stands for
    answers: dict[str, Any]  # what each value read gave in the trace, by `answer_key`
    listings: Listings  # See `listing.py`.
    # The original model's parameters and buffers by their bits, in case another branch needs one
    # that was left out. A part that was copied or loaded has none.
    originals: dict[int, weakref.ref[Tensor]]
    has_state: bool = False  # The traced run changed Python objects.
    # These tie the part to the model as well. See `cleanup.py`, `sharing.py` and `flags.py`.
    outside: list[Any] = field(default_factory=list)
    buffers: BufferLinks = field(default_factory=BufferLinks)
    flags: FlagLinks = field(default_factory=FlagLinks)
    cache: ResultCache = field(default_factory=ResultCache)
    verdicts: dict[Hashable, bool] = field(default_factory=dict)  # See `trials.py`.
    redraws: dict[tuple[bool, ...], bool] = field(default_factory=dict)  # See `draws.py`.

    @cached_property
    def model_name(self) -> str:
        """A name that the parts of one model have in common, even after saving and loading."""
        cls, names = type(self.model), ", ".join(each.name for each in self.parameters())
        return f"{cls.__module__}.{cls.__qualname__}({names})"

    def _saved_fields(self) -> Fields:
        return {name: item for name, item in vars(self).items() if name not in _UNSAVED}

    def _restore_fields(self, fields: Fields) -> None:
        Extraction.__init__(self, **fields, originals={})

    def new_run(self) -> Run:
        """Return a run that has not started."""
        return Run(
            self.entry,
            AbsentExecutor(self.answers, self.cache, self.verdicts),
            own_hooks=self.hooks,
            output_count=len(self.outputs),
            cache=self.cache,
        )

    def parameters(self) -> list[inspect.Parameter]:
        """Return the parameters of the model's `forward`, or of the method that was traced."""
        return signature(
            self.entry.bound if isinstance(self.entry, MethodCall) else unwrap(self.model)
        )

    def describe_call(self, positional: list[str], arguments: dict[str, Any]) -> heads.HeadCall:
        """Return the note that tells a tail of a call with these arguments."""
        traced = [name for name, each in self.arguments.items() if each is True or tensors_in(each)]
        return heads.describe(self.model_name, positional, arguments, traced)

    def with_tensors(self, tensors: dict[int, Tensor]) -> Extraction:
        """Return an extraction that runs on other tensors, as a `DataParallel` replica does.

        `tensors` has those for the listed weights, by id. The others follow them to their device.
        """
        device = next((tensor.device for tensor in tensors.values()), None)
        for _, _, held in models.slots(self.model):
            if device and type(held) is Absent:
                tensors[id(held)] = Absent((held.spec[0], held.spec[1], device), held.sources)
            elif id(held) not in tensors:
                tensors[id(held)] = held.to(device)
        copier = ModelCopier(tensors, share_weights=True)
        return replace(
            self,
            entry=copier.copy(self.entry),
            model=copier.copy_of(self.model),
            hooks=set(map(copier.copy_of, self.hooks)),
            listings=[],
            originals={},
            buffers=BufferLinks(),
            flags=FlagLinks(),
            cache=ResultCache(),
        )
