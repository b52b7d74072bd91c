"""Keep account of who may write the Python state that the opened code and the whole calls share.

That state is the attributes of modules, the contents of holders (see `holders.py`), and variables:
globals, closure variables and class attributes. A write counts if the run shows it, or if
`access.py` finds it in a call's code.

    who may write     who reads         what the graph gets
    a whole call      the opened code   a node that reads the value; see `attributes.py`
    a whole call      a whole call      the writer stays in the part, and a tail cannot skip it
    the opened code   a whole call      a `setattr` node for a module's attribute

All else is a problem, which refuses the part: the opened code's write into a holder, and a variable
or an opened module's attribute that it shares with a submodule. A write after a read counts too,
since the part's next call will see it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from torch import Tensor, fx, nn

from modflow.editing.reach import globals_of
from modflow.editing.standalone.access import ANYTHING, Access, Found, Names, Variable
from modflow.editing.standalone.graph import origin_of
from modflow.editing.standalone.holders import (
    CONTAINERS,
    MISSING,
    PLUMBING,
    are_all_reads_seen,
    changed_keys,
    contents,
    holders_in,
)
from modflow.editing.standalone.numbers import plain
from modflow.editing.standalone.recording import Recording
from modflow.editing.standalone.rehearsals import Executor
from modflow.editing.standalone.results import Results
from modflow.tracing.modules.layers import walk
from modflow.tracing.nested import LITERALS
from modflow.tracing.torch_compat import storage_of

Writers = dict[fx.Node, str]  # nodes, each with the path of something that it may write


class Write(NamedTuple):
    """A node that may change an owner."""

    node: fx.Node
    names: Names
    is_certain: bool = False  # It always happens, so that earlier writes do not matter.
    is_unlikely: bool = False  # It only uses a container; see `Access.uses_own_container`.


class Tracked(NamedTuple):
    """A holder that the opened code has."""

    holder: Any
    seen: dict[Any, Any]  # its contents when they were last looked at
    original: Any  # itself, or the holder of which it is a copy with symbolic numbers
    path: str


@dataclass
class WholeCall:
    """What a whole call may read and write, and what is known of that before it runs."""

    called: Any
    access: Access
    passed: set[int]  # the ids of its arguments, and of the containers in them
    writers: dict[tuple[int, str | None], Writers]  # by an owner's id and an attribute's name
    before: dict[int, tuple[Any, dict[Any, Any]]]  # the owners with their contents, by id


_GETS_THE_ORIGINAL = "gets at the original model through the variable"


class SharedState:
    """The writes of one recording.

    Args:
        entry: The model, or the method of it that is called.

    Attributes:
        opened: What the opened code may do.
        assigned: The attributes that it has assigned, which have no `setattr` node as yet.
    """

    def __init__(
        self, recording: Recording, results: Results, executor: Executor, entry: Any
    ) -> None:
        self.recording, self.results, self.executor = recording, results, executor
        plan, known = self._plan, self._known = recording.plan, recording.known
        whole = {*(helper.function for helper in plan.helpers), *plan.classes}
        self.opened: Access = executor.run(
            "access", lambda: Access(entry, {"": known.model}, self.is_opened, whole)
        )
        self.assigned: set[tuple[int, str]] = set()
        self._writes: dict[int, list[Write]] = defaultdict(list)  # by the owner's id
        self._modules = {id(each): contents(each) for each in walk(known.model)}  # as last seen
        self._tracked: dict[int, Tracked] = {}  # by id
        self._names: dict[int, str] = {}  # of holders, for messages
        self._outside = set[int]()  # the holders behind a global, a closure or a class
        self._variable_writers: dict[Variable, list[fx.Node]] = defaultdict(list)
        self._calls: list[tuple[fx.Node, WholeCall]] = []

    def is_opened(self, module: Any) -> bool:
        return id(module) in self._plan.opened

    def refuse_if_outside(self, *owners: Any) -> bool:
        """Add a problem if a part cannot have its own copy of an owner, and tell whether it did."""
        outside = [x for x in owners if id(x) in self._outside and id(x) not in self._modules]
        if outside:
            shared = f"{self.path(outside[0])}, from outside the model,"
            self.recording.problem(f"shares {shared} with a call that may change it", is_kept=True)
        return bool(outside)

    def path(self, owner: Any, name: str | None = None) -> str:
        """Return how a message names an owner, or one of its attributes."""
        path = self._known.paths.get(id(owner), self._names.get(id(owner), type(owner).__name__))
        return f"{path}.{name}".lstrip(".") if name else path

    def track_contents(self, holder: Any, path: str, original: Any = None) -> None:
        """Note that the opened code has a holder, or a copy of `original`, and may change it."""
        if id(holder) not in self._tracked:
            original = holder if original is None else original
            self._tracked[id(holder)] = Tracked(holder, contents(holder), original, path)
            self._names[id(original)] = path

    def accept_changes(self, holder: Any) -> None:
        """Take the opened code's changes to a holder as made in the graph too."""
        self.assigned -= {each for each in self.assigned if each[0] == id(holder)}
        self._writes[id(holder)][:] = [
            x for x in self._writes[id(holder)] if not origin_of(x.node).problem
        ]
        if id(holder) in self._tracked:
            self._tracked[id(holder)] = self._tracked[id(holder)]._replace(seen=contents(holder))

    @contextmanager
    def own_changes(self) -> Iterator[None]:
        """Let modflow swap the numbers in holders, without that counting as the model's change."""
        self.note_changed_holders()
        yield
        for key, each in self._tracked.items():
            self._tracked[key] = each._replace(seen=contents(each.holder))

    def clear_writers(self, owner: Any) -> None:
        """Start afresh for an object that a node has given, as at a tail's cut."""
        self._writes.pop(id(owner), None)

    def writers_of(self, owner: Any, name: str | None = None) -> Writers:
        """Return the nodes that may have written an attribute, or anything in a holder."""
        return {each.node: self.path(owner, name) for each in self.writes_to(owner, name)}

    def writes_to(self, owner: Any, name: str | None) -> Iterator[Write]:
        """Yield the writes behind `writers_of`, the latest first."""
        for write in reversed(self._writes.get(id(owner), ())):
            if write.names is ANYTHING or name is None or name in write.names:
                yield write
                if write.is_certain:
                    return

    # Whole calls

    def before_call(self, called: Any, arguments: Mapping[str, Any]) -> WholeCall:
        """Add the nodes for the opened code's writes to what a module or a function may read."""
        passed = {id(x) for each in arguments.values() for x in (each, *holders_in(each))}
        access = Access(called, arguments, partial(self._may_run, called, passed))
        for value, name, _ in access.owners:
            self._names.setdefault(id(value), name)
        self._outside |= {id(each.value) for each in access.owners if each.is_outside}
        writers = self._writers_for(called, access)
        owners = [
            *(each.value for each in access.owners),
            *(x.holder for x in self._tracked.values()),
        ]
        return WholeCall(called, access, passed, writers, {id(x): (x, contents(x)) for x in owners})

    def after_call(self, call: WholeCall, node: fx.Node) -> set[int]:
        """Tie a call's node to the writers of what it reads. Returns the owners it may change."""
        self._calls.append((node, call))
        for (key, _), writers in call.writers.items():
            if self.exists_before_the_run(key) or key in call.passed:
                self.recording.read_attributes(node, writers)
            else:  # A tail may skip these, as it skips the layers that fill a key-value cache.
                origin_of(node).after += writers
        self._note_variables(call.access, node)
        if name := self._name_of_the_original(call.access):
            origin_of(node).problem = f"makes a call that {_GETS_THE_ORIGINAL} {name}"
        writes = self._possible_writes(call, node)
        for key, write in writes.items():
            owner, before = call.before[key]
            self._writes[key].append(write)
            if key in self._modules:
                self._take_as_seen(owner, changed_keys(owner, before))
            if key in self._tracked:
                self._tracked[key] = self._tracked[key]._replace(seen=contents(owner))
            if any(each.original is owner for each in self._tracked.values()):
                self._assert_contents(owner, write)
        return {key for key, write in writes.items() if not write.is_unlikely}

    def finish(self) -> None:
        """Tie each whole call to the later writes, which it sees when the part is called again."""
        if name := self._name_of_the_original(self.opened):
            self.recording.problem(f"has code that {_GETS_THE_ORIGINAL} {name}", is_kept=True)
        for node, call in self._calls:
            for variable in call.access.variables:
                others = (x for x in self._variable_writers[variable] if x.target != node.target)
                self.recording.read_attributes(node, dict.fromkeys(others, variable[1]))
            for key, writers in self._writers_for(call.called, call.access).items():
                # An assignment just before the call overwrites what the previous call has left.
                is_reset = any(each.target is setattr for each in call.writers.get(key, ()))
                if self.exists_before_the_run(key[0]) and not is_reset:
                    self.recording.read_attributes(node, writers)

    def _name_of_the_original(self, access: Access) -> str | None:
        """Return the variable through which some code, and so its copy, gets the user's model."""
        known = self._known
        modules = (x.name for x in access.owners if id(x.value) in known.users_modules)
        weights = (
            name
            for function in access.functions
            # The opened code's ops get the part's weights, and so does a function that is copied.
            if access is not self.opened and id(function) not in known.leading_to_model
            for name, value in globals_of(function).items()
            if isinstance(value, Tensor) and storage_of(value) in known.storages
        )
        return next(chain(modules, weights), None)

    def _possible_writes(self, call: WholeCall, node: fx.Node) -> dict[int, Write]:
        """Return what a call has written, or might on another branch, by the owner's id."""
        writes = {key: Write(node, names) for key, names in self._seen_writes(call).items()}
        for found in call.access.owners:
            names, key = call.access.may_assign(found), id(found.value)
            other = writes[key].names if key in writes else frozenset()
            if names is ANYTHING or other is ANYTHING:
                writes[key] = Write(node, ANYTHING)
            elif names:
                writes[key] = Write(node, names | other)
        for found in filter(call.access.uses_own_container, call.access.owners):
            writes.setdefault(id(found.value), Write(node, ANYTHING, is_unlikely=True))
        return writes

    def _may_run(self, called: Any, passed: set[int], module: nn.Module) -> bool:
        """Tell whether a whole call may run a module that it can get at.

        A helper gets an opened module as a copy without weights, whose layers cannot run.
        """
        has_a_copy = not isinstance(called, nn.Module) and not passed.isdisjoint(self._plan.opened)
        return not self.is_opened(module) and (id(module) in passed or not has_a_copy)

    def exists_before_the_run(self, owner_id: int) -> bool:
        return owner_id in self._modules or owner_id in self._known.objects

    def _seen_writes(self, call: WholeCall) -> dict[int, Names]:
        """Return what a call has changed in each owner. A rehearsal makes those changes here."""
        changes = {key: changed_keys(*pair) for key, pair in call.before.items()}
        in_modules = [
            (key, name, vars(owner)[name])
            for key, (owner, _) in call.before.items()
            if key in self._modules
            for name in changes[key] & vars(owner).keys()
        ]
        # In a rehearsal the call has not run, so its effect on modules is copied.
        for key, name, value in self.executor.run("attributes", lambda: in_modules):
            if name not in changes[key]:
                vars(call.before[key][0])[name] = value
                changes[key].add(name)
        return {
            key: ANYTHING if isinstance(call.before[key][0], CONTAINERS) else frozenset(names)
            for key, names in changes.items()
            if names
        }

    def _assert_contents(self, holder: Any, write: Write) -> None:
        """Assert what a call leaves in a holder that the opened code may go on to read unseen."""
        recording, path = self.recording, self.path(holder)
        may_read = write.names is ANYTHING or not write.names.isdisjoint(self.opened.names)
        if may_read and not are_all_reads_seen(holder) and not self.refuse_if_outside(holder):
            node = recording.reference(holder)
            recording.read_attributes(node, {} if write.is_unlikely else {write.node: path})
            self.results.require_same(holder, node, f"depends on what a call leaves in {path}")

    def _note_variables(self, access: Access, node: fx.Node) -> None:
        recording, opened = self.recording, self.opened
        for variable in access.assigned_variables:
            self._variable_writers[variable].append(node)
        for _, name in access.variables & opened.assigned_variables:
            origin_of(node).problem = f"makes a call that reads the variable {name}, which it sets"
        for _, name in access.assigned_variables & opened.variables:
            recording.problem(f"shares the variable {name} with a call that sets it", is_kept=True)

    # The opened code's writes

    def _writers_for(self, called: Any, access: Access) -> dict[tuple[int, str | None], Writers]:
        """Return the nodes, other than calls of `called`, that may write what some code reads."""
        self.note_changed_holders()
        path, found = self._known.paths.get(id(called), called), {}
        for each in filter(access.may_read, access.owners):
            owner = each.value
            if id(owner) in self._modules:
                self.note_assignments(owner, access.names if self.is_opened(owner) else None)
            for name in self._names_to_read(each, access) if id(owner) in self._writes else ():
                at, writes = self.path(owner, name), self.writes_to(owner, name)
                writers = {
                    x.node: at for x in writes if x.node.target != path and not x.is_unlikely
                }
                if writers and self.is_opened(owner) and isinstance(called, nn.Module):
                    writers = {self.recording.problem(f"sets {at}, which {path} reads"): at}
                found[id(owner), name] = writers
        return found

    def _names_to_read(self, found: Found, access: Access) -> Iterator[str | None]:
        owner = found.value
        if isinstance(owner, CONTAINERS):
            yield None
        elif isinstance(owner, nn.Module) and access.runs(owner):
            defaults = (
                x
                for cls in type(owner).__mro__
                for x in access.names & vars(cls).keys()
                if type(vars(cls)[x]) in LITERALS
            )
            yield from {*contents(owner), *defaults} - PLUMBING
        else:
            yield from access.names & contents(owner).keys()

    def note_assignments(self, module: nn.Module, names: set[str] | None = None) -> None:
        """Add a `setattr` node for each of these attributes that the opened code has changed."""
        recording, seen = self.recording, self._modules[id(module)]
        changed = changed_keys(module, seen) | {x for key, x in self.assigned if key == id(module)}
        for name in sorted(changed if names is None else changed & names):
            value = contents(module).get(name, MISSING)
            if value is MISSING:
                node = recording.problem(f"deletes or replaces {self.path(module, name)}")
            else:
                node = recording.call_on_attribute(setattr, module, name, value)
            if name in vars(module):
                vars(module)[name] = plain(value)
            self.assigned.discard((id(module), name))
            self._writes[id(module)].append(Write(node, frozenset([name]), is_certain=True))
            self._take_as_seen(module, {name})

    def _take_as_seen(self, module: nn.Module, names: set[str]) -> None:
        kept = {name: x for name, x in self._modules[id(module)].items() if name not in names}
        self._modules[id(module)] = kept | {k: x for k, x in contents(module).items() if k in names}

    def note_changed_holders(self) -> None:
        """Add a problem for each holder that the opened code has changed, in case it is read."""
        for key, (holder, seen, original, path) in self._tracked.items():
            assigned = {each for each in self.assigned if each[0] == key}
            if changed := changed_keys(holder, seen) | {name for _, name in assigned}:
                self.assigned -= assigned
                self._tracked[key] = Tracked(holder, contents(holder), original, path)
                clause = f"follows a change to {path}, which a graph cannot make"
                write = Write(self.recording.problem(clause), frozenset(changed), is_certain=True)
                self._writes[id(original)].append(write)
