"""Guesses about an input: its dtype from its name, and whether it is a mask.

For an input that modflow generates, a name decides which dtype is tried first, and whether it is
filled like a mask. The graph still comes from a real call of the model, and `dtypes=` overrides the
guessed dtype.
"""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import Tensor

_MASK = re.compile(r"(^|_)masks?$", re.IGNORECASE)
_IDS = re.compile(r"(^|_)(ids?|idx|index|indices|tokens|labels|positions?)$")
_LARGEST_MASK = 2**24  # `is_mask` does not scan the values of a tensor with more elements.


def is_named_as_mask(name: str) -> bool:
    return bool(_MASK.search(name))


def dtypes_to_try(name: str, floats: torch.dtype) -> list[torch.dtype]:
    """Return the dtypes for an input of this name, likeliest first. `floats` is the model's own."""
    first = torch.bool if is_named_as_mask(name) else torch.long if _IDS.search(name) else floats
    return list(dict.fromkeys([first, floats, torch.long, torch.bool, torch.float32]))


def is_mask(tensor: Any) -> bool:
    """Return whether an input is a dense tensor that holds nothing but zeros and ones."""
    if type(tensor) is not Tensor or tensor.layout is not torch.strided or tensor.is_nested:
        return False
    if tensor.dtype is torch.bool:
        return True
    if tensor.is_meta or tensor.is_quantized or not 0 < tensor.numel() <= _LARGEST_MASK:
        return False
    first = tensor[(0,) * tensor.dim()].item()  # One element rules out most tensors.
    return first in (0, 1) and bool(((tensor == 0) | (tensor == 1)).all())
