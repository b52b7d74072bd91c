"""Lets a tail know how the head was called that made its input.

In `tail(head(ids, attention_mask=mask))`, the tail must use that mask too, and the length of `ids`.
So each part notes its call beside the memory of the tensors that it returns. The note lives as long
as that memory, and is found again through `detach()` but not through a copy.
"""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from modflow.editing.parts.absent import Absent, spec_of
from modflow.tracing import nested, torch_compat

_MOST_SHAPES = 8  # how many results in one piece of memory are remembered
_calls: Any = WeakIdKeyDictionary()  # for each storage: pairs of a result's shape and a `HeadCall`


@dataclass(frozen=True)
class HeadCall:
    """The model's arguments in the run that made a tensor."""

    model: str  # see `Extraction.model_name`
    names: frozenset[str]  # of all arguments that were passed
    positional: Sequence[str]  # the names of the arguments that were passed by position
    # The tensors that the trace had too, as absent ones. They are not kept alive, since a tail
    # knows to ask for them if it needs their values.
    sizes: dict[str, Any]
    others: dict[str, Any]  # all other arguments, as they were passed


def describe(
    model: str, positional: Sequence[str], arguments: Mapping[str, Any], traced: Container[str]
) -> HeadCall:
    """Return the note for a call. `traced` names the arguments that had tensors in the trace."""
    sizes, others = {}, {}
    with torch_compat.no_function_modes():
        for name, given in arguments.items():
            absent = nested.replace(given, lambda x: x if x.is_nested else Absent(spec_of(x), 0))
            if name in traced and set(map(type, nested.tensors_in(absent))) == {Absent}:
                sizes[name] = absent
            else:
                others[name] = given
    return HeadCall(model, frozenset(arguments), positional, sizes, others)


def remember(results: Any, call: HeadCall) -> None:
    """Note the call beside each tensor in a part's results."""
    with torch_compat.no_function_modes():
        for tensor in nested.tensors_in(results, objects=False):
            if (storage := torch_compat.storage_of(tensor)) is not None:
                _calls[storage] = [(tensor.shape, call), *_calls.get(storage, ())][:_MOST_SHAPES]


def recall(given: Any, model: str) -> HeadCall | None:
    """Return the call that made a tail's inputs, if a part of the same kind of model made them."""
    with torch_compat.no_function_modes():
        for tensor in nested.tensors_in(given, objects=False):
            storage = torch_compat.storage_of(tensor)
            for shape, call in () if storage is None else _calls.get(storage, ()):
                if shape == tensor.shape and call.model == model:
                    return call  # type: ignore[no-any-return]
    return None
