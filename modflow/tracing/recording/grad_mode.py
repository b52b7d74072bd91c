"""Tracks where the model turns gradients off, although the trace itself runs without them.

A trace normally runs under `no_grad`, because wrappers such as DDP and FSDP would otherwise prepare
for a backward pass. So torch's own flag cannot tell what would happen in training. `GradMode` keeps
a second flag, which starts as True and follows the model's switches:

                                # torch's flag    GradMode.enabled
    y = self.a(x)               # False           True
    with torch.no_grad():
        t = self.teacher(x)     # False           False
    z = self.b(y)               # False           True

On leaving the block, torch sets its flag back to False, which looks like another request to turn
gradients off. So `switch` finds the context manager on the Python stack, and on that manager's exit
restores the value that `GradMode` had on its entry.
"""

from __future__ import annotations

import sys
from types import FrameType

import torch

from modflow.tracing.recording.call_site import is_plumbing, is_users

_GRAD_MODE_FILE = torch.no_grad.__enter__.__code__.co_filename


class GradMode:
    """Knows whether gradients would be on now if the run had begun with them on."""

    def __init__(self) -> None:
        # Whether the model set the mode from `torch.is_grad_enabled()`, whose answer in this run
        # differs from its answer in training.
        self.is_uncertain = False
        # How many `autograd.Function`s are running. Switches inside one are ignored, because its
        # own `backward` decides the gradients.
        self.custom_functions = 0
        self._enabled = True
        self._mode_before: dict[object, bool] = {}
        self._began_in_inference = torch.is_inference_mode_enabled()

    @property
    def enabled(self) -> bool:
        is_inference = torch.is_inference_mode_enabled() and not self._began_in_inference
        return self._enabled and not is_inference

    def switch(self, mode: bool) -> None:
        """Follow a change of torch's flag to `mode`.

        Call this while the context manager that makes the change is still on the Python stack.
        """
        if self.custom_functions:
            return
        frame: FrameType | None = sys._getframe(1)
        switch = None
        while frame and (frame.f_code.co_filename == _GRAD_MODE_FILE or is_plumbing(frame)):
            switch = frame if frame.f_code.co_filename == _GRAD_MODE_FILE else switch
            frame = frame.f_back
        manager = switch and switch.f_locals.get("self")
        if switch and switch.f_code.co_name in ("__exit__", "__call__"):
            self._enabled = self._mode_before.pop(manager, self._enabled)
            return
        self._mode_before.setdefault(manager, self._enabled)
        self._enabled = mode
        if isinstance(manager, torch.set_grad_enabled) and frame and is_users(frame):
            self.is_uncertain |= not mode and "is_grad_enabled" in frame.f_code.co_names
