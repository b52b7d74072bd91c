"""Follow the attributes through which the opened code and a whole call pass values.

No op shows that an attribute is read or assigned, so both are intercepted during a recording:

    self.attn.length = x.size(1)    # a `setattr` node, before the next call of `attn`
    y = self.embed(x)               # a whole call, which assigns `embed.grid`
    h, w = self.embed.grid          # a `getattr` node, after that call
    if self.norm.training: ...      # a `getattr` node too, as a submodule has a mode of its own

Any other attribute is taken to be the same in every call, and becomes a constant.
"""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any

from torch import Tensor, fx, nn

from modflow.editing.standalone.graph import origin_of
from modflow.editing.standalone.numbers import is_symbolic, plain
from modflow.editing.standalone.plan import Plan
from modflow.editing.standalone.recording import Known, Recording
from modflow.editing.standalone.rehearsals import Executor
from modflow.tracing import nested, torch_compat
from modflow.tracing.modules.layers import walk
from modflow.undo import UndoLog

_TORCHS_OWN = frozenset({*vars(nn.Module()), "__dict__"})
_DICTS = (dict, OrderedDict, defaultdict)
_CONTAINERS = (list, *_DICTS)
Key = tuple[int, str]  # a module's id and the name of one of its attributes


class Attributes:
    """Adds the nodes for module attributes to one recording.

    Args:
        is_recording: Tells whether the opened code is running, as opposed to a whole call.
    """

    def __init__(
        self,
        recording: Recording,
        plan: Plan,
        known: Known,
        executor: Executor,
        is_recording: Callable[[], bool],
    ) -> None:
        self._recording, self._plan, self._paths = recording, plan, known.paths
        self._executor, self._is_recording = executor, is_recording
        self._states = {id(each): vars(each) for each in walk(known.model)}
        # A change from these shows a write that has bypassed `__setattr__`, as through `vars`.
        self._seen = {key: dict(state) for key, state in self._states.items()}
        self._assigned: set[Key] = set()  # by the opened code, with no `setattr` node as yet
        self._touched: set[Key] = set()  # by the whole call that is running
        # The whole call that last wrote to an attribute, or None if the opened code did.
        self._writers: dict[Key, fx.Node | None] = {}

    def intercept(self, log: UndoLog) -> None:
        """Watch the attributes of the model's modules until `log` is undone."""
        get, set_ = nn.Module.__getattribute__, nn.Module.__setattr__

        def on_get(module: nn.Module, name: str) -> Any:
            value = get(module, name)
            if id(module) in self._states and (name == "training" or name not in _TORCHS_OWN):
                return self._on_get(module, name, value)
            return value

        def on_set(module: nn.Module, name: str, value: Any) -> None:
            set_(module, name, value)
            if self._is_recording():
                self._assigned.add((id(module), name))
                self._writers[id(module), name] = None
            elif name not in _TORCHS_OWN:
                self._touched.add((id(module), name))

        torch_compat.replace_attribute(nn.Module, "__getattribute__", on_get, log)
        torch_compat.replace_attribute(nn.Module, "__setattr__", on_set, log)

    def note_whole_call(self, node: fx.Node) -> None:
        """Take a call that has just returned as the writer of the attributes that it touched."""
        states, touched = self._states, self._touched
        found = [
            (key, states[key[0]][key[1]]) for key in touched if key[1] in states.get(key[0], ())
        ]
        for key, value in self._executor.run("attributes", lambda: found):
            if key not in touched:  # In a rehearsal the call has not run, so its effect is copied.
                states[key[0]][key[1]] = value
            if type(value) not in _CONTAINERS:
                self._assigned.discard(key)
            self._writers[key], self._seen[key[0]][key[1]] = node, value
        touched.clear()

    def after_call_of(self, module: nn.Module) -> None:
        """Note a whole module's attributes, to tell later changes from its own."""
        self._seen |= {id(each): dict(vars(each)) for each in walk(module)}

    def before_call_of(self, module: nn.Module) -> dict[fx.Node, str]:
        """Return the nodes that assign a whole module's attributes from outside, with their paths.

        Those are other whole calls, and the `setattr` nodes that this adds for the opened code.
        """
        recording, path, nodes = self._recording, self._paths[id(module)], {}
        for each in walk(module):
            seen = self._seen.get(id(each), {})
            for name, value in list(vars(each).items()):
                key = id(each), name
                is_data = type(value) in (*nested.LITERALS, tuple) or isinstance(value, Tensor)
                if not (is_data or is_symbolic(value)):
                    continue
                if key in self._assigned or name not in seen or seen[name] is not value:
                    self._assigned.discard(key)
                    with recording.paused():
                        node = self._call(setattr, each, name, value)
                    nodes[node], vars(each)[name] = self._path(key), plain(value)
                elif (writer := self._writers.get(key)) and writer.target != path:
                    nodes[writer] = self._path(key)
        return nodes

    def _on_get(self, module: nn.Module, name: str, value: Any) -> Any:
        """Return what the running code is to get for an attribute."""
        key, recording = (id(module), name), self._recording
        if not self._is_recording():
            # Writes to the items of a list or a dict cannot be seen, so any use may be one.
            if type(value) in _CONTAINERS and id(module) not in self._plan.opened:
                self._touched.add(key)
            return value
        if writer := self._writers.get(key):
            with recording.paused():
                return self._read(module, name, value, writer)
        if name == "training" and key not in self._writers:
            with recording.paused():
                return self._read_mode(module, value)
        return value

    def _read(self, module: nn.Module, name: str, value: Any, writer: fx.Node) -> Any:
        """Add a node that reads what a whole call has left in an attribute, and track the value."""
        recording, path = self._recording, self._path((id(module), name))
        # The part passes its helpers a stand-in for an opened module. A submodule does not get it.
        if id(module) in self._plan.opened and writer.op == "call_module":
            recording.problem(f"reads {path}, which a submodule sets", is_kept=True)
            return value
        node = self._call(getattr, module, name)
        recording.read_attributes(node, {writer: path})
        if value is None:
            return self._executor.answer(recording, node, None)
        value = dict(value) if type(value) in _DICTS else value
        if type(value) in (tuple, list, dict):
            recording.require_same_items(value, node)
        return recording.track(value, node)

    def _read_mode(self, module: nn.Module, is_training: bool) -> Any:
        """Add a node for a module's `training` flag, unless it is one that `modes.py` follows."""
        recording, plan, path = self._recording, self._plan, self._paths[id(module)]
        if path == recording.scope and path not in plan.in_another_mode:
            plan.read_their_mode.add(path)
            return is_training
        if plan.opened.isdisjoint(map(id, walk(module))):
            node = self._call(getattr, module, "training")
        else:  # The part has a plain container in its place.
            node = recording.flag(recording.here(), path, is_training=is_training)
        recording.modes[node] = is_training
        return self._executor.answer(recording, node, is_training)

    def _call(self, function: Callable[..., Any], *args: Any) -> fx.Node:
        recording = self._recording
        node = recording.call(recording.here(), function, *recording.argument(args))
        origin_of(node).is_helper = True
        return node

    def _path(self, key: Key) -> str:
        return f"{self._paths[key[0]]}.{key[1]}".lstrip(".")
