"""Follow the attributes that the opened code reads, if a whole call may have set them.

No op shows that an attribute is read or assigned, so both are intercepted during a recording:

    self.attn.length = x.size(1)    # a `setattr` node, before the next call of `attn`
    y, info = self.embed(x)         # a whole call, which may assign `embed.grid`
    h, w = self.embed.grid          # a `getattr` node, after that call
    y = y / info.scale              # likewise for an object that a call has made or may change
    if self.norm.training: ...      # a `getattr` node too, as a submodule has a mode of its own

`shared.py` knows who may write what. An attribute that nothing writes becomes a constant.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from itertools import filterfalse
from types import MemberDescriptorType
from typing import Any

from torch import Tensor, fx, nn

from modflow.editing.standalone.bytecode import assigned_later
from modflow.editing.standalone.graph import origin_of
from modflow.editing.standalone.holders import (
    CONTAINERS,
    DICTS,
    MISSING,
    PLUMBING,
    are_all_reads_seen,
    can_be_watched,
    contents,
    holders_in,
    is_a_holder,
)
from modflow.editing.standalone.shared import SharedState, Writers
from modflow.tracing import torch_compat
from modflow.tracing.modules.layers import walk
from modflow.tracing.recording.call_site import users_frames
from modflow.undo import UndoLog


class Attributes:
    """Adds the nodes that read attributes to one recording, until `log` is undone.

    Args:
        is_recording: Tells whether the opened code is running, as opposed to a whole call.
    """

    def __init__(self, shared: SharedState, is_recording: Callable[[], bool], log: UndoLog) -> None:
        self._shared, self._is_recording, self._log = shared, is_recording, log
        self._recording, self._executor = shared.recording, shared.executor
        self._plan, self._known = self._recording.plan, self._recording.known
        shared.results.on_object = self._note_result
        self._watched, self._classes = set(map(id, walk(self._known.model))), set[type]()
        self._made = set[int]()  # the objects that a node has given
        # Each attribute that was read before any write, with its value, and its node if it has one.
        self._early_reads: list[tuple[Any, str, Any, fx.Node | None]] = []
        for value, name, is_outside in filter(shared.opened.may_read, shared.opened.owners):
            if is_outside:  # No interception shows when the code gets a global.
                self._hand_over(value, name)
        self._intercept(nn.Module)

    def note_arguments(self, values: Iterable[Any]) -> None:
        """Watch the objects that the opened code gets from its caller, or passes to a call."""
        for value in values:
            if isinstance(value, CONTAINERS) and id(value) not in self._known.objects:
                self._shared.accept_changes(value)  # The graph builds it anew if it has changed.
            is_an_object = is_a_holder(value) and type(value) not in (list, *DICTS)
            if is_an_object or id(value) in self._known.objects:
                self._hand_over(value, type(value).__name__)

    def _hand_over(self, value: Any, name: str) -> None:
        """Note that the opened code has a value, and watch the objects in it."""
        for holder in holders_in(value):
            self._shared.track_contents(holder, name)
            if can_be_watched(holder):
                self._watched.add(id(holder))
                self._intercept(type(holder))

    def _note_result(self, value: Any) -> None:
        """Note that a node has given an object, whose attributes may thus differ in each call."""
        self._made.add(id(value))
        self._shared.clear_writers(value)
        self._hand_over(value, type(value).__name__)

    def finish(self) -> None:
        """Follow the attributes that are written after their read, and so for the next call."""
        recording, shared = self._recording, self._shared
        shared.note_changed_holders()
        late = set[tuple[int, str]]().union(*map(assigned_later, users_frames()))
        for owner, name, value, node in self._early_reads:
            # Of an opened module the part has a copy without tensors, which can keep a number.
            can_follow = not shared.is_opened(owner) or type(value) in (int, float)
            if can_follow and isinstance(owner, nn.Module) and (id(owner), name) in shared.assigned:
                shared.note_assignments(owner, {name})
            writers = shared.writers_of(owner, name)
            self._plan.read_early[shared.path(owner, name)] = node is not None
            if (id(owner), name) in late:
                self._plan.assigned_late.add(shared.path(owner, name))
            if node:
                recording.read_attributes(node, writers)
            if shared.is_opened(owner) and self._refuse_if_lost(owner, writers):
                continue
            if writers and can_follow and shared.exists_before_the_run(id(owner)):
                self._plan.followed.add((id(owner), name))

    def _intercept(self, cls: type) -> None:
        if cls not in self._classes:
            self._classes.add(cls)
            self._intercept_reads(cls)
            self._intercept_assignments(cls)

    def _is_seen(self, owner: Any, name: str) -> bool:
        return id(owner) in self._watched and name not in PLUMBING and self._is_recording()

    def _intercept_reads(self, cls: type) -> None:
        get: Any = cls.__getattribute__

        def on_get(owner: Any, name: str) -> Any:
            # If an object's class has a base that is intercepted too, only the class counts.
            if not self._is_seen(owner, name) or cls not in (nn.Module, type(owner)):
                return get(owner, name)
            try:
                value = get(owner, name)
            except AttributeError:
                with self._recording.paused():
                    value = self._read_missing(owner, name)
                if value is MISSING:
                    raise
                return value
            with self._recording.paused():
                stored = inspect.getattr_static(owner, name, MISSING)
                # A method or a property runs code, whose own reads are intercepted.
                is_stored = stored is value or isinstance(stored, MemberDescriptorType)
                return self._read(owner, name, value) if is_stored and name[:2] != "__" else value

        torch_compat.replace_attribute(cls, "__getattribute__", on_get, self._log)

    def _intercept_assignments(self, cls: type) -> None:
        """Note each assignment, since it may not change the value in this run."""
        assign: Any = cls.__setattr__

        def on_set(owner: Any, name: str, value: Any) -> None:
            if not self._is_seen(owner, name):
                assign(owner, name, value)
                return
            with self._recording.paused():
                assign(owner, name, value)
            self._shared.assigned.add((id(owner), name))

        torch_compat.replace_attribute(cls, "__setattr__", on_set, self._log)

    def _read(self, owner: Any, name: str, value: Any) -> Any:
        """Return what the opened code is to get for an attribute."""
        shared, key = self._shared, (id(owner), name)
        if key in shared.assigned:
            return value
        writers = shared.writers_of(owner, name)
        if writers and origin_of(next(iter(writers))).problem:  # The opened code wrote it last.
            return value
        if name == "training" and isinstance(owner, nn.Module):
            is_set = any(each.target is setattr for each in writers)
            return value if is_set else self._read_mode(owner, value)
        inside = list(filterfalse(are_all_reads_seen, holders_in(value)))
        is_new = id(owner) in self._made and not isinstance(value, Tensor)
        node = None
        if writers or is_new or key in self._plan.followed or any(map(shared.writers_of, inside)):
            shared.note_changed_holders()
            if not self._refuse_if_lost(owner, writers, *filter(shared.writers_of, inside)):
                node = self._recording.call_on_attribute(getattr, owner, name)
                for found in (shared.writers_of(owner, name), *map(shared.writers_of, inside)):
                    self._recording.read_attributes(node, found)
        if not writers:
            self._early_reads.append((owner, name, value, node))
        if node:
            return self._track(value, node, shared.path(owner, name))
        self._hand_over(value, shared.path(owner, name))
        return value

    def _track(self, value: Any, node: fx.Node, path: str) -> Any:
        """Tie an attribute's value to its node, and return what the opened code is to get."""
        if value is None:
            return self._executor.answer(self._recording, node, None)
        # The code may depend on a container's length, and take none of its items.
        origin_of(node).is_kept = isinstance(value, (*CONTAINERS, tuple))
        tracked = self._shared.results.track(value, node)
        for copy, original in zip(holders_in(tracked), holders_in(value), strict=True):
            self._shared.track_contents(copy, path, original)
        return tracked

    def _read_missing(self, owner: Any, name: str) -> Any:
        """Return what the opened code is to get for a name that is no plain attribute, or MISSING.

        A buffer and a submodule are such names. So is an attribute that a call may yet create.
        """
        recording, shared = self._recording, self._shared
        if isinstance(owner, nn.Module):
            if name in dict(torch_compat.buffers(owner)) and not shared.is_opened(owner):
                return self._read(owner, name, contents(owner)[name])
            child = dict(torch_compat.children(owner)).get(name)
            if child is not None and any(x.names for x in shared.writes_to(owner, name)):
                return self._read(owner, name, child)
        writers = shared.writers_of(owner, name)
        may_appear = writers or id(owner) in self._made or (id(owner), name) in self._plan.followed
        if name[:2] != "__" and not hasattr(owner, name):
            node = None
            if may_appear and not self._refuse_if_lost(owner, writers):
                node = recording.call_on_attribute(hasattr, owner, name)
                recording.read_attributes(node, writers)
                recording.decide(
                    node, False, f"depends on there being no {shared.path(owner, name)}"
                )
            self._early_reads.append((owner, name, MISSING, node))
        return MISSING

    def _refuse_if_lost(self, owner: Any, writers: Writers, *holders: Any) -> bool:
        """Add a problem if the part's copies would miss these writes, and tell whether it did."""
        shared = self._shared
        # The part passes its helpers a copy of an opened module. A submodule does not get it.
        paths = [x for node, x in writers.items() if node.op == "call_module"]
        if paths and shared.is_opened(owner):
            self._recording.problem(f"reads {paths[0]}, which a submodule sets", is_kept=True)
            return True
        return shared.refuse_if_outside(owner, *holders)

    def _read_mode(self, module: nn.Module, is_training: bool) -> Any:
        """Add a node for a module's `training` flag, unless it is one that `modes.py` follows."""
        recording, plan, path = self._recording, self._plan, self._known.paths[id(module)]
        if path == recording.scope and path not in plan.in_another_mode:
            plan.read_their_mode.add(path)
            return is_training
        if plan.opened.isdisjoint(map(id, walk(module))):
            node = recording.call_on_attribute(getattr, module, "training")
        else:  # The part has a plain container in its place.
            node = recording.flag(recording.here(), path, is_training=is_training)
        recording.modes[node] = is_training
        return self._executor.answer(recording, node, is_training)
