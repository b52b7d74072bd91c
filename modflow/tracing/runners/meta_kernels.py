"""An op's result from its operands' shapes, with no real kernel involved.

Shape-only runs build on these functions, and check their answers against real kernels in
`inference.py`. The parts from `extract` use them as they are, for the ops that they skip.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from modflow.tracing import nested, torch_compat
from modflow.tracing.ops import Op, Signature
from modflow.tracing.ops.layouts import META, meta_twin
from modflow.tracing.recording.limits import NeedsValues
from modflow.tracing.torch_compat import storage_of


def from_rule(signature: Signature, tensors: Sequence[Tensor]) -> Any:
    """Return the meta tensors that the op's shape rule gives, or None if it gives no answer."""
    rule = signature.op.shapes.rule
    if rule is None or not signature.is_bound:
        return None
    try:
        return rule(**signature.named(tensors))
    except Exception:
        return None  # The kernels know more forms of the call, and give the proper error.


def on_meta(func: Callable[..., Any], args: Any, kwargs: Any, tensors: Sequence[Tensor]) -> Any:
    """Run an op's meta kernel, and return its result.

    A view of a real operand is returned as a real view, so that writes through it are seen.
    """
    if kwargs.get("device") is not None:
        kwargs = {**kwargs, "device": META}
    if all(tensor.is_meta for tensor in tensors):
        return func(*args, **kwargs)
    twins = {id(tensor): meta_twin(tensor) for tensor in tensors}
    args, kwargs = nested.map_operands((args, kwargs), lambda tensor: twins[id(tensor)])
    real = {id(storage_of(twins[id(item)])): item for item in tensors if not item.is_meta}

    def back_to_real(result: Tensor) -> Tensor:
        base = real.get(id(storage_of(result)))
        if base is None or base.dtype != result.dtype:
            return result
        if result is twins[id(base)]:
            if result.shape != base.shape:
                raise NeedsValues("it resizes a real tensor")
            return base
        offset = base.storage_offset() + result.storage_offset()
        return base.as_strided(result.shape, result.stride(), offset)

    return nested.replace(func(*args, **kwargs), back_to_real, keep_unchanged=True)


def result_device(kwargs: dict[str, Any], devices: Sequence[torch.device]) -> torch.device:
    """Return the device of an op's result, given those of its operands."""
    if (named := kwargs.get("device")) is not None:
        return torch_compat.with_index(named)
    return next((device for device in devices if device.type != "cpu"), devices[0])


def moved(
    op: Op,
    func: Callable[..., Any],
    args: Any,
    kwargs: Any,
    device_of: Callable[[Tensor], torch.device],
) -> tuple[Any, torch.device]:
    """Return the result of `to`, `cuda` or the like on `meta`, and the device that it stands for.

    Args:
        device_of: Gives the device that each tensor among the arguments stands for.
    """
    assert op.shapes.changes_device is not None
    tensor, here = args[0], device_of(args[0])
    move = op.shapes.changes_device(device_of, *args, **kwargs)
    if move is None:  # `x.type()` only names the tensor's type.
        name = func(torch.empty(0, dtype=tensor.dtype, device=META))  # "torch.meta.FloatTensor"
        return name.replace(".meta.", "." if here.type == "cpu" else f".{here.type}."), here
    device, options = move
    device = here if device is None else torch_compat.with_index(device)
    options["copy"] = options.get("copy", False) or device != here
    return on_meta(Tensor.to, (tensor,), options, [tensor]), device
