"""A run without an example input: fx proxies take the tensors' place, as in `fx.symbolic_trace`.

Such a run gives edges but no shapes, and fails on a branch that looks at a tensor. It has three
parts. A `Symbol` is the proxy. `Proxies` passes the ops on symbols to the same recorder that real
tensors report to. The `SymbolicRunner` gives a new symbol as the result of each.
"""

from __future__ import annotations

import inspect
import linecache
import operator
import sys
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

from torch import Tensor, fx

from modflow.tracing import nested, ops, torch_compat
from modflow.tracing.facts import ModuleCall
from modflow.tracing.modules.sites import Sites
from modflow.tracing.recording import call_site, notes
from modflow.tracing.recording.builder import GraphBuilder
from modflow.tracing.recording.dataflow import UNKNOWN, WEIGHT, Dataflow
from modflow.tracing.recording.notes import Notes
from modflow.tracing.recording.recorder import OpRecorder
from modflow.tracing.runners.real import OpCall, Runner
from modflow.undo import UndoLog

_IN_PLACE_OPERATORS = ("iadd", "isub", "imul", "itruediv", "ipow", "iand", "ior", "setitem")


class Symbol(fx.Proxy):
    """A proxy that, unlike fx's own, tells `y += z` and `y[i] = z` from `y + z`."""

    def __init__(self, proxies: Proxies, *, is_size: bool = False) -> None:
        self.proxies, self.tracer = proxies, proxies.tracer
        self.is_size = is_size  # a shape, dtype or device, or something computed from those

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "node":
            raise AttributeError(name)
        if callable(method := getattr(Tensor, name, None)):
            return lambda *args, **kwargs: self.proxies.apply(method, (self, *args), kwargs)
        with torch_compat.no_function_modes():
            op, getter = ops.lookup_attribute(name), operator.attrgetter(name)
            return self.proxies.recorder.record(op, getter, (self,), {})

    def __repr__(self) -> str:
        return "Symbol"

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Add a note if the model tests `isinstance(x, Tensor)`, which is false for a symbol.

        `isinstance` reads this attribute after the true class has failed to match.
        """
        caller = sys._getframe(1)
        is_asked = caller.f_code.co_name == "is_tensor" or (
            call_site.is_users(caller)
            and "Tensor" in linecache.getline(caller.f_code.co_filename, caller.f_lineno)
        )
        if is_asked and self.proxies.recorder.running is None:
            self.proxies.notes.add_here(notes.NOT_A_TENSOR)
        return Symbol


def _in_place(name: str) -> Callable[..., Any]:
    def method(symbol: Symbol, *args: Any) -> Any:
        func = getattr(operator, name[1:] if symbol.is_size else name)  # `n += 1` is a new number
        return symbol.proxies.apply(func, (symbol, *args), {})

    return method


for _name in _IN_PLACE_OPERATORS:
    setattr(Symbol, f"__{_name}__", _in_place(_name))


class Proxies:
    """Makes the symbols of one run, and has the ops on them recorded.

    Args:
        tracer: What fx's own operators on a proxy call `create_proxy` on.
    """

    def __init__(
        self,
        tracer: fx.Tracer,
        sites: Sites,
        builder: GraphBuilder,
        dataflow: Dataflow,
        recorder: OpRecorder,
        notes: Notes,
    ) -> None:
        self.tracer, self.recorder, self.notes = tracer, recorder, notes
        self._sites, self._builder, self._dataflow = sites, builder, dataflow

    def install(self, arguments: dict[str, Any], log: UndoLog) -> dict[str, Any]:
        """Prepare the model for symbols, and return its arguments with one for each tensor."""
        forwards = (inspect.unwrap(site.cls.forward) for site in self._sites.all)
        spaces = {id(space): space for f in forwards if (space := getattr(f, "__globals__", None))}
        torch_compat.wrap_fx_leaf_functions(spaces.values(), log)
        for site in self._sites.all:
            # A container's own parameters become symbols too, as in fx: `token.expand(n, -1)`
            # accepts a symbolic `n` only if `token` is a proxy.
            weights = torch_compat.parameters(site.module) if site.role == "container" else ()
            for name, weight in weights:
                vars(site.module)[name] = symbol = Symbol(self)
                self._dataflow.bind(symbol, UNKNOWN, self._builder.node_of(weight), WEIGHT)
        return nested.replace(arguments, lambda tensor: Symbol(self))  # type: ignore[no-any-return]

    def apply(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Record a call that has a symbol among its arguments, and return its result."""
        given = nested.tensors_in((args, kwargs), objects=False)
        is_wrapped = inspect.isfunction(func) and call_site.is_users_file(func.__code__.co_filename)
        if is_wrapped and sum(not _is_size(item) for item in given) > 1:
            # `fx.wrap` asks for one node, but that would hide which tensor reaches which result.
            result = func(*args, **kwargs)
        else:
            with torch_compat.no_function_modes():
                result = self.recorder.__torch_function__(func, (), args, kwargs)
        if type(result) is Symbol:
            result.node = SimpleNamespace(meta={})  # type: ignore[assignment]  # `fx.wrap` marks it
        return result

    def can_replace(self, call: ModuleCall, args: Any, kwargs: Any) -> bool:
        """Tell whether a module that raised is a leaf that was given symbols.

        Such a module has probably only tried to check a size or a rank.
        """
        is_leaf = call.site.role == "layer" or (call.site.role == "leaf" and call.index > 0)
        return is_leaf and Symbol in map(type, nested.tensors_in((args, kwargs)))

    def replace_failed_call(self, call: ModuleCall, args: Any, kwargs: Any) -> Any:
        """Record a leaf that raised as one op that reads all its arguments. Returns its result."""
        site = call.site
        if not site.cls.__module__.startswith("torch."):
            self.notes.add(call.scope, notes.UNFOLLOWED)
        if site.role == "leaf":
            self._builder.opaque((), (), "a module could not be followed symbolically")
        func = partial(site.module)
        func.__name__ = site.cls.__name__.lower()  # type: ignore[attr-defined]
        return self.apply(func, tuple(nested.tensors_in((args, kwargs))), {})


