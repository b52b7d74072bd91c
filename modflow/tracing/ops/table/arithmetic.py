"""Entries for elementwise ops, reductions and matrix products.

An op that torch tags as pointwise broadcasts and has the pointwise channel rule without saying so.
"""

from functools import partial

from modflow.tracing.ops import costs, shape_rules
from modflow.tracing.ops.channels import computing, moving
from modflow.tracing.ops.entry import Arguments, ShapeInference, ValueUse
from modflow.tracing.ops.table.registry import define

_BROADCASTS = ShapeInference(broadcasts=True)
_EXACT = ShapeInference(meta_is_exact=True)


def _has_only_a_condition(arguments: Arguments) -> bool:
    """Return whether the call is `where(condition)`, which acts as `nonzero` does."""
    return len(arguments) == 1


# Elementwise arithmetic and activations
_pointwise = partial(define, shapes=_BROADCASTS, channels=computing.pointwise)
_ARITHMETIC = ShapeInference(broadcasts=True, rule=shape_rules.arithmetic)
_pointwise("add sub", mixes_data=True, shapes=_ARITHMETIC)
_pointwise("mul", shapes=_ARITHMETIC)
_pointwise("torch.rsub", name="sub", mixes_data=True)
_pointwise(
    "where",
    mixes_data=True,
    values=ValueUse(decide_shape=_has_only_a_condition),
    channels=computing.where,
)
_pointwise("div truediv", name="div")
_pointwise("floordiv", name="floordiv")
_pointwise("mod", name="remainder")
define("aten::rsub", name="sub", mixes_data=True, shapes=_BROADCASTS)
define("true_divide", name="div", shapes=_BROADCASTS)
define("floor_divide", name="floordiv", shapes=_BROADCASTS)
define("remainder", name="remainder", shapes=_BROADCASTS)
define(
    "relu gelu silu sigmoid tanh",
    shapes=ShapeInference(broadcasts=True, rule=shape_rules.activation),
)
_pointwise(
    """relu6 mish elu selu celu leaky_relu hardswish hardsigmoid hardtanh softplus
    masked_fill and or xor invert"""
)
define(
    """softsign logsigmoid threshold hardshrink softshrink tanhshrink neg pow _weight_norm
    multiply divide subtract negative""",
    channels=computing.pointwise,
)
# Torch does not tag these other names of pointwise ops.
define(
    """absolute arccos arccosh arcsin arcsinh arctan arctanh arctan2 fix greater greater_equal less
    less_equal not_equal aten::log_sigmoid special.digamma special.erf special.erfc special.erfinv
    special.exp2 special.expit special.expm1 special.gammainc special.gammaincc special.gammaln
    special.i0 special.log1p special.logit special.multigammaln special.polygamma special.psi
    special.round special.sinc special.xlogy""",
    channels=computing.pointwise,
)

# Normalizing along a dimension
define("softmax log_softmax normalize", shapes=_BROADCASTS, channels=moving.unchanged)
define("softmin special.softmax special.log_softmax", channels=moving.unchanged)

# Randomness
define(
    "dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout rrelu",
    shapes=_BROADCASTS,
    values=ValueUse(is_random=True),
    channels=moving.unchanged,
)
define("bernoulli", channels=moving.unchanged)
define("gumbel_softmax", values=ValueUse(is_random=True))
define("multinomial", values=ValueUse(can_be_invalid=True))

# Reductions
define("mean sum", shapes=ShapeInference(rule=shape_rules.reduction), channels=computing.reduction)
define(
    """var std var_mean std_mean amax amin norm linalg.norm linalg.vector_norm logsumexp any all
    prod special.logsumexp""",
    channels=computing.reduction,
)
define("max min", channels=computing.max_or_min)

# Matrix products
_product = partial(define, cost=costs.product, shapes=_EXACT)
_MATMUL = ShapeInference(rule=shape_rules.matmul, meta_is_exact=True)
_product(
    "torch.matmul linalg.matmul Tensor.matmul Tensor.__matmul__ aten::matmul",
    shapes=_MATMUL,
    channels=computing.matmul,
)
_product(
    "addmm",
    shapes=ShapeInference(rule=shape_rules.addmm, meta_is_exact=True),
    channels=computing.matmul,
)
_product("mm bmm baddbmm mv", channels=computing.matmul)
_product("addmv dot vdot inner")
define("Tensor.__rmatmul__", cost=costs.reflected_product, shapes=_EXACT)
define("addbmm", cost=costs.summed_products)
define("tensordot", cost=costs.tensordot, shapes=_EXACT)
define("einsum", cost=costs.einsum, shapes=_EXACT, channels=computing.einsum)
define(
    "_grouped_mm",
    cost=costs.grouped_product,
    shapes=ShapeInference(rule=shape_rules.grouped_mm),
    channels=computing.grouped_matmul,
)
define("grouped_mm", channels=computing.grouped_matmul)
