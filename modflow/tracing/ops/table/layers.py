"""Entries for the ops behind torch's layers: linear, convolution, pooling, norms and attention."""

from functools import partial

from modflow.tracing.ops import costs, index_checks, shape_rules
from modflow.tracing.ops.channels import layers, recurrent, sequences, slicing
from modflow.tracing.ops.entry import Arguments, MemoryUse, ShapeInference, ValueUse
from modflow.tracing.ops.table.registry import always, define

_EXACT = ShapeInference(meta_is_exact=True)


def _running_statistics(arguments: Arguments) -> tuple[str, ...]:
    """Return the names of the statistics that a norm updates, which are none in eval mode."""
    is_frozen = not arguments.get("training", arguments.get("use_input_stats", True))
    return () if is_frozen else ("running_mean", "running_var")


def _renormed_weight(arguments: Arguments) -> tuple[str, ...]:
    """Return the name of an embedding's weight if `max_norm` makes the call rescale its rows."""
    return () if arguments.get("max_norm") is None else ("weight",)


# Linear layers and embeddings
define(
    "linear",
    cost=costs.linear,
    shapes=ShapeInference(rule=shape_rules.linear),
    channels=layers.linear,
)
define("bilinear", cost=costs.bilinear)
_embedding = partial(
    define,
    memory=MemoryUse(updates=_renormed_weight),
    values=ValueUse(check_indices=index_checks.rows),
)
_embedding(
    "embedding", shapes=ShapeInference(rule=shape_rules.embedding), channels=layers.embedding
)
_embedding("embedding_bag")
define("glu", shapes=_EXACT, channels=slicing.glu)

# Convolutions
for _count in (1, 2, 3):
    define(
        f"conv{_count}d",
        cost=costs.convolution,
        shapes=ShapeInference(rule=shape_rules.convolution_of(_count)),
        channels=layers.convolution(is_transposed=False),
    )
    define(
        f"conv_transpose{_count}d",
        cost=costs.transposed_convolution,
        shapes=_EXACT,
        channels=layers.convolution(is_transposed=True),
    )
define("convolution _convolution", cost=costs.convolution)
# As in `grid_sample`, interpolating the input does not count towards the cost.
define("torchvision::deform_conv2d", cost=costs.convolution, channels=layers.deformable_convolution)

# Pooling
for _count in (1, 3):
    define(
        f"max_pool{_count}d avg_pool{_count}d adaptive_avg_pool{_count}d",
        shapes=_EXACT,
        channels=layers.spatial(_count),
    )
define(
    "max_pool2d avg_pool2d",
    shapes=ShapeInference(rule=shape_rules.pool2d, meta_is_exact=True),
    channels=layers.spatial(2),
)
define(
    "adaptive_avg_pool2d",
    shapes=ShapeInference(rule=shape_rules.adaptive_pool2d),
    channels=layers.spatial(2),
)
for _count in (1, 2, 3):
    define(f"adaptive_max_pool{_count}d lp_pool{_count}d", channels=layers.spatial(_count))

# Resampling, padding and patches
define("interpolate", shapes=_EXACT, channels=layers.spatial(None))
define("grid_sample", channels=layers.sampling)
# Without `is_vetted`, ops from outside torch count as having an unknown cost.
define("torchvision::roi_align torchvision::roi_pool", is_vetted=True, channels=layers.sampling)
define("pad", shapes=_EXACT, channels=layers.pad)
define("Tensor.unfold aten::unfold", channels=layers.sliding_windows)
define(
    "nn.functional.unfold pixel_shuffle pixel_unshuffle", shapes=_EXACT, channels=layers.patches(2)
)
define("nn.functional.fold", shapes=_EXACT, channels=layers.patches(1))

# Norms, and PReLU, which also has a weight for each channel
_with_statistics = partial(define, memory=MemoryUse(updates=_running_statistics))
_with_statistics(
    "batch_norm", shapes=ShapeInference(rule=shape_rules.batch_norm), channels=layers.per_channel
)
_with_statistics("instance_norm", channels=layers.per_channel)
_with_statistics("native_batch_norm cudnn_batch_norm")
define("group_norm", shapes=_EXACT, channels=layers.group_norm)
define("layer_norm", shapes=ShapeInference(rule=shape_rules.layer_norm), channels=layers.layer_norm)
define("rms_norm", shapes=_EXACT, channels=layers.layer_norm)
define("prelu", channels=layers.per_channel)

# Attention and recurrent layers
define(
    "scaled_dot_product_attention",
    cost=costs.attention,
    shapes=ShapeInference(rule=shape_rules.attention, meta_is_exact=True),
    channels=sequences.attention,
)
define(
    "multi_head_attention_forward",
    cost=costs.multi_head_attention,
    values=ValueUse(is_random=True),
    shapes=ShapeInference(rule=shape_rules.multi_head_attention),
    channels=sequences.multi_head_attention,
)
define(
    "lstm gru rnn_tanh rnn_relu",
    cost=costs.recurrent,
    shapes=ShapeInference(rule=shape_rules.recurrent, has_gates=True),
    channels=recurrent.layers,
)
define(
    "lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell",
    cost=costs.recurrent_cell,
    shapes=ShapeInference(has_gates=True),
    channels=recurrent.cell,
)

# Packed sequences. The functions in `nn.utils.rnn` call these ops.
define("_pack_padded_sequence", values=ValueUse(decide_shape=always), channels=recurrent.pack)
define("_pad_packed_sequence", channels=recurrent.pad_packed)
define("_C._nn.pad_sequence aten::pad_sequence", channels=recurrent.pad_sequence)
