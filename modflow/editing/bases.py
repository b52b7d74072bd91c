"""The base classes of the modules that modflow hands out."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from modflow.saved import Fields, Saved


class SavedModule(Saved, nn.Module):
    """The base of modflow's own modules, which `torch.save` stores through `saved.py`."""

    def _saved_fields(self) -> Fields:
        return nn.Module.__getstate__(self)  # type: ignore[no-any-return]

    def _restore_fields(self, fields: Fields) -> None:
        nn.Module.__setstate__(self, fields)


class MethodCall(SavedModule):
    """Calls a method of a model, such as `encode`. The model is not registered as a submodule."""

    def __init__(self, model: nn.Module, method: Callable[..., Any]) -> None:
        super().__init__()
        self.bound = partial(method, model)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.bound(*args, **kwargs)


class RunsAnother(SavedModule):
    """The base of modules that run a model which is not among their submodules, as a part does.

    Such a module is not edited any further, since its weights lie in two module trees.
    """
