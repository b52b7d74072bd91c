"""Every private torch API that modflow relies on."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _functorch
from torch.fx import _symbolic_trace
from torch.utils._python_dispatch import TorchDispatchMode

# Inside this context no TorchFunctionMode is called, so the tracer does not see its own work.
unwatched: Callable[[], Any] = torch._C.DisableTorchFunction

# Inside this one no kernel is relayed. It suits plain tensors only, as subclasses are off too.
unrelayed: Callable[[], Any] = torch._C._DisableTorchDispatch

grouped_mm = torch._grouped_mm  # what a mode sees of `functional.grouped_mm`

CALL = "_call_impl"  # the method behind `module(...)`, hooks included
COMPILED_CALL = "_compiled_call_impl"  # its replacement after `module.compile()`
CHILDREN, PARAMETERS, BUFFERS = "_modules", "_parameters", "_buffers"
FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
HOOK_TABLES = frozenset(name for name in vars(nn.Module()) if "hooks" in name)


def children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """Like `named_children`, but with every name of a shared child, and never hidden."""
    return _filled(module._modules)


def parameters(module: nn.Module) -> list[tuple[str, Tensor]]:
    return _filled(module._parameters)


def buffers(module: nn.Module) -> list[tuple[str, Tensor]]:
    return _filled(module._buffers)


def _filled(table: Any) -> list[tuple[str, Any]]:
    return [item for item in table.items() if item[1] is not None] if table else []


def overloads(func: Any, name: str) -> list[Any]:
    """The dispatcher's ops behind a function. They carry its schema and its tags."""
    if isinstance(func, torch._ops.OpOverload):
        return [func]
    packet = func if is_dispatcher_op(func) else getattr(torch.ops.aten, name, None)
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return []
    return [getattr(packet, overload) for overload in packet.overloads()]


def is_dispatcher_op(func: Any) -> bool:
    return isinstance(func, torch._ops.OpOverload | torch._ops.OpOverloadPacket)


def is_higher_order(func: Any) -> bool:
    return isinstance(func, torch._ops.HigherOrderOperator)


def schema(overload: Any) -> Any:
    return overload._schema


def unwrapped(tensor: Tensor) -> Tensor:
    """The tensor beneath the wrappers of `torch.vmap` and `torch.func`."""
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def set_version(tensor: Tensor, value: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((tensor,), (value,))


def finish_fsdp_setup(module: Any) -> None:
    """FSDP registers hooks at its first call and never again, so they must outlive the trace."""
    module._get_fsdp_state()._lazy_init()


def is_fsdp_root(module: Any) -> bool:
    return bool(module._get_fsdp_state()._is_root)


@contextmanager
def fx_leaf_functions(namespaces: Iterable[dict[str, Any]]) -> Iterator[None]:
    """Let `math` and the functions marked with `fx.wrap` take proxies, as classic fx does."""
    with _symbolic_trace._Patcher() as patcher:
        _symbolic_trace._patch_wrapped_functions(patcher)
        functions = {id(value) for value in vars(math).values() if callable(value)}
        for namespace in (vars(math), *namespaces):
            _symbolic_trace._autowrap_check(patcher, namespace, functions)
        yield


class KernelRelay(TorchDispatchMode):
    """Calls kernels again from Python, where a TorchFunctionMode sees them.

    TorchScript and C++ extensions call kernels directly; their edges would be lost in silence.
    The mode is pushed by hand, because `with` also sets flags that all threads share.
    """

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports torch._dynamo, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))

    def start(self) -> None:
        torch._C._push_on_torch_dispatch_stack(self)

    def stop(self) -> bool:
        """Leave the stack if this mode is on top, and say whether it was."""
        size = torch._C._len_torch_dispatch_stack()
        if size and torch._C._get_dispatch_stack_at(size - 1) is self:
            torch._C._pop_torch_dispatch_stack(None)
            return True
        return False
