"""Find the objects that some code can get at, and which of them it may change.

The search starts at a module or a function. It follows each name in the code to the attributes,
methods and globals of that name, and goes on with the code that it finds there:

    def forward(self, x):
        self.meter.note(x)      # leads to the object `meter`, and to the method `note` of its class
    def note(self, x):
        self.count += 1         # So a call of the module may assign `meter.count`.

It leaves out the code of torch, of the standard library, and of installed packages that define none
of the modules. `holders.py` says what a holder and an owner are.
"""

from __future__ import annotations

import sys
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from itertools import filterfalse, product
from types import CodeType, FrameType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn

from modflow.editing.reach import names_used, target_of
from modflow.editing.standalone.bytecode import SETTING_METHODS, Bytecode, bytecode_of, drops_result
from modflow.editing.standalone.holders import CONTAINERS, contents, is_a_holder
from modflow.editing.stores import is_installed, is_library, package_of
from modflow.tracing import nested, torch_compat
from modflow.tracing.recording import call_site

Variable = tuple[Any, str]  # where it lies, such as a Python module's name, and its own name
Names = frozenset[str] | None  # some attributes of an owner, or `ANYTHING`
ANYTHING = None

_METHOD = "<method>"  # stands for the name of any method of a module
_OWN_CLASS = {"__class__", "type", "cls"}  # how a method gets at its class
_ENTRIES = ("forward", "__call__")
_CALLED_UNNAMED = ("__call__", "__enter__", "__exit__", "__getitem__", "__iter__", "__next__")
_CHANGING_FUNCTIONS = ("heappush", "heappop", "insort", "shuffle", "setitem", "delitem")
_NO_CLASS = ""  # in place of the class of a function that is no method
_CHANGING_METHODS = SETTING_METHODS.union(*map(vars, CONTAINERS)).difference(
    *map(dir, (tuple, frozenset, MappingProxyType))
)


class Found(NamedTuple):
    """An object that some code can get at, and how."""

    value: Any
    name: str  # of the last attribute or variable on the way to it
    is_outside: bool  # The way leads through a global, a closure or a class.