class SymbolicRunner(Runner):
    """Skips every op that a `Symbol` reaches, and gives a new symbol as its result."""

    name = "symbolic"

    def skips(self, call: OpCall) -> bool:
        return Symbol in map(type, call.tensors)

    def simulate(self, call: OpCall) -> Any:
        op, written = call.op, call.signature.written
        if written:
            return None if op.spelling.returns_nothing else call.tensors[written[0]]
        if op.values.asserts:
            return None
        is_python = getattr(call.func, "__module__", None) in ("_operator", "math", "builtins")
        call.gives_size = op.is_metadata or (is_python and all(map(_is_size, call.tensors)))
        symbol = next(tensor for tensor in call.tensors if type(tensor) is Symbol)
        return Symbol(symbol.proxies, is_size=call.gives_size)

    def read_metadata(self, op: ops.Op, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if args and type(args[0]) is Symbol:
            return args[0].proxies.recorder.record(op, func, args, kwargs)
        return func(*args, **kwargs)

    def read_values(self, call: OpCall) -> Any:
        if not self.skips(call):
            return call.run()
        raise fx.proxy.TraceError(f"a symbolic value has no {call.op.name}")

    def alias(self, tensor: Any) -> Any:
        return Symbol(tensor.proxies) if type(tensor) is Symbol else super().alias(tensor)


def _call_leaf(module: Any, *args: Any) -> Any:
    """Only graph modules that were saved in version 1 call this; see `saved.py`."""
    return module(*args)


def _is_size(value: Any) -> bool:
    return type(value) is Symbol and value.is_size
