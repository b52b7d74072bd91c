"""Shape-only running: what depends on weights lives on `meta`, and the rest stays real.

Ids, masks and positions are cheap and are often inspected, so they keep their values. The model
is not told: a hollow tensor reports the device on which it would have been.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from modflow.tracing import nested, ops, private, shape_rules, stock_layers
from modflow.tracing.flow import Flow, storage_of
from modflow.tracing.runner import NeedsValues, OpCall, Runner
from modflow.tracing.shape_rules import META

_LARGEST_REAL = 2**20  # elements of a constant that is patterned on a hollow tensor
_PLAIN = (Tensor, nn.Parameter)
_MOVES = frozenset({"to", "cpu", "cuda", "type", "pin_memory"})

# How to make a result again: the position of an operand that is returned, or a layout.
Recipe = int | tuple[torch.Size, tuple[int, ...], torch.dtype] | None


class ShapeRunner(Runner):
    name = "shapes"

    def __init__(self, home: torch.device, *, could_be_real: bool, assume_routing: bool) -> None:
        self.home, self._device_type = home, home.type
        self.saw_routing = False
        self.assumed: Callable[[str], None] = lambda name: None
        self._could_be_real = could_be_real
        self._assume_routing = assume_routing
        self._recipes: dict[Hashable, tuple[type | None, list[Recipe]]] = {}

    def skips(self, call: OpCall) -> bool:
        if call.op.relabels and len(call.tensors) == 1:
            return bool(call.tensors[0].is_meta)
        for tensor, value in zip(call.tensors, call.values, strict=True):
            if tensor.is_meta or value.memory.shape_only:
                return True
        return False

    def shortcut(self, module: nn.Module, forward: Any, x: Tensor, flow: Flow) -> Tensor | None:
        rule = stock_layers.rule_for(module, forward)
        if rule is None or not x.is_meta or torch.is_autocast_enabled(self._device_type):
            return None
        weights = vars(module)[private.PARAMETERS]
        for weight in weights.values():
            # A weight that an op has touched may have been written to, which is an edge.
            if weight is not None and (type(weight) is not nn.Parameter or flow.known(weight)):
                return None
        try:
            with private.unrelayed():
                return rule(module, x, **weights)
        except Exception:
            return None  # the layer itself knows better, or gives the proper error

    def describe(
        self, op: ops.Op, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if op.name in ops.DEVICE_READS and args and getattr(args[0], "is_meta", False):
            return func(torch.empty(0, dtype=args[0].dtype, device=self.home))
        if op.name in ops.PRINTS and args[0].is_meta:
            if self._could_be_real:
                raise NeedsValues("it prints a tensor")
            return repr(args[0])
        return func(*args, **kwargs)

    def reveal(self, call: OpCall) -> Any:
        if any(tensor.is_meta for tensor in call.tensors) or any(
            value.memory.stale for value in call.values
        ):
            raise NeedsValues(f"it reads a tensor's values ({call.op.name})")
        return call.run()

    def pretend(self, call: OpCall) -> Any:
        op = call.op
        autocast = torch.is_autocast_enabled(self._device_type)
        if autocast and self._could_be_real:
            raise NeedsValues("autocast does not apply to shape-only tensors")
        for tensor in call.tensors:
            if type(tensor) not in _PLAIN or tensor.layout is not torch.strided:
                raise NeedsValues(f"a {type(tensor).__name__} of its kind has no shape-only form")
        if op.name == "assert":
            return None
        if op.name == "type" and len(call.args) == 1 and not call.kwargs:
            return self.describe(op, call.func, call.args, call.kwargs)
        if op.relabels and not call.tensors[0].is_meta:
            raise NeedsValues(f"it gives a real tensor new contents ({op.name})")

        result = self._remembered(call, autocast)
        for tensor, value in zip(call.tensors, call.values, strict=True) if call.written else ():
            if not tensor.is_meta and any(tensor is target for target in call.written):
                value.memory.shape_only = value.memory.stale = True
        if len(call.read) < len(call.tensors) and not call.written:
            return self._real_if_possible(call, result)
        if op.name in ops.CHOICES:
            self.saw_routing = True
            if self._assume_routing:
                return self._route_in_turn(call, result)
        return result

    def _remembered(self, call: OpCall, autocast: bool) -> Any:
        """The same op on the same layouts gives the same layout, so each is worked out once."""
        op = call.op
        if op.view and len(call.tensors) == 1 and op.name != "contiguous":
            return self._on_meta(call)  # quicker than looking it up
        key = None
        if op.is_torchs and not op.relabels:
            arguments = _freeze(call.args), _freeze(call.kwargs) if call.kwargs else ()
            key = (call.func, arguments, autocast, torch.get_default_dtype())
            if known := self._recipes.get(key):
                kind, recipes = known
                made = [_follow(recipe, call.tensors) for recipe in recipes]
                return made[0] if kind is None else kind(made)
        result = shape_rules.apply(call) if op.is_torchs and not autocast else None
        try:
            if result is None:
                result = self._on_meta(call)
        except Exception as error:
            return self._with_real_operands(call, error)
        if key is not None and (recipe := _recipes_for(result, call.tensors)):
            self._recipes[key] = recipe
        return result

    def _on_meta(self, call: OpCall) -> Any:
        func, args, kwargs = call.func, call.args, call.kwargs
        if call.op.name in _MOVES or "device" in kwargs:
            func, args, kwargs = _staying_on_meta(call)
        if all(tensor.is_meta for tensor in call.tensors):
            return _run_kernel(call, func, args, kwargs)
        twins = {id(tensor): _twin(tensor) for tensor in call.tensors}
        args, kwargs = nested.replace((args, kwargs), lambda tensor: twins[id(tensor)])
        real = {id(storage_of(twins[id(item)])): item for item in call.tensors if not item.is_meta}

        def back_to_real(result: Tensor) -> Tensor:
            """A view of a real tensor stays one, so that writes through it are traced."""
            base = real.get(id(storage_of(result)))
            if base is None or base.dtype != result.dtype:
                return result
            if result is twins[id(base)]:
                return base  # type: ignore[no-any-return]
            offset = base.storage_offset() + result.storage_offset()
            return base.as_strided(result.shape, result.stride(), offset)  # type: ignore[no-any-return]

        return nested.replace(_run_kernel(call, func, args, kwargs), back_to_real)

    def _with_real_operands(self, call: OpCall, error: Exception) -> Any:
        """The result's shape may depend on values that are at hand, such as a mask's."""
        hollow = {
            id(tensor)
            for tensor, value in zip(call.tensors, call.values, strict=True)
            if tensor.is_meta or value.memory.shape_only
        } | set(map(id, call.written))
        if len(hollow) < len(set(map(id, call.tensors))):
            args, kwargs = nested.replace(
                (call.args, call.kwargs), lambda item: _twin(item) if id(item) in hollow else item
            )
            try:
                result = call.func(*args, **kwargs)
                return call.written[0] if call.written and result is not None else result
            except Exception:
                pass  # the first error is the one that tells
        if isinstance(error, _NoKernel):
            raise NeedsValues(f"{call.op.name} has no shape-only result here") from error.__cause__
        raise error

    def _real_if_possible(self, call: OpCall, hollow: Any) -> Any:
        """`zeros_like(x)` and `mask.type_as(x)` need nothing of `x` that a hollow tensor lacks."""
        read = set(map(id, call.read))
        for tensor, value in zip(call.tensors, call.values, strict=True):
            if id(tensor) in read and (tensor.is_meta or value.memory.shape_only):
                return hollow
        if not isinstance(hollow, Tensor) or hollow.numel() > _LARGEST_REAL:
            return hollow
        if call.args and call.op.name.endswith("_like"):
            pattern = torch.empty_strided(hollow.shape, hollow.stride(), device=self.home)
            return call.func(pattern.to(call.tensors[0].dtype), *call.args[1:], **call.kwargs)

        def pattern_for(tensor: Tensor) -> Tensor:
            if id(tensor) in read or not tensor.is_meta:
                return tensor
            return torch.empty((), dtype=tensor.dtype, device=self.home).expand(tensor.shape)

        args, kwargs = nested.replace((call.args, call.kwargs), pattern_for)
        return call.func(*args, **kwargs)

    def _route_in_turn(self, call: OpCall, result: Any) -> Any:
        is_pair = isinstance(result, tuple)
        given = call.args[2:] if is_pair else call.args[1:]
        axis = given[0] if given else call.kwargs.get("dim", -1 if is_pair else None)
        if axis is None:
            return result
        self.assumed(call.op.name)
        shape = (result[1] if is_pair else result).shape
        turns = torch.arange(math.prod(shape), device=self.home) % call.tensors[0].shape[axis]
        if not is_pair:
            return turns.view(shape)
        chosen = turns.view(result[1].movedim(axis, -1).shape).movedim(-1, axis).contiguous()
        return type(result)((result[0], chosen))


class _NoKernel(Exception):
    """The meta kernel failed for want of values, not because the call is wrong."""


def _run_kernel(call: OpCall, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    try:
        return func(*args, **kwargs)
    except Exception as error:
        words = f"{type(error).__name__} {error}".lower()
        signs = ("meta", "notimplemented", "fake impl", "dependent", "output_size")
        if any(sign in words for sign in signs):
            if call.op.view and len(call.tensors) == 1:
                raise NeedsValues(f"{call.op.name} has no shape-only result here") from error
            raise _NoKernel from error
        raise


def _staying_on_meta(call: OpCall) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    first, *rest = call.args or (None,)
    kwargs = {**call.kwargs, "device": META} if "device" in call.kwargs else call.kwargs
    if call.op.name == "to":
        rest = [META if type(item) in (str, int, torch.device) else item for item in rest]
    elif call.op.name == "type":
        target = rest[0] if rest else kwargs["dtype"]
        return Tensor.to, (first, torch.empty(0).type(target).dtype), {}
    elif call.op.name in _MOVES:
        return Tensor.to, (first, META), {}
    return call.func, (first, *rest) if call.args else (), kwargs


def _twin(tensor: Tensor) -> Tensor:
    if tensor.is_meta:
        return tensor
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=META)


def _freeze(value: Any) -> Hashable:
    kind: Any = type(value)
    if kind in nested.LITERALS:
        return kind, value  # 1, 1.0 and True are equal, but give different dtypes
    if kind in _PLAIN:
        return value.shape, value.stride(), value.dtype
    if isinstance(value, (tuple, list)):
        return kind, *map(_freeze, value)
    if kind is dict:
        return tuple(value), *map(_freeze, value.values())
    if kind is slice:
        return kind, *map(_freeze, (value.start, value.stop, value.step))
    return object()  # equal to nothing, so never found again


def _recipes_for(result: Any, operands: list[Tensor]) -> tuple[type | None, list[Recipe]] | None:
    """None when the result shares memory in a way that a recipe cannot repeat."""
    is_many = isinstance(result, tuple | list)
    positions = {id(tensor): position for position, tensor in enumerate(operands)}
    storages = {id(storage_of(tensor)) for tensor in operands}
    recipes: list[Recipe] = []
    for item in result if is_many else (result,):
        if item is None or (id(item) in positions and len(positions) == len(operands)):
            recipes.append(positions.get(id(item)))
        elif type(item) is Tensor and item.is_meta and id(storage_of(item)) not in storages:
            if item.layout is not torch.strided or item.is_quantized:
                return None
            storages.add(id(storage_of(item)))
            recipes.append((item.shape, item.stride(), item.dtype))
        else:
            return None
    if is_many and hasattr(result, "_fields"):
        return None
    return type(result) if is_many else None, recipes


def _follow(recipe: Recipe, operands: list[Tensor]) -> Tensor | None:
    if recipe is None:
        return None
    if isinstance(recipe, int):
        return operands[recipe]
    return torch.empty_strided(recipe[0], recipe[1], dtype=recipe[2], device=META)
