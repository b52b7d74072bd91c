"""Rules for the ops that ask for a tensor's device or change it.

In a shape-only or offloaded run a tensor may be on `meta`, while the model must see the device that
it would really be on. A `device_rule` answers a question such as `x.is_cuda` from that device. A
`changes_device` rule takes a function that gives a tensor's real device, and then the call's
arguments, and returns the `Move` that the call asks for.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

DeviceOf = Callable[[Tensor], torch.device]
# The new device (None to stay) and the other keywords for `Tensor.to`, or None for no conversion.
Move = tuple[Any, dict[str, Any]] | None


def itself(device: torch.device) -> torch.device:
    """Answer `x.device`."""
    return device


def index(device: torch.device) -> int:
    """Answer `x.get_device()`."""
    return -1 if device.index is None else device.index


def is_of_type(name: str) -> Callable[[torch.device], bool]:
    """Return the rule that answers `x.is_cuda`, or its like for another type of device."""
    return lambda device: device.type == name


def to(device_of: DeviceOf, input: Tensor, *args: Any, **kwargs: Any) -> Move:
    """Return the move that `to` or `type_as` asks for, in any of their forms."""
    device = kwargs.pop("device", None)
    flags = iter(("non_blocking", "copy"))
    for item in (*args, *(kwargs.pop(name) for name in ("other", "tensor") if name in kwargs)):
        if isinstance(item, Tensor):
            device, kwargs["dtype"] = device_of(item), item.dtype
        elif isinstance(item, torch.dtype | type):
            kwargs["dtype"] = item
        elif isinstance(item, bool):
            kwargs[next(flags, "memory_format")] = item
        elif item is not None:
            device = item
    return device, kwargs


def to_type(name: str) -> Callable[..., Move]:
    """Return the rule for a method that is named after a type of device, such as `x.cuda()`."""

    def move(
        device_of: DeviceOf, input: Tensor, device: Any = None, *_: Any, **kwargs: Any
    ) -> Move:
        here = device_of(input)
        if device is None:
            device = here if here.type == name else name
        target = torch.device(name, device) if isinstance(device, int) else device
        return target, {key: item for key, item in kwargs.items() if key == "memory_format"}

    return move


def cast(device_of: DeviceOf, input: Tensor, dtype: Any = None, *_: Any, **__: Any) -> Move:
    """Return the move that `x.type(dtype)` asks for. Without a dtype, it converts nothing."""
    if dtype is None:
        return None
    pattern = torch.empty(0, device=device_of(input)).type(dtype)
    return pattern.device, {"dtype": pattern.dtype}


def pin(device_of: DeviceOf, input: Tensor, *_: Any, **__: Any) -> Move:
    """Return a move that changes nothing: `pin_memory` keeps the device and the dtype."""
    return None, {}
