"""The torch operations that many assets may pass through at once.

Each does arithmetic that follows from the shapes alone, and under vmap keeps every slot's values to that
slot. Others need not: `matrix_exp` picks its series by the whole batch, and vmap's `embedding` lets an index
run on into the next slot's table. A module that uses anything else takes its assets one at a time.
"""

from typing import Any

_KINDS = {
    "attributes": "__bool__ __get__ __len__ dim ndimension numel size is_floating_point is_complex "
    "is_contiguous",
    "conversions": "__deepcopy__ bool clone contiguous detach double float int long to type_as",
    "constants": "arange eye full full_like linspace new_full new_ones new_zeros ones ones_like tensor zeros "
    "zeros_like as_tensor",
    "layout": "__getitem__ broadcast_tensors broadcast_to cat chunk concat concatenate expand expand_as "
    "flatten flip gather index_select movedim narrow pad permute repeat reshape reshape_as roll select split "
    "squeeze stack swapaxes t transpose tril triu unbind unflatten unsqueeze view view_as",
    "arithmetic": "__rdiv__ __rsub__ __rpow__ abs add addcmul div lerp mul neg pow reciprocal rsqrt sign "
    "sqrt square sub true_divide exp expm1 log log1p sin cos",
    "comparisons": "__and__ __eq__ __invert__ __or__ all any clamp clamp_max clamp_min clip eq fmax fmin "
    "ge gt isfinite isnan le logical_and logical_not logical_or lt masked_fill maximum minimum nan_to_num "
    "ne where",
    "reductions": "amax amin argmax argmin cumsum logsumexp max mean min norm linalg_vector_norm std sum var",
    "products": "bmm conv1d conv2d conv3d conv_transpose1d conv_transpose2d einsum linear matmul mm",
    "activations": "celu elu gelu glu hardsigmoid hardswish hardtanh leaky_relu log_sigmoid log_softmax mish "
    "relu relu6 selu sigmoid silu softmax softplus softsign tanh",
    "pooling": "adaptive_avg_pool1d adaptive_avg_pool2d avg_pool1d avg_pool2d max_pool1d max_pool2d",
    "normalisation": "batch_norm group_norm instance_norm layer_norm normalize",
    "losses": "binary_cross_entropy binary_cross_entropy_with_logits cross_entropy huber_loss l1_loss "
    "mse_loss nll_loss smooth_l1_loss",
}
_NAMES = frozenset(name for names in _KINDS.values() for name in names.split())
_IN_PLACE = frozenset(
    f"{name}_" for name in ("add", "sub", "mul", "div", "relu", "tanh", "sigmoid", "masked_fill")
)


def keeps_slots_apart(operation: Any) -> bool:
    name = getattr(operation, "__name__", None)
    return name in _NAMES or name in _IN_PLACE
