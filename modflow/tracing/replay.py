"""The functions that nodes call where fx has no way to spell what the model did.

Graph modules that were saved in version 1 import these from this file; see `saved.py`.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from modflow.errors import ModflowError
from modflow.saved import Saved


@dataclass(eq=False)
class Template(Saved):
    """An object that holds tensors, with an empty one in the place of each."""

    value: Any
    tensors: list[Any]

    @classmethod
    def of(cls, value: Any, tensors: list[Any], shared: Sequence[object]) -> Template:
        """Copy an object, but not its tensors, and nothing of what is `shared`."""
        blanks = {id(tensor): torch.empty(0, device="cpu") for tensor in tensors}
        copied = copy.deepcopy(value, {id(item): item for item in shared} | blanks)
        return cls(copied, [blanks[id(tensor)] for tensor in tensors])


def rebuild(template: Template, *tensors: Any) -> Any:
    swaps = {id(old): new for old, new in zip(template.tensors, tensors, strict=True)}
    return copy.deepcopy(template.value, swaps)


def after_writes(tensor: Any) -> Any:
    """Marks a tensor whose memory has been written to since it was made."""
    return tensor


def after_custom_function(tensor: Any) -> Any:
    """Marks a result of an `autograd.Function`, whose gradient is not that of its ops."""
    return tensor


def unavailable() -> Any:
    """Marks something that the model got in a way that a graph cannot repeat."""
    raise ModflowError("This node cannot be run: its value did not come from a call.")
