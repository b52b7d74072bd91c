"""Follow the attributes through which the opened code and a whole call pass values.

No op shows that an attribute is read or set, so both are intercepted while a part is recorded:

    self.attn.length = x.size(1)    # a `setattr` node, before the next call of `attn`
    y = self.embed(x)               # a whole call, which sets `embed.grid`
    h, w = self.embed.grid          # a `getattr` node, after that call
    if self.norm.training: ...      # a `getattr` node too, as a submodule has a mode of its own

Any other attribute is a setting of the model, and becomes a constant.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, fx, nn

from modflow.editing.standalone.graph import origin_of
from modflow.editing.standalone.numbers import is_symbolic, plain
from modflow.editing.standalone.plan import Plan
from modflow.editing.standalone.recording import Known, Recording
from modflow.tracing import nested, torch_compat
from modflow.tracing.modules.layers import walk
from modflow.undo import UndoLog

_TORCHS_OWN = frozenset({*vars(nn.Module()), "__dict__"})
Key = tuple[int, str]  # a module's id and the name of one of its attributes


class Attributes:
    """Adds the nodes for module attributes to one recording.

    Args:
        is_recording: Tells whether the opened code is running, as opposed to a whole call.
        answer: Takes a node and the flag or None that it gave, and returns what the model gets.
    """

    def __init__(
        self,
        recording: Recording,
        plan: Plan,
        known: Known,
        is_recording: Callable[[], bool],
        answer: Callable[[fx.Node, Any], Any],
    ) -> None:
        self._recording, self._plan, self._known = recording, plan, known
        self._is_recording, self._answer = is_recording, answer
        self._before = {id(each): dict(vars(each)) for each in walk(known.model)}
        self._touched: set[Key] = set()  # by the whole call that is running
        # The whole call that last wrote to an attribute, or None if the opened code did.
        self._writers: dict[Key, fx.Node | None] = {}

    def intercept(self, log: UndoLog) -> None:
        """Watch the attributes of the model's modules until `log` is undone."""
        get, set_, paths = nn.Module.__getattribute__, nn.Module.__setattr__, self._known.paths

        def on_get(module: nn.Module, name: str) -> Any:
            value = get(module, name)
            is_watched = name == "training" or name not in _TORCHS_OWN
            return (
                self._on_get(module, name, value) if is_watched and id(module) in paths else value
            )

        def on_set(module: nn.Module, name: str, value: Any) -> None:
            set_(module, name, value)
            if self._is_recording():
                self._writers[id(module), name] = None
            elif name not in _TORCHS_OWN:
                self._touched.add((id(module), name))

        torch_compat.replace_attribute(nn.Module, "__getattribute__", on_get, log)
        torch_compat.replace_attribute(nn.Module, "__setattr__", on_set, log)

    def note_whole_call(self, node: fx.Node) -> None:
        """Take a call that has just returned as the writer of the attributes that it touched."""
        self._writers |= dict.fromkeys(self._touched, node)
        self._touched.clear()

    def note_state_of(self, module: nn.Module) -> None:
        """Note a whole module's attributes after its call, to tell later changes from them."""
        self._before |= {id(each): dict(vars(each)) for each in walk(module)}

    def settings_of(self, module: nn.Module) -> list[fx.Node]:
        """Add a node for each attribute that the opened code has set on a whole module.

        The module's call must run after the nodes returned. They include the whole calls that have
        set one of its attributes from outside.
        """
        recording, nodes = self._recording, []
        for each in walk(module):
            before = self._before.get(id(each), {})
            for name, value in list(vars(each).items()):
                is_data = type(value) in (*nested.LITERALS, tuple) or isinstance(value, Tensor)
                if not (is_data or is_symbolic(value)) or before.get(name, self) is value:
                    continue
                if writer := self._writers.get((id(each), name)):
                    nodes.append(writer)
                    continue
                with recording.paused():
                    args = recording.argument(each), name, recording.argument(value)
                nodes.append(recording.call(recording.here(), setattr, *args))
                origin_of(nodes[-1]).is_helper = True
                vars(each)[name] = plain(value)
        return nodes

    def _on_get(self, module: nn.Module, name: str, value: Any) -> Any:
        """Return what the running code is to get for an attribute."""
        key = id(module), name
        if not self._is_recording():
            # Writes to the items of a list or a dict cannot be seen, so any use may be one.
            if type(value) in (list, dict) and id(module) not in self._plan.opened:
                self._touched.add(key)
            return value
        if writer := self._writers.get(key):
            with self._recording.paused():
                return self._read(module, name, value, writer)
        if name == "training" and key not in self._writers and self._has_its_own_mode(module):
            with self._recording.paused():
                return self._answer(self._mode_of(module), value)
        return value

    def _read(self, module: nn.Module, name: str, value: Any, writer: fx.Node) -> Any:
        """Add a node that reads what a whole call has left in an attribute, and track the value."""
        recording, path = self._recording, f"{self._known.paths[id(module)]}.{name}".lstrip(".")
        if id(module) in self._plan.opened and writer.op == "call_module":
            recording.problem(f"reads {path}, which a submodule sets", is_kept=True)
            return value
        node = self._getattr(module, name)
        origin_of(node).after.append(writer)
        recording.attribute_reads[node] = path
        return self._answer(node, None) if value is None else recording.track(value, node)

    def _has_its_own_mode(self, module: nn.Module) -> bool:
        """Tell whether a module's mode may differ from the one that `modes.py` follows."""
        path = self._known.paths[id(module)]
        return path != self._recording.scope or path in self._plan.in_another_mode

    def _mode_of(self, module: nn.Module) -> fx.Node:
        recording = self._recording
        if self._plan.opened.isdisjoint(map(id, walk(module))):
            return self._getattr(module, "training")
        path = self._known.paths[id(module)]  # The part has a plain container in its place.
        return recording.flag(recording.here(), path, is_training=module.training)

    def _getattr(self, module: nn.Module, name: str) -> fx.Node:
        recording = self._recording
        node = recording.call(recording.here(), getattr, recording.argument(module), name)
        origin_of(node).is_helper = True
        return node
