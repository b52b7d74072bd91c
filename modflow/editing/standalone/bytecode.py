"""Find what a function may read and write from its bytecode.

A recording shows only the branches that ran. This finds writes on the others too:

    if x.size(1) > 50:
        self.gain = 2               # assigns `gain`
        self.table["gain"] = 2      # changes `table`

Bytecode has names and no objects. So this may report a write that never happens, and may miss one
to an object that a call has returned. Its findings only decide which values a part reads or asserts
at run time, where it would otherwise hold a constant, and which calls it does not keep whole.
"""

from __future__ import annotations

import dis
import inspect
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, dropwhile, islice, pairwise, repeat, takewhile
from types import CodeType, FrameType

from modflow.editing.methods import rest_of

SETTING_METHODS = frozenset({"__setattr__", "register_buffer", "register_parameter"})
SETTING_FUNCTIONS = ("setattr", "delattr")

_ATTRIBUTE_READS = ("LOAD_ATTR", "LOAD_METHOD")
_KEY_COUNTS = {"ATTR": 0, "SUBSCR": 1, "SLICE": 2}  # on the stack, above the object stored to
_FILLING = ("append", "extend", "add", "update", "clear")
_PICKING = ("get", "setdefault", "pop", "getattr")  # These return a part of what they are given.
_BUILDING = ("BUILD_LIST", "BUILD_MAP", "BUILD_SET", "BUILD_TUPLE", "LIST_EXTEND")
_NAMING = frozenset({*dis.hasname, *dis.haslocal, *dis.hasfree})


