"""Quantises rows to fp8, in the kernel that also activates or scatters them."""

import torch
import triton
import triton.language as tl

from bench.peers.glue.activation import swiglu
from bench.peers.glue.launching import await_inputs, launch
from bench.peers.glue.sorting import Sorted

_LARGEST_FP8 = torch.finfo(torch.float8_e4m3fn).max


@triton.jit(do_not_specialize=["num_groups", "slab"])
def _quantise(
    source: tl.tensor,
    places: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    num_groups: tl.int32,
    slab: tl.tensor,
    activates: tl.constexpr,
    copies: tl.constexpr,
    width: tl.constexpr,
    depth: tl.constexpr,
    span: tl.constexpr,
    largest: tl.constexpr,
    block: tl.constexpr,
    overlaps: tl.constexpr,
) -> None:
    await_inputs(overlaps)
    per_row: tl.constexpr = width // depth
    group = tl.program_id(0).to(tl.int64) * (block // span) + tl.arange(0, block // span)[:, None]
    within = tl.arange(0, span)[None, :]
    inside = group < num_groups
    filled = inside & (within < depth) if span > depth else inside
    row, column = group // per_row, group % per_row
    if activates:
        if places is not None:
            row = tl.load(places + row, inside, other=0).to(tl.int64)
            group = row * per_row + column
        gates = source + row * width + group * depth + within
        gate = tl.load(gates, filled, other=0).to(tl.float32)
        up = tl.load(gates + width, filled, other=0).to(tl.float32)
        tile = swiglu(gate, up)
    else:
        tile = tl.load(source + group * depth + within, filled, other=0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(tile), axis=1, keep_dims=True), 1e-10) / largest
    rounded = (tile * (1 / scale)).to(values.dtype.element_ty)
    first_slot = row * copies
    for copy in tl.static_range(copies):
        if places is not None and not activates:
            row = tl.load(places + first_slot + copy, inside, other=0).to(tl.int64)
            group = row * per_row + column
        tl.store(values + group * depth + within, rounded, filled)
        at = group
        if slab is not None:
            in_slab = row.to(tl.int32) % slab
            at = (row - in_slab) * per_row + column * slab + in_slab
        tl.store(scales + at, scale, inside)


def quantise(
    rows: torch.Tensor,
    depth: int,
    activates: bool,
    into: Sorted | None = None,
    slab: int | None = None,
    overlaps: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The rows, or their SwiGLU, in fp8 with a scale for each `depth` columns.

    With `into` the result is sorted: rows to activate are so already, and others are tokens, which
    are scattered. With `slab` the scales are [slabs, slab, groups], and column-major in each slab.
    """
    width = rows.shape[1] // 2 if activates else rows.shape[1]
    size, per_row = into.size if into else len(rows), width // depth
    places = into.places if into else None
    num_rows = len(into.places) if into and activates else len(rows)
    copies = len(into.places) // num_rows if into else 1
    values = rows.new_empty(size, width, dtype=torch.float8_e4m3fn)
    scales = rows.new_empty(size, per_row, dtype=torch.float32)
    arguments = rows, places, values, scales, num_rows * per_row, slab
    span = triton.next_power_of_2(depth)
    constants = activates, copies, width, depth, span, _LARGEST_FP8
    elements = num_rows * per_row * span
    launch(_quantise, elements, *arguments, *constants, overlaps=overlaps, least_block=span)
    return values, scales.view(-1, per_row, slab).mT if slab else scales
