"""The fallback: the copy of the model that a replay runs for the calls that its graph may not fit.

The replay and its fallback hold the same layers and tensors, in two module trees. Before each call
the fallback takes over what the user has changed in the replay. The field names of `Fallback` are
in users' saved files; see `modflow/saved.py`.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

from torch import Tensor, nn

from modflow.editing import models
from modflow.editing.copying import ModelCopier
from modflow.saved import Saved
from modflow.tracing.inputs.example import entry
from modflow.tracing.modules.layers import walk
from modflow.undo import UndoLog, undoing


@dataclass(eq=False)
class Fallback(Saved):
    """A copy of the model, and its ties to a replay."""

    model: nn.Module
    method: Callable[..., Any] | None  # the method that was traced; None for the model's own call
    # The layers and tensors that both the replay and `model` hold. Each link is a path in the
    # replay, then the table in `model` (a dict of submodules, parameters or buffers) and the name
    # in that table. If either side replaces such an object, the link passes that on to the other.
    links: list[tuple[str, dict[str, Any], str]]

    def run(self, replay: nn.Module, modes: Mapping[str, bool], work: Callable[[Any], Any]) -> Any:
        """Return `work(model)`, with the model in the state in which the user has put the replay.

        Afterwards the replay gets the tensors that the model has replaced, such as a buffer.

        Args:
            modes: The `training` flags to set for this call, by path, from the outside in.
        """

        def linked_work(log: UndoLog) -> Any:
            for path, table, name in self.links:
                with suppress(AttributeError):  # An edit has removed the path from the replay.
                    *parents, attribute = path.split(".")
                    holder = reduce(getattr, parents, replay)
                    table[name] = held = getattr(holder, attribute)
                    log.add(partial(_take_back, holder, attribute, held, table, name))
            in_both = set(map(id, walk(replay))) if modes else set()
            for path, training in modes.items():
                with suppress(AttributeError):  # The replay has the path under another name.
                    for module in walk(self.model.get_submodule(path)):
                        if id(module) not in in_both:
                            log.add(partial(setattr, module, "training", module.training))
                            module.training = training
            return work(entry(self.model, self.method))

        return undoing(linked_work)

    def on_device_of(self, tensors: dict[int, Tensor]) -> Fallback:
        """Return a fallback for a `DataParallel` replica, which has these tensors by id."""
        device = next((tensor.device for tensor in tensors.values()), None)
        moved = {
            id(held): held.to(device)
            for _, _, held in models.slots(self.model)
            if id(held) not in tensors
        }
        copier = ModelCopier(moved | tensors, share_weights=True)
        model = copier.copy(self.model)
        links = [(path, copier.copy_of(table), name) for path, table, name in self.links]
        return Fallback(model, self.method, links)


def _take_back(holder: nn.Module, attribute: str, held: Any, table: Any, name: str) -> None:
    if table.get(name, held) is not held:
        setattr(holder, attribute, table[name])


def dump(fallback: Fallback | None, layers: set[int], shared: list[Any]) -> bytes | None:
    """Return the fallback as a pickle of its own, or None if the model cannot be pickled.

    Being separate, it can fail to save or load while the replay still works. Tensors, and the
    modules whose ids are in `layers`, are appended to `shared` and not pickled here. They are saved
    with the replay, so that the two still share them after loading.
    """

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            if not isinstance(value, Tensor) and id(value) not in layers:
                return None
            shared.append(value)
            return len(shared) - 1

    try:
        Pickler(file := io.BytesIO()).dump(fallback)
    except Exception:
        shared.clear()
        return None
    return file.getvalue()


def load(pickled: bytes | None, shared: list[Any]) -> Fallback | None:
    """Return what `dump` saved, or None if the model's classes cannot be imported."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, position: int) -> Any:
            return shared[position]

    try:
        return Unpickler(io.BytesIO(pickled or b"")).load()  # type: ignore[no-any-return]
    except Exception:
        return None