class Bytecode:
    """The instructions of one function, with those of the lambdas and functions inside it.

    Attributes:
        names: The attributes and globals that it names, and its strings, which `getattr` may take.
        own_names: Those among them that it only ever reads from its first parameter.
        assigned: The attributes that it assigns or deletes.
        assigned_elsewhere: Those that it may assign to another object than its first parameter.
        stored_to: The names in the `a.b` of each `a.b[c] = d` or `a.b.c = d`.
        read: The attributes and variables that it loads, other than to put something into them.
        parameters: The names of its parameters, in order.
    """

    def __init__(self, code: CodeType) -> None:
        codes = list(_with_nested(code))
        steps = self._steps = [step for each in codes for step in _instructions(each)]
        self.parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        self._keyword_dicts = {inspect.getargs(each).varkw for each in codes}
        self._stored_into: set[str] = set()  # Unlike `stored_to`, without `kwargs[a] = b`.
        strings = {x for each in codes for x in each.co_consts if type(x) is str}
        self.names = frozenset(strings.union(*(each.co_names for each in codes)))
        self.own_names = self.names - strings
        self.assigned = {x.argval for x in steps if x.opname in ("STORE_ATTR", "DELETE_ATTR")}
        self.assigned_elsewhere: set[str] = set()
        self.stored_to: set[str] = set()
        self._sources: dict[str, set[str]] = defaultdict(set)  # of each variable, as in `a = b.c`
        self._uses: dict[str, list[int]] = defaultdict(list)  # the positions of each name
        self._only_filled: set[int] = set()  # the positions of `a` in `a[b] = c` and `a.append(b)`
        for at, step in enumerate(steps):
            if step.opcode in dis.hasname:
                self._note_name(at, step)
            kind, _, what = step.opname.partition("_")
            if kind in ("STORE", "DELETE") and what in _KEY_COUNTS:
                self._note_store(at)
            elif kind == "STORE" and what.startswith(("FAST", "DEREF")):
                self._note_variable(at)
        loads = (
            x for at, x in enumerate(steps) if "LOAD" in x.opname and at not in self._only_filled
        )
        self.read = strings.union(_names_in(loads))
        self._copied = set(self._copied_parameters())

    def _copied_parameters(self) -> Iterator[str]:
        """Yield the `a` of each `a = a.copy()` that comes before any branch."""
        for at, step in enumerate(takewhile(lambda each: "JUMP" not in each.opname, self._steps)):
            name, is_stored = step.argval, step.opname == "STORE_FAST"
            is_own = is_stored and name in self.parameters and name not in self.names
            if is_own and _names_in(self._operands(at, 1)) == [name, "copy"]:
                yield name

    def _note_name(self, at: int, step: dis.Instruction) -> None:
        self._uses[step.argval].append(at)
        if step.opname in _ATTRIBUTE_READS:
            if not self._is_first_parameter(at - 1):
                self.own_names -= {step.argval}
            if step.argval in _FILLING:
                rest = self._steps[at + 1 + len(list(self._arguments(at))) :]
                is_dropped = (
                    next((x.opname for x in rest if "CALL" not in x.opname), "") == "POP_TOP"
                )
                if is_dropped or step.argval == "append":  # Others may return something.
                    self._only_filled.add(at - 1)

    def _note_variable(self, at: int) -> None:
        """Note where the value comes from that the instruction at `at` puts into a variable."""
        value, start = self._operands(at, 1), at
        while self._steps[start].opname.startswith(("STORE", "UNPACK")):
            start -= 1
        if self._steps[start].opname == "FOR_ITER":
            # A comprehension may be a function of its own, which is passed its iterable as `.0`.
            pairs = enumerate(pairwise(self._steps[:at]), 1)
            loops = [n for n, (a, b) in pairs if b.opname == "GET_ITER" and a.opname != "SWAP"]
            loops = loops if ".0" in _names_in([self._steps[start - 1]]) else loops[-1:]
            value = [step for loop in loops for step in self._operands(loop, 1)]
        elif _is_in_place(self._steps[at - 1]):
            if self._steps[at - 2].opname.startswith(_BUILDING):  # as in `a += [b]`
                self.stored_to.add(self._steps[at].argval)
            return
        elif any("CALL" in x.opname for x in value) and not {*_PICKING} & {*_names_in(value)}:
            return
        self._sources[self._steps[at].argval].update(_names_in(value))

    def _note_store(self, at: int) -> None:
        """Note the object into which the instruction at `at` puts an attribute or an item."""
        step, end = self._steps[at], at
        if is_augmented := self._steps[at - 1].opname.startswith(("SWAP", "ROT")):
            # `a[b] += c` loads `a` and `b`, duplicates them, reads, adds `c`, reorders and stores.
            while not self._steps[end].opname.startswith(("COPY", "DUP")):
                end -= 1
            while self._steps[end - 1].opname.startswith(("COPY", "DUP")):
                end -= 1
        end -= len(self._operands(end, _KEY_COUNTS[step.opname.partition("_")[2]]))
        self.stored_to.update(names := _names_in(target := self._operands(end, 1)))
        if is_augmented or len(target) > 1 or self._keyword_dicts.isdisjoint(names):
            self._stored_into.update(names)
        if not is_augmented:
            self._only_filled.add(end - 1)
        if step.opname.endswith("ATTR") and not self._is_first_parameter(end - 1):
            self.assigned_elsewhere.add(step.argval)

    def _is_first_parameter(self, at: int) -> bool:
        return tuple(_names_in([self._steps[at]])) == self.parameters[:1] != ()

    def changed(self, methods: Iterable[str], functions: Iterable[str]) -> set[str]:
        """Return the names under which the code gets at the objects that it may change.

        Args:
            methods: The names of the methods that change their object, such as `append`.
            functions: The names of the functions that change an argument, such as `setattr`.
        """
        found = self.stored_to | self.objects_of(methods) | self._arguments_of(functions)
        found |= self._first_arguments_of(SETTING_FUNCTIONS)
        return self._with_sources(found) - self._copied

    def written_in_place(self) -> set[str]:
        """Return the names in the `a.b` of `a.b[c] = d` or `a.b.add_(c)`, unless rebound."""
        rebound = {step.argval for step in self._steps if step.opname == "STORE_FAST"}
        return (self._stored_into | self.objects_of(self._in_place_methods())) - rebound

    def written_through_variables(self) -> set[str]:
        """Return the names of what it may write to in place, also as in `a = b.data; a += c`."""
        written = self._stored_into | self.objects_of(self._in_place_methods()) | self._augmented()
        return self._with_sources(written)

    def _augmented(self) -> set[str]:
        """Return the `a` of each `a += b`."""
        return {b.argval for a, b in pairwise(self._steps) if _is_in_place(a)}

    def _in_place_methods(self) -> list[str]:
        return [name for name in self._uses if name.endswith("_") and not name.endswith("__")]

    def may_write_an_argument(self) -> bool:
        """Tell whether it has an `a[b] = c`, `a.add_(b)` or `a += b` for a parameter `a`."""
        written = self.written_in_place() | self._augmented()
        return not written.isdisjoint({*self.parameters} - {"self"})

    def gets_any_attribute(self) -> set[str]:
        """Return the names of the objects that get attributes in other ways than by `a.b = c`."""
        found = self.objects_of(SETTING_METHODS) | self._first_arguments_of(SETTING_FUNCTIONS)
        if not self.changed(_FILLING, ()).isdisjoint(("vars", "__dict__")):
            found |= self.objects_of(["__dict__"]) | self._first_arguments_of(["vars"])
        return self._with_sources(found)

    def objects_of(self, methods: Iterable[str]) -> set[str]:
        """Return the names in the `a.b` of each `a.b.method`."""
        uses = (at for name in methods for at in self._uses.get(name, ()))
        reads = (at for at in uses if self._steps[at].opname in _ATTRIBUTE_READS)
        return {name for at in reads for name in _names_in(self._operands(at, 1))}

    def paths_from(self, variable: str) -> Iterator[list[str]]:
        """Yield the names after each use of a variable, such as `["b", "c"]` for `a.b.c`.

        The name in `getattr(a, "b")`, `hasattr(a, "b")` and `a.b = c` counts too.
        """
        steps = self._steps
        for at, step in enumerate(steps):
            if not _is_a_use_of(variable, step) or _builds_a_closure(steps[at:]):
                continue
            reads = takewhile(lambda each: each.opname in _ATTRIBUTE_READS, steps[at + 1 :])
            path = _names_in(reads)
            last = steps[at + 1 + len(path)]
            before = _names_in(x for x in steps[max(at - 2, 0) : at] if x.opname == "LOAD_GLOBAL")
            is_looked_up = before[-1:] in (["getattr"], ["hasattr"]) and type(last.argval) is str
            if last.opname == "STORE_ATTR" or (
                is_looked_up
                and last.opname == "LOAD_CONST"
                and any(kind in steps[at + 2 + len(path)].opname for kind in ("CALL", "LOAD_CONST"))
            ):
                path.append(last.argval)
            yield path

    def _arguments_of(self, functions: Iterable[str]) -> set[str]:
        """Return the names in the `a.b, c` of each `function(a.b, c)`."""
        uses = (at for name in functions for at in self._uses.get(name, ()))
        return {
            name for at in uses for _, step in self._arguments(at) for name in _names_in([step])
        }

    def _first_arguments_of(self, functions: Iterable[str]) -> set[str]:
        """Return the names in the `a.b` of each `function(a.b, c)`."""
        found = set[str]()
        for at in (at for name in functions for at in self._uses.get(name, ())):
            steps = list(self._arguments(at))
            ends = [count for count, (depth, _) in enumerate(steps, 1) if depth == 1]
            found.update(_names_in(step for _, step in steps[: max(ends, default=len(steps))]))
        return found

    def _with_sources(self, names: set[str]) -> set[str]:
        """Return these names, and those from which the variables among them were assigned."""
        while more := set().union(*(self._sources.get(name, ()) for name in names)) - names:
            names = names | more
        return names

    def _operands(self, end: int, count: int) -> Sequence[dis.Instruction]:
        """Return the instructions that compute the top `count` values on the stack at `end`."""
        start = end
        while start > 0 and (count > 0 or self._ends_an_arm(start - 1, end)):
            start -= 1
            count -= _effect(self._steps[start])
        return self._steps[start:end]

    def _ends_an_arm(self, at: int, end: int) -> bool:
        """Tell whether an instruction ends the `a` of an `a if b else c` before `end`."""
        step = self._steps[at]
        return step.opname == "JUMP_FORWARD" and step.argval <= self._steps[end].offset

    def _arguments(self, at: int) -> Iterator[tuple[int, dis.Instruction]]:
        """Yield the instructions between a function's load and its call, with the stack's depth."""
        depth = 0
        for step in self._steps[at + 1 :]:
            depth += 0 if step.opname == "PUSH_NULL" and not depth else _effect(step)
            if "CALL" in step.opname and depth <= 0:  # Python 3.11 has a PRECALL first.
                return
            yield depth, step


