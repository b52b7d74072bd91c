"""Ops that are traced as the simpler ops that they stand for.

Each takes the op and its arguments, and may return `NotImplemented` to have the op traced whole.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor


def cond(func: Any, condition: Any, if_true: Any, if_false: Any, operands: Any) -> Any:
    return (if_true if condition else if_false)(*operands)


def foreach(func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """One call for each position of the lists, since no value passes between positions."""
    given = (*args, *kwargs.values())
    lengths = {len(item) for item in given if isinstance(item, tuple | list)}
    has_scalar_list = any(isinstance(item, Tensor) and item.dim() for item in given)
    if len(lengths) != 1 or (length := lengths.pop()) < 2 or has_scalar_list:
        return NotImplemented

    def only(at: int, item: Any) -> Any:
        return item[at : at + 1] if isinstance(item, tuple | list) else item

    results = [
        func(*(only(at, item) for item in args), **{k: only(at, v) for k, v in kwargs.items()})
        for at in range(length)
    ]
    return results[0] and type(results[0])(result[0] for result in results)
