"""Attention in plain matrix products. Torch's fused kernels draw their own dropout, and vmap lacks them."""

import math
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# From values and the chance `p` of dropping each, the values that are left.
Dropout = Callable[..., Tensor]


def dot_product_attention(
    dropout: Dropout,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Torch's `scaled_dot_product_attention`, with the given `dropout`."""
    if enable_gqa:
        key, value = (part.repeat_interleave(query.shape[-3] // part.shape[-3], -3) for part in (key, value))
    scores = query * (query.shape[-1] ** -0.5 if scale is None else scale) @ key.mT
    if is_causal:
        later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        scores = scores.masked_fill(later, -math.inf)
    if attn_mask is None:
        return dropout(scores.softmax(-1), p=dropout_p) @ value
    if attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0, -math.inf).to(scores)
    scores = scores + attn_mask
    blind = scores.amax(-1, keepdim=True) == -math.inf  # A query that may see no key gives zeros.
    weights = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
    return dropout(weights, p=dropout_p) @ value


def multi_head_attention(dropout: Dropout, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    """Torch's `multi_head_attention_forward`, with the given `dropout`.

    A torch function mode cannot see the calls inside that function, so this runs a copy with other globals.
    """
    original = functional.multi_head_attention_forward
    names = vars(functional) | {
        "dropout": dropout,
        "scaled_dot_product_attention": partial(dot_product_attention, dropout),
        "has_torch_function": lambda _: False,  # or a mode of the host's would be handed the original
    }
    return FunctionType(original.__code__, names, argdefs=original.__defaults__)(*args, **kwargs)
