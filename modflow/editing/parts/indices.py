"""Keeps an index that is out of range from reaching a kernel, in the runs that modflow makes."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from modflow.editing.parts.absent import Absent
from modflow.tracing import ops, torch_compat


class IndexGuard(TorchFunctionMode):
    """Raises before an op gets an index that is out of range, after which a GPU would be unusable.

    modflow tries sizes that a model may not take, such as a length past its table of positions.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        check_indices(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))


def check_indices(func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Raise if an op is about to give a kernel an index that is out of range."""
    op = ops.lookup(func)
    if op.values.check_indices:
        signature, tensors = ops.signature_of(op, args, kwargs)
        if signature.is_bound and Absent not in map(type, tensors):
            op.values.check_indices(_with_values, **signature.named(tensors))


def _with_values(value: Any) -> Tensor | None:
    is_plain = type(value) in (Tensor, nn.Parameter) and not torch_compat.is_transformed(value)
    return value if is_plain and not value.is_meta else None
