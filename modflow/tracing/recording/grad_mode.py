"""Where the model turns gradients off.

A trace runs under `no_grad`, since wrappers such as DDP and FSDP would otherwise prepare for a
backward pass. So torch's own flag cannot tell, and the model's switches are followed instead.
"""

from __future__ import annotations

import sys
from types import FrameType

import torch

from modflow.tracing.recording.call_site import is_plumbing, is_users

_SWITCHES = torch.no_grad.__enter__.__code__.co_filename


class GradMode:
    """Knows whether gradients would be on now, had the run begun with them on."""

    def __init__(self) -> None:
        # The model set the mode from what it was told about it, which is not what training tells.
        self.is_uncertain = False
        self.custom_functions = 0  # how many are running; their own `backward` decides
        self._enabled = True
        self._before: dict[object, bool] = {}
        self._began_in_inference = torch.is_inference_mode_enabled()

    @property
    def enabled(self) -> bool:
        is_inference = torch.is_inference_mode_enabled() and not self._began_in_inference
        return self._enabled and not is_inference

    def switch(self, mode: bool) -> None:
        """Call when torch's flag is set, with the context manager that sets it on the stack."""
        if self.custom_functions:
            return
        frame: FrameType | None = sys._getframe(1)
        switch = None
        while frame and (frame.f_code.co_filename == _SWITCHES or is_plumbing(frame)):
            switch = frame if frame.f_code.co_filename == _SWITCHES else switch
            frame = frame.f_back
        manager = switch and switch.f_locals.get("self")
        if switch and switch.f_code.co_name in ("__exit__", "__call__"):
            self._enabled = self._before.pop(manager, self._enabled)
            return
        self._before.setdefault(manager, self._enabled)
        self._enabled = mode
        if isinstance(manager, torch.set_grad_enabled) and frame and is_users(frame):
            self.is_uncertain |= not mode and "is_grad_enabled" in frame.f_code.co_names