class Access:
    """What the code behind a module or a function may do.

    Args:
        arguments: What `called` is passed, by the names of its parameters.
        runs: Tells whether a module's `forward` and hooks belong to the code.
        without: The functions and classes whose code does not.

    Attributes:
        owners: The modules and holders that it can get at, once for each name that leads to them.
        functions: The functions that it may run.
        names: The attributes that it may read from a module.
        holder_names: Those that it may read from a holder.
        variables: The globals, closure variables and class attributes that it reads.
        assigned_variables: Those that it assigns.
    """

    def __init__(
        self,
        called: Any,
        arguments: Mapping[str, Any],
        runs: Callable[[nn.Module], bool],
        without: Container[Any] = (),
    ) -> None:
        self.owners: list[Found] = []
        self.functions: set[FunctionType] = set()
        self.names, self.holder_names = set(_CALLED_UNNAMED), set(_CALLED_UNNAMED)
        self.variables, self.assigned_variables = set[Variable](), set[Variable]()
        self.runs, self._without, self._parameters = runs, without, list(arguments)
        self._in_running_modules = set[str]()  # the names of their attributes
        # The attributes that may be assigned to a holder of a class, or with `_NO_CLASS` to any.
        self._assigned_to_holders: dict[str, set[str]] = defaultdict(set)
        self._tensors: list[Found] = []
        self._met: dict[Any, Any] = {}
        self._classes: dict[type, set[str]] = {}  # each with the names that lead to it
        self._unvisited: dict[type, set[str]] = {}  # the members of each
        self._packages = set[str]()  # that define the modules' classes
        # What waits for code to name it, by whether it is an attribute of a module and by its name.
        self._unnamed: dict[tuple[bool, str], list[Found]] = defaultdict(list)
        self._packages.add(package_of(getattr(called, "__module__", None)))
        self._pending = deque([Found(called, "", False)])
        self._pending += (Found(value, name, False) for name, value in arguments.items())
        while self._pending:
            self._visit(self._pending.popleft())
        self._effects = _effects_of(frozenset(map(_source_of, self.functions)))
        self._note_class_attributes()

    def may_read(self, found: Found) -> bool:
        """Tell whether the code may look into an owner, and not only fill it as a log is filled."""
        return not found.is_outside or found.name == _METHOD or found.name in self._effects.read

    def may_assign(self, found: Found) -> Names:
        """Return the attributes of an owner that the code may assign, or `ANYTHING`."""
        value, effects = found.value, self._effects
        is_changed = found.name in effects.changed
        is_a_module = isinstance(value, nn.Module)
        if isinstance(value, CONTAINERS):
            return ANYTHING if is_changed else frozenset()
        if is_changed and not is_a_module and hasattr(type(value), "__setitem__"):
            return ANYTHING
        # The code's `self` may be any module of the user's, under whatever name it is held.
        is_users_module = is_a_module and not is_library(value)
        classes = {_NO_CLASS, *(cls.__name__ for cls in type(value).__mro__)}
        if any((cls, found.name) in effects.get_any_attribute for cls in classes) or (
            is_users_module and self.runs(value) and classes & effects.set_any_attribute
        ):
            return ANYTHING
        to_holder = frozenset[str]().union(*(self._assigned_to_holders[cls] for cls in classes))
        assigned = effects.assigned if is_a_module else to_holder
        return assigned if is_changed or is_users_module else assigned.intersection(contents(value))

    def tensors_it_may_write(self, caller: FrameType | None) -> list[Found]:
        """Return the tensors that the code names in an in-place write.

        A call whose result is dropped is made for its effects, so any of its arguments may be the
        one that it writes to under another name.
        """
        takes_any = caller and drops_result(caller)
        if takes_any and any(code.may_write_an_argument() for code in self._codes()):
            return self._tensors_named(self._effects.written_in_place.union(self._parameters))
        return self._tensors_named(self._effects.written_in_place)

    def tensors_it_may_write_through_variables(self) -> list[Found]:
        """Return the tensors from which the code takes a variable that it writes to in place."""
        names = (code.written_through_variables() for code in self._codes())
        return self._tensors_named(set[str]().union(*names))

    def _codes(self) -> list[Bytecode]:
        return [bytecode_of(each.__code__) for each in self.functions]

    def _tensors_named(self, names: Container[str]) -> list[Found]:
        return [each for each in self._tensors if each.name in names]

    def uses_own_container(self, found: Found) -> bool:
        """Tell whether a running module names this list or dict of its own.

        It may then change it through an alias that `may_assign` has missed.
        """
        is_named = found.name in self.names and found.name in self._in_running_modules
        return is_named and isinstance(found.value, CONTAINERS) and not found.is_outside

    def _note_class_attributes(self) -> None:
        """Count the attributes of classes among the variables, as in `type(self).calls += 1`."""
        stores = [code for code in self._codes() if code.assigned]
        for cls, names in self._classes.items():
            self.variables |= {
                (id(cls), name) for name in self._effects.read.intersection(vars(cls))
            }
            for code in stores:
                if not code.stored_to.isdisjoint(names):
                    self.assigned_variables |= {
                        (id(cls), x) for x in code.assigned & vars(cls).keys()
                    }

    def _visit(self, found: Found) -> None:
        value, name, is_outside = found
        if issubclass(type(value), Tensor):
            self._tensors.append(found)
        if nested.is_dead_proxy(value):
            return
        if _is_data(value) or (key := (id(value), name, is_outside)) in self._met:
            return
        self._met[key] = value
        if type(value) is FunctionType:
            self._visit_function(value, is_a_method=name == _METHOD)
        elif isinstance(value, nn.Module):
            self.owners.append(found)
            self._visit_module(value)
        elif (parts := _parts_of(value)) is not None:
            self._pending += (Found(each, name, is_outside) for each in parts)
        elif isinstance(value, type):
            self._visit_class(value, {name})
        elif is_a_holder(value):
            self.owners.append(found)
            for key, item in contents(value).items():
                if isinstance(value, CONTAINERS):
                    self._pending.append(Found(item, name, is_outside))
                else:
                    self._await_name(key, Found(item, key, is_outside), of_a_module=False)
            self._visit_class(type(value), _OWN_CLASS)

    def _visit_module(self, module: nn.Module) -> None:
        if id(module) in self._met:
            return
        self._met[id(module)], does_run = module, self.runs(module)
        self._packages.update(package_of(cls.__module__) for cls in type(module).__mro__)
        self._pending += (Found(x, name, False) for name, x in torch_compat.children(module))
        for name, item in contents(module).items():
            if does_run:  # torch's own `forward` methods name theirs unseen.
                self._pending.append(Found(item, name, False))
                self._in_running_modules.add(name)
            else:
                self._await_name(name, Found(item, name, False), of_a_module=True)
        self._visit_class(type(module), _OWN_CLASS, hidden=vars(module))
        if does_run:
            tables = (vars(module).get(name, {}) for name in torch_compat.HOOK_TABLES)
            self._pending += (Found(hook, "", True) for table in tables for hook in table.values())
            for table in map(vars, (module, *type(module).__mro__)):
                self._pending += (Found(table[x], _METHOD, True) for x in _ENTRIES if x in table)

    def _visit_class(self, cls: type, names: set[str], hidden: Container[str] = ()) -> None:
        """Let a class's methods and attributes be found. Code gets at it under these names.

        Args:
            hidden: The attributes of an instance, behind which the class's lists and dicts lie.
        """
        is_a_module = issubclass(cls, nn.Module)
        for base in filterfalse(is_library, cls.__mro__) if cls not in self._without else ():
            if base not in self._classes:
                never = {"__init__", *(_ENTRIES if is_a_module else ())}
                self._unvisited[base] = vars(base).keys() - never
            for name in list(self._unvisited[base]):
                member = vars(base)[name]
                if not (name in hidden and isinstance(member, CONTAINERS)):
                    self._unvisited[base].remove(name)
                    label = _METHOD if is_a_module and _has_code(member) else name
                    self._await_name(name, Found(member, label, True), of_a_module=is_a_module)
                    if isinstance(member, property):
                        setter = Found(member.fset, label, True)
                        self._await_name(f"{name}=", setter, of_a_module=is_a_module)
            self._classes[base] = self._classes.get(base, set()) | names

    def _await_name(self, name: str, found: Found, *, of_a_module: bool) -> None:
        if name in (self.names if of_a_module else self.holder_names):
            self._pending.append(found)
        else:
            self._unnamed[of_a_module, name].append(found)

    def _visit_function(self, function: FunctionType, *, is_a_method: bool) -> None:
        """Search a function. `is_a_method` means a method of a module."""
        if function in self._without or function in self.functions:
            return
        wrapped = getattr(function, "__wrapped__", None)
        self._pending.append(Found(wrapped, _METHOD if is_a_method else "", True))
        package = package_of(function.__globals__.get("__name__"))
        if (
            not call_site.is_users_file(function.__code__.co_filename)
            or package in sys.stdlib_module_names
            or (is_installed(function) and package not in self._packages)
        ):
            return
        self.functions.add(function)
        bytecode = bytecode_of(function.__code__)
        to_holders = bytecode.assigned_elsewhere if is_a_method else bytecode.assigned
        self._assigned_to_holders[_NO_CLASS] |= bytecode.assigned_elsewhere
        self._assigned_to_holders[_source_of(function).class_name] |= to_holders
        of_holders = bytecode.names - bytecode.own_names if is_a_method else bytecode.names
        for of_a_module, names, assigned in (
            (True, bytecode.names, bytecode.assigned),
            (False, of_holders, to_holders),
        ):
            known = self.names if of_a_module else self.holder_names
            # A property's setter waits for an assignment, which is noted as "name=".
            for name in names.union(f"{each}=" for each in assigned) - known:
                known.add(name)
                self._pending += self._unnamed.pop((of_a_module, name), ())
        # A library's helpers and decorators share loggers and registries, but no model's state.
        has_state = (is_a_method and wrapped is None) or not is_installed(function)
        for variable, value, is_assigned in _variables_of(function):
            if has_state or _has_code(value):
                self._pending.append(Found(value, variable[1], True))
            if has_state and variable[1] in bytecode.read:
                self.variables.add(variable)
            if has_state and is_assigned:
                self.assigned_variables.add(variable)


