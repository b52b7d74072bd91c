"""All that modflow guesses about an input.

A name decides only which dtype is tried first for an input that modflow generates. The graph is
still that of a true run, and `dtypes=` overrides the guess.
"""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import Tensor

_MASK = re.compile(r"(^|_)masks?$", re.IGNORECASE)
_IDS = re.compile(r"(^|_)(ids?|idx|index|indices|tokens|labels|positions?)$")
_LARGEST_MASK = 2**24  # elements that are looked through


def is_named_as_mask(name: str) -> bool:
    return bool(_MASK.search(name))


def dtypes_to_try(name: str, floats: torch.dtype) -> list[torch.dtype]:
    first = torch.bool if is_named_as_mask(name) else torch.long if _IDS.search(name) else floats
    return list(dict.fromkeys([first, floats, torch.long, torch.bool, torch.float32]))


def is_mask(tensor: Any) -> bool:
    """Whether an input holds nothing but zeros and ones."""
    if type(tensor) is not Tensor or tensor.layout is not torch.strided or tensor.is_nested:
        return False
    if tensor.dtype is torch.bool:
        return True
    if tensor.is_meta or tensor.is_quantized or not 0 < tensor.numel() <= _LARGEST_MASK:
        return False
    first = tensor[(0,) * tensor.dim()].item()  # settles nearly every case at once
    return first in (0, 1) and bool(((tensor == 0) | (tensor == 1)).all())
