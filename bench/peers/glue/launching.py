"""Launches the glue's kernels. Each thread moves 16 bytes at a time."""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra import cuda

_BLOCK = 1024
_HOPPER = (9, 0)


@triton.jit
def await_inputs(overlaps: tl.constexpr) -> None:
    """Comes before a kernel's first access to memory."""
    if overlaps:
        cuda.gdc_wait()
        cuda.gdc_launch_dependents()


def launch(
    kernel: Any, elements: int, *arguments: Any, overlaps: bool, least_block: int = 1
) -> None:
    """The kernel's first parameter is a tensor, and its last two are `block` and `overlaps`."""
    first = arguments[0]
    overlaps = overlaps and first.is_cuda and torch.cuda.get_device_capability() >= _HOPPER
    block = max(_BLOCK, least_block)
    kernel[(triton.cdiv(elements, block),)](*arguments, block, overlaps, launch_pdl=overlaps)
