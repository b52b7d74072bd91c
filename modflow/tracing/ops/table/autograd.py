"""Entries for the ops that work with gradients, and for assertions and control flow."""

from modflow.tracing.ops import expansions
from modflow.tracing.ops.channels import moving
from modflow.tracing.ops.entry import AutogradUse, MemoryUse, ValueUse
from modflow.tracing.ops.table.registry import define

define(
    "Tensor.backward autograd.backward", autograd=AutogradUse(is_needed=True, sets_gradients=True)
)
define("autograd.grad retain_grad", autograd=AutogradUse(is_needed=True))
define(
    "register_hook register_post_accumulate_grad_hook",
    autograd=AutogradUse(is_needed=True, adds_hook=True),
)
define("Tensor.grad", autograd=AutogradUse(reads_gradient=True))
define(
    "Tensor.grad=", autograd=AutogradUse(sets_gradients=True), memory=MemoryUse(keeps_values=True)
)
define("Tensor.requires_grad_", memory=MemoryUse(keeps_values=True), channels=moving.unchanged)
define("_C._set_grad_enabled", autograd=AutogradUse(sets_grad_mode=True))

define("_assert", values=ValueUse(asserts=True))
define("higher_order::cond", expand=expansions.cond)
