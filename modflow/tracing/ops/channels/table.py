"""The channel rule of each op. One that torch tags as pointwise needs no line here."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from modflow.tracing.ops.channels import computing, moving
from modflow.tracing.ops.table import keys

RULES: dict[Any, Callable[..., Any]] = {}


def follow(names: str, rule: Callable[..., Any]) -> None:
    """Names are spelled as for `define`."""
    RULES.update({key: rule for name in names.split() for key in keys(name)})


follow(
    """clone contiguous detach to type_as Tensor.type Tensor.data Tensor.float Tensor.half
    Tensor.double Tensor.bfloat16 Tensor.long Tensor.int Tensor.bool Tensor.cpu Tensor.cuda
    Tensor.xpu Tensor.requires_grad_ zeros_like ones_like empty_like full_like rand_like randn_like
    softmax log_softmax softmin normalize dropout dropout1d dropout2d dropout3d alpha_dropout
    feature_alpha_dropout rrelu zero normal uniform bernoulli""",
    moving.same,
)
follow(
    """add sub mul div truediv floordiv mod torch.rsub where masked_fill copy fill and or xor invert
    relu6 mish elu selu celu leaky_relu hardswish hardsigmoid hardtanh softplus softsign logsigmoid
    threshold hardshrink softshrink tanhshrink neg pow _weight_norm
    multiply divide subtract negative""",
    computing.pointwise,
)

follow("permute", moving.permute)
follow("transpose swapaxes swapdims mT", moving.transpose)
follow("t T", moving.reverse)
follow("movedim moveaxis", moving.movedim)
follow("squeeze unsqueeze", moving.squeeze)
follow("view reshape flatten unflatten view_as reshape_as", moving.reshape)
follow("expand expand_as broadcast_to", moving.expand)
follow("repeat", moving.repeat)
follow("repeat_interleave", moving.interleave)
follow("zeros ones empty full rand randn new_zeros new_ones new_empty new_full", moving.filled)
follow("cat concat concatenate", moving.cat)
follow("stack", moving.stack)
follow("chunk", moving.chunk)
follow("split split_with_sizes", moving.split)
follow("tensor_split", moving.split_at)
follow("unbind select", moving.unbind)
follow("narrow", moving.narrow)
follow("getitem", moving.getitem)
follow("setitem", moving.setitem)
follow(
    """roll flip cumsum cumprod index_select index_add index_copy index_fill gather scatter
    scatter_add scatter_reduce sort argsort topk""",
    moving.along(),
)
follow("tril triu", moving.along(-2, -1))

follow(
    """mean sum var std var_mean std_mean amax amin norm linalg.norm linalg.vector_norm logsumexp
    any all prod""",
    computing.reduction,
)
follow("max min", computing.extreme)
follow("argmax argmin", computing.position)
follow("glu", computing.glu)
follow("linear", computing.linear)
follow("embedding", computing.embedding)
follow(
    "torch.matmul linalg.matmul Tensor.matmul Tensor.__matmul__ mm bmm addmm baddbmm mv",
    computing.matmul,
)
follow("_grouped_mm grouped_mm", computing.grouped_matmul)
follow("einsum", computing.einsum)
for _count in (1, 2, 3):
    follow(f"conv{_count}d", computing.convolution_rule(is_transposed=False))
    follow(f"conv_transpose{_count}d", computing.convolution_rule(is_transposed=True))
    for _kind in ("max", "avg", "adaptive_max", "adaptive_avg", "lp"):
        follow(f"{_kind}_pool{_count}d", computing.spatial(_count))
follow("interpolate", computing.spatial(None))
follow("grid_sample torchvision::roi_align torchvision::roi_pool", computing.sampling)
follow("pad", computing.pad)
follow("Tensor.unfold", computing.windows)
follow("nn.functional.unfold pixel_shuffle pixel_unshuffle", computing.patches(2))
follow("nn.functional.fold", computing.patches(1))
follow("batch_norm instance_norm prelu", computing.per_channel)
follow("group_norm", computing.group_norm)
follow("layer_norm rms_norm", computing.layer_norm)
follow("scaled_dot_product_attention", computing.attention)
follow("multi_head_attention_forward", computing.multi_head_attention)
follow("lstm gru rnn_tanh rnn_relu", computing.recurrent)
