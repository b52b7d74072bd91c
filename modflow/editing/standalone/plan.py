"""The plan for recording a standalone part, which each recording may improve.

Most of the code between the model's submodules is plain ops, which become nodes. But a *helper*
function may do what a graph cannot follow, as one does that builds an attention mask only if there
is padding. Each such event is a *trouble*. The next recording then keeps the outermost helper
around it whole: one node calls the function, which runs its own Python as a submodule does.
"""

from __future__ import annotations

import gc
import inspect
from dataclasses import dataclass, field
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

from torch import nn

from modflow.editing.methods import self_of
from modflow.editing.parts.hooks import Point


class Helper(NamedTuple):
    """A function that can be imported, or a method of a module's class."""

    function: Any
    code: CodeType  # of the function itself, behind any decorators
    owner: type | None  # the class of a method


@dataclass(eq=False)
class Plan:
    """What a recording is to do. Modules go by the id of their copy.

    Attributes:
        opened: The modules whose code is recorded, because a cut lies inside them, or because
            `links.py` has found them linked to the rest of the model.
        points: The inputs and outputs of the part, by their module.
        needed_calls: The calls whose values the outputs need, as a module and a call's number.
        helpers: The functions to keep whole, each with the dicts that refer to it.
        classes: The classes whose instances are made and changed by whole calls, as a cache is.
        inlined: The code that cannot be kept whole, since it runs modules or uses their weights.
        shadowed: The globals of the files whose `int`, `min` and the like get stand-ins, by id.
        fixed_lines: The source lines whose sizes stay plain numbers, fixed by an assertion.
        cloned: The inputs and outputs to copy, because the model later writes to them in place.
        followed: The attributes that are read by a node although no write comes before the read,
            each as its owner's id and its name.
        read_early: The paths of the attributes that the opened code reads before any write, and
            whether each is followed.
        assigned_late: Those paths that the opened code may assign after the last output.
        in_another_mode: The paths of the modules whose mode was set apart from the model's, as by
            `model.train(); model.block.eval()` before a trace with `mode=None`.
        read_their_mode: The paths of the opened modules whose code reads `self.training`.
    """

    opened: set[int]
    points: dict[int, list[Point]]
    needed_calls: set[tuple[int, int]]
    helpers: dict[Helper, list[tuple[dict[Any, Any], Any]]] = field(default_factory=dict)
    classes: set[type] = field(default_factory=set)
    inlined: set[CodeType] = field(default_factory=set)
    shadowed: dict[int, dict[str, Any]] = field(default_factory=dict)
    fixed_lines: set[str] = field(default_factory=set)
    cloned: set[str] = field(default_factory=set)
    followed: set[tuple[int, str]] = field(default_factory=set)
    read_early: dict[str, bool] = field(default_factory=dict)
    assigned_late: set[str] = field(default_factory=set)
    in_another_mode: set[str] = field(default_factory=set)
    read_their_mode: set[str] = field(default_factory=set)

    def fingerprint(self) -> Any:
        """Return a value that changes whenever a recording would come out differently."""
        grown = self.classes, self.shadowed, self.fixed_lines, self.cloned, self.followed
        return set(self.helpers), *map(len, grown)

    def learn(self, troubles: list[Trouble]) -> None:
        """Keep the outermost eligible helper whole for each trouble.

        If there is none, the file gets versions of `int`, `min` and `math` that take symbolic
        numbers, and the sizes that must be plain are fixed.
        """
        self.helpers = {key: x for key, x in self.helpers.items() if key.code not in self.inlined}
        # A whole helper still runs opened where it is called through a closure or an attribute.
        unfit = self.inlined | {each.code for each in self.helpers}
        for helpers, space, lines in troubles:
            helper = next((each for each in helpers if each.code not in unfit), None)
            if helper is None:
                self.shadowed |= {id(space): space} if space else {}
                self.fixed_lines |= lines
            elif helper not in self.helpers:
                self.helpers[helper] = [] if helper.owner else _references_to(helper.function)


class Trouble(NamedTuple):
    """Something that the graph could follow only by an assertion, or not at all."""

    helpers: list[Helper]  # those that were running, from the outside in
    space: dict[str, Any] | None  # the globals of the file, if it has used a symbolic number
    lines: frozenset[str]  # where the sizes were read that must be plain numbers for it to work


def trouble_in(
    frames: list[FrameType], *, uses_a_number: bool = False, lines: frozenset[str] = frozenset()
) -> Trouble:
    """Return the trouble for the user's code in these frames, given from the inside out."""
    helpers = [helper for frame in reversed(frames) if (helper := _helper_of(frame))]
    return Trouble(helpers, frames[0].f_globals if frames and uses_a_number else None, lines)


def has_a_module(frame: FrameType) -> bool:
    return any(isinstance(value, nn.Module) for value in frame.f_locals.values())


def _helper_of(frame: FrameType) -> Helper | None:
    """Return the function that a frame runs, if it can be found under its name."""
    code = frame.f_code
    first = self_of(frame)
    classes = type(first).__mro__ if isinstance(first, nn.Module) else ()
    for owner in (None, *classes) if code.co_name not in ("forward", "__call__") else ():
        function = (frame.f_globals if owner is None else vars(owner)).get(code.co_name)
        if type(function) is FunctionType and inspect.unwrap(function).__code__ is code:
            return Helper(function, code, owner)
    return None


def _references_to(function: Any) -> list[tuple[dict[Any, Any], Any]]:
    """Return each dict and key under which a function is found: in globals, or in a registry."""
    tables = [each for each in gc.get_referrers(function) if type(each) is dict]
    return [
        (table, key)
        for table in tables
        if "__name__" in table or "__module__" not in table  # A class's dict must not be edited.
        for key, value in list(table.items())
        if value is function and key != "__wrapped__"
    ]