bytecode_of = lru_cache(maxsize=2**12)(Bytecode)


def assigned_later(frame: FrameType) -> set[tuple[int, str]]:
    """Return the attributes of its `self` that the rest of a running function may assign.

    Each is given as the id of that object and a name.
    """
    code = bytecode_of(frame.f_code)
    names = {x.argval for x in rest_of(frame) if x.opname == "STORE_ATTR"} - code.assigned_elsewhere
    return {(id(frame.f_locals.get(code.parameters[0])), name) for name in names}


def drops_result(frame: FrameType) -> bool:
    """Tell whether the call that a frame is making is a statement of its own."""
    return next((x.opname for x in rest_of(frame) if "CALL" not in x.opname), "") == "POP_TOP"


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _with_nested(each)


def _effect(step: dis.Instruction) -> int:
    """Return by how much an instruction grows the stack, if the code is read straight through."""
    if step.opname == "JUMP_FORWARD":  # Only one of the values in `a if b else c` stays.
        return -1
    return dis.stack_effect(step.opcode, step.arg, jump=False)


def _is_a_use_of(variable: str, step: dis.Instruction) -> bool:
    return step.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) and step.argval == variable


def _builds_a_closure(steps: Iterable[dis.Instruction]) -> bool:
    """Tell whether these instructions start by passing variables on to a nested function."""
    rest = dropwhile(lambda step: step.opname.startswith("LOAD_FAST"), steps)
    pack, code = islice(chain(rest, repeat(None)), 2)
    return bool(pack and code and pack.opname == "BUILD_TUPLE" and type(code.argval) is CodeType)


def _is_in_place(step: dis.Instruction) -> bool:
    return step.opname.startswith("INPLACE") or (step.opname, step.argrepr[-1:]) == (
        "BINARY_OP",
        "=",
    )


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield a function's instructions. Those that Python 3.13 fuses are split again."""
    for step in dis.get_instructions(code):
        if step.opname.count("_FAST") == 2:  # as in STORE_FAST_LOAD_FAST
            for kind, name in zip(re.findall("LOAD|STORE", step.opname), step.argval, strict=True):
                opname = f"{kind}_FAST"
                yield step._replace(opname=opname, opcode=dis.opmap[opname], argval=name)
        elif step.opname != "EXTENDED_ARG":
            yield step


def _names_in(steps: Iterable[dis.Instruction]) -> list[str]:
    return [step.argval for step in steps if step.opcode in _NAMING]
