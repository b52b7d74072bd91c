"""Give true values to the tables that a cache has kept from a run on `meta`.

    @functools.lru_cache
    def positions(n):
        return torch.arange(n)      # on `meta` in a probe

modflow cannot put such a cache back, and the model's next real call would get the `meta` tensor.
A *table* is a tensor whose values depend on no input and no weight. The ops that make tables are
logged, and if a table outlives the run, they are repeated for real. The values are swapped into
the same tensor object, as in `tracing/runners/leaks.py`, which needs the graph of a whole trace.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from modflow.tracing import nested, ops, torch_compat

_MAX_ELEMENTS = 2**28  # of a table that is computed for real


class Tables:
    """The tables of one run on `meta`, and the ops that have made them.

    Args:
        without_values: Returns a real tensor like one on `meta`, for an op such as `ones_like`.
    """

    def __init__(self, without_values: Callable[[Tensor], Tensor]) -> None:
        self._without_values = without_values
        self._alive = weakref.WeakValueDictionary[int, Tensor]()  # by id
        self._storages = weakref.WeakSet[Any]()  # A `Parameter` made of a table keeps only this.
        # The log must not keep a table alive, so it holds a twin of each: another `meta` tensor.
        self._twins: dict[int, Tensor] = {}  # by the table's id
        self._log: list[tuple[Callable[..., Any], Any, list[Tensor]]] = []

    def note(self, op: ops.Op, call: partial[Any], result: Any) -> None:
        """Log an op that has run, if it has read only tables and real tensors."""
        if op.is_metadata:
            return
        signature, operands = ops.signature_of(op, call.args, call.keywords)
        used = (operands[at] for at in (*signature.read, *signature.written))
        if any(x.is_meta and id(x) not in self._alive for x in used):
            for at in signature.written:
                self._alive.pop(id(operands[at]), None)  # It is no longer a table.
                self._storages.discard(torch_compat.storage_of(operands[at]))
            return
        made = [x for x in nested.tensors_in(result, objects=False) if x.is_meta]
        if made or any(operands[at].is_meta for at in signature.written):
            arguments = nested.replace((call.args, call.keywords), self._to_log)
            for table in (x for x in made if id(x) not in self._alive):
                self._alive[id(table)], self._twins[id(table)] = table, torch.empty_like(table)
                self._storages.add(torch_compat.storage_of(table))
            self._log.append((call.func, arguments, [self._twins[id(x)] for x in made]))

    def _to_log(self, tensor: Tensor) -> Tensor:
        if id(tensor) in self._alive:
            return self._twins[id(tensor)]
        return self._without_values(tensor) if tensor.is_meta else tensor

    def has_leaked(self) -> bool:
        """Tell whether a table has outlived the run."""
        if self._storages:
            gc.collect()
        return bool(self._storages)

    def repair(self) -> bool:
        """Compute the tables that have outlived the run, and tell whether that was possible."""
        real: dict[int, Tensor] = {}  # by the twin's id
        for function, arguments, twins in self._log:
            with suppress(Exception):  # An operand is missing, or the table is too large.
                args, kwargs = nested.replace(arguments, lambda x: real[id(x)] if x.is_meta else x)
                if all(twin.numel() <= _MAX_ELEMENTS for twin in twins):
                    made = nested.tensors_in(function(*args, **kwargs), objects=False)
                    real.update(zip(map(id, twins), made, strict=False))
        tables = [(x, real.get(id(self._twins[key]))) for key, x in self._alive.items()]
        for table, values in tables:
            if values is not None and (values.shape, values.dtype) == (table.shape, table.dtype):
                torch_compat.swap_contents(table, values.detach())
        return not self.has_leaked()
