"""The functions that fx nodes call where fx cannot express what the model did.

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
    """A copy of an object that holds tensors, with an empty placeholder for each tensor.

    An fx node cannot take an arbitrary object with tensors inside as an argument. The graph keeps a
    template of the object instead, and `rebuild` fills it in when the graph runs.
    """

    value: Any
    tensors: list[Any]

    @classmethod
    def of(cls, value: Any, tensors: list[Any], shared: Sequence[object]) -> Template:
        """Return a deep copy of `value` with placeholders for `tensors`.

        The objects in `shared`, such as the model's modules, are referred to and not copied.
        """
        placeholders = {id(tensor): torch.empty(0, device="cpu") for tensor in tensors}
        copied = copy.deepcopy(value, {id(item): item for item in shared} | placeholders)
        return cls(copied, [placeholders[id(tensor)] for tensor in tensors])


def rebuild(template: Template, *tensors: Any) -> Any:
    """Return a new copy of the template's object, with `tensors` in place of its placeholders."""
    swaps = {id(old): new for old, new in zip(template.tensors, tensors, strict=True)}
    return copy.deepcopy(template.value, swaps)


def after_writes(tensor: Any) -> Any:
    """Return the tensor. The node marks that its memory was written to after it was made."""
    return tensor


def after_custom_function(tensor: Any) -> Any:
    """Return the tensor. The node marks it as a result of an `autograd.Function`.

    The gradient of such a result comes from the function's `backward`, not from the recorded ops.
    """
    return tensor


def unavailable() -> Any:
    """Raise an error. The node marks a value that the model got in a way fx cannot repeat."""
    raise ModflowError(
        "This node cannot be run: the model got its value in a way that an fx graph cannot repeat, "
        "such as through an attribute. Run the model itself instead."
    )
