"""The one loader for the modules from `extract` and `graph_module` that users save.

`torch.save` pickles an object under the name of its class, which would freeze the names and the
fields of modflow's private classes for ever. So each such object is saved under a *tag* instead,
and the only name of modflow's that a file holds is `modflow.saved.load`:

    load(2, "guard")   # gives an empty Guard, wherever that class lives today

- To move or rename a class or a function, change its line in `_LOCATIONS`.
- To change the fields of a class, raise `VERSION`, and add a function to `_MIGRATIONS` that turns
  the old fields into the new ones.

Files of version 1 have no tags, and name the classes of that time. `_VERSION_1` maps those names.
"""

from __future__ import annotations

import pkgutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

from modflow.errors import ModflowError

VERSION = 2
_VERSION_KEY = "_modflow_version"  # among an object's saved fields

Fields = dict[str, Any]

_LOCATIONS = {
    "part": "modflow.editing.parts.module:Extracted",
    "extraction": "modflow.editing.parts.extraction:Extraction",
    "absent": "modflow.editing.parts.absent:Absent",
    "hook": "modflow.editing.parts.hooks:CallHook",
    "point": "modflow.editing.parts.hooks:Point",
    "hooked forward": "modflow.editing.parts.hooks:HookedForward",
    "after user hooks": "modflow.editing.parts.hooks:AfterUserHooks",
    "method call": "modflow.editing.bases:MethodCall",
    "graph module": "modflow.editing.replays.module:load",
    "basis": "modflow.editing.replays.module:Basis",
    "fallback": "modflow.editing.replays.fallback:Fallback",
    "guard": "modflow.editing.replays.guard:Guard",
    "late checks": "modflow.editing.replays.guard:LateChecks",
    "conditions": "modflow.editing.replays.guard:Conditions",
    "unequal": "modflow.editing.replays.guard:Unequal",
    "instruction": "modflow.editing.replays.program:Instruction",
    "earlier": "modflow.editing.replays.program:Earlier",
    "template": "modflow.tracing.replay:Template",
    "rebuild": "modflow.tracing.replay:rebuild",
    "after writes": "modflow.tracing.replay:after_writes",
    "after custom function": "modflow.tracing.replay:after_custom_function",
    "pick": "modflow.tracing.nested:pick",
}
_TAGS = {location: tag for tag, location in _LOCATIONS.items()}


def load(version: int, tag: str) -> Any:
    """Return what a tag stands for. Saved files call this, so its name and arguments stay.

    For a subclass of `Saved` that is an empty instance, which pickle then fills.
    """
    if version > VERSION:
        raise ModflowError(
            f"This module was saved in format version {version}, by a newer modflow; this one "
            f"reads up to version {VERSION}. Upgrade modflow."
        )
    found = pkgutil.resolve_name(_LOCATIONS[tag])
    return object.__new__(found) if isinstance(found, type) and issubclass(found, Saved) else found


def tag_of(target: Any) -> str | None:
    """Return the tag of one of modflow's classes or functions, or None for anything else."""
    return _TAGS.get(f"{getattr(target, '__module__', '')}:{getattr(target, '__name__', '')}")


class Saved:
    """The base of the classes whose instances are saved as their fields, under a tag."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return load, (VERSION, tag_of(type(self))), {**self._saved_fields(), _VERSION_KEY: VERSION}

    def __setstate__(self, state: Fields) -> None:
        fields, tag = dict(state), tag_of(type(self)) or ""
        for version in range(fields.pop(_VERSION_KEY, 1), VERSION):
            if migrate := _MIGRATIONS.get((version, tag)):
                migrate(fields)
        self._restore_fields(fields)

    def _saved_fields(self) -> Fields:
        """Return the fields to save. `copy.copy` and `copy.deepcopy` use these too."""
        return vars(self)

    def _restore_fields(self, fields: Fields) -> None:
        vars(self).update(fields)


@dataclass(frozen=True)
class Reference:
    """Stands for one of modflow's functions or constructors in what `__reduce__` returns."""

    target: Callable[..., Any]

    def __call__(self, *args: Any) -> Any:
        return self.target(*args)

    def __reduce__(self) -> Any:
        return load, (VERSION, tag_of(self.target))


# Version 1


def _extraction_from_1(fields: Fields) -> None:
    """Drop the caches, and turn the hooks from partials into objects."""
    del fields["originals"], fields["memory"]
    fields["hooks"] = fields.pop("taps")
    for module in {*fields["model"].modules(), fields["entry"]}:
        # Each hook was a `partial` of a function, with the fields of today's class as arguments.
        for table in (vars(module), vars(module).get("_forward_hooks", {})):
            for name, held in table.items():
                if type(held) is partial and tag_of(held.func):
                    table[name] = held.func(*held.args)


def _guard_from_1(fields: Fields) -> None:
    fields["controls_gradients"] = fields.pop("steers_gradients")
    fields.update(grad_modes=None, layouts=None, late_checks=None)


def _basis_from_1(fields: Fields) -> None:
    fields["limits"] = {name: n for name, n in vars(fields["limits"]).items() if n is not None}
    fields.update(modes=[], weight_layouts=None)


# By the version that they read, and the tag. Each changes an object's fields in place.
_MIGRATIONS: dict[tuple[int, str], Callable[[Fields], None]] = {
    (1, "extraction"): _extraction_from_1,
    (1, "guard"): _guard_from_1,
    (1, "basis"): _basis_from_1,
}

# The names in files of version 1, by module below `modflow.editing`, with today's tags. None stands
# for a cache, which is dropped. Those files also name `modflow.options.Limits`, `_call_leaf` in
# `modflow.tracing.runners.symbolic`, and the locations above that lie in `modflow.tracing`. These
# have no alias here, so they must keep their names and places.
_VERSION_1: dict[str, dict[str, str | None]] = {
    "copies": {"MethodCall": "method call"},
    "extraction": {},
    "extraction.module": {"Extracted": "part"},
    "extraction.extraction": {"Extraction": "extraction", "Originals": None},
    "extraction.absent": {"Absent": "absent", "Memory": None},
    "extraction.run": {
        "Tap": "hook",
        "Point": "point",
        "_tapped": "hooked forward",
        "_after_hooks": "after user hooks",
    },
    "replay": {},
    "replay.module": {"load": "graph module", "Basis": "basis", "Fallback": "fallback"},
    "replay.guard": {"Guard": "guard", "Conditions": "conditions", "_Unequal": "unequal"},
    "replay.program": {"Instruction": "instruction", "Earlier": "earlier"},
}


class _Version1Module(ModuleType):
    """Stands for a module that files of version 1 import, and that no longer exists."""

    def __getattr__(self, name: str) -> Any:
        tags = _VERSION_1[self.__name__.removeprefix("modflow.editing.")]
        if name not in tags:
            raise AttributeError(name)
        tag = tags[name]
        return dict if tag is None else pkgutil.resolve_name(_LOCATIONS[tag])


def provide_version_1_modules() -> None:
    """Put stand-ins for the modules that files of version 1 name into `sys.modules`.

    Importing `modflow.editing` calls this, and pickle imports that package first.
    """
    for name in map("modflow.editing.{}".format, _VERSION_1):
        sys.modules[name] = _Version1Module(name)
