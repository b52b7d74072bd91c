"""Ops that ask for a tensor's device or change it, for a runner whose tensors are not there."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

DeviceOf = Callable[[Tensor], torch.device]
# The new device or None, and the other options of `Tensor.to`. None if nothing is converted.
Move = tuple[Any, dict[str, Any]] | None


def itself(device: torch.device) -> torch.device:
    return device


def index(device: torch.device) -> int:
    return -1 if device.index is None else device.index


def is_of_type(name: str) -> Callable[[torch.device], bool]:
    return lambda device: device.type == name


def to(device_of: DeviceOf, input: Tensor, *args: Any, **kwargs: Any) -> Move:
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
    if dtype is None:
        return None
    pattern = torch.empty(0, device=device_of(input)).type(dtype)
    return pattern.device, {"dtype": pattern.dtype}


def pin(device_of: DeviceOf, input: Tensor, *_: Any, **__: Any) -> Move:
    return None, {}
