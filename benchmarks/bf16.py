"""bf16 products on processors that have no instructions for them.

PyTorch's fallback there is some twenty times slower than fp32, so an autocast cell would take
hours. This multiplies the bf16 operands in fp32 and rounds the result, as the instructions do.
"""

import functools
import warnings

import torch

_OPERATORS = (
    *("mm", "mm.out", "addmm", "addmm.out", "bmm", "bmm.out"),
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_flash_attention_for_cpu_backward",
)


def is_native() -> bool:
    return torch.ops.mkldnn._is_mkldnn_bf16_supported()


@functools.cache
def emulate() -> torch.library.Library:
    """Applies to every contender in this process from now on."""
    library = torch.library.Library("aten", "IMPL")
    for name in _OPERATORS:
        kernel = torch.library.get_kernel(f"aten::{name}", "CPU")
        with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
            library.impl(name, functools.partial(_in_fp32, kernel), "CPU", with_keyset=True)
    return library


def _in_fp32(kernel, keys, *args, **kwargs):
    if args[0].dtype != torch.bfloat16:
        return kernel.call_boxed(keys, *args, **kwargs)
    out = kwargs.get("out")
    wide = {name: _widen(value) for name, value in kwargs.items()}
    result = kernel.call_boxed(keys, *map(_widen, args), **wide)
    if out is not None:
        return out.resize_(result.shape).copy_(result)
    if isinstance(result, torch.Tensor):
        return result.bfloat16()
    # Attention's log-sum-exp, its only output of three dimensions, stays in fp32.
    return tuple(each if each.ndim == 3 else each.bfloat16() for each in result)


def _widen(value):
    return value.float() if getattr(value, "dtype", None) == torch.bfloat16 else value
