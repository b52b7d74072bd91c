"""Entries for the ops that work with gradients, and for assertions and control flow."""

from modflow.tracing.ops import expansions
from modflow.tracing.ops.channels import moving
from modflow.tracing.ops.entry import AutogradUse, MemoryUse, ValueUse
from modflow.tracing.ops.table.registry import define

define(
    "Tensor.backward autograd.backward",
    autograd=AutogradUse(needs_autograd=True, sets_gradients=True),
)
define("autograd.grad retain_grad", autograd=AutogradUse(needs_autograd=True))
define(
    "register_hook register_post_accumulate_grad_hook",
    autograd=AutogradUse(needs_autograd=True, adds_hook=True),
)
define("Tensor.grad", autograd=AutogradUse(reads_gradient=True))
define(
    "Tensor.grad=",
    autograd=AutogradUse(sets_gradients=True),
    memory=MemoryUse(changes_only_metadata=True),
)
define(
    "Tensor.requires_grad_", memory=MemoryUse(changes_only_metadata=True), channels=moving.unchanged
)
define("_C._set_grad_enabled", autograd=AutogradUse(sets_grad_mode=True))

define("_assert", values=ValueUse(asserts=True))
define("higher_order::cond", expand=expansions.cond)
