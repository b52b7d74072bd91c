"""Find the objects outside a model in which its code may keep something, called *stores*.

    features = []
    model.layer1.register_forward_hook(lambda module, args, y: features.append(y))

Here `features` is a store. So is a global dict, a queue or a class that `forward` writes to, itself
or through a helper function or method. Stores are found by the names in the code, so some are never
written to. `sparing.py` undoes what modflow's own runs do to them, unless they are queues.
`parts/cleanup.py` takes out the tensors without values that a part's skipped code has left there.
"""

from __future__ import annotations

import gc
import queue
import sys
import sysconfig
import threading
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import filterfalse
from typing import Any

from torch import Tensor, nn

from modflow.editing.reach import CACHED_FUNCTION, WEAK, Reach, names_used, target_of
from modflow.tracing.nested import LITERALS, attributes

_CONTAINERS = (dict, OrderedDict, defaultdict, Counter, list, set, deque, types.SimpleNamespace)
_INSTALLED = sysconfig.get_path("purelib")


def outside_stores(reach: Reach) -> list[Any]:
    """Return the stores of the model that `reach` has searched, its hooks' included."""
    found = (*reach.outside, *stores_behind(starting_points(reach)))
    return list({id(each): each for each in found}.values())


def starting_points(reach: Reach) -> list[Any]:
    """Return the code and the objects that a copy of a model shares with it."""
    return [*reach.outside_functions, *reach.outside, *reach.uncopied, *code_of(reach.modules)]


def code_of(modules: Iterable[nn.Module]) -> list[Any]:
    """Return the classes of some modules and their methods, apart from torch's own."""
    found: list[Any] = []
    for cls in filterfalse(is_library, {cls for each in modules for cls in type(each).__mro__}):
        # An installed base class without a `forward` has many methods, for loading and saving.
        found += (
            cls,
            *(x for x in _methods(cls) if "forward" in vars(cls) or not is_installed_function(x)),
        )
    return found


def with_entries(stores: list[Any]) -> list[Any]:
    """Return the stores, and those that are the values of a dict among them, such as meters."""
    values = (each for store in stores if isinstance(store, dict) for each in dict.values(store))
    entries = stores_behind(each for each in values if not callable(each))
    return list({id(each): each for each in (*entries, *stores)}.values())


def reset_class(cls: type, before: dict[str, Any]) -> None:
    """Give a class the attributes that it had, apart from those whose names start with `__`."""
    for name in {*vars(cls), *before}:
        if not name.startswith("__") and vars(cls).get(name) is not before.get(name):
            setattr(cls, name, before[name]) if name in before else delattr(cls, name)


def stores_behind(starts: Iterable[Any]) -> Iterator[Any]:
    """Yield the stores among some objects, among their attributes, and among what their code names.

    For a function with `Log.items.append(y)`, these are the class `Log` and its list `items`.
    """
    return filter(_is_store, objects_behind(starts, {}))


def objects_behind(starts: Iterable[Any], seen: dict[int, Any]) -> Iterator[Any]:
    """Yield what `stores_behind` does, and the other data on the way, such as modules and tensors.

    Args:
        seen: The objects to skip, by id. It gets those that this search meets.
    """
    pending = list(starts)
    while pending:
        if id(value := pending.pop()) in seen or type(value) in LITERALS:
            continue
        seen[id(value)] = value
        if type(value) in WEAK:
            pending.append(target_of(value))
        elif isinstance(value, types.MethodType):
            pending += value.__self__, value.__func__
        elif isinstance(value, types.BuiltinMethodType):  # such as `log = lines.append`
            pending.append(value.__self__)
        elif isinstance(value, partial):
            pending += value.func, *value.args, *value.keywords.values()
        elif _is_function(value):
            pending += *_named_by(value), *_variables_set_by(value)
            if vars(value):  # as in `update.calls += 1`, or with a decorator's `__wrapped__`
                pending += vars(value), *filterfalse(is_installed_function, vars(value).values())
        elif type(value) is CACHED_FUNCTION:  # Its results may be objects that the model changes.
            pending += _held_by_cache(value)
        elif _is_users_object(value):
            yield value
            held = vars(value) if isinstance(value, type) else attributes(value)
            values = (x for name, x in held.items() if name[:2] != "__")
            pending += filter(_is_data if isinstance(value, type) else _is_container, values)
            for cls in filterfalse(is_library, _class_of(value).__mro__):
                pending += filterfalse(is_installed_function, _methods(cls))
        elif not isinstance(value, type | types.ModuleType):
            yield value


