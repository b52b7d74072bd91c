"""Building and tracing a model without initialising its weights, unless their values are needed.

Most of the time and memory that a large model takes to build goes into filling its parameters with
random numbers, which a shape-only or symbolic run never reads. So the command first does its whole
job with every in-place write to a parameter skipped. The parameters are ordinary CPU tensors, and
the operating system gives them no memory as long as nothing touches them.

A `TorchFunctionMode` skips those writes and watches every other op that really runs. When an op is
about to use values that a normal build would have set differently, the mode stops the job, and the
job runs again from the start with nothing skipped. For example:

- `resnet50` is traced on shapes alone. No op reads a weight, so the first run gives the answer.
- `fasterrcnn_resnet50_fpn` selects boxes by their scores, so the tracer starts a real run. The
  first convolution would read an unfilled weight, and the model is built again.

Building on the `meta` device would save as much, but could change the answer: the tracer knows
that it cannot run such a model for real, so it assumes more and checks less, and buffers such as
position indices lose their values. Here the tracer sees the same model as after a normal build.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, wrap_torch_function

from modflow.tracing import nested, ops
from modflow.tracing.torch_compat import storage_of

T = TypeVar("T")


def run_with_unfilled_weights(job: Callable[[], T]) -> T:
    """Return what `job` returns, initialising weights only if their values turn out to be needed.

    `job` builds a model and uses it. It may be called twice, both times from the same state of
    torch's random generator, and its result must not hold the model.
    """
    random_state, mode = torch.get_rng_state(), _SkipFills()
    try:
        with _trunc_normal_as_one_op(), mode:
            result = job()
        if not mode.has_stopped:  # The model's code may have caught `_ValuesNeeded`.
            return result
    except (_ValuesNeeded, Exception):
        if not mode.has_stopped:
            raise
    torch.set_rng_state(random_state)
    return job()


class _ValuesNeeded(BaseException):
    """Stops the job. The tracer would report an ordinary `Exception` as the model's error."""


class _SkipFills(TorchFunctionMode):
    """Skips in-place writes to parameters, and stops the job before that can change a result.

    Skipping a random fill also changes all random numbers that are drawn later. Ops may compute
    with those, as stochastic depth does, but must not turn them into Python values or shapes.
    """

    def __init__(self) -> None:
        self.has_stopped = False
        # These hold storages, so that views and `.data` are covered too.
        self._unfilled: WeakSet[Any] = WeakSet()  # A write to these was skipped.
        self._random: WeakSet[Any] = WeakSet()  # These depend on torch's global generator.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        op = ops.lookup(func)
        # The tracer asks for every tensor's storage, but only to learn which tensors share one.
        if op.is_metadata or func is Tensor.untyped_storage or self.has_stopped:
            return func(*args, **kwargs)

        tensors = nested.tensors_in((args, kwargs), objects=False)
        storages = list(map(storage_of, tensors))
        if op.memory.in_place and not op.memory.changes_only_metadata and storages:
            is_weight = type(tensors[0]) is nn.Parameter or storages[0] in self._unfilled
            if is_weight and storages[0] is not None and not op.spelling.returns_nothing:
                self._unfilled.add(storages[0])
                return tensors[0]

        is_unfilled = any(storage in self._unfilled for storage in storages)
        is_random = any(storage in self._random for storage in storages)
        if is_unfilled and not _ignores_values(op, len(tensors)):
            self._stop()
        if is_random and (op.is_value_read or op.values.decide_shape or op.values.can_be_invalid):
            self._stop()

        result = func(*args, **kwargs)
        if is_unfilled:  # An op such as `reshape` or `to` may have made a copy.
            self._unfilled.update(_storages_in(result))
        elif is_random or _draws_from_global_generator(func, op, kwargs):
            self._random.update(_storages_in(tensors[0] if op.memory.in_place else result))
        return result

    def _stop(self) -> NoReturn:
        self.has_stopped = True
        raise _ValuesNeeded


def _ignores_values(op: ops.Op, operands: int) -> bool:
    """Return whether an op with this many tensor operands works the same whatever they hold."""
    is_view = op.memory.is_view and operands == 1 and not op.is_value_read
    return is_view or op.memory.changes_only_metadata


def _draws_from_global_generator(func: Any, op: ops.Op, kwargs: dict[str, Any]) -> bool:
    is_initialiser = getattr(func, "__module__", None) == nn.init.__name__
    return (op.values.is_random or is_initialiser) and kwargs.get("generator") is None


def _storages_in(result: Any) -> Iterator[Any]:
    storages = map(storage_of, nested.tensors_in(result, objects=False))
    return (storage for storage in storages if storage is not None)


@contextmanager
def _trunc_normal_as_one_op() -> Iterator[None]:
    """Make `nn.init.trunc_normal_` visible to a mode as one op, as `nn.init.normal_` is.

    Otherwise the mode would see it read back the numbers that it drew, to redraw those that lie
    out of bounds, and would stop the job.
    """
    original = nn.init.trunc_normal_
    as_one_op = wrap_torch_function(lambda tensor, *_, **__: (tensor,))
    nn.init.trunc_normal_ = as_one_op(original)
    try:
        yield
    finally:
        nn.init.trunc_normal_ = original
