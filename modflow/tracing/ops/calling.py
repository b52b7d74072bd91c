"""How a channel rule or a cost formula says that it does not cover a call.

A torch op can often be called in several forms, and a rule covers the usual ones. It declines any
other form in one of two ways: the call's arguments do not fit its signature (`accepts`), or it
raises `UnsupportedCall`. Any other exception is a bug in the rule, and is never caught.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any


class UnsupportedCall(Exception):
    """The call is valid in torch, but has a form that this rule or formula does not cover."""


def require(condition: object, what: str) -> None:
    """Raise `UnsupportedCall` unless the condition holds. `what` names the form that is covered."""
    if not condition:
        raise UnsupportedCall(f"the rule needs {what}")


def accepts(rule: Callable[..., Any], arguments: Mapping[str, Any], tensor_type: type) -> bool:
    """Return whether the rule can be called with these keyword arguments.

    The names must bind, and each parameter that is annotated as `tensor_type` (the class that
    stands for a tensor in this kind of rule) must be given one. Positional-only parameters are
    left to the caller.
    """
    keywords = _keywords_of(rule, tensor_type)
    if not keywords.required <= arguments.keys():
        return False
    if keywords.allowed is not None and not arguments.keys() <= keywords.allowed:
        return False
    for name, kinds in keywords.tensors:
        if name in arguments and not isinstance(arguments[name], kinds):
            return False
    return True


@dataclass(frozen=True, slots=True)
class _Keywords:
    """The keyword parameters of one rule, in a form that is quick to check a call against."""

    required: frozenset[str]
    allowed: frozenset[str] | None  # None if the rule takes `**kwargs`.
    tensors: tuple[tuple[str, Any], ...]  # The name and annotation of each tensor parameter.


@cache
def _keywords_of(rule: Callable[..., Any], tensor_type: type) -> _Keywords:
    parameters = inspect.signature(rule, eval_str=True).parameters.values()
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    tensor_annotations = tensor_type, tensor_type | None
    return _Keywords(
        required=frozenset(p.name for p in named if p.default is p.empty),
        allowed=None if takes_any else frozenset(p.name for p in named),
        tensors=tuple((p.name, p.annotation) for p in named if p.annotation in tensor_annotations),
    )
