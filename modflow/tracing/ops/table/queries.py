"""Entries for the ops that return no tensor: questions about a tensor, and value reads."""

from modflow.tracing.ops import devices
from modflow.tracing.ops.entry import AutogradUse, Kind, ShapeInference
from modflow.tracing.ops.table.registry import define

# Metadata, which does not depend on the tensor's values
define("Tensor.shape size numel nelement len sym_size sym_numel Tensor.nbytes", kind=Kind.SIZE)
define("Tensor.device", kind=Kind.DEVICE, shapes=ShapeInference(device_rule=devices.itself))
define("get_device", kind=Kind.DEVICE, shapes=ShapeInference(device_rule=devices.index))
for _type in ("cpu", "cuda", "meta", "mps", "xpu"):
    define(
        f"is_{_type}",
        kind=Kind.DEVICE,
        shapes=ShapeInference(device_rule=devices.is_of_type(_type)),
    )
define("Tensor.__repr__ Tensor.__format__", kind=Kind.TEXT)
define(
    """Tensor.dtype ndim dim ndimension Tensor.layout element_size itemsize is_nested is_sparse
    is_quantized is_floating_point is_complex Tensor.__hash__ Tensor.__dlpack_device__
    result_type""",
    kind=Kind.METADATA,
)
define("stride storage_offset is_contiguous dim_order is_leaf", kind=Kind.LAYOUT)
define("Tensor.requires_grad grad_fn", kind=Kind.LAYOUT, autograd=AutogradUse(needs_autograd=True))

# Value reads, which hand the tensor's values to Python
define("Tensor.__bool__ is_nonzero equal allclose contains", kind=Kind.TRUTH)
define(
    """item tolist Tensor.__int__ Tensor.__float__ Tensor.__index__ Tensor.__complex__
    aten::_local_scalar_dense""",
    kind=Kind.NUMBERS,
)
define(
    """Tensor.numpy Tensor.__array__ Tensor.__dlpack__ untyped_storage Tensor.storage
    Tensor.__reduce_ex__""",
    kind=Kind.MEMORY,
)
define("data_ptr const_data_ptr Tensor.__cuda_array_interface__", kind=Kind.POINTER)
