"""Keeps absent tensors out of the arguments that a part's caller goes on using.

The model's code may store a tensor in an argument such as a key-value cache, and a skipped call
stores absent ones. The caller relies on the argument's contents, so the call is undone and refused.
`cleanup.py` deals with the objects that the model reaches in other ways.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor

from modflow.editing.parts.absent import Absent
from modflow.errors import ModflowError
from modflow.tracing import nested, torch_compat
from modflow.tracing.modules.snapshot import Snapshot
from modflow.undo import UndoLog

_LARGEST_SAVED = 1024  # A tensor in an argument with up to this many elements may be a counter.


class CallersArguments:
    """The mutable objects among the arguments of one run, and their state before it.

    Args:
        arguments: What the caller passed, by name.
        head_arguments: The arguments that the head was given, if this run is a tail's.
    """

    def __init__(self, arguments: Mapping[str, Any], head_arguments: Iterable[Any] = ()) -> None:
        self._mutable = {name: each for name, each in arguments.items() if is_mutable(each)}
        self._head_ids = set(map(id, head_arguments))
        self._log = UndoLog()
        self._snapshots = {name: Snapshot(self._log) for name in self._mutable}
        for name, each in self._mutable.items():
            self._snapshots[name].keep(each, depth=5)
        counters = Snapshot(self._log)
        with torch_compat.no_function_modes():
            for tensor in nested.tensors_in(self._mutable):
                is_integer = type(tensor) is Tensor and not tensor.is_floating_point()
                if is_integer and tensor.numel() <= _LARGEST_SAVED:
                    counters.keep_tensor(tensor)

    def restore(self) -> None:
        """Undo the run's changes to the objects, and to the counters in them."""
        with torch_compat.no_function_modes():
            self._log.run()

    def check(self, lacks_values: Callable[[Tensor], object]) -> None:
        """Raise if an object now holds a tensor that is absent, or whose update was skipped.

        `lacks_values` tells whether a real tensor is one of the latter.
        """
        for name, each in self._mutable.items():
            if any(type(x) is Absent or lacks_values(x) for x in nested.tensors_in(each)):
                raise ModflowError(
                    f"The model stores results in its argument {name!r} from code that this part "
                    f"skips, so the part cannot keep that {type(each).__name__} up to date. Call "
                    "the part without it, or call the model itself."
                )

    def check_at_cut(self, lacks_values: Callable[[Tensor], object]) -> None:
        """Like `check`, and raise if a tail has repeated a change that its head made already."""
        self.check(lacks_values)
        for name, each in self._mutable.items():
            if id(each) in self._head_ids and self._snapshots[name].has_changed():
                raise ModflowError(
                    f"The model changes its argument {name!r} before the cut. The head has done "
                    "that already, and this part would do it again. Pass it a copy of that "
                    f"argument from before the head's call, as {name}=…"
                )


def is_mutable(value: Any) -> bool:
    """Tell whether an argument is a container or an object that `forward` could modify."""
    if type(value) is tuple:
        return any(map(is_mutable, value))
    return not (type(value) in nested.LITERALS or isinstance(value, Tensor))
