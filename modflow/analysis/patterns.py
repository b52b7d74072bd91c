"""Match modules against the patterns that users pass to `find`, `chains` and other questions.

A pattern is a class (`nn.Conv2d`), a class name (`"Conv2d"`), a glob (`"layer1.*"`) or a tuple of
these. A record holds the names of classes and not the classes, so all matching is by name and works
without torch.
"""

from __future__ import annotations

from collections.abc import Iterator
from fnmatch import fnmatchcase

from modflow.errors import ModflowError, suggestion
from modflow.record import Module, Record, class_name, qualified_name

Pattern = str | type | tuple[str | type, ...]


def is_of_class(module: Module, pattern: Pattern) -> bool:
    """Return whether `pattern` names the module's class or one of its base classes."""
    return next(matching_classes(module, pattern), None) is not None


def matching_classes(module: Module, pattern: Pattern) -> Iterator[int]:
    """Yield the index in `module.classes` of each class that `pattern` names."""
    for each in pattern if isinstance(pattern, tuple) else (pattern,):
        if not isinstance(each, str | type):
            raise ModflowError(
                f"Give a class such as nn.Conv2d, or a name such as 'Conv2d', not {each!r}."
            )
        # torch's classes go by their qualified names, because torch reuses names such as `Conv2d`.
        # Other classes go by their bare names, because their import path may have changed.
        if isinstance(each, type) and each.__module__.startswith("torch."):
            name, names = qualified_name(each), list(module.classes)
        else:
            name = each.__name__ if isinstance(each, type) else each
            name = name.removeprefix("torch.").removeprefix("nn.")
            names = list(map(class_name, module.classes))
        yield from (at for at, other in enumerate(names) if other == name)


def matches_glob(glob: str, *names: str | None) -> bool:
    """Return whether any of `names` equals `glob` or matches it as a shell-style pattern."""
    return any(name and (name == glob or fnmatchcase(name, glob)) for name in names)


def select_modules(record: Record, pattern: Pattern, *, may_be_absent: bool = False) -> set[int]:
    """Return the rows of `record.modules` whose class or path matches `pattern`.

    A glob that matches no path is tried on class names. A string that matches nothing raises an
    error, unless it is a glob and `may_be_absent` is set.
    """
    if isinstance(pattern, tuple | list):
        return set().union(
            *(select_modules(record, each, may_be_absent=may_be_absent) for each in pattern)
        )
    modules = list(enumerate(record.modules))
    found = {at for at, module in modules if is_of_class(module, pattern)}
    if not isinstance(pattern, str):
        return found
    found |= {at for at, module in modules if matches_glob(pattern, module.path)}
    found = found or {
        at for at, row in modules if matches_glob(pattern, *map(class_name, row.classes))
    }
    is_glob = any(mark in pattern for mark in "*?[")
    if not found and not (is_glob and may_be_absent):
        raise no_such_class(record, pattern)
    return found


def no_such_class(record: Record, name: str) -> ModflowError:
    """Return the error for an unknown class name, with the nearest names or else all of them."""
    known = {class_name(each) for module in record.modules for each in module.classes}
    hint = suggestion(name, known) or f" Its classes are {', '.join(sorted(known))}."
    return ModflowError(f"The model has no module of a class named {name!r}.{hint}")
