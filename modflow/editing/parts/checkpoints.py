"""Refuses the backward passes that activation checkpointing would get wrong in a part.

A checkpoint runs its function a second time during the backward pass, when the part no longer
supplies its inputs. A reentrant one also runs the first time without autograd, and connects only
what the function returns. The forward results are right in both cases, so the call itself succeeds.
"""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any, NoReturn

import torch
import torch.utils.checkpoint
from torch import Tensor

from modflow.editing import models
from modflow.errors import ModflowError
from modflow.tracing.recording.call_site import MODEL_BOUNDARY


def loses_gradient(*, is_input: bool, is_op: bool) -> bool:
    """Tell whether cutting at the current call would give wrong gradients.

    That is so inside an `autograd.Function`, which a reentrant checkpoint is. For any other
    checkpoint, a tail that starts at a module finds out in the backward pass; see `hooks.py`.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code is not MODEL_BOUNDARY:
        code = frame.f_code
        if is_input and is_op and code.co_filename == torch.utils.checkpoint.__file__:
            return True
        # A function's `forward` gets a context as its first argument, and runs without autograd.
        if code.co_name == "forward" and code.co_argcount and not torch.is_grad_enabled():
            context: Any = frame.f_locals.get(code.co_varnames[0])
            is_function = issubclass(type(context), torch.autograd.function.FunctionCtx)
            if is_function and (is_input or any(context.needs_input_grad)):
                return True
        frame = frame.f_back
    return False


def without_backward(result: Any, cut: str) -> Any:
    """Return a result through which a backward pass raises, instead of giving wrong gradients."""

    def guarded(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor
        tensor = tensor.detach().requires_grad_().clone()
        tensor.register_hook(lambda _: refuse_backward(cut))
        return tensor

    return models.map_tensors(result, guarded)


def refuse_backward(cut: str) -> NoReturn:
    raise ModflowError(
        f"The cut at {cut!r} lies inside an activation checkpoint or an autograd.Function, so this "
        "part cannot give its gradients. Cut outside of it, or turn checkpointing off."
    )
