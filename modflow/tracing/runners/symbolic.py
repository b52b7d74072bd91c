"""A run without an input: fx proxies take the tensors' place."""

from __future__ import annotations

import inspect
import linecache
import operator
import sys
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from torch import Tensor, fx

from modflow.tracing import nested, ops, torch_compat
from modflow.tracing.facts import ModuleCall
from modflow.tracing.recording import call_site, notes
from modflow.tracing.recording.dataflow import UNKNOWN, WEIGHT
from modflow.tracing.runners.real import OpCall, Runner
from modflow.undo import UndoLog

if TYPE_CHECKING:
    from modflow.tracing.tracer import Tracer

_IN_PLACE_OPERATORS = ("iadd", "isub", "imul", "itruediv", "ipow", "iand", "ior", "setitem")


class Symbol(fx.Proxy):
    """A proxy that, unlike fx's own, knows `y += z` and `y[i] = z` from `y + z`."""

    tracer: Tracer

    def __init__(self, tracer: Tracer, *, is_size: bool = False) -> None:
        self.tracer = tracer
        self.is_size = is_size  # a shape, dtype or device, or something computed from those

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "node":
            raise AttributeError(name)
        recorder = self.tracer.recorder
        if callable(method := getattr(Tensor, name, None)):
            return lambda *args, **kwargs: self.tracer.create_proxy(
                "call_function", method, (self, *args), kwargs
            )
        with torch_compat.no_function_modes():
            return recorder.record(
                ops.lookup_attribute(name), operator.attrgetter(name), (self,), {}
            )

    def __repr__(self) -> str:
        return "Symbol"

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` asks this last. A symbol is no Tensor, so the model may go another way."""
        caller = sys._getframe(1)
        is_asked = caller.f_code.co_name == "is_tensor" or (
            call_site.is_users(caller)
            and "Tensor" in linecache.getline(caller.f_code.co_filename, caller.f_lineno)
        )
        if is_asked and self.tracer.recorder.running is None:
            self.tracer.notes.add_here(notes.NOT_A_TENSOR)
        return Symbol


def _in_place(name: str) -> Callable[..., Any]:
    def method(symbol: Symbol, *args: Any) -> Any:
        func = getattr(operator, name[1:] if symbol.is_size else name)  # `n += 1` is a new number
        return symbol.tracer.create_proxy("call_function", func, (symbol, *args), {})

    return method


for _name in _IN_PLACE_OPERATORS:
    setattr(Symbol, f"__{_name}__", _in_place(_name))


class SymbolicRunner(Runner):
    """Skips every op that a `Symbol` reaches, and gives a new symbol as its result."""

    name = "symbolic"

    def start(self, tracer: Tracer, arguments: dict[str, Any], log: UndoLog) -> dict[str, Any]:
        self._tracer = tracer
        forwards = (inspect.unwrap(site.cls.forward) for site in tracer.sites.all)
        spaces = {id(space): space for f in forwards if (space := getattr(f, "__globals__", None))}
        torch_compat.wrap_fx_leaf_functions(spaces.values(), log)
        for site in tracer.sites.all:
            # As in classic fx: `token.expand(n, -1)` takes a symbolic size only on a proxy.
            held = torch_compat.parameters(site.module) if site.role == "container" else ()
            for name, weight in held:
                vars(site.module)[name] = symbol = Symbol(tracer)
                tracer.dataflow.bind(symbol, UNKNOWN, tracer.create_arg(weight), WEIGHT)
        return nested.replace(arguments, lambda tensor: Symbol(tracer))  # type: ignore[no-any-return]

    def apply_to_proxies(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        given = nested.tensors_in((args, kwargs), objects=False)
        is_wrapped = inspect.isfunction(func) and call_site.is_users_file(func.__code__.co_filename)
        if is_wrapped and sum(not _is_size(item) for item in given) > 1:
            # `fx.wrap` asks for one op, but that would hide which tensor reaches what.
            result = func(*args, **kwargs)
        else:
            with torch_compat.no_function_modes():
                result = self._tracer.recorder.__torch_function__(func, (), args, kwargs)
        if type(result) is Symbol:
            result.node = SimpleNamespace(meta={})  # type: ignore[assignment]  # `fx.wrap` marks it
        return result

    def skips(self, call: OpCall) -> bool:
        return any(type(tensor) is Symbol for tensor in call.tensors)

    def simulate(self, call: OpCall) -> Any:
        op, written = call.op, call.signature.written
        if written:
            return None if op.spelling.returns_nothing else call.tensors[written[0]]
        if op.values.asserts:
            return None
        is_python = getattr(call.func, "__module__", None) in ("_operator", "math", "builtins")
        call.gives_size = op.is_metadata or (is_python and all(map(_is_size, call.tensors)))
        return Symbol(self._tracer, is_size=call.gives_size)

    def read_metadata(self, op: ops.Op, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if args and type(args[0]) is Symbol:
            return self._tracer.recorder.record(op, func, args, kwargs)
        return func(*args, **kwargs)

    def read_values(self, call: OpCall) -> Any:
        if not self.skips(call):
            return call.run()
        raise fx.proxy.TraceError(f"a symbolic value has no {call.op.name}")

    def replace_failed_call(self, call: ModuleCall, args: Any, kwargs: Any) -> Any:
        """Where a leaf cannot take symbols, as when it checks a rank, take it to read them all."""
        site, given = call.site, nested.tensors_in((args, kwargs))
        is_leaf = site.role == "layer" or (site.role == "leaf" and call.index)
        if not is_leaf or Symbol not in map(type, given):
            return NotImplemented
        tracer = self._tracer
        tracer.executor.failure = None
        if not site.cls.__module__.startswith("torch."):
            tracer.notes.add(call.scope, notes.UNFOLLOWED)
        if site.role == "leaf":
            tracer.builder.hidden((), (), "a module could not be followed symbolically")
        func = partial(_call_leaf, site.module)
        func.__name__ = site.cls.__name__.lower()  # type: ignore[attr-defined]
        return self.apply_to_proxies(func, tuple(given), {})

    def alias(self, tensor: Any) -> Any:
        return Symbol(self._tracer) if type(tensor) is Symbol else super().alias(tensor)


def _call_leaf(module: Any, *args: Any) -> Any:
    return module(*args)


def _is_size(value: Any) -> bool:
    return type(value) is Symbol and value.is_size
