"""Which modules a class, a class name or a glob means."""

from __future__ import annotations

from collections.abc import Iterator
from fnmatch import fnmatchcase

from modflow.errors import ModflowError, suggestion
from modflow.record import Module, Record, class_name, qualified_name

Pattern = str | type | tuple[str | type, ...]


def is_of_class(module: Module, pattern: Pattern) -> bool:
    return next(matching_classes(module, pattern), None) is not None


def matching_classes(module: Module, pattern: Pattern) -> Iterator[int]:
    """The places in `module.classes` of those that the pattern names."""
    for each in pattern if isinstance(pattern, tuple) else (pattern,):
        if not isinstance(each, str | type):
            raise ModflowError(f"Give a class such as nn.Conv2d, or a name, not {each!r}.")
        # torch has several classes of one name. A user's class may have been imported another way.
        if isinstance(each, type) and each.__module__.startswith("torch."):
            name, names = qualified_name(each), list(module.classes)
        else:
            name = each.__name__ if isinstance(each, type) else each
            name = name.removeprefix("torch.").removeprefix("nn.")
            names = list(map(class_name, module.classes))
        yield from (at for at, other in enumerate(names) if other == name)


def fits(glob: str, *names: str | None) -> bool:
    return any(name and (name == glob or fnmatchcase(name, glob)) for name in names)


def select_modules(record: Record, pattern: Pattern, *, may_be_absent: bool = False) -> set[int]:
    """The modules of a class, or whose path fits. A glob that fits no path is tried on classes.

    A name that fits nothing is an error. So is such a glob, unless it `may_be_absent`.
    """
    if isinstance(pattern, tuple | list):
        return set().union(
            *(select_modules(record, each, may_be_absent=may_be_absent) for each in pattern)
        )
    modules = list(enumerate(record.modules))
    found = {at for at, module in modules if is_of_class(module, pattern)}
    if not isinstance(pattern, str):
        return found
    found |= {at for at, module in modules if fits(pattern, module.path)}
    found = found or {at for at, row in modules if fits(pattern, *map(class_name, row.classes))}
    is_glob = any(mark in pattern for mark in "*?[")
    if not found and not (is_glob and may_be_absent):
        raise no_such_class(record, pattern)
    return found


def no_such_class(record: Record, name: str) -> ModflowError:
    known = {class_name(each) for module in record.modules for each in module.classes}
    hint = suggestion(name, known) or f" It has {', '.join(sorted(known))}."
    return ModflowError(f"The model has no module of a class named {name!r}.{hint}")
