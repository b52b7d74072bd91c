"""Ctrl-C at random moments of a trace: python -m benchmarks.interrupts [COUNT]

Exits with 1 if any interrupt leaves the model or the process changed. It needs POSIX timers.
"""

import gc
import random
import signal
import sys
import time
from collections import Counter

import torch
from torch import nn

import modflow
from benchmarks.zoo import fingerprint


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: -x)


class Busy(nn.Module):
    """It gives a trace much to undo: statistics, random draws, a shared module and a cache."""

    def __init__(self, cache):
        super().__init__()
        self.ballast = nn.Parameter(torch.zeros(2**18))
        self.first, self.norm, self.drop = nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout()
        self.again, self.cache = self.first, lambda: cache

    def forward(self, x):
        self.calls = random.random()
        with torch.no_grad():
            table = self.cache().setdefault("table", self.first.bias * 2)
        with torch.enable_grad():
            return self.again(Reverse.apply(self.drop(self.norm(self.first(x))))) + table


def process_state():
    return {
        "nn.Module": dict(vars(nn.Module)),
        "Function": [
            dict(vars(cls)) for cls in (Reverse, torch.autograd.function.BackwardCFunction)
        ],
        "modes": (torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()),
        "torch functions": torch._C._is_torch_function_enabled(),
        "dispatch keys": str(torch._C._dispatch_tls_local_exclude_set()),
        "gradients": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        "collector": gc.isenabled(),
        "recursion": sys.getrecursionlimit(),
        "random": (random.getstate(), torch.get_rng_state().tolist()),
    }


def interrupt(*_):
    raise KeyboardInterrupt


def leaks(count):
    """How often each thing was left changed, of `count` traces that were interrupted."""
    cache, moments, found = {}, random.Random(0), Counter()
    model = Busy(cache).eval()

    def trace(run):
        modflow.layer_graph(model, (4, 8), mode="train", run=run)

    took = {}
    for run in ("auto", "real", "symbolic") * 2:
        start = time.perf_counter()
        trace(run)
        took[run] = time.perf_counter() - start
    before = process_state() | {"model": fingerprint(model), "cache": False}
    previous = signal.signal(signal.SIGALRM, interrupt)
    try:
        while count:
            run = moments.choice(list(took))
            cache.clear()
            try:
                signal.setitimer(signal.ITIMER_REAL, moments.uniform(1e-6, took[run]))
                trace(run)
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                count -= 1
                is_meta = any(item.is_meta for item in cache.values())
                after = process_state() | {"model": fingerprint(model), "cache": is_meta}
                found.update(name for name in before if before[name] != after[name])
    finally:
        signal.signal(signal.SIGALRM, previous)
    return found


if __name__ == "__main__":
    total = int(sys.argv[1]) if sys.argv[1:] else 2000
    changed = leaks(total)
    print(f"of {total:,} interrupts, these left something changed: {dict(changed) or 'none'}")
    sys.exit(bool(changed))
