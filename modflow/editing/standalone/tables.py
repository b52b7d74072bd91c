"""Give true values to the tables that a cache has kept from a run on `meta`.

    @functools.lru_cache
    def positions(n):
        return torch.arange(n)      # on `meta` in a probe

modflow cannot put such a cache back, and the model's next real call would get the `meta` tensor.
In this file a *table* is a constant tensor: its values depend on no input and no weight. The ops
that make tables are logged, and if a table outlives the run, they are repeated for real. The values
are swapped into the same tensor object, as in `tracing/runners/leaks.py`, which needs the graph of
a whole trace.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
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
        self._overwritten = weakref.WeakSet[Any]()  # those that now depend on inputs or weights
        self._random_state = torch.get_rng_state()  # A draw on `meta` does not advance it.
        # The log must not keep a table alive, so another `meta` tensor stands in for each.
        self._stand_ins: dict[int, Tensor] = {}  # by the table's id
        self._log: list[tuple[Callable[..., Any], Any, list[Tensor], bool]] = []

    def note(self, op: ops.Op, call: partial[Any], result: Any) -> None:
        """Log an op that has run, if it has read only tables and real tensors."""
        if op.is_metadata:
            return
        signature, operands = ops.signature_of(op, call.args, call.keywords)
        used = (operands[at] for at in (*signature.read, *signature.written))
        if any(x.is_meta and not self._is_table(x) for x in used):
            self._overwritten.update(
                torch_compat.storage_of(x)
                for at in signature.written
                if (x := operands[at]).is_meta
            )
            return
        made = [x for x in nested.tensors_in(result, objects=False) if x.is_meta]
        if made or any(operands[at].is_meta for at in signature.written):
            # The model may change an array or a real tensor before the op is repeated.
            args = tuple(map(_copy_if_array, call.args))
            kwargs = {name: _copy_if_array(x) for name, x in call.keywords.items()}
            arguments = nested.replace((args, kwargs), self._to_log)
            for table in (x for x in made if id(x) not in self._alive):
                self._alive[id(table)], self._stand_ins[id(table)] = table, torch.empty_like(table)
                self._storages.add(torch_compat.storage_of(table))
            stand_ins = [self._stand_ins[id(x)] for x in made]
            function = _not_repeatable if self._is_seeded(op, call) else call.func
            self._log.append((function, arguments, stand_ins, bool(signature.written)))

    def _is_table(self, tensor: Tensor) -> bool:
        return (
            id(tensor) in self._alive and torch_compat.storage_of(tensor) not in self._overwritten
        )

    def _is_seeded(self, op: ops.Op, call: partial[Any]) -> bool:
        """Tell whether an op draws numbers that the model's code has chosen with a seed."""
        if not op.values.is_random:
            return False
        has_generator = torch.Generator in map(type, (*call.args, *call.keywords.values()))
        return has_generator or not self._random_state.equal(torch.get_rng_state())

    def _to_log(self, tensor: Tensor) -> Tensor:
        if id(tensor) in self._alive:
            return self._stand_ins[id(tensor)]
        return self._without_values(tensor) if tensor.is_meta else tensor.detach().clone()

    def has_leaked(self) -> bool:
        """Tell whether a table has outlived the run."""
        if self._storages:
            gc.collect()
        return bool(self._storages)

    def repair(self) -> bool:
        """Compute the tables that have outlived the run, and tell whether they are all right now.

        An overwritten one, such as a workspace, only gets the values with which it was made.
        """
        is_exact = self._overwritten.isdisjoint(self._storages)
        real: dict[int, Tensor] = {}  # by the stand-in's id
        for function, arguments, stand_ins, writes in self._log:
            try:
                args, kwargs = nested.replace(arguments, lambda x: real[id(x)] if x.is_meta else x)
                if any(stand_in.numel() > _MAX_ELEMENTS for stand_in in stand_ins):
                    raise MemoryError
                made = nested.tensors_in(function(*args, **kwargs), objects=False)
                real.update(zip(map(id, stand_ins), made, strict=False))
            except Exception:  # An operand or a seed is missing, or the table is too large.
                if writes:  # Any earlier table may be a view of the one that now lacks this write.
                    real.clear()
        tables = [(x, real.get(id(self._stand_ins[key]))) for key, x in self._alive.items()]
        for table, values in tables:
            if values is not None and (values.shape, values.dtype) == (table.shape, table.dtype):
                needs_grad = table.requires_grad
                torch_compat.swap_contents(table, values.detach().requires_grad_(needs_grad))
        return is_exact and not self.has_leaked()


def _not_repeatable(*args: Any, **kwargs: Any) -> None:
    raise RuntimeError("the state of the random generator is not known")


def _copy_if_array(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray) else value
