"""Ctrl-C at chosen moments of a trace. `benchmarks/interrupts.py` sends it at random ones."""

import gc
import itertools
import sys

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import modflow
from benchmarks.interrupts import process_state
from tests.helpers import SIZE, Net

WATCHED = ("contextlib.py", "overrides.py", "storage.py", "grad_mode.py", "autocast_mode.py")


class Passive(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def state():
    return process_state() | {
        "stack": torch.overrides._get_current_function_mode_stack(),
        "autocast": (torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")),
        "overrides": (nn.RNNBase.flatten_parameters, dict(vars(type(torch.FloatTensor)))),
    }


def interrupt_at(moment, work):
    """Run `work`, with Ctrl-C as the nth call in a watched file starts, or returns from C."""
    moments = itertools.count()

    def hook(frame, event, _):
        is_watched = event in ("call", "c_return") and frame.f_code.co_filename.endswith(WATCHED)
        if is_watched and next(moments) == moment:
            raise KeyboardInterrupt

    sys.setprofile(hook)
    try:
        work()
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("run", ["real", "shapes"])
def test_no_interrupt_leaves_a_mode_on_or_takes_the_callers_off(run):
    model = Net(lambda m, x: m.norm(m.a(x)), "a", norm=nn.BatchNorm1d(4))

    def work():
        modflow.layer_graph(model, SIZE, mode="train", run=run)

    with Passive():
        work()
        before = state()
        for moment in itertools.count():
            try:
                interrupt_at(moment, work)
                break
            except KeyboardInterrupt:
                assert state() == before, moment
            gc.collect(0)  # Freeing the traceback finishes the generators that it held.
            assert state() == before, moment
    assert moment > 20