class _Effects(NamedTuple):
    """What some functions may do together, in terms of names."""

    read: frozenset[str]
    assigned: frozenset[str]  # attributes
    changed: frozenset[str]  # the attributes and variables whose objects may change
    written_in_place: frozenset[str]  # those whose tensors may
    # Those whose objects may get any attribute, as from `setattr`, each with the class they need.
    get_any_attribute: frozenset[tuple[str, str]]
    set_any_attribute: frozenset[str]  # the classes of the functions that do so to their `self`


class _Source(NamedTuple):
    """A function without its closure and globals, which in a cache would keep a model alive."""

    code: CodeType
    name: str
    class_name: str  # of the class that defines it, or else `_NO_CLASS`


def _source_of(function: FunctionType) -> _Source:
    outer = function.__qualname__.rpartition(".")[0].rpartition(".")[2]
    return _Source(
        function.__code__, function.__name__, _NO_CLASS if outer == "<locals>" else outer
    )


@lru_cache(maxsize=2**6)
def _effects_of(functions: frozenset[_Source]) -> _Effects:
    """Return the joint effects of these functions."""
    codes = {function: bytecode_of(function.code) for function in functions}
    setters, targets = [], set[tuple[str, str]]()
    for function, code in codes.items():
        names, first = code.gets_any_attribute(), {*code.parameters[:1]}
        setters += [function] if names & first else []
        targets |= {(_NO_CLASS, x) for x in (names - first if function.class_name else names)}
    for setter, code in product([x for x in setters if x.class_name], codes.values()):
        targets |= {(setter.class_name, x) for x in code.objects_of([setter.name])}
    return _Effects(
        frozenset[str]().union(*(code.read for code in codes.values())),
        frozenset[str]().union(*(code.assigned for code in codes.values())),
        _changed_by(codes),
        frozenset[str]().union(*(code.written_in_place() for code in codes.values())),
        frozenset(targets),
        frozenset(each.class_name for each in setters),
    )