def _is_store(value: Any) -> bool:
    return _is_container(value) or type(value) is types.CellType or _is_users_object(value)


def _is_users_object(value: Any) -> bool:
    """Tell whether a value is a class or an object of the user's, or of an installed package."""
    is_other = isinstance(value, nn.Module | Tensor | types.ModuleType) or _is_container(value)
    return not (is_other or is_library(value))


def _class_of(value: Any) -> type:
    return value if isinstance(value, type) else type(value)


def _methods(cls: type) -> list[types.FunctionType]:
    """Return the functions of a class's own methods and properties, apart from `__init__`."""
    found: list[Any] = []
    for name, member in vars(cls).items():
        if type(member) is property:
            found += member.fget, member.fset
        elif name != "__init__":
            found.append(member.__func__ if type(member) in (staticmethod, classmethod) else member)
    return list(filter(_is_function, found))


def _held_by_cache(function: Any) -> list[Any]:
    """Return the function inside an `lru_cache`, and the results that the cache holds."""
    held = [each for each in gc.get_referents(function) if each is not vars(function)]
    # The cache's own dict is no store. It holds the results, or links to them if it is bounded.
    table = next((each for each in reversed(held) if type(each) is dict), {})
    return [*(each for each in held if each is not table), *table.values()]


def _named_by(function: types.FunctionType) -> list[Any]:
    """Return what a function reaches through its globals, closure, defaults and imports.

    The helper functions of installed packages are left out. There are too many to follow.
    """
    code, space = function.__code__, function.__globals__
    named = [space[name] for name in names_used(code, "LOAD_GLOBAL") & space.keys()]
    named += *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
    named += _imported_by(function)
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The cell is empty.
            named.append(cell.cell_contents)
    searched = set()
    for module in named:  # This list grows, so `package.state.items` is followed to its end.
        if type(module) is types.ModuleType and module not in searched and not is_library(module):
            searched.add(module)
            named += (vars(module)[name] for name in code.co_names if name in vars(module))
            if not names_used(code, "STORE_ATTR").isdisjoint(vars(module)):
                named.append(vars(module))
    return [each for each in named if not is_installed_function(each)]


def _imported_by(function: types.FunctionType) -> list[Any]:
    """Return the loaded modules that a function's own imports may mean, with any number of dots."""
    package = (function.__globals__.get("__package__") or "").split(".")
    names = (
        ".".join(filter(None, (*package[:depth], name)))
        for name in names_used(function.__code__, "IMPORT_NAME")
        for depth in range(len(package) + 1)
    )
    return list(filter(None, map(sys.modules.get, names)))


def is_installed_function(value: Any) -> bool:
    """Tell whether a value is an installed function, and no decorator around one of the user's."""
    if type(value) is CACHED_FUNCTION:
        return is_installed_function(value.__wrapped__)
    if not (_is_function(value) and is_installed(value)):
        return False
    inner = vars(value).get("__wrapped__")
    return not _is_function(inner) or is_installed_function(inner)


def _variables_set_by(function: types.FunctionType) -> list[Any]:
    """Return a function's globals and its closure's cells, as far as it assigns to them."""
    code = function.__code__
    found: list[Any] = [function.__globals__] if names_used(code, "STORE_GLOBAL") else []
    return [*found, *(function.__closure__ or ())] if names_used(code, "STORE_DEREF") else found


def _is_container(value: Any) -> bool:
    return type(value) in _CONTAINERS or isinstance(value, queue.Queue | threading.local)


def _is_data(value: Any) -> bool:
    """Tell whether an attribute of a class is a container or a helper object, and no method."""
    return _is_container(value) or not (isinstance(value, type) or hasattr(type(value), "__get__"))


def _is_function(value: Any) -> bool:
    return type(value) is types.FunctionType


def is_installed(function: types.FunctionType) -> bool:
    """Tell whether a function belongs to an installed package or to the standard library."""
    package = package_of(function.__module__)
    return function.__code__.co_filename.startswith(_INSTALLED) or _is_library_name(package)


def is_library(value: Any) -> bool:
    """Tell whether a class, a Python module or an object is torch's or the standard library's."""
    name = value.__name__ if isinstance(value, types.ModuleType) else _class_of(value).__module__
    return _is_library_name(package_of(name))


def package_of(module_name: object) -> str:
    return str(module_name).partition(".")[0]


def _is_library_name(package: str) -> bool:
    return package in ("torch", "modflow") or package in sys.stdlib_module_names
