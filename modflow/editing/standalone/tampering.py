"""Notice what the opened code changes between two recorded calls, without an op or an assignment.

    torch.manual_seed(0)                                # no op, so no node
    functional_call(self.fc, {"weight": w}, (x,))       # looks like `self.fc(x)`

A comparison with the model would miss both: it seeds each draw itself, and `w` may equal the weight
until the model is trained.
"""

from __future__ import annotations

import operator
from typing import Any

from torch import Tensor, nn

from modflow.editing.standalone.recording import Recording
from modflow.tracing import torch_compat
from modflow.tracing.modules import random_state
from modflow.tracing.modules.layers import walk

_UNUSUAL_SEED = 7_340_926_158  # If a model set the seed that torch has already, nothing would show.


class Tampering:
    """Adds a problem to a recording for each such change. Create it inside a dry run."""

    def __init__(self, recording: Recording) -> None:
        self._recording, self._generators = recording, recording.known.generators
        random_state.seed_torch(_UNUSUAL_SEED)
        self._parameters: dict[int, list[Tensor]] = {}  # by the module's id
        self._storages: dict[int, Any] = {}  # by the parameter's id
        self.accept_call(recording.known.model)

    def accept_op(self) -> None:
        """Take torch's random state as it is, since an op may have drawn numbers."""
        self._torch_state = _torch_state()

    def accept_call(self, called: object) -> None:
        """Take everything as it is after a whole call, which the part will make too."""
        self.accept_op()
        self._drawn = random_state.positions(self._generators)
        for module in walk(called) if isinstance(called, nn.Module) else ():
            own = self._parameters[id(module)] = _own_parameters(module)
            self._storages |= {id(each): torch_compat.storage_of(each) for each in own}

    def accept_write(self, tensor: Tensor) -> None:
        """Take a node's write as seen, since `weight.data = ...` gives a weight new memory."""
        if id(tensor) in self._storages:
            self._storages[id(tensor)] = torch_compat.storage_of(tensor)

    def is_a_weight(self, tensor: Tensor) -> bool:
        """Tell whether a tensor is a parameter or a buffer, or shares the memory of one."""
        storage, known = torch_compat.storage_of(tensor), self._recording.known
        is_an_alias = storage in known.storages or storage in self._storages.values()
        return id(tensor) in known.paths or (storage is not None and is_an_alias)

    def check_storages(self, module: nn.Module) -> None:
        """Notice `weight.set_(...)` on a module's parameter, which torch reports as no op."""
        for each in nn.Module.parameters(module):
            storage = torch_compat.storage_of(each)
            if self._storages.get(id(each), storage) != storage:
                path = self._recording.known.paths.get(id(each), "a weight")
                self._recording.problem(
                    f"follows code that gives {path} other memory, as set_ does", is_kept=True
                )

    def check_seed(self) -> None:
        if _torch_state() != self._torch_state:
            self._recording.problem("follows code that sets torch's random state", is_kept=True)
            self.accept_op()

    def check_random_state(self) -> None:
        self.check_seed()
        if (drawn := random_state.positions(self._generators)) != self._drawn:
            self._recording.problem("follows a random draw outside torch", is_kept=True)
            self._drawn = drawn

    def has_other_parameters(self, called: nn.Module) -> bool:
        """Tell whether a module is about to run with parameters that are not its own."""
        return any(
            any(map(operator.is_not, _own_parameters(each), self._parameters.get(id(each), ())))
            for each in walk(called)
        )


def _own_parameters(module: nn.Module) -> list[Tensor]:
    return [tensor for _, tensor in torch_compat.parameters(module)]


def _torch_state() -> list[bytes]:
    with torch_compat.no_transforms():
        return random_state.torch_states()
