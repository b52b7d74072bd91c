"""A run without an input: fx proxies take the tensors' place, under the same tracer."""

from __future__ import annotations

import inspect
import operator
import sys
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

from torch import Tensor, fx

from modflow.tracing import nested, notes, ops, private
from modflow.tracing.flow import INPUT, WEIGHT, Value
from modflow.tracing.nodes import Frame
from modflow.tracing.runner import OpCall, Runner
from modflow.tracing.tracer import Tracer

_IN_PLACE_OPERATORS = ("iadd", "isub", "imul", "itruediv", "ipow", "iand", "ior", "setitem")


class Symbol(fx.Proxy):
    """A proxy that, unlike fx's own, knows `y += z` and `y[i] = z` from `y + z`."""

    tracer: SymbolicTracer

    def __init__(self, tracer: SymbolicTracer, *, is_size: bool = False) -> None:
        self.tracer = tracer
        self.is_size = is_size  # a shape, dtype or device, or something computed from those

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "node":
            raise AttributeError(name)
        if callable(method := getattr(Tensor, name, None)):
            return lambda *args, **kwargs: self.tracer.on_op(method, (self, *args), kwargs)
        read = operator.attrgetter(name)
        with private.unwatched():
            return self.tracer.run_op(ops.describe_attribute(name), read, (self,), {})

    def __repr__(self) -> str:
        return "Symbol"

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` asks this last. A symbol is no Tensor, so the model may go another way."""
        caller = sys._getframe(1)
        is_asked = caller.f_code.co_name == "is_tensor" or (
            notes.is_users(caller.f_code.co_filename) and "Tensor" in notes.source_line(caller)
        )
        if is_asked and self.tracer.running_op is None:
            self.tracer.note(notes.NOT_A_TENSOR)
        return Symbol


def _in_place(name: str) -> Callable[..., Any]:
    def method(symbol: Symbol, *args: Any) -> Any:
        func = getattr(operator, name[1:] if symbol.is_size else name)  # `n += 1` is a new number
        return symbol.tracer.create_proxy("call_function", func, (symbol, *args), {})

    return method


for _name in _IN_PLACE_OPERATORS:
    setattr(Symbol, f"__{_name}__", _in_place(_name))


class SymbolicRunner(Runner):
    name = "symbolic"

    def skips(self, call: OpCall) -> bool:
        return any(type(tensor) is Symbol for tensor in call.tensors)

    def pretend(self, call: OpCall) -> Any:
        if call.written:
            return None if call.op.name.startswith(("setitem", "foreach")) else call.written[0]
        if call.op.name == "assert":
            return None
        is_python = getattr(call.func, "__module__", None) in ("_operator", "math", "builtins")
        is_size = call.op.kind is ops.Kind.METADATA or (
            is_python and all(map(_is_size, call.tensors))
        )
        if is_size:
            call.read = []
        symbol = next(tensor for tensor in call.tensors if type(tensor) is Symbol)
        return Symbol(symbol.tracer, is_size=is_size)

    def reveal(self, call: OpCall) -> Any:
        if not self.skips(call):
            return call.run()
        raise fx.proxy.TraceError(f"a symbolic value has no {call.op.name}")


class SymbolicTracer(Tracer):
    def follow(self, names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        args, kwargs = nested.replace((args, kwargs), lambda tensor: Symbol(self))
        for site in self.sites.all:
            # As in classic fx: `token.expand(n, -1)` takes a symbolic size only on a proxy.
            for name, weight in private.parameters(site.module) if site.role == "container" else ():
                vars(site.module)[name] = symbol = Symbol(self)
                self.flow.bind(symbol, self.attribute(weight), WEIGHT)
        forwards = (inspect.unwrap(site.cls.forward) for site in self.sites.all)
        spaces = {id(space): space for f in forwards if (space := getattr(f, "__globals__", None))}
        with private.fx_leaf_functions(spaces.values()):
            super().follow(names, args, kwargs)

    def create_proxy(
        self, kind: str, target: Any, args: Any, kwargs: Any, *_: Any, **__: Any
    ) -> Any:
        func = getattr(Tensor, target) if kind == "call_method" else target
        tensors = [item for item in nested.operands((args, kwargs), []) if not _is_size(item)]
        if (
            len(tensors) > 1
            and inspect.isfunction(func)
            and notes.is_users(func.__code__.co_filename)
        ):
            # `fx.wrap` asks for one op, but that would hide which tensor reaches what.
            result = func(*args, **kwargs)
        else:
            with private.unwatched():
                result = self.on_op(func, tuple(args), kwargs)
        if type(result) is Symbol:
            result.node = SimpleNamespace(meta={})  # type: ignore[assignment]  # `fx.wrap` marks it
        return result

    def describe(self, op: ops.Op, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        is_symbolic = args and type(args[0]) is Symbol
        return self.run_op(op, func, args, kwargs) if is_symbolic else func(*args, **kwargs)

    def alias(self, tensor: Any) -> Any:
        return Symbol(self) if type(tensor) is Symbol else super().alias(tensor)

    def _record_outside(
        self, call: OpCall, values: list[Value], result: Any, made: list[Any], depends: int
    ) -> Any:
        result = super()._record_outside(call, values, result, made, depends)
        if _is_size(result):
            self.source(result).role = "glue"
        return result

    def run_forward(
        self, frame: Frame, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """Where a leaf cannot take symbols, as when it checks a rank, take it to read them all."""
        try:
            return forward(*args, **kwargs)
        except Exception:
            if frame.site.role == "container" or (frame.index == 0 and self.layer is None):
                raise
        self.failure = None
        if not frame.site.cls.__module__.startswith("torch."):
            self.notes.add(frame.scope, notes.UNFOLLOWED)
        given = nested.tensors_in((args, kwargs))
        if self.layer is None:
            func = partial(_call_leaf, frame.site.module)
            func.__name__ = frame.site.cls.__name__.lower()  # type: ignore[attr-defined]
            self.cannot_replay("a module could not be followed symbolically")
            return self.create_proxy("call_function", func, given, {})
        with private.unwatched():
            for tensor in given:
                self.read_inside(self.layer, tensor, self.value(tensor))
        result = Symbol(self)
        self.flow.bind(result, self.layer.node, INPUT)
        return result


def _call_leaf(module: Any, *args: Any) -> Any:
    return module(*args)


def _is_size(value: Any) -> bool:
    return type(value) is Symbol and value.is_size