def _changed_by(codes: Mapping[_Source, Bytecode]) -> frozenset[str]:
    """Return the names of what may change. That includes what is passed to a changing function."""
    methods, callees, changed = set(_CHANGING_METHODS), set(_CHANGING_FUNCTIONS), set[str]()
    while True:  # until no further function is found to change its object or an argument
        count = len(methods) + len(callees)
        for function, code in codes.items():
            changed |= (own := code.changed(methods & code.names, callees & code.names))
            if function.class_name and not own.isdisjoint(code.parameters[:1]):
                methods.add(function.name)
            if not own.isdisjoint(
                {*code.parameters} - {"self"} if function.class_name else code.parameters
            ):
                callees.add(function.name)
        if count == len(methods) + len(callees):
            return frozenset(changed)


def _variables_of(function: FunctionType) -> Iterator[tuple[Variable, Any, bool]]:
    """Yield a function's globals, closure variables and defaults, and whether it assigns them."""
    code, space = function.__code__, function.__globals__
    bytecode, stored = bytecode_of(code), names_used(code, "STORE_GLOBAL")
    for name in names_used(code, "LOAD_GLOBAL") & space.keys() | stored:
        yield (space.get("__name__"), name), (value := space.get(name)), name in stored
        if type(value) is ModuleType and not is_library(value):
            is_changed = name in bytecode.stored_to
            for each in bytecode.names & vars(value).keys():
                is_assigned = is_changed and each in bytecode.assigned
                yield (value.__name__, each), vars(value)[each], is_assigned
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The cell is empty.
            if name != "__class__":  # Python adds this one for `super()`.
                yield (id(cell), name), cell.cell_contents, name in names_used(code, "STORE_DEREF")
    defaults = reversed(function.__defaults__ or ())
    positional = zip(reversed(code.co_varnames[: code.co_argcount]), defaults, strict=False)
    for name, value in (*positional, *(function.__kwdefaults__ or {}).items()):
        yield (id(function), name), value, False


def _is_data(value: Any) -> bool:
    return type(value) in nested.LITERALS or issubclass(type(value), Tensor)


def _has_code(value: Any) -> bool:
    kinds = (FunctionType, MethodType, partial, property, staticmethod, classmethod, type)
    return issubclass(type(value), kinds)


def _parts_of(value: Any) -> Iterable[Any] | None:
    """Return what a tuple, a bound method or the like consists of, or None for other values."""
    if type(value) in (weakref.ref, *weakref.ProxyTypes):
        return [target_of(value)]
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, partial):
        return value.func, *value.args, *value.keywords.values()
    if isinstance(value, property):
        return [value.fget]
    return value if isinstance(value, tuple) else None
