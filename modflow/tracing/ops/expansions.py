"""Rules for the ops that are traced as the simpler ops that they stand for.

Each rule takes the op's function and its arguments, and returns the op's result by calling other
ops, which the tracer records. It may return `NotImplemented` to have the op recorded whole.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor


def cond(func: Any, condition: Any, if_true: Any, if_false: Any, operands: Any) -> Any:
    """Run `torch.cond` as a plain `if`, so that the branch that is taken gets traced."""
    return (if_true if condition else if_false)(*operands)


def foreach(func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run a `_foreach_` op once for each position in its lists, and return the joined results.

    No value passes between positions, so one node for the whole call would make false edges.
    """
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
