"""Compare which parameters a backward pass would reach in a standalone part and in the model.

A graph cannot hold a `no_grad` block, so it detaches what the calls in that block return. That
misses a tensor that such a call leaves in an attribute, and no comparison of values would show it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from modflow.tracing import nested
from modflow.tracing.dependencies import upstream

T = TypeVar("T")


def run_for_autograd_graph(run: Callable[[], T]) -> T:
    """Return `run()` with gradients on. The activations are not saved, to spare their memory."""
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(_drop, _drop):
        return run()


def _drop(value: Any) -> Any:
    return None


def reached_parameters(module: nn.Module, results: Any) -> set[str]:
    """Return all the names of those parameters of a module on which some results depend."""

    def step(node: Any) -> Iterable[Any]:
        return (each for each, _ in node.next_functions if each is not None)

    tensors: list[Tensor] = nested.tensors_in(results)
    nodes = upstream([x.grad_fn for x in tensors if x.grad_fn], step)  # type: ignore[misc]
    leaves = {*map(id, tensors), *(id(getattr(node, "variable", None)) for node in nodes)}
    named = nn.Module.named_parameters(module, remove_duplicate=False)
    return {path for path, each in named if each.requires_grad and id(each) in leaves}
